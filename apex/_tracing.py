"""Is a tracer watching?"""

import torch
import torch.fx.experimental.proxy_tensor

from apex import _torch_private


def is_tracing() -> bool:
    """True under torch.jit.trace, dynamo, torch.export, make_fx and torch.fx."""
    return (
        torch.compiler.is_compiling()
        or _torch_private.jit_tracing_state() is not None
        or _torch_private.is_fx_tracing()
        or torch.fx.experimental.proxy_tensor.get_proxy_mode() is not None
    )
