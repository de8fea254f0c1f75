#include "kernels.h"
#include "lists.h"
#include "norms.h"

const apex::CpuKernels apex::kPortableKernels = {"native, 128-bit vectors", run_list_op, run_fingerprint,
                                                 run_norm_forward, run_norm_backward};
