"""What the layers read on the samples that the rounding is fitted to."""

import collections
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from apex.onnx.calibrate import Calibration
from apex.onnx.formats.int8.layers import Layer

_ELEMENTS = 6_000_000  # kept of each layer's input
_FEWEST_ROWS, _MOST_ROWS = 1024, 4096
_ROOM = 96_000_000  # elements that are kept of all inputs together, or as many as the weights have


class Observations:
    """Some rows of each layer's input, and the ends of each channel of the `maps`."""

    def __init__(
        self, model: ir.Model, calibration: Calibration, layers: Sequence[Layer], maps: Collection[ir.Value]
    ):
        self._layers, self._maps = {layer.node: layer for layer in layers}, maps
        self._rows: dict[object, list[np.ndarray]] = collections.defaultdict(list)
        self.ends: dict[ir.Value, np.ndarray] = {}  # the least and the largest value of each channel
        self.positions: collections.Counter[ir.Value] = collections.Counter()  # that the ends were taken over
        self._random = np.random.default_rng(0)
        widths = {_key(layer): math.prod(layer.shape) // len(layer.gain) * _groups(layer) for layer in layers}
        wanted = sum(width * _rows_wanted(width) for width in widths.values())
        room = max(_ROOM, sum(math.prod(layer.shape) for layer in layers))
        self._share = min(room / max(wanted, 1), 1) / len(calibration.fitting)  # of its rows, from one run
        run = calibration.emulator.runner(model, (), self._observe)
        for case in calibration.fitting:
            self._seen: set[object] = set()
            run(case.feeds)

    def has_rows(self, layer: Layer) -> bool:
        return _key(layer) in self._rows

    def take_rows(self, layers: Iterable[Layer]) -> np.ndarray:
        """Of all these layers together. They are given only once, to free their memory."""
        rows = np.concatenate(
            [part for key in dict.fromkeys(map(_key, layers)) for part in self._rows.pop(key)]
        )
        return rows[:: len(rows) // (2 * _MOST_ROWS) + 1]

    def _observe(self, node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        fed = ((v, x) for v, x in zip(node.inputs, inputs, strict=True) if v and not v.producer())
        for value, array in (*fed, *zip(node.outputs, results, strict=True)):
            if value in self._maps and array.ndim > 2 and array.size:
                self._note_ends(value, array)
        if (layer := self._layers.get(node)) and inputs[0].size:
            self._note_rows(layer, inputs[0])

    def _note_ends(self, value: ir.Value, array: np.ndarray) -> None:
        others = (0, *range(2, array.ndim))
        ends = np.concatenate([array.min(others, keepdims=True), array.max(others, keepdims=True)])
        self.positions[value] += array.size // array.shape[1]
        known = self.ends.get(value, ends)
        if known.shape == ends.shape:
            self.ends[value] = np.stack([np.minimum(known[0], ends[0]), np.maximum(known[1], ends[1])])

    def _note_rows(self, layer: Layer, data: np.ndarray) -> None:
        """In a loop, a layer runs many times for one sample."""
        key, is_in_subgraph = _key(layer), layer.node.graph is not layer.weight.graph
        if key in self._seen and not (is_in_subgraph and sum(map(len, self._rows.get(key, ()))) < _MOST_ROWS):
            return
        self._seen.add(key)
        rows = self._patches(layer, data) if layer.is_convolution else self._some(data)
        if len(rows := rows[np.isfinite(rows).all(1)]):
            self._rows[key].append(rows)

    def _places(self, available: int, width: int) -> np.ndarray:
        wanted = math.ceil(_rows_wanted(width) * self._share)
        return self._random.choice(available, min(wanted, available), replace=False)

    def _some(self, data: np.ndarray) -> np.ndarray:
        rows = data.reshape(-1, data.shape[-1])
        return rows[self._places(*rows.shape)]

    def _patches(self, layer: Layer, data: np.ndarray) -> np.ndarray:
        """Each row is by channel and then by tap."""
        get, kernel = layer.node.attributes.get_ints, np.array(layer.shape[2:])
        steps, strides = (get(name) or [1] * len(kernel) for name in ("dilations", "strides"))
        spans = (kernel - 1) * steps + 1
        is_same = layer.node.attributes.get_string("auto_pad", "").startswith("SAME")
        pads = np.reshape(get("pads") or np.stack([(spans - 1) // 2, spans // 2]) * is_same, (2, -1))
        padded = np.pad(data, [(0, 0), (0, 0), *pads.T])
        windows = np.lib.stride_tricks.sliding_window_view(padded, tuple(spans), tuple(range(2, data.ndim)))
        taken = tuple(slice(None, None, step) for step in (1, 1, *strides, *steps))
        windows = np.moveaxis(windows[taken], 1, len(kernel) + 1)
        grid = windows.shape[: len(kernel) + 1]
        places = self._places(int(np.prod(grid)), data.shape[1] * int(kernel.prod()))
        return windows[np.unravel_index(places, grid)].reshape(len(places), -1)


def _rows_wanted(width: int) -> int:
    fewest = min(_FEWEST_ROWS, 2 * _ELEMENTS // width + 1)
    return min(max(_ELEMENTS // width, fewest), _MOST_ROWS)


def _groups(layer: Layer) -> int:
    return layer.node.attributes.get_int("group", 1)


def _key(layer: Layer) -> object:
    return layer.node if layer.is_convolution else layer.data
