"""What the caller's process asks of the worker, and how the worker refuses."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apex.onnx.arrays import Arrays
from apex.onnx.destination import Destination

PASSED, UNVERIFIED = "passed", "unverified"
PACKAGES = ("onnx", "onnx_ir", "onnxruntime", "onnxscript", "tqdm")
EVERY_OUTPUT = ""  # in place of an output's name


def unverified(why: str) -> str:
    return f"{UNVERIFIED}: {why}"


class VerificationError(RuntimeError):
    """The new ONNX file failed a check, so it was not written.

    `node` and `module` name where it first went wrong, and `output` the output that shows it.
    Each is None when the failure has no such place. `report` is the Report of the file that was refused.
    """

    report: Any = None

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
            f'{user} needs {", ".join(missing)}. In a clone of apex, run: pip install ".[convert]"'
        )


@dataclass(frozen=True)
class Options:
    """The arguments that `convert` and `export_onnx` share, once they have been checked."""

    precision: str
    io: str
    metrics: Mapping[str, str]  # by output: the name of a measure, or of a function of the caller's
    tolerances: Mapping[str, float]  # by output
    provider: str | None
    provider_options: Mapping[str, str]
    verify: bool


Picks = dict[str, list[list[Any]]]  # by choosing node: its results in the fp32 graph, each time that it ran


@dataclass(frozen=True)
class Case:
    """One input, and the right outputs if the caller knows them. Both are by name."""

    label: str
    feeds: Arrays
    expected: Arrays | None = None
    picks: Picks | None = None
    is_real: bool = True


# For a seed, an input that is in no sample, and the status of the check that it serves.
Vary = Callable[[int], tuple[Case | None, str]]


@dataclass(frozen=True)
class Origin:
    """What only the exporter of a PyTorch model knows about the source."""

    name: str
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
    samples: Sequence[Case | Path]  # a path may be a folder or a glob
    keep_fp32: Sequence[str]  # node names and patterns
    origin: Origin | None = None

    @property
    def staged(self) -> Path:
        """The worker writes this, and the caller moves it."""
        return self.scratch / "new" / self.destination.path.name

    @property
    def source_name(self) -> str:
        return self.origin.name if self.origin else str(self.source)


@dataclass(frozen=True)
class Callbacks:
    """What stays in the caller's process."""

    announce: Callable[[str], object]
    # Calls the function in `Options.metrics` under that key, with the inputs, expected and actual outputs.
    metric: Callable[[str, Arrays, Arrays, Arrays], float]
    vary: Vary | None
