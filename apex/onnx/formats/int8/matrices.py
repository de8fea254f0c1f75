"""Matrix products in int8.

Their input is shifted and scaled by channel (SmoothQuant, Xiao et al. 2023), and rotated in blocks by a
Hadamard matrix, which spreads the outliers that are left. The weights take the inverse. Each row of the input
then gets a scale of its own as the file runs, so that no token spoils another, in its sequence or its batch.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from apex.onnx.formats.int8 import rounding
from apex.onnx.formats.int8.layers import Layer, sole_reader
from apex.onnx.graph import FLOAT, Builder, op_of

_ROTATED = 32  # channels in a block
_UNSEEN = 0.05  # of the usual variance, for a channel that the samples leave quiet
_BALANCE = 0.2  # a little below the 1/4 of theory, which trusts the samples too far
_FEW = 32  # rows, which tell little of any channel
_FAINT = 0.15  # of a row's energy. A smaller shift is not worth the time that it takes.
_PACKED_BLOCKS = (32, 128)  # the least and the most inputs that MatMulNBits takes together
_MIDDLE = 128  # the unsigned code of zero
_COLUMNS = 4096  # that are held in floats at one time


@dataclass(eq=False, frozen=True)
class Mixing:
    """What is done to an input before it is rounded. The layers that read one input share it."""

    shift: np.ndarray
    gain: np.ndarray

    @property
    def block(self) -> int:
        return math.gcd(len(self.gain), _ROTATED)

    def rotated(self, rows: np.ndarray) -> np.ndarray:
        """Its own inverse, but for a factor of `block`."""
        return (rows.reshape(-1, self.block) @ _hadamard(self.block).astype(np.float32)).reshape(rows.shape)


@dataclass(eq=False, frozen=True)
class Matrix:
    mixing: Mixing
    codes: np.ndarray  # inputs by outputs
    scales: np.ndarray  # by output
    at_shift: np.ndarray  # what the exact weight gives for the shift
    is_turned: bool

    @property
    def packed_block(self) -> int:
        """The inputs are padded to a multiple of it."""
        least, most = _PACKED_BLOCKS
        return max(math.gcd(len(self.codes), most), least)


@functools.cache
def _hadamard(size: int) -> np.ndarray:
    doubling = np.array([[1, 1], [1, -1]], np.int8)
    return np.kron(doubling, _hadamard(size // 2)) if size > 1 else doubling[:1, :1]


def fit(layers: Sequence[Layer], rows: np.ndarray, *, for_integers: bool) -> list[Matrix]:
    """For layers with different weights, and the rows that any of them reads."""
    # A few tokens are a hundred times as loud as the rest, and must not speak for them.
    middle = np.median(rows[:: len(rows) // 256 + 1], axis=0)
    lengths = _squares(rows - middle) ** 0.5
    usual = np.median(lengths) or 1.0
    counts = (usual / np.maximum(lengths, usual)).astype(np.float32)[:, None]
    shift = ((counts**2).T @ rows / (counts**2).sum())[0]
    if np.square(shift, dtype=np.float64).sum() < _FAINT * usual**2:
        shift = np.zeros_like(shift)
    rows = (rows - shift) * counts
    mixing = Mixing(shift, _gain(rows, layers))
    feedback = rounding.feedback(mixing.rotated(rows * mixing.gain)[None])
    return [_fitted(layer, mixing, feedback, for_integers) for layer in layers]


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)


def _gain(rows: np.ndarray, layers: Sequence[Layer]) -> np.ndarray:
    """Rounding errs by the length of the input times that of the weights, which is least with this gain."""

    def relative(squares: np.ndarray) -> np.ndarray:
        return squares / (np.median(squares) or squares.mean() or 1) + _UNSEEN + _FEW / len(rows)

    of_weights = np.sum([_squares(layer.matrix()) for layer in layers], 0)
    # Without the signs, the rotation would gather all that the channels share in one of them.
    signs = np.random.default_rng(0).choice([-1, 1], len(of_weights))
    return (signs * (relative(of_weights) / relative(_squares(rows.T))) ** _BALANCE).astype(np.float32)


def _fitted(layer: Layer, mixing: Mixing, feedback: rounding.Feedback, for_integers: bool) -> Matrix:
    matrix, parts = layer.matrix(), []
    for first in range(0, matrix.shape[1], _COLUMNS):
        columns = np.ascontiguousarray(matrix[:, first : first + _COLUMNS].T) / (mixing.gain * mixing.block)
        mixed = np.ascontiguousarray(mixing.rotated(columns).T)
        parts.append(rounding.rounded(mixed[None], feedback, for_integers=for_integers))
    codes, scales = (np.concatenate(side, -1)[0] for side in zip(*parts, strict=True))
    return Matrix(mixing, codes, scales, mixing.shift @ matrix, layer.is_turned)


class MatrixWriter:
    """Writes into one model. All that several layers share is written once."""

    def __init__(self, build: Builder, is_packed: bool) -> None:
        self._build, self._is_packed = build, is_packed
        self._mixed: dict[tuple[ir.Value, object], ir.Value] = {}
        self._rounded: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
        self._stored: dict[Matrix, tuple[ir.Value, ir.Value]] = {}
        self._mixings: dict[Mixing, tuple[ir.Value, ir.Value]] = {}
        self._owed: dict[ir.Node, list[ir.Value]] = {}  # by residual sum, the negated biases of its terms

    def store(self, matrix: Matrix, name: str) -> None:
        codes = matrix.codes
        if self._is_packed:
            padded = np.pad(codes.T, [(0, 0), (0, -len(codes) % matrix.packed_block)])
            codes = (padded.view(np.uint8) ^ _MIDDLE).reshape(len(padded), -1, matrix.packed_block)
        constant = self._build.constant
        self._stored[matrix] = constant(codes, f"{name}_int8"), constant(matrix.scales, "scale")
        if (mixing := matrix.mixing) not in self._mixings:
            self._mixings[mixing] = constant(mixing.shift, "shift"), constant(mixing.gain, "gain")

    def product(
        self, layer: Layer, data: ir.Value, matrix: Matrix, result: ir.Value, *, in_integers: bool
    ) -> None:
        build, mixed = self._build, self._mix(data, matrix.mixing)
        if in_integers:
            product = self._in_integers(*self._round(mixed, layer.reads_raw_input), matrix)
        else:
            product = self._packed(mixed, matrix) if self._is_packed else self._in_floats(mixed, matrix)
        if layer.gain[0] != 1:
            product = build("Mul", product, build.setting(layer.gain[0], np.float32))
        if not (bias := layer.offset + layer.gain * matrix.at_shift).any():
            build.replace(result, product)
            return
        # For a Sub. onnxruntime would fuse an Add into the product, and add it before the rows' scales.
        negated = build.constant(-bias.astype(np.float32), "bias")
        if (reader := sole_reader(result)) and op_of(reader) == "Add" and len(result.uses()) == 1:
            self._owed.setdefault(reader, []).append(negated)
            result.replace_all_uses_with(product)
            build.retire(result)
        else:
            build.replace(result, build("Sub", product, negated))

    def pass_on(self, node: ir.Node) -> None:
        """A bias comes after a residual sum, which keeps onnxruntime from fusing that with the next norm.
        Its SkipLayerNormalization is several times slower on a CPU than the two apart."""
        if owed := self._owed.pop(node, None):
            self._build.name(total := self._build("Add", *node.inputs))
            self._build.replace(
                node.outputs[0], functools.reduce(functools.partial(self._build, "Sub"), owed, total)
            )

    def _in_integers(self, rounded: ir.Value, peaks: ir.Value, matrix: Matrix) -> ir.Value:
        """The CPU provider runs all this as one MatMulIntegerToFloat."""
        build, (codes, scales) = self._build, self._stored[matrix]
        build.name(sums := build("MatMulInteger", rounded, codes, build.setting(_MIDDLE, np.uint8)))
        scales = build("Mul", peaks, build("Mul", scales, build.setting(1 / rounding.LARGEST, np.float32)))
        return build("Mul", build("Cast", sums, to=FLOAT), scales)

    def _in_floats(self, mixed: ir.Value, matrix: Matrix) -> ir.Value:
        """The runtime widens the weight once, as it loads the file."""
        build, (codes, scales) = self._build, self._stored[matrix]
        build.name(product := build("MatMul", mixed, build("Mul", build("Cast", codes, to=FLOAT), scales)))
        return product

    def _packed(self, mixed: ir.Value, matrix: Matrix) -> ir.Value:
        """Float arithmetic that keeps the weight in 8 bits in a GPU's memory."""
        build, (codes, scales), (inputs, outputs) = self._build, self._stored[matrix], matrix.codes.shape
        repeats = build.setting([1, -(-inputs // matrix.packed_block)])
        by_block = build("Tile", build("Unsqueeze", scales, axes=[1]), repeats)
        layout = {"K": inputs, "N": outputs, "bits": 8, "block_size": matrix.packed_block}
        build.name(product := build("com.microsoft::MatMulNBits", mixed, codes, by_block, **layout))
        return product

    def columns(self, matrix: Matrix, indices: ir.Value | None) -> ir.Value:
        """The weight again, for another reader: outputs by inputs, and with `indices` only those outputs."""
        build, (codes, scales), count = self._build, self._stored[matrix], len(matrix.codes)
        codes = codes if self._is_packed else build("Transpose", codes, perm=[1, 0])
        if self._is_packed:
            codes = build("Reshape", codes, build.setting([0, -1]))
        scales = build("Unsqueeze", scales, axes=[1])
        if indices is not None:
            codes, scales = build("Gather", codes, indices), build("Gather", scales, indices)
        values = build("Cast", codes, to=FLOAT)
        if self._is_packed:
            values = build("Sub", values, build.setting(_MIDDLE, np.float32))
            values = build("Slice", values, *(build.setting([n]) for n in (0, count, -1)))
        _, gain = self._mixings[matrix.mixing]
        return build("Mul", self._rotate(build("Mul", values, scales), matrix.mixing), gain)

    def _mix(self, data: ir.Value, mixing: Mixing) -> ir.Value:
        build, (shift, gain) = self._build, self._mixings[mixing]
        if (key := (data, build.place.graph)) not in self._mixed:
            shifted = build("Sub", data, shift) if mixing.shift.any() else data
            self._mixed[key] = self._rotate(build("Mul", shifted, gain), mixing)
        return self._mixed[key]

    def _rotate(self, rows: ir.Value, mixing: Mixing) -> ir.Value:
        build = self._build
        if mixing.block == 1:
            return rows
        rotation = build("Cast", build.setting(_hadamard(mixing.block), np.int8), to=FLOAT)
        shape = build("Shape", rows)
        if build.opset >= 14:
            blocks = build("Reshape", rows, build.setting([-1, mixing.block]))
            return build("Reshape", build("MatMul", blocks, rotation), shape, allowzero=1)
        # Here a size of zero means "as before", so an empty input needs its other axes left in place.
        leading = build("Slice", shape, build.setting([0]), build.setting([-1]))
        split = build.setting([len(mixing.gain) // mixing.block, mixing.block])
        blocks = build("Reshape", rows, build("Concat", leading, split, axis=0))
        return build("Reshape", build("MatMul", blocks, rotation), shape)

    def _round(self, rows: ir.Value, may_have_nan: bool) -> tuple[ir.Value, ir.Value]:
        """The codes, and each row's largest magnitude."""
        build = self._build
        if rows not in self._rounded:
            peaks = build("ReduceMax", build("Abs", rows), axes=[-1])
            peaks = build("Add", peaks, build.setting(rounding.TINY, np.float32))
            if may_have_nan:  # ReduceMax overlooks one among numbers, and the result would look right
                total = build("ReduceSum", rows, axes=[-1])
                peaks = build("Add", peaks, build("Sub", total, total))
            step, zero = build.setting(1 / rounding.LARGEST, np.float32), build.setting(_MIDDLE, np.uint8)
            self._rounded[rows] = build("QuantizeLinear", build("Div", rows, peaks), step, zero), peaks
        return self._rounded[rows]
