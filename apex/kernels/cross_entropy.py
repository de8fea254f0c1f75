"""Label-smoothed cross-entropy of [rows, classes] logits, forward and backward, outside autograd.

The statistics are [2, rows]: each row's largest logit, then log(sum(exp(logits - largest))).
Their sum is the logsumexp, which by itself would lose the digits of large logits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from apex.kernels.backends import call, layer_ops

_BLOCK = {"cpu": 1 << 18}  # elements that the reference widens at a time; other devices take more


class Targets(NamedTuple):
    labels: Tensor
    smoothing: float
    padding_idx: int

    def of_rows(self, rows: slice) -> Targets:
        return self._replace(labels=self.labels[rows])


def check_operands(logits: Tensor, targets: Targets) -> None:
    labels = targets.labels
    if logits.dim() != 2 or not logits.shape[1] or labels.shape != logits.shape[:1]:
        raise RuntimeError(
            "The logits must have shape [rows, classes] and the labels [rows], "
            f"not {list(logits.shape)} and {list(labels.shape)}; flatten the leading dimensions."
        )
    if not logits.is_floating_point() or labels.dtype != torch.int64:
        raise RuntimeError(
            f"The logits must be floating and the labels int64, not {logits.dtype} and {labels.dtype}."
        )
    if labels.device != logits.device:
        raise RuntimeError(
            f"The logits are on {logits.device} but the labels on {labels.device}; use one device."
        )
    if not 0 <= targets.smoothing <= 1:
        raise RuntimeError(f"smoothing must be from 0 to 1, not {targets.smoothing}.")


def forward(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """The losses and the statistics. A label out of range raises on the CPU, and asserts on a GPU."""
    if logits.is_cpu:
        _check_labels(targets, logits.shape[1])
    if (ops := layer_ops(logits)) is not None:
        return call(ops.cross_entropy_forward, logits, *targets)
    dtype = _wide_dtype(logits)
    losses, statistics = (
        logits.new_empty(len(logits), dtype=dtype),
        logits.new_empty(2, len(logits), dtype=dtype),
    )
    for rows in _blocks(logits):
        statistics[:, rows] = statistics_of(logits[rows])
        losses[rows] = standard_losses(logits[rows], targets.of_rows(rows))
    return losses, statistics


def backward(dlosses: Tensor, logits: Tensor, targets: Targets, statistics: Tensor) -> Tensor:
    if (ops := layer_ops(logits, dlosses)) is not None:
        return call(ops.cross_entropy_backward, dlosses, logits, *targets, statistics)
    dlogits = logits.new_empty(logits.shape)
    for rows in _blocks(logits):
        dlogits[rows] = gradient(dlosses[rows], logits[rows], targets.of_rows(rows), statistics[:, rows])
    return dlogits


def _check_labels(targets: Targets, classes: int) -> None:
    labels = targets.labels
    if (stray := (labels.clamp(0, classes - 1) != labels) & (labels != targets.padding_idx)).any():
        raise IndexError(
            f"Label {int(labels[stray][0])} is out of bounds for {classes} classes. "
            f"To leave a row out, give it the label padding_idx, which is {targets.padding_idx}."
        )


def _wide_dtype(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _blocks(logits: Tensor) -> Iterator[slice]:
    step = max(_BLOCK.get(logits.device.type, 1 << 23) // logits.shape[1], 1)
    return (slice(start, start + step) for start in range(0, len(logits), step))


def statistics_of(logits: Tensor) -> Tensor:
    largest = logits.detach().amax(1, keepdim=True).to(_wide_dtype(logits))
    return torch.stack([largest[:, 0], (logits - largest).exp().sum(1).log()])


def standard_losses(logits: Tensor, targets: Targets) -> Tensor:
    """Spelled out: one ONNX exporter refuses F.cross_entropy's smoothing, and the other drops it silently."""
    labels = targets.labels.reshape(logits.size(0))  # a graph must not take too few, as `gather` would
    rows = logits.to(_wide_dtype(logits)).masked_fill((labels == targets.padding_idx).unsqueeze(1), 0)
    return _losses_of_scores(rows.log_softmax(1), targets._replace(labels=labels))


def losses_from(statistics: Tensor, logits: Tensor, targets: Targets) -> Tensor:
    largest, log_sum = statistics.unsqueeze(2)
    return _losses_of_scores(logits - largest - log_sum, targets)


def _losses_of_scores(scores: Tensor, targets: Targets) -> Tensor:
    labels, smoothing, padding_idx = targets
    padded = labels == padding_idx
    losses = (smoothing - 1) * scores.gather(1, labels.masked_fill(padded, 0).unsqueeze(1)).squeeze(1)
    return (losses - smoothing * scores.mean(1) if smoothing else losses).masked_fill(padded, 0)


def gradient(dlosses: Tensor, logits: Tensor, targets: Targets, statistics: Tensor) -> Tensor:
    """In the statistics' dtype, and in ops that autograd and vmap can follow."""
    (largest, log_sum), classes = statistics.unsqueeze(2), logits.shape[1]
    labels, smoothing = targets.labels.unsqueeze(1), targets.smoothing
    slopes = (logits - largest - log_sum).exp() - smoothing / classes
    slopes = slopes.where(labels != torch.arange(classes, device=labels.device), slopes - (1 - smoothing))
    return (slopes * dlosses.unsqueeze(1)).masked_fill(labels == targets.padding_idx, 0)
