#include "../binding/ops.h"

APEX_REGISTER_OPS(apex_cpu)
