"""What the search needs to know of a number format."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import onnx_ir as ir

from apex.onnx.calibrate import Calibration
from apex.onnx.formats.reasons import Reason
from apex.onnx.measures import Measure
from apex.onnx.source import Source


class Unit(NamedTuple):
    """A node or a weight that can fall back by itself, from one form to the next."""

    fallback: str  # the form that it falls back to
    name: str
    worth: float  # what is lost then, in products, multiply-adds or elements
    seam: int = 0  # what it costs to part it from the unit before


Choice = frozenset[Unit]  # the units that have fallen back

STORED_IN_FP32 = "fp32 storage"  # the last fallback of every format


class Notes(NamedTuple):
    """What the report says of a choice, by the names of nodes and weights."""

    forms: Mapping[str, str]  # of the nodes that are not plain fp32
    reasons: Mapping[str, Reason]  # why a node does not have the format's best form
    fp32_weights: Mapping[str, str]


class Writer(Protocol):
    """Writes one model in one format."""

    # The fallbacks, mildest first, each with its units in the graph's order. A unit of a later one takes
    # effect whatever becomes of the earlier ones.
    @property
    def ladder(self) -> Sequence[Sequence[Unit]]: ...

    # The units ahead of neurons that fire rarely and hugely. Those magnify their errors.
    @property
    def before_spikes(self) -> Choice: ...

    def write(self, choice: Choice) -> ir.Model:
        """A new model. It may hold nodes that no output needs."""

    def notes(self, choice: Choice) -> Notes: ...

    def size(self, choice: Choice) -> float:
        """Of the weights, against fp32."""

    def with_small_weights(self, choice: Choice) -> Choice:
        """Also in fp32: those weights that cost next to nothing there."""


class Target(NamedTuple):
    provider: str  # its full name
    unsupported: Collection[str]  # the operators and nodes that it has failed to run in the format


@dataclass(frozen=True)
class Format:
    name: str
    oldest_opset: int
    writer: Callable[[Source, Calibration, Target], Writer]
    # A fitted format is checked on samples that took no part in the fit, on the provider itself, and needs no
    # headroom. Any other is emulated, unless a provider is named.
    is_fitted: bool = False
    measure: Measure | None = None  # for every float output, in place of one that suits it
    passes: Sequence[Callable[[ir.Model], None]] = ()  # to prepare the fp32 graph
    operators: Sequence[str] = ()  # that it brings into a graph, and can do without if a provider lacks them
