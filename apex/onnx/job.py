"""What the caller's process asks of the worker, and how the worker refuses."""

import importlib.util
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apex.onnx.destination import Destination

Arrays = dict[str, Any]
Metric = Callable[[Arrays, Arrays, Arrays], float]

PASSED = "passed"
OLDEST_OPSETS = {"fp16": 9, "bf16": 13, "fp32": 9}  # in which Cast and MatMul take the type
PACKAGES = ("onnx", "onnx_ir", "onnxruntime", "tqdm")


def unverified(why: str) -> str:
    return f"unverified: {why}"


class VerificationError(RuntimeError):
    """The new ONNX file failed a check, so it was not written.

    `node` and `module` name where it first went wrong, and `output` the output that shows it.
    Each is None when the failure has no such place.
    """

    def __init__(
        self, message: str, *, node: str | None = None, module: str | None = None, output: str | None = None
    ) -> None:
        super().__init__(message)
        self.node = node
        self.module = module
        self.output = output


def require_packages(user: str, packages: Sequence[str] = PACKAGES) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f'{user} needs {", ".join(missing)}. In a clone of apex, run: pip install ".[onnx]"'
        )


@dataclass(frozen=True)
class Options:
    """The arguments that `convert` and `export_onnx` share."""

    precision: str
    io: str
    tolerance: float
    provider: str | None
    verify: bool

    def __post_init__(self) -> None:
        if self.io not in ("fp32", "fp16"):
            raise ValueError(f"io must be 'fp32' or 'fp16', not {self.io!r}.")
        if isinstance(self.tolerance, bool) or not isinstance(self.tolerance, numbers.Real):
            raise TypeError(f"tolerance must be a number such as 2e-2, not {self.tolerance!r}.")
        if not 0 < self.tolerance < math.inf:
            raise ValueError(f"tolerance must be positive and finite, such as 2e-2, not {self.tolerance!r}.")
        if not isinstance(self.provider, str | None):
            raise TypeError(f"provider must be a name such as 'webgpu' or 'cuda', not {self.provider!r}.")


Picks = dict[str, list[list[Any]]]  # by ranking node: its results in the fp32 graph, each time that it ran


@dataclass(frozen=True)
class Case:
    """One input, and the right outputs if the caller knows them. Both are by name."""

    label: str
    feeds: Arrays
    expected: Arrays | None = None
    picks: Picks | None = None


# For a seed, an input that is in no sample, and the status of the check that it serves.
Unseen = Callable[[int], tuple[Case | None, str]]


@dataclass(frozen=True)
class Origin:
    """What only the exporter of a PyTorch model knows about the source."""

    modules: Mapping[str, str]  # by node name
    weights: frozenset[str]  # the initializers that are in the model's state_dict
    external_data: bool
    initializers_as_inputs: bool


@dataclass(frozen=True)
class Job:
    source: Path
    destination: Destination
    scratch: Path
    options: Options
    samples: Sequence[Case | Path]
    keep_fp32: Sequence[str]  # node names and patterns
    origin: Origin | None = None

    @property
    def staged(self) -> Path:
        """The worker writes this, and the caller moves it."""
        return self.scratch / "new" / self.destination.path.name


@dataclass(frozen=True)
class Callbacks:
    """What stays in the caller's process."""

    announce: Callable[[str], object]
    metric: Metric | None
    unseen: Unseen | None
