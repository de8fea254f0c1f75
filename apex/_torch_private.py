"""Every private torch name that apex relies on. A test fails when torch moves one."""

import torch
import torch.fx._symbolic_trace

jit_tracing_state = torch._C._get_tracing_state
is_fx_tracing = torch.fx._symbolic_trace.is_fx_symbolic_tracing
