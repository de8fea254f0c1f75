// The CPU kernels are compiled once for each instruction set, and one set is chosen at run time.
// Library headers are included here, ahead of any target pragma, so that their code stays portable.
#pragma once

#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <memory>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "../common/backend.h"

namespace apex {

struct CpuKernels {
  const char* name;
  void (*apply_list_op)(const std::string&, const std::vector<Row>&, const ListArgs&);
  void (*norm_forward)(const NormForward&);
  void (*norm_backward)(const Context&, const NormBackward&);
  void (*softmax_forward)(const SoftmaxForward&);
  void (*softmax_backward)(const SoftmaxBackward&);
  void (*cross_entropy_forward)(const CrossEntropyForward&);
  void (*cross_entropy_backward)(const CrossEntropyBackward&);
};

extern const CpuKernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

// On torch's thread pool. Work below kGrain elements is not worth waking a thread for.
constexpr int64_t kGrain = 32768;
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t begin, int64_t end)>& body);
int64_t thread_count();

}  // namespace apex
