#define APEX_BIND_CUDA
#include "../binding/ops.h"

APEX_REGISTER_OPS(apex_cuda)
