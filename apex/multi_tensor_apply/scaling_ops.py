"""The functions of `amp_C` for scaling and norms."""

from __future__ import annotations

import torch
from torch import Tensor

from apex import kernels
from apex.kernels.calls import Scalar
from apex.kernels.checks import Lists, check_arguments, check_lists


def checked_lists(name: str, flag: Tensor, lists: Lists, *counts: int) -> Lists:
    """Check the lists. Contiguous tensors of one size may differ in shape, as views of a flat buffer do."""
    if len(lists) not in counts:
        raise RuntimeError(
            f"{name} takes {' or '.join(map(str, counts))} lists of tensors, not {len(lists)}."
        )
    check_arguments(name, lists, flag=flag)
    try:
        check_lists(name, lists)
    except RuntimeError:
        rows = [_flatten_if_needed(row) for row in zip(*lists, strict=True)]
        lists = [list(column) for column in zip(*rows, strict=True)]
    else:
        return lists
    check_lists(name, lists)
    return lists


def _flatten_if_needed(row: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    flat = all(t.layout == torch.strided and t.numel() == row[0].numel() and t.is_contiguous() for t in row)
    return tuple(tensor.detach().view(-1) for tensor in row) if flat else row


def _norm_results(norms: Tensor, per_tensor: bool | None) -> tuple[Tensor, Tensor]:
    return kernels.total_norm(norms).float().reshape(1), (norms if per_tensor else norms[:0]).float()


def multi_tensor_scale(chunk_size: int, flag: Tensor, lists: Lists, scale: Scalar) -> None:
    src, dst = checked_lists("multi_tensor_scale", flag, lists, 2)
    kernels.scale(src, dst, scale, flag)


def multi_tensor_axpby(
    chunk_size: int, flag: Tensor, lists: Lists, a: Scalar, b: Scalar, arg_to_check: int
) -> None:
    x, y, out = checked_lists("multi_tensor_axpby", flag, lists, 3)
    kernels.axpby(a, x, b, y, out, flag, arg_to_check)


def multi_tensor_l2norm(
    chunk_size: int, flag: Tensor, lists: Lists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    return multi_tensor_unscale_l2norm(chunk_size, flag, lists, 1.0, per_tensor)


def multi_tensor_unscale_l2norm(
    chunk_size: int, flag: Tensor, lists: Lists, inv_scale: Scalar, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    [x] = checked_lists("multi_tensor_l2norm", flag, lists, 1)
    return _norm_results(kernels.l2_norms(x, inv_scale, flag), per_tensor)


def multi_tensor_l2norm_mp(
    chunk_size: int, flag: Tensor, lists: Lists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    [x] = checked_lists("multi_tensor_l2norm_mp", flag, lists, 1)
    return _norm_results(kernels.l2_norms(x, flag=flag, skip=flag.clone()), per_tensor)


def multi_tensor_l2norm_scale(
    chunk_size: int, flag: Tensor, lists: Lists, scale: Scalar, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    src, dst = checked_lists("multi_tensor_l2norm_scale", flag, lists, 2)
    norms = kernels.l2_norms(src)
    kernels.scale(src, dst, scale, flag)
    return _norm_results(norms, per_tensor)


@torch.no_grad()
def update_scale_hysteresis(
    current_scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> Tensor:
    """A dynamic loss scale that backs off only after `hysteresis` overflows in a row. Works in place."""
    tensors = (current_scale, growth_tracker, hysteresis_tracker, found_inf)
    if any(tensor.numel() != 1 or tensor.device != current_scale.device for tensor in tensors):
        raise RuntimeError(
            "update_scale_hysteresis: each tensor must hold one value, and all be on one device."
        )
    scale, growth, patience, found = (tensor.reshape(()) for tensor in tensors)
    overflow = found > 0
    patience = torch.where(overflow, patience - 1, hysteresis)
    growth = torch.where(overflow, 0, growth + 1)
    grows, grown = ~overflow & (growth == growth_interval), scale * growth_factor
    scale = torch.where(overflow & (patience <= 0), scale * backoff_factor, scale)
    growth_tracker.copy_(torch.where(grows, 0, growth))
    hysteresis_tracker.copy_(patience)
    return current_scale.copy_(torch.where(grows & grown.isfinite(), grown, scale))
