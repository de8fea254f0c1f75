#pragma once

struct __half { unsigned short bits; };
struct __half2 { __half x, y; };

inline __half __ushort_as_half(unsigned short bits) { return {bits}; }
float __half2float(__half value);
__half2 __floats2half2_rn(float x, float y);
