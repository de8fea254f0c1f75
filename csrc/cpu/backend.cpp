#include <torch/csrc/stable/ops.h>

#include <cstdlib>

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace apex {
namespace {

const CpuKernels& choose_kernels() {
#ifdef __x86_64__
  const char* setting = std::getenv("ATEN_CPU_CAPABILITY");  // torch's own switch
  const std::string cap = setting ? setting : "";
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
  const bool has_avx512 = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq");
  if (has_avx2 && cap != "default") return has_avx512 && cap != "avx2" ? kAvx512Kernels : kAvx2Kernels;
#endif
  return kPortableKernels;
}

const CpuKernels& kernels() {
  static const CpuKernels& chosen = choose_kernels();
  return chosen;
}

// A large output is often fresh from the system, and faulting it in 4 KB at a time costs more than the kernel.
// NumPy gives the same advice for its arrays, from the same size on.
void prefer_huge_pages([[maybe_unused]] Array output, [[maybe_unused]] Matrix matrix) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const int64_t size = matrix.rows * matrix.cols;
  if (size * element_bytes(output.dtype) < 4 << 20) return;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(output.data) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = reinterpret_cast<uintptr_t>(output.at(size)) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only advice, so failure is no error
#endif
}

void check_labels(const CrossEntropyArgs& args) {
  for (int64_t row = 0; row < args.rows; ++row)
    STD_TORCH_CHECK(args.labels[row] == args.padding_idx || args.is_class(args.labels[row]),
                    "apex: a label is out of bounds");
}

}  // namespace

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= grain) body(0, count);
  else torch::stable::parallel_for(0, count, grain, body);
}

int64_t thread_count() { return torch::stable::get_num_threads(); }

std::string describe() { return kernels().name; }

void apply_list_op(const Context&, const std::string& op, const std::vector<Row>& rows, const ListArgs& args) {
  kernels().apply_list_op(op, rows, args);
}

void run(const Context&, const NormForward& args) {
  prefer_huge_pages(args.y, args);
  kernels().norm_forward(args);
}

void run(const Context& context, const NormBackward& args) {
  prefer_huge_pages(args.dx, args);
  kernels().norm_backward(context, args);
}

void run(const Context&, const SoftmaxForward& args) {
  prefer_huge_pages(args.y, args);
  kernels().softmax_forward(args);
}

void run(const Context&, const SoftmaxBackward& args) {
  prefer_huge_pages(args.dx, args);
  kernels().softmax_backward(args);
}

void run(const Context&, const CrossEntropyForward& args) {
  check_labels(args);
  kernels().cross_entropy_forward(args);
}

void run(const Context&, const CrossEntropyBackward& args) {
  check_labels(args);
  prefer_huge_pages(args.dlogits, args);
  kernels().cross_entropy_backward(args);
}

}  // namespace apex
