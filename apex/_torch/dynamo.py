"""torch.compile and the strict torch.export. None of this imports dynamo, which takes seconds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from apex._torch import MissingInTorch, exists, look_up, private

Function = TypeVar("Function", bound=Callable[..., Any])
_CALLBACK = "torch._C._dynamo.eval_frame.get_eval_frame_callback"
# Not None while torch.compile waits for a frame to trace. Without it, only torch.compile may suffer.
frame_callback = look_up(_CALLBACK) if exists(_CALLBACK) else lambda: None
_frames = private("torch._C._dynamo.eval_frame")
_utils = private("torch._dynamo.utils")


def constant_under_dynamo(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of dynamo, which takes seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def only_inlined_by_dynamo(function: Function) -> Function:
    """As a frame of its own it runs as written, and so does all that it calls."""
    return _skipped(function, "SKIP")


def passed_over_by_dynamo(function: Function) -> Function:
    """As a frame of its own it runs as written, but what it calls is compiled."""
    return _skipped(function, "DEFAULT")


def _skipped(function: Function, for_callees: str) -> Function:
    with contextlib.suppress(MissingInTorch):  # at import: only torch.compile may suffer
        strategy = _frames._FrameExecStrategy(
            _frames._FrameAction.SKIP, getattr(_frames._FrameAction, for_callees)
        )
        _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def after_tracing(function: Callable[[], Any]) -> None:
    """From a function that is constant under dynamo: call this when it leaves the frame, for any reason."""
    _graph_in_the_making().add_cleanup_hook(function)


def while_compiling(begin: Callable[[], Callable[[], None]]) -> None:
    """Likewise: `begin` now, and again before the backend runs. What it returns is called after each."""
    graph = _graph_in_the_making()
    if "call_user_compiler" not in vars(graph):
        compile_graph = graph.call_user_compiler

        def call_backend(*args: Any, **kwargs: Any) -> Any:
            end = begin()
            try:
                return compile_graph(*args, **kwargs)
            finally:
                end()

        graph.call_user_compiler = call_backend
        after_tracing(begin())


def _graph_in_the_making() -> Any:
    return look_up("torch._dynamo.symbolic_convert.InstructionTranslator").current_tx().output


@contextlib.contextmanager
def strict_export_takes_global_hooks() -> Iterator[None]:
    """With any global module hook, dynamo has to inline a wrapper of export's that it would skip."""
    inlined = look_up("torch._dynamo.trace_rules.get_mod_inlinelist")()
    added = {look_up("torch._dynamo.functional_export").__file__.replace("\\", "/")} - inlined
    inlined |= added
    try:
        yield
    finally:
        inlined -= added


def allow_side_effects(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under dynamo: call a function inside a checkpoint although it enters a mode."""
    return _utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args, **kwargs)


def compiler_unharmed() -> contextlib.AbstractContextManager[Any]:
    """Before 2.14, what dynamo skips under a dispatch mode, such as torch.cond, stays skipped for good."""
    return (
        torch.compiler.set_stance("force_eager") if torch.__version__ < "2.14" else contextlib.nullcontext()
    )
