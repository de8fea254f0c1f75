#include "all.h"

const apex::CpuKernels apex::kPortableKernels = kKernels;
