"""Batch normalisation whose statistics cover all ranks, on any device."""

import copy
import warnings
from typing import Any, Optional

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from apex._torch_private import BatchNorm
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
        if not dist.is_initialized() or dist.get_world_size(self.process_group) == 1:
            return super().forward(input)
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(self._train)(input)
        if is_tracing():
            raise RuntimeError(
                "SyncBatchNorm exchanges statistics with the other ranks in training mode, which a trace "
                "cannot record. Call model.eval() first."
            )
        self._check_input_dim(input)
        statistics = shared_statistics(input, self.process_group)
        if self.track_running_stats and self.running_mean is not None:
            self._track(*statistics)
        return Normalize.apply(input, self.weight, self.bias, statistics, self.eps, self.process_group)

    def _track(self, mean: Tensor, var: Tensor, count: Tensor) -> None:
        buffers: Any = self.running_mean, self.running_var, self.num_batches_tracked
        running_mean, running_var, batches = buffers
        batches += 1
        share = 1 / batches.double() if self.momentum is None else self.momentum
        for running, value in (running_mean, mean), (running_var, var * count / (count - 1)):
            # As in torch's batch norm, no new version: an eval-mode pass may have saved these for backward.
            running.data.copy_(running.double() * (1 - share) + value * share)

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
    plain = (BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)
    if custom := {type(layer).__name__ for layer in norms.values() if type(layer).forward not in plain}:
        warnings.warn(
            f"Left unsynchronised, because SyncBatchNorm would drop what their own forward does: "
            f"{', '.join(sorted(custom))}. Use their library's converter, or derive them from SyncBatchNorm.",
            stacklevel=2,
        )
    for layer in norms.values():
        if type(layer).forward in plain:
            layer.__class__ = _synchronised_class(layer)
            options = vars(layer)
            options.setdefault("fuse_relu", False)
            options.update(
                process_group=process_group, channel_last=channel_last or options.get("channel_last", False)
            )
    return module


def _synchronised_class(layer: nn.Module) -> type[SyncBatchNorm]:
    if not nn.utils.parametrize.is_parametrized(layer):
        return SyncBatchNorm
    # Such a layer has a class of its own, whose properties compute its weights.
    return type("ParametrizedSyncBatchNorm", (SyncBatchNorm,), dict(vars(type(layer))))


def create_syncbn_process_group(group_size: int) -> Any:
    """Split the ranks into consecutive groups, and return this rank's; None for 0. All ranks call it."""
    if group_size == 0:
        return None
    require_process_group("create_syncbn_process_group")
    world_size = dist.get_world_size()
    if group_size < 0 or world_size % group_size:
        raise AssertionError(f"group_size must be 0 or divide the world size {world_size}, not {group_size}.")
    return dist.new_subgroups(group_size)[0]
