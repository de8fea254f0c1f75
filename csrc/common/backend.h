// What a back end implements, on raw pointers. The binding has checked every argument.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#ifdef __CUDACC__
#define APEX_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define APEX_INLINE __forceinline
#else
// Forced, so that the linker never has to choose between copies built for different instruction sets.
#define APEX_INLINE inline __attribute__((always_inline))
#endif

namespace apex {

enum class Dtype : uint8_t { kAbsent, kFloat, kHalf, kBFloat16 };

APEX_INLINE int element_bytes(Dtype dtype) { return dtype == Dtype::kFloat ? 4 : 2; }
APEX_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
APEX_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// The dtype is data, not a template argument: one kernel serves every mix of dtypes, behind uniform branches.
struct Array {
  void* data = nullptr;
  Dtype dtype = Dtype::kAbsent;

  APEX_INLINE bool present() const { return dtype != Dtype::kAbsent; }
  APEX_INLINE char* at(int64_t index) const { return static_cast<char*>(data) + index * element_bytes(dtype); }
};

// A number given by the host, or read from the device's memory: once (stride 0) or for each row (stride 1).
struct Scalar {
  const float* data = nullptr;
  int stride = 0;
  float value = 0;

  APEX_INLINE float get(int64_t row) const { return data ? data[row * stride] : value; }
};

constexpr int kMaxSlots = 6;
constexpr int kMaxScalars = 11;

// Tensors of one size and layout, which an op walks in step.
struct Row {
  Array slots[kMaxSlots];
  int64_t size = 0;
};

struct ListArgs {
  Scalar skip;
  Scalar scalars[kMaxScalars];
  bool take_edits = false;
  int32_t* flag = nullptr;
  float* norms = nullptr;  // [the op's norms][row_count]
  int64_t row_count = 0;
};

struct NormArgs {
  int64_t rows, cols;
  bool centered;  // LayerNorm, as opposed to RMSNorm
  Array weight, bias;
  float *mean, *rstd;
};

struct NormForward : NormArgs {
  Array x, y;
  float eps;
};

struct NormBackward : NormArgs {
  Array dy, saved, dx, dweight, dbias;
  bool saved_is_output;
};

struct Context {
  void* stream = nullptr;
  std::function<float*(int64_t count)> scratch;  // device memory that lasts for the call
};

std::string describe();
void apply_list_op(const Context&, const std::string& op, const std::vector<Row>&, const ListArgs&);
void fingerprint(const Context&, const std::vector<Row>&, uint64_t* hashes);
void norm_forward(const Context&, const NormForward&);
void norm_backward(const Context&, const NormBackward&);

}  // namespace apex
