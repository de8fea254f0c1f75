"""Is a tracer watching?"""

import torch

from apex._torch_private import is_fx_tracing, is_recording_ops, jit_tracing_state


def is_tracing() -> bool:
    """True under torch.jit.trace, dynamo, torch.export, make_fx and torch.fx."""
    return (
        torch.compiler.is_compiling()
        or jit_tracing_state() is not None
        or is_fx_tracing()
        or is_recording_ops()
    )


def is_symbolic_tracing() -> bool:
    """True under torch.fx's own tracer, whose proxies have no dtype to decide a cast by."""
    return not torch.compiler.is_compiling() and is_fx_tracing() and not is_recording_ops()
