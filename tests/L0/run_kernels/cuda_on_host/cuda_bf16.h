#pragma once

struct __nv_bfloat162 { unsigned short x, y; };

__nv_bfloat162 __floats2bfloat162_rn(float x, float y);
