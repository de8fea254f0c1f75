"""nn.GroupNorm with an optional SiLU, in standard ops."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy


class GroupNorm(nn.GroupNorm):
    """Computes in float32 or wider. The result has the input's dtype, and stays channels-last if that is."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.act = (act or "").lower()
        if self.act not in ("", "silu", "swish"):
            raise ValueError(f'act must be "silu", "swish" or None, not {act!r}.')

    def forward(self, input: Tensor) -> Tensor:
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        weight = None if self.weight is None else self.weight.type_as(x)
        bias = None if self.bias is None else self.bias.type_as(x)
        y = F.group_norm(x, self.num_groups, weight, bias, self.eps)
        return _laid_out_as((F.silu(y) if self.act != "" else y).type_as(input), input)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", act={self.act!r}" if self.act else "")


def _laid_out_as(y: Tensor, x: Tensor) -> Tensor:
    """On CUDA, torch's group norm returns a contiguous tensor whatever it was given."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a whole `if`)
        if isinstance(x, Proxy) or torch.jit.is_tracing():
            return y
    if x.dim() > 3 and x.stride(1) == 1 and not x.is_contiguous():
        return y.movedim(1, -1).contiguous().movedim(-1, 1)
    return y
