// Every kernel, for the instruction set of the file that includes this.
#pragma once

#include "cross_entropy.h"
#include "lists.h"
#include "norms.h"
#include "softmax.h"

namespace apex {
namespace {

constexpr CpuKernels kKernels = {kLanes == 16  ? "native, AVX-512"
                                 : kLanes == 8 ? "native, AVX2"
                                               : "native, 128-bit vectors",
                                 run_list_op,
                                 run_norm_forward,
                                 run_norm_backward,
                                 run_softmax_forward,
                                 run_softmax_backward,
                                 run_cross_entropy_forward,
                                 run_cross_entropy_backward};

}  // namespace
}  // namespace apex
