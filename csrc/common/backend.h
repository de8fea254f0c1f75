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

APEX_INLINE Array row_of(Array array, int64_t row, int64_t stride) { return {array.at(row * stride), array.dtype}; }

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

struct Matrix {
  int64_t rows, cols;
};

struct NormArgs : Matrix {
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

struct SoftmaxArgs : Matrix {
  float scale;
  bool causal;

  // How many of a row's columns take part. The others come out as 0.
  APEX_INLINE int64_t keys_of(int64_t row) const { return causal ? row % cols + 1 : cols; }
};

struct SoftmaxForward : SoftmaxArgs {
  Array x, y;
  const uint8_t* mask = nullptr;  // [rows / rows_per_mask][queries][cols], where non-zero hides a key
  int64_t queries = 0, rows_per_mask = 0;

  APEX_INLINE const uint8_t* mask_of(int64_t row) const {
    return mask + (row / rows_per_mask * queries + row % queries) * cols;
  }
};

struct SoftmaxBackward : SoftmaxArgs {
  Array dy, y, dx;
};

struct CrossEntropyArgs : Matrix {
  Array logits;
  int64_t row_stride;
  const int64_t* labels;  // not checked by the binding, which cannot read a GPU's memory
  int64_t padding_idx;
  float smoothing;
  float *largest, *log_sum;

  APEX_INLINE Array logits_of(int64_t row) const { return row_of(logits, row, row_stride); }
  APEX_INLINE bool is_class(int64_t label) const { return label >= 0 && label < cols; }
};

struct CrossEntropyForward : CrossEntropyArgs {
  float* losses;
};

struct CrossEntropyBackward : CrossEntropyArgs {
  const float* dlosses;
  Array dlogits;
};

struct Context {
  void* stream = nullptr;
  std::function<float*(int64_t count)> scratch;  // device memory that lasts for the call
};

std::string describe();
void apply_list_op(const Context&, const std::string& op, const std::vector<Row>&, const ListArgs&);
void run(const Context&, const NormForward&);
void run(const Context&, const NormBackward&);
void run(const Context&, const SoftmaxForward&);
void run(const Context&, const SoftmaxBackward&);
void run(const Context&, const CrossEntropyForward&);
void run(const Context&, const CrossEntropyBackward&);

}  // namespace apex
