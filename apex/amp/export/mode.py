"""`export_mode`."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator

from torch import nn

from apex.amp.export import precision as precisions
from apex.amp.export import reach, watcher, wrappers
from apex.amp.export.captured import CapturedTensor, summary
from apex.amp.export.snapshots import RandomState, TrainingFlags
from apex.amp.masters import show_handed_out_edits
from apex.amp.state import process, thread, warn

ModulesOrClasses = Iterable[nn.Module | type[nn.Module]] | nn.Module | type[nn.Module]


@dataclasses.dataclass(frozen=True)
class Export:
    """What `export_mode` yields. `captured` fills as tracers run."""

    captured: list[CapturedTensor]


def export_mode(
    precision: str | None = None, *, keep_fp32: ModulesOrClasses = (), strict: bool = False
) -> contextlib.AbstractContextManager[Export]:
    """A context in which any model traces and exports, with or without `amp.initialize`.

        with amp.export_mode() as export:
            torch.onnx.export(model, args, "model.onnx")

    `precision` is None for what the model computes, "fp32" for a graph without 16-bit tensors (from the
    master weights), or "fp16" or "bf16" for O1's casts. `keep_fp32` names modules or module classes that
    compute in float32.

    A tensor that requires grad, and that the tracer cannot see, becomes a constant. `export.captured` lists
    each, and one warning sums them up at the end; with `strict=True` a RuntimeError does.

    Whatever tracing changes (buffers, attributes, random state) is restored. Training inside persists.
    """
    precisions.check_precision(precision)
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, not {strict!r}.")
    return _export_mode(precision, precisions.parse_kept(keep_fp32), strict)


@contextlib.contextmanager
def _export_mode(precision: str | None, kept: precisions.Kept, strict: bool) -> Iterator[Export]:
    show_handed_out_edits()
    # Some repairs have to precede the tracer, which is the first to say what model it is about.
    models = list(dict.fromkeys([*reach.models_near(sys._getframe(2)), *process.models]))
    listener = watcher.Listener(TrainingFlags(models))
    is_outermost = not thread.exporting
    random_state = RandomState()
    try:
        with contextlib.ExitStack() as undo:
            undo.enter_context(watcher.watching(listener))
            undo.enter_context(precisions.applied(precision, kept, models))
            wrappers.complete_frozen_modules(models, undo)
            undo.callback(watcher.end_trace)
            yield Export(listener.captured)
    finally:
        if listener.traced and not listener.trained:  # example inputs drawn in the block count as tracing
            random_state.restore()
    if listener.captured and strict:
        raise RuntimeError(summary(listener.captured))
    if listener.captured and is_outermost:
        warn(summary(listener.captured))
