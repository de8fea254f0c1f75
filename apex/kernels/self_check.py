"""Runs every kernel and its reference on the same awkward operands, and compares the results."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from apex import kernels
from apex.kernels import cross_entropy, norms, softmax, updates
from apex.kernels.backends import NATIVE_DTYPES, layer_ops, reference_only
from apex.kernels.updates import Averaging, Decay, Weights

# Around the vector widths and the chunk sizes, with an empty tensor among them.
SIZES = (1, 3, 0, 31, 64, 1027, 8192, 32768 + 4099)
MANY_SIZES = (*(index % 7 for index in range(200)), 9001)  # more tensors than one CUDA launch holds
# From several rows in a warp, through several warps for a row, to rows wider than a block.
NORM_SHAPES = ((1, 1), (37, 7), (9, 64), (11, 520), (77, 1023), (7, 4104), (3, 8207), (4, 16392), (2, 16391))
ROW_SHAPES = ((1, 1), (37, 23), (9, 72), (11, 1032), (5, 1023), (3, 8200), (3, 16391))


class Operands:
    """Makes the same tensors each time. Dtypes and misalignments rotate, so that rows mix them."""

    def __init__(self, device: torch.device, sizes: Sequence[int], misaligned: bool) -> None:
        self.device, self.sizes, self.misaligned = device, sizes, misaligned
        self.made: list[Tensor] = []
        self._random = torch.Generator("cpu").manual_seed(0)
        self._takes_edits = sizes is MANY_SIZES

    def tensor(
        self, shape: Sequence[int], dtype: torch.dtype, offset: int = 0, positive: bool = False
    ) -> Tensor:
        values = torch.randn(
            offset + torch.Size(shape).numel(), generator=self._random, dtype=torch.float32, device="cpu"
        )
        self.made.append(
            (values.abs() + 0.5 if positive else values).to(self.device, dtype)[offset:].view(shape)
        )
        return self.made[-1]

    def tensors(self, dtypes: Sequence[torch.dtype] = NATIVE_DTYPES, positive: bool = False) -> list[Tensor]:
        turn = len(self.made) // len(self.sizes)
        return [
            self.tensor([size], dtypes[index % len(dtypes)], index % 4 * self.misaligned, positive)
            for index, size in enumerate(self.sizes, start=turn)
        ]

    def state(self, positive: bool = False) -> list[Tensor]:
        return self.tensors([torch.float32], positive)

    def weights(self, skip: int = 0) -> Weights:
        grads = self.tensors()
        weights = self.state()
        # The copies usually have the gradients' dtypes, and some kernels have a path for that.
        copies = self.tensors() if self.misaligned else [self.tensor(g.shape, g.dtype) for g in grads]
        for weight, copy in zip(weights, copies, strict=True):
            copy[len(copy) // 3 :: 2] = weight[len(copy) // 3 :: 2]  # the other elements count as edited
        self._takes_edits ^= True
        return Weights(grads, weights, copies, self.scalar(0.25), self.scalar(skip), self._takes_edits)

    def scalar(self, value: float, dtype: torch.dtype = torch.float32) -> Tensor:
        self.made.append(torch.tensor([value], dtype=dtype, device=self.device))
        return self.made[-1]

    def flag(self) -> Tensor:
        return self.scalar(0, torch.int32)


Case = Callable[[Operands], Sequence[Tensor | None] | None]

_AVERAGING = Averaging((0.9, 0.99), 1e-6, 3)
_DECAY = Decay(0.01, 0.02)


def _overflow(make: Operands) -> None:
    for position, value in ((0, torch.inf), (4099, torch.nan), (-1, -torch.inf)):
        x = make.tensors()
        x[-1][position] = value
        kernels.check_finite(x, make.flag())
        kernels.scale(x, make.tensors(), 0.5, make.flag())
    kernels.check_finite(make.tensors(), make.flag())
    for check in (0, 1):
        kernels.axpby(1.0, x, 1.0, make.tensors(), make.tensors(), make.flag(), check)


def _axpby(make: Operands) -> None:
    x = make.tensors()
    kernels.axpby(0.5, x, -3.0, make.tensors(), x, make.flag())


def _edits(make: Operands) -> None:
    weights = make.weights()
    copies = weights.copies or ()
    seen = [make.tensor(c.shape, c.dtype).copy_(p) for c, p in zip(copies, weights.params, strict=True)]
    kernels.take_edits(copies, weights.params)
    kernels.show_edits(copies, make.state(), seen)


def _adam(make: Operands) -> None:
    for skip in (0, 0, 1):
        updates.adam(
            make.weights(skip), make.state(), make.state(True), 0.1, _AVERAGING, _DECAY, unscale_grads=True
        )


def _sgd(make: Operands) -> None:
    for momentum, nesterov, first in ((0, False, False), (0.9, False, True), (0.9, True, False)):
        updates.sgd(
            make.weights(),
            make.tensors(),
            0.1,
            _DECAY,
            momentum=momentum,
            dampening=0.1,
            nesterov=nesterov,
            first_run=first,
        )


def _novograd(make: Operands) -> list[Tensor]:
    return [
        updates.novograd(
            make.weights(),
            make.state(),
            None,
            0.1,
            _AVERAGING,
            weight_decay=0.1,
            reg_inside_moment=inside,
            norm_type=2,
        )
        for inside in (False, True)
    ]


LIST_CASES: dict[str, Case] = {
    "scale": lambda make: kernels.scale(make.tensors(), make.tensors(), 1 / 3, make.flag()),
    "axpby": _axpby,
    "overflow check": _overflow,
    "L2 norm": lambda make: [kernels.l2_norms(make.tensors(), 0.5, make.flag())],
    "max norm": lambda make: [kernels.max_norms(make.tensors(), 0.5)],
    "weight edits": _edits,
    "Adam": _adam,
    "SGD": _sgd,
    "LAMB": lambda make: updates.lamb(
        make.weights(), make.state(), make.state(True), 0.1, _AVERAGING, _DECAY
    ),
    "NovoGrad": _novograd,
    "Adagrad": lambda make: updates.adagrad(make.weights(), make.state(True), 0.1, 1e-6, _DECAY),
}


def _norm(
    make: Operands, shape: tuple[int, int], centered: bool, dtype: torch.dtype, variant: int
) -> list[Tensor | None]:
    variant += centered
    other = NATIVE_DTYPES[variant % 3]
    out_dtype = other if variant % 4 == 3 else dtype
    offset, affine, from_output = int(make.misaligned), variant % 5 != 4, variant % 4 == 1
    weight = make.tensor(shape[1:], other, offset, positive=True) if affine else None
    bias = make.tensor(shape[1:], other) if affine and centered else None
    norm = norms.Norm(shape[1:], centered, 0.01, out_dtype)
    x, dy = make.tensor(shape, dtype, offset), make.tensor(shape, out_dtype)
    ops = layer_ops(x)
    y, statistics = norms.forward(ops, x, weight, bias, norm)
    # Backward takes `x` for the output too, so that it does not inherit the forward's rounding.
    return [
        y,
        statistics,
        *norms.backward(ops, dy, x, statistics, weight, bias, norm._replace(dtype=dtype), from_output),
    ]


def _softmax(
    make: Operands, shape: tuple[int, int], dtype: torch.dtype, variant: int, kind: str
) -> list[Tensor]:
    rows, keys = shape
    causal, offset = kind == "causal", int(make.misaligned)
    size = (2, keys, keys) if causal else (2, 1 + variant % 2, rows // 4 + 1, keys)
    x, dy = make.tensor(size, dtype, offset), make.tensor(size, dtype)
    mask = None
    if kind == "masked":
        mask = make.tensor((1 + variant // 2 % 2, 1, *size[2:]), torch.float32) > 0.5
        mask[-1, :, 1:2] = True
    x[..., 1::5] = -torch.inf
    # Any values do for the output, and these do not inherit the forward's rounding.
    y = make.tensor(size, dtype, positive=True).div_(keys)
    return [softmax.forward(x, 0.7, mask, causal).mul_(keys**0.5), softmax.backward(dy, y, keys, causal)]


def _loss(make: Operands, shape: tuple[int, int], dtype: torch.dtype, variant: int) -> list[Tensor]:
    rows, classes = shape
    logits = make.tensor((rows, classes + variant % 3), dtype, int(make.misaligned))[:, :classes]
    labels = (torch.arange(rows, device=make.device) * 1021 - 1) % classes
    labels[1::4] = -100
    targets = cross_entropy.Targets(labels, variant % 2 / 10, -100)
    losses, statistics = cross_entropy.forward(logits, targets)
    dlosses = make.tensor([rows], torch.float32, positive=True)
    return [losses, cross_entropy.backward(dlosses, logits, targets, statistics)]


def compare(case: Case, device: torch.device, sizes: Sequence[int] = (), misaligned: bool = False) -> None:
    """Raise AssertionError unless the kernels leave every operand and result as the references do."""
    actual, expected = Operands(device, sizes, misaligned), Operands(device, sizes, misaligned)
    results = case(actual) or ()
    with reference_only():
        expected_results = case(expected) or ()
    for ours, theirs in zip([*actual.made, *results], [*expected.made, *expected_results], strict=True):
        if ours is None or theirs is None or not theirs.is_floating_point():
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        elif not torch.equal(ours, theirs):
            # Sums in another order differ by a few float32 steps, and may then round to a neighbouring value.
            rtol, atol = max(torch.finfo(theirs.dtype).eps, 1e-5), 2e-5
            if not torch.allclose(
                ours, theirs, rtol, atol, equal_nan=True
            ):  # the quick test; the next one explains
                torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)


def checks(device: torch.device) -> Iterator[tuple[str, Callable[[], None]]]:
    """The name of each kernel, and a function that raises AssertionError if it is wrong on `device`."""

    def check_lists(case: Case) -> None:
        for sizes, misaligned in ((SIZES, False), (SIZES, True), (MANY_SIZES, True)):
            compare(case, device, sizes, misaligned)

    def check_layer(layer: Callable[..., Any], shapes: Sequence[tuple[int, int]], **options: Any) -> None:
        for variant, (dtype, shape) in enumerate(itertools.product(NATIVE_DTYPES, shapes)):
            case = functools.partial(layer, shape=shape, dtype=dtype, variant=variant, **options)
            compare(case, device, misaligned=variant % 7 == 6)

    for name, case in LIST_CASES.items():
        yield name, functools.partial(check_lists, case)
    yield "LayerNorm", functools.partial(check_layer, _norm, NORM_SHAPES, centered=True)
    yield "RMSNorm", functools.partial(check_layer, _norm, NORM_SHAPES, centered=False)
    yield "softmax", functools.partial(check_layer, _softmax, ROW_SHAPES, kind="plain")
    yield "masked softmax", functools.partial(check_layer, _softmax, ROW_SHAPES, kind="masked")
    yield "causal softmax", functools.partial(check_layer, _softmax, ROW_SHAPES[:3], kind="causal")
    yield "cross-entropy", functools.partial(check_layer, _loss, ROW_SHAPES)
