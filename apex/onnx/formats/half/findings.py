"""What the rules find, and the evidence that they go by."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import ml_dtypes
import onnx_ir as ir

from apex.onnx.bounds import Bounds
from apex.onnx.calibrate import Calibration
from apex.onnx.formats.reasons import Reason
from apex.onnx.graph import is_float32, name_of
from apex.onnx.source import Source

HEADROOM = 8  # between the largest value on the samples and overflow
# A constant this small that is no weight costs nothing to keep in the type of whichever node reads it.
LITERAL_SIZE = 256


@dataclass
class Findings:
    """Nodes and constants are given by name."""

    nodes: dict[str, Reason] = field(default_factory=dict)  # compute in fp32
    constants: dict[str, str] = field(default_factory=dict)  # stored in fp32, and why
    literals: set[str] = field(default_factory=set)  # stored in the type of each reader
    fills: set[str] = field(default_factory=set)  # constants and nodes whose mask value is raised to fit
    followers: set[str] = field(default_factory=set)  # make a mask or a scale, in the type of its readers
    bounded: set[str] = field(default_factory=set)  # these give moderate values whatever the input
    # These values stay fp32 even as inputs or outputs.
    unbounded: set[str] = field(default_factory=set)
    states: set[str] = field(default_factory=set)
    spikes: list[ir.Node] = field(default_factory=list)  # a rare input may all but overflow these

    def keep(self, nodes: Iterable[ir.Node], reason: Reason) -> None:
        """Each node keeps the most telling of its reasons."""
        for node in nodes:
            if any(map(is_float32, (*node.inputs, *node.outputs))):
                self.nodes[name_of(node)] = min(
                    self.nodes.get(name_of(node), reason), reason, key=lambda r: r.cause
                )


class Evidence:
    def __init__(self, source: Source, calibration: Calibration, dtype: ir.DataType) -> None:
        self.source, self.calibration, self.dtype = source, calibration, dtype
        self.graph, self.ranges = source.model.graph, calibration.ranges
        self.nodes = list(self.graph.all_nodes())
        self.peaks = dict(self.ranges.peaks)  # a mask whose fill is raised is taken out of these
        limits = ml_dtypes.finfo(dtype.numpy())
        self.largest, self.smallest, self.eps = (
            float(limits.max),
            float(limits.smallest_normal),
            float(limits.eps),
        )
        self.least = float(limits.smallest_subnormal)
        self.last_whole = 2 / self.eps  # the type holds every whole number up to this

    def peak(self, value: ir.Value) -> float:
        return self.peaks.get(name_of(value), 0.0)

    @functools.cached_property
    def bounds(self) -> Bounds:
        """Only without samples are they worth reading all the weights for."""
        return Bounds(self.graph, None if self.calibration.sample_count else self.calibration.fixed_length)
