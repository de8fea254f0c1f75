"""Does the example itself overflow in float16? Exporters do not say, and the default one computes nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from apex._nested import map_nested
from apex._torch import modes
from apex.amp.export import precision
from apex.amp.export.snapshots import ModuleStates, RandomState
from apex.amp.state import thread

_HARMLESS_ERROR = 5e-2  # of an output, against its largest value


class Example:
    """A traced call of a model, which can be made again on real tensors."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self.model, self.arguments = model, (args, kwargs or {})
        self.flags = {module: module.training for module in model.modules() if hasattr(module, "training")}
        self.autocasts = {
            d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)
        }

    def overflow_message(self) -> str | None:
        try:
            outputs, overflowed = self._run()
            if not overflowed:
                return None
            with precision.applied("fp32", precision.Kept(), lambda: False):
                expected, overflowed_anyway = self._run()
        except Exception:  # a tracer takes more than an eager call does: meta tensors, say
            return None
        culprits = [module for module, op in overflowed if (module, op) not in overflowed_anyway]
        if not culprits or all(map(_agree, outputs, expected)):
            return None
        name = next((name for name, module in self.model.named_modules() if module is culprits[0]), "")
        kind = type(culprits[0]).__name__
        return (
            f"The example overflows in float16, first in {f'{name!r} ({kind})' if name else kind}, so the "
            "exported graph gives inf, NaN or wrong values wherever 16 bits are really used. Pass that "
            "module to export_mode(keep_fp32=[...]), or use amp.export_onnx, which finds such layers itself."
        )

    def _run(self) -> tuple[list[Tensor], dict[tuple[nn.Module, str], None]]:
        """The outputs, and in order the ops that gave inf or NaN, each with its module."""
        verdicts: list[tuple[tuple[nn.Module, str], Tensor]] = []

        def observe(module: nn.Module, op: str, result: Any) -> None:
            with modes.without_function_modes():
                floats = (tensor for tensor in _tensors_in(result) if tensor.is_floating_point())
                verdicts.extend(((module, op), tensor.isfinite().all()) for tensor in floats)

        with self._as_it_was_traced():
            thread.export.observer = observe
            try:
                args, kwargs = map_nested(self.arguments, Tensor.clone)
                outputs = [tensor.clone() for tensor in _tensors_in(self.model(*args, **kwargs))]
            finally:
                thread.export.observer = None
        return outputs, dict.fromkeys(place for place, is_finite in verdicts if not is_finite)

    @contextlib.contextmanager
    def _as_it_was_traced(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            modules, random_state = ModuleStates(), RandomState()
            with modes.without_function_modes():
                modules.add(self.model)
            if not thread.export.shares_random_state:
                undo.callback(random_state.restore)
            undo.callback(modules.undo_all)
            thread.export.written = modules
            undo.callback(setattr, thread.export, "written", None)
            for module, flag in self.flags.items():
                undo.callback(setattr, module, "training", module.training)
                module.training = flag
            for device_type, dtype in self.autocasts.items():
                undo.enter_context(torch.autocast(device_type, dtype))
            with torch.no_grad():
                yield


def _tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_nested(value, lambda tensor: (found.append(tensor), tensor)[1])  # type: ignore[func-returns-value]
    return [t for t in found if t.layout is torch.strided and t.numel()]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    if not expected.is_floating_point():  # labels or a mask
        return bool((actual != expected).float().mean() <= _HARMLESS_ERROR)
    finite = expected.isfinite()
    error = (actual.float() - expected).where(finite, 0).abs().max()
    return bool(error <= _HARMLESS_ERROR * expected.where(finite, 0).abs().max())
