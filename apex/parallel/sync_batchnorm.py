"""Batch normalisation whose statistics cover all ranks, on any device."""

import copy
import functools
from typing import Any, Optional

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from apex._torch.modules import BatchNorm
from apex._tracing import is_tracing
from apex.parallel._flat import require_process_group
from apex.parallel._shared_statistics import Normalize, shared_statistics

__all__ = ["SyncBatchNorm", "convert_syncbn_model", "create_syncbn_process_group"]


class SyncBatchNorm(BatchNorm):
    """Trains as one batch norm would on the joined batch of `process_group`; the batches may differ in size.

    In eval mode, or without a process group, it is a plain batch norm. `channel_last` puts the channels in
    the last dimension. `forward` adds `z` to the result, and `fuse_relu` then applies a ReLU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group = process_group
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def forward(self, input: Tensor, z: Optional[Tensor] = None) -> Tensor:  # noqa: UP045
        if self.channel_last:
            input = input.movedim(input.dim() - 1, 1)  # the TorchScript exporter mistranslates -1
        if self.training:
            output = self._train(input)
        else:
            mean, var = self.running_mean, self.running_var
            output = F.batch_norm(input, mean, var, self.weight, self.bias, mean is None, 0.0, self.eps)
        if self.channel_last:
            output = output.movedim(1, output.dim() - 1)
        if z is not None:
            output = output + z
        return F.relu(output) if self.fuse_relu else output

    @torch.jit.unused
    def _train(self, input: Tensor) -> Tensor:
        if not _has_other_ranks(self.process_group):
            return super().forward(input)
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(self._train)(input)
        self._check_input_dim(input)
        is_tracked = self.track_running_stats and self.running_mean is not None
        mean, var = (self.running_mean, self.running_var) if is_tracked else (None, None)
        batches: Any = self.num_batches_tracked
        share = 1 / (batches + 1).double() if is_tracked and self.momentum is None else self.momentum
        output = _normalize(input, mean, var, self.weight, self.bias, share, self.eps, self.process_group)
        if is_tracked:
            batches += 1
        return output

    def _check_input_dim(self, input: Tensor) -> None:
        if isinstance(input, Tensor) and (input.dim() < 2 or input.shape[1] != self.num_features):
            raise ValueError(
                f"SyncBatchNorm needs {self.num_features} channels in "
                f"{'the last dimension' if self.channel_last else 'dimension 1'}, after the batch; the input "
                f"has {input.shape[1] if input.dim() > 1 else 'no such dimension'}."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNorm":
        memo[id(self.process_group)] = self.process_group  # a group cannot be copied
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(vars(self), memo))
        return clone


def _has_other_ranks(group: Any) -> bool:
    return dist.is_initialized() and dist.get_world_size(group) > 1


def _normalize(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    share: Any,
    eps: float,
    group: Any,
) -> Tensor:
    if is_tracing():
        raise RuntimeError(
            "SyncBatchNorm exchanges statistics with the other ranks in training mode, which a trace "
            "cannot record. Call model.eval() first."
        )
    mean, var, count = statistics = shared_statistics(input, group)
    tracked = [] if running_mean is None else [(running_mean, mean), (running_var, var * count / (count - 1))]
    for running, value in tracked:
        # As in torch's batch norm, no new version: an eval-mode pass may have saved these for backward.
        running.data.copy_(running.double() * (1 - share) + value * share)
    return Normalize.apply(input, weight, bias, statistics, eps, group)


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> Any:
    """Turn each batch norm inside `module` into a SyncBatchNorm, and return the root.

    A layer keeps its tensors, hooks and mode, so an optimizer made earlier goes on working.
    """
    if isinstance(module, BatchNorm):
        module = copy.copy(module)
    norms = {name: layer for name, layer in module.named_modules() if isinstance(layer, BatchNorm)}
    for name, layer in norms.items():
        if any(map(nn.parameter.is_lazy, (*layer.parameters(), *layer.buffers()))):
            raise RuntimeError(f"{name or 'The layer'} has no shape yet. Run the lazy model once first.")
    for layer in norms.values():
        layer.__class__ = _synchronised_class(layer)
        options = vars(layer)
        options.setdefault("fuse_relu", False)
        options.update(
            process_group=process_group, channel_last=channel_last or options.get("channel_last", False)
        )
    return module


def _synchronised_class(layer: nn.Module) -> type[nn.Module]:
    is_parametrized = nn.utils.parametrize.is_parametrized(layer)
    kind: Any = type(layer).__base__ if is_parametrized else type(layer)
    is_plain = kind.forward in (BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)
    if is_plain or not (issubclass(kind, SyncBatchNorm) or kind.__module__ == __name__):
        kind = SyncBatchNorm if is_plain else _with_own_forward(kind)
    # A parametrized layer has a class of its own, whose properties compute its weights.
    return type("ParametrizedSyncBatchNorm", (kind,), dict(vars(type(layer)))) if is_parametrized else kind


@functools.cache
def _with_own_forward(kind: Any) -> type[nn.Module]:
    """For a subclass that adds an activation, say. Its forward stays, and the norm in it is synchronised."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.training and _has_other_ranks(self.process_group)):
            return kind.forward(self, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(forward)(self, *args, **kwargs)
        with _Synchronising(self.process_group) as mode:
            output = kind.forward(self, *args, **kwargs)
        if not (mode.has_seen_a_norm or issubclass(kind, nn.SyncBatchNorm)):
            raise RuntimeError(
                f"{kind.__name__} computes its statistics by itself, so they cannot be synchronised. Have it "
                "call F.batch_norm or super().forward, or leave it out of convert_syncbn_model."
            )
        return output

    def reduce(self: Any, protocol: int) -> Any:
        return _new_with_own_forward, (kind,), self.__getstate__()

    methods = {"forward": functools.wraps(kind.forward)(forward), "__reduce_ex__": reduce}
    methods |= {"__deepcopy__": SyncBatchNorm.__deepcopy__, "__module__": __name__}
    return type(f"Sync{kind.__name__}", (kind,), methods)


def _new_with_own_forward(kind: Any) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_with_own_forward(kind))


class _Synchronising(TorchFunctionMode):
    def __init__(self, group: Any) -> None:
        self.group, self.has_seen_a_norm = group, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.batch_norm:
            return self._batch_norm(args[0], *args[3:5], *args[1:3], *args[5:8])
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self, input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
        training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
    ) -> Tensor:  # fmt: skip
        self.has_seen_a_norm = True
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
        return _normalize(input, running_mean, running_var, weight, bias, momentum, eps, self.group)


def create_syncbn_process_group(group_size: int) -> Any:
    """Split the ranks into consecutive groups, and return this rank's; None for 0. All ranks call it."""
    if group_size == 0:
        return None
    require_process_group("create_syncbn_process_group")
    world_size = dist.get_world_size()
    if group_size < 0 or world_size % group_size:
        raise AssertionError(f"group_size must be 0 or divide the world size {world_size}, not {group_size}.")
    return dist.new_subgroups(group_size)[0]
