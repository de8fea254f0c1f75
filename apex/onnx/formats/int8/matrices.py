"""Matrix products in int8.

Their input is shifted and scaled by channel (SmoothQuant, Xiao et al. 2023), and rotated in blocks by a Hadamard
matrix, which spreads the outliers that are left. The weights take the inverse. Each row of the input then gets
a scale of its own as the file runs, so that no token spoils another, and no sequence another in its batch.
"""

import enum
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from apex.onnx.formats.int8 import rounding
from apex.onnx.formats.int8.layers import Layer
from apex.onnx.graph import FLOAT, Builder

_ROTATED = 32  # channels in a block
_UNSEEN = 0.05  # of the usual variance, for a channel that the samples leave quiet
_BALANCE = 0.2  # a little below the 1/4 of theory, which trusts the samples too far
_FEW = 32  # rows, which tell little of any channel
_PACKED_BLOCK = 128
_COLUMNS = 4096


class Arithmetic(enum.Enum):
    INTEGER = enum.auto()  # the CPU provider runs it as MatMulIntegerToFloat
    FLOAT = enum.auto()  # the runtime widens the weight as it loads the file
    PACKED = enum.auto()  # MatMulNBits, which keeps 8 bits in a GPU's memory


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


@functools.cache
def _hadamard(size: int) -> np.ndarray:
    return functools.reduce(np.kron, [[[1, 1], [1, -1]]] * (size.bit_length() - 1), np.ones((1, 1))).astype(np.int8)


def fit(layers: Sequence[Layer], rows: np.ndarray, *, for_integers: bool) -> list[Matrix]:
    """For layers with different weights, and the rows that any of them reads."""
    # A few tokens are a hundred times as loud as the rest, and must not speak for them.
    lengths = np.linalg.norm(rows - np.median(rows[:: len(rows) // 256 + 1], axis=0), axis=1)
    usual = np.median(lengths) or 1.0
    weights = (usual / np.maximum(lengths, usual)).astype(np.float32)[:, None]
    shift = ((weights**2).T @ rows / (weights**2).sum())[0]
    rows = (rows - shift) * weights
    # Rounding errs by the length of the input times that of the weights, which is least with this gain.
    sides = (np.square(rows).mean(0), sum(np.einsum("ij,ij->i", *[layer.matrix()] * 2) for layer in layers))
    inputs, outputs = (side.astype(np.float64) / (np.median(side) or side.mean() or 1) + _UNSEEN + _FEW / len(rows) for side in sides)
    signs = np.random.default_rng(0).choice([-1, 1], len(shift))
    mixing = Mixing(shift, (signs * (outputs / inputs) ** _BALANCE).astype(np.float32))
    passing = rounding.feedback(mixing.rotated(rows * mixing.gain)[None])
    return [_fitted(layer, mixing, passing, for_integers) for layer in layers]


def _fitted(layer: Layer, mixing: Mixing, passing: list[np.ndarray], for_integers: bool) -> Matrix:
    matrix, parts = layer.matrix(), []
    for first in range(0, matrix.shape[1], _COLUMNS):
        columns = np.ascontiguousarray(matrix[:, first : first + _COLUMNS].T) / (mixing.gain * mixing.block)
        parts.append(rounding.rounded(mixing.rotated(columns).T[None], passing, for_integers=for_integers))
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

    def store(self, matrix: Matrix, name: str) -> None:
        codes = matrix.codes
        if self._is_packed:
            padded = np.pad(codes.T, [(0, 0), (0, -len(codes) % _PACKED_BLOCK)])
            codes = (padded.view(np.uint8) ^ 0x80).reshape(len(padded), -1, _PACKED_BLOCK)
        constant = self._build.constant
        self._stored[matrix] = constant(codes, f"{name}_int8"), constant(matrix.scales, "scale")
        if (mixing := matrix.mixing) not in self._mixings:
            self._mixings[mixing] = constant(mixing.shift, "shift"), constant(mixing.gain, "gain")

    def product(self, layer: Layer, data: ir.Value, matrix: Matrix, arithmetic: Arithmetic) -> ir.Value:
        build, (codes, scales) = self._build, self._stored[matrix]
        mixed = self._mix(data, matrix.mixing)
        if arithmetic is Arithmetic.INTEGER:
            rounded, row_scales = self._round(mixed)
            sums = build("MatMulInteger", rounded, codes, build.setting(128, np.uint8))
            build.name(sums)
            result = build("Mul", build("Cast", sums, to=FLOAT), build("Mul", row_scales, scales))
        elif arithmetic is Arithmetic.PACKED:
            inputs, outputs = matrix.codes.shape
            repeats = build.setting([1, -(-inputs // _PACKED_BLOCK)])
            by_block = build("Tile", build("Unsqueeze", scales, axes=[1]), repeats)
            result = build("com.microsoft::MatMulNBits", mixed, codes, by_block, K=inputs, N=outputs, bits=8, block_size=_PACKED_BLOCK)
            build.name(result)
        else:
            result = build("MatMul", mixed, build("Mul", build("Cast", codes, to=FLOAT), scales))
            build.name(result)
        if layer.gain[0] != 1:
            result = build("Mul", result, build.setting(layer.gain[0], np.float32))
        # Not an Add: onnxruntime would fuse that into the product, and then add it before the rows' scales.
        bias = layer.offset + layer.gain * matrix.at_shift
        return build("Sub", result, build.constant(-bias.astype(np.float32), "bias"))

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
            values = build("Sub", values, build.setting(128, np.float32))
            values = build("Slice", values, *(build.setting([n]) for n in (0, count, -1)))
        return build("Mul", self._rotate(build("Mul", values, scales), matrix.mixing), self._mixings[matrix.mixing][1])

    def _mix(self, data: ir.Value, mixing: Mixing) -> ir.Value:
        build, (shift, gain) = self._build, self._mixings[mixing]
        if (key := (data, build.place.graph)) not in self._mixed:
            self._mixed[key] = self._rotate(build("Mul", build("Sub", data, shift), gain), mixing)
        return self._mixed[key]

    def _rotate(self, rows: ir.Value, mixing: Mixing) -> ir.Value:
        build = self._build
        if mixing.block == 1:
            return rows
        rotation = build("Cast", build.setting(_hadamard(mixing.block), np.int8), to=FLOAT)
        blocks = build("MatMul", build("Reshape", rows, build.setting([-1, mixing.block])), rotation)
        return build("Reshape", blocks, build("Shape", rows), **({"allowzero": 1} if build.opset >= 14 else {}))

    def _round(self, rows: ir.Value) -> tuple[ir.Value, ir.Value]:
        build = self._build
        if rows not in self._rounded:
            peaks = build("ReduceMax", build("Abs", rows), axes=[-1])
            scales = build("Mul", build("Max", peaks, build.setting(1e-30, np.float32)), build.setting(1 / 127, np.float32))
            one, middle = build.setting(1, np.float32), build.setting(128, np.uint8)
            self._rounded[rows] = build("QuantizeLinear", build("Div", rows, scales), one, middle), scales
        return self._rounded[rows]
