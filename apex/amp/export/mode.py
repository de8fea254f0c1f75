"""`export_mode`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

from torch import nn

from apex.amp.export import precision as precisions
from apex.amp.export import watcher
from apex.amp.export.captured import CapturedTensor, summary
from apex.amp.export.snapshots import RandomState
from apex.amp.state import thread, warn

Selector = nn.Module | type[nn.Module] | str


@dataclasses.dataclass(frozen=True)
class Export:
    """What `export_mode` yields. `captured` fills as tracers run."""

    captured: list[CapturedTensor]


def export_mode(
    precision: str | None = None, *, keep_fp32: Iterable[Selector] | Selector = (), strict: bool = False
) -> contextlib.AbstractContextManager[Export]:
    """A context in which any model traces and exports, with or without `amp.initialize`.

        with amp.export_mode() as export:
            torch.onnx.export(model, args, "model.onnx")

    `precision` is None for what the model computes, "fp32" for a graph without 16-bit tensors (from the
    master weights), or "fp16" or "bf16" for O1's casts. `keep_fp32` takes the modules, module classes and
    name patterns that compute in float32.

    A tensor that requires grad, and that the tracer cannot see, becomes a constant. `export.captured` lists
    each, and one warning sums them up at the end; with `strict=True` a RuntimeError does.

    If "fp16" makes the example overflow, a RuntimeError at the end names the module to keep.

    Whatever tracing changes (buffers, attributes, random state) is restored. Training inside persists.
    """
    precisions.check_precision(precision)
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, not {strict!r}.")
    return _export_mode(precision, precisions.parse_kept(keep_fp32), strict)


@contextlib.contextmanager
def _export_mode(precision: str | None, kept: precisions.Kept, strict: bool) -> Iterator[Export]:
    listener, is_outermost, random_state = watcher.Listener(), thread.export is None, RandomState()
    with watcher.watching(listener) as watching:
        try:
            with precisions.applied(precision, kept, watching.is_in_tracer):
                try:
                    yield Export(listener.captured)
                finally:
                    watching.end_trace()
                watching.listen_for_tracers(False)
                overflows = [example.overflow_message() for example in listener.examples]
                watching.listen_for_tracers(True)
                is_our_doing = thread.precision is not None and thread.precision.precision == "fp16"
        finally:
            # Example inputs that were drawn in the block count as tracing.
            if listener.traced and not (listener.trained or watching.shares_random_state):
                random_state.restore()
    for message in dict.fromkeys(filter(None, overflows)):
        if is_our_doing:
            raise RuntimeError(f"{message} What this block has written must not be used.")
        warn(message)
    if listener.captured and strict:
        raise RuntimeError(summary(listener.captured))
    if listener.captured and is_outermost:
        warn(summary(listener.captured))
