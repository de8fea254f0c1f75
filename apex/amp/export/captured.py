"""The record of a tensor that was detached into a constant: its name, the cause and the lasting fix."""

from __future__ import annotations

import dataclasses
import math
import re
import sysconfig
from collections.abc import Sequence
from types import FrameType

import torch
from torch import Tensor, nn

from apex.amp.export import reach
from apex.amp.export.reach import Step

_LINKS_PER_TRACE = 200_000
_MOST_LINES = 12
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CAUSES = {
    "function": (
        "a function was traced, and the tracer does not look inside the modules that it calls",
        "Trace the module instead of the function: call it from the forward of an nn.Module that holds it",
    ),
    "container": (
        "held in a plain Python container, which does not register its items",
        "Use nn.ModuleList or nn.ModuleDict (nn.ParameterList or nn.ParameterDict for tensors)",
    ),
    "attribute": (
        "held by the module, but not registered with it",
        "Assign it to the module as a submodule or an nn.Parameter, or detach it and use register_buffer",
    ),
    "global": (
        "read from a global variable, a closure or a parameter store",
        "Pass it in as an argument, or register it with the traced module",
    ),
    "stale": (
        "kept from an earlier call, still with its grad_fn",
        "Call .detach() where it is stored, or compute it in each forward",
    ),
    "state_dict": (
        "registered, but state_dict() gives the exporter another tensor or none for it",
        "Make state_dict hooks and overrides return the parameter itself when keep_vars=True",
    ),
}


@dataclasses.dataclass(frozen=True)
class CapturedTensor:
    """A tensor that requires grad and that the tracer could not see: the graph holds it as a constant."""

    path: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    filename: str
    lineno: int
    cause: str  # "function", "container", "attribute", "global", "stale" or "state_dict"
    fix: str
    owner: str  # the module or container that it belongs to, or else its own path

    def __str__(self) -> str:
        return _line([self])


class Namer:
    """Finds paths during one trace. The search starts at the traced code, and goes inwards if need be."""

    def __init__(self) -> None:
        self._steps: dict[int, Step] = {}
        self._seen: set[int] = set()
        self._searched: set[tuple[FrameType, bool]] = set()
        self._budget = _LINKS_PER_TRACE

    def describe(
        self, tensor: Tensor, frames: Sequence[FrameType], traced: Sequence[nn.Module], caller: FrameType
    ) -> CapturedTensor:
        """`frames` are those of the traced code, outermost first. `caller` gave the tracer `traced`."""
        written_by_user = [frame for frame in frames if not frame.f_code.co_filename.startswith(_INSTALLED)]
        step = self._find(tensor, [*written_by_user[:1], *frames]) or self._find(tensor, [caller])
        step = step or Step(tensor, "<unnamed>")
        cause = _cause(tensor, step.chain(), traced)
        place = (written_by_user or frames or [caller])[-1]
        return CapturedTensor(
            path=step.path,
            shape=tuple(tensor.shape),
            dtype=tensor.dtype,
            filename=place.f_code.co_filename,
            lineno=place.f_lineno,
            cause=cause,
            fix=_CAUSES[cause][1],
            owner=_owner(step.chain()),
        )

    def _find(self, tensor: Tensor, frames: Sequence[FrameType]) -> Step | None:
        # Locals last: `decoder` in `for decoder in self.decoders` is the shorter path, but the poorer one.
        for in_locals in (False, True):
            for frame in frames:
                if id(tensor) not in self._steps and (in_locals or (frame, False) not in self._searched):
                    self._searched.add((frame, in_locals))
                    self._search(frame, in_locals)
        return self._steps.get(id(tensor))

    def _search(self, frame: FrameType, in_locals: bool) -> None:
        roots = reach.variables(frame)[in_locals]
        for step in reach.search(roots, frozenset(frame.f_code.co_names), self._budget // 2, self._seen):
            self._steps[id(step.value)] = step  # which also keeps the id taken
            self._budget -= 1


def _cause(tensor: Tensor, chain: list[Step], traced: Sequence[nn.Module]) -> str:
    if tensor.grad_fn is not None:
        return "stale"
    if any(tensor is parameter for module in traced for parameter in module.parameters()):
        return "state_dict"
    unregistered = [step for step in chain[1:] if not step.registered]
    if any(chain[0].value is part for module in traced for part in module.modules()):
        return "container" if any(step.text[0] == "[" for step in unregistered) else "attribute"
    if chain[-1].registered and not traced:
        return "function"
    return "attribute" if unregistered and isinstance(chain[0].value, nn.Module) else "global"


def _owner(chain: list[Step]) -> str:
    while chain[-1].registered:
        chain = chain[:-1]
    return re.sub(r"(\[\d+\])+$", "", chain[-1].path)


def summary(captured: Sequence[CapturedTensor]) -> str:
    groups: dict[tuple[str, str], list[CapturedTensor]] = {}
    for entry in captured:
        groups.setdefault((entry.owner, entry.cause), []).append(entry)
    lines = [f"  {_line(group)}" for group in groups.values()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  ... and {len(lines) - _MOST_LINES} more, listed in export.captured"]
    return "\n".join(
        [
            f"The tracer cannot see {len(captured)} tensor(s) that require grad. A graph can hold them "
            "only as constants, which do not follow training:",
            *lines,
        ]
    )


def _line(group: Sequence[CapturedTensor]) -> str:
    first = group[0]
    what = f"{first.path} ({str(first.dtype).removeprefix('torch.')}, shape {first.shape})"
    if len(group) > 1:
        values = sum(math.prod(entry.shape) for entry in group)
        what += f" and {len(group) - 1} more in {first.owner} ({values:,} values in all)"
    return f"{what}, used at {first.filename}:{first.lineno}: {_CAUSES[first.cause][0]}. {first.fix}."
