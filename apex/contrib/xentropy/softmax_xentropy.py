"""Cross-entropy that allocates nothing of the logits' size but their gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from apex._torch import modes
from apex._torch.tracers import in_functorch_transform, tensors_are_virtual
from apex._tracing import is_exporting
from apex.kernels import cross_entropy
from apex.kernels.autograd import TraceableFunction, has_memory
from apex.kernels.backends import are_plain
from apex.kernels.cross_entropy import Targets


class SoftmaxCrossEntropyLoss(TraceableFunction):
    @staticmethod
    def apply(
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        """One loss for each row of [rows, classes] logits, in float32 whatever `half_to_float` says.

        A row whose label is `padding_idx` has zero loss and gradient. By default that is class 0.
        """
        targets = Targets(labels, smoothing, padding_idx)
        if not isinstance(logits, Proxy) and not torch.jit.is_tracing():
            cross_entropy.check_operands(logits, targets)
        if are_plain((logits, labels)) and not tensors_are_virtual():
            with modes.without_function_modes():
                return _FusedCrossEntropy.apply(logits, *targets)
        if torch.compiler.is_dynamo_compiling() and not (is_exporting() or in_functorch_transform()):
            return _CompiledCrossEntropy.apply(logits, *targets)
        return cross_entropy.standard_losses(logits, targets)


class _FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, smoothing: float, padding_idx: int) -> Tensor:
        losses, statistics = cross_entropy.forward(logits, Targets(labels, smoothing, padding_idx))
        ctx.save_for_backward(logits, labels, statistics)
        ctx.options = smoothing, padding_idx
        return losses

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, statistics = ctx.saved_tensors
        targets = Targets(labels, *ctx.options)
        if torch.is_grad_enabled() or not has_memory(dlosses):
            dlogits = cross_entropy.gradient(dlosses, logits, targets, cross_entropy.statistics_of(logits))
        else:
            dlogits = cross_entropy.backward(dlosses, logits, targets, statistics)
        return dlogits, None, None, None


class _CompiledCrossEntropy(torch.autograd.Function):
    """Standard ops that a compiler can fuse. Autograd's own gradient would scatter into a float32 matrix."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, smoothing: float, padding_idx: int) -> Tensor:
        ctx.save_for_backward(logits, labels, statistics := cross_entropy.statistics_of(logits))
        ctx.options = smoothing, padding_idx
        return cross_entropy.losses_from(statistics, logits, Targets(labels, smoothing, padding_idx))

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, statistics = ctx.saved_tensors
        dlogits = cross_entropy.gradient(dlosses, logits, Targets(labels, *ctx.options), statistics)
        return dlogits.to(logits.dtype), None, None, None
