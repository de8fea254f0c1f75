"""Run the graph work in a child process, so that a crash in onnxruntime or a driver cannot end the caller's.

The child is a fresh interpreter: forking a process that holds CUDA or threads is unsafe, and
`multiprocessing` would rerun the caller's script. Messages are pickled (name, arguments) pairs.
"""

import contextlib
import functools
import json
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from apex.onnx.job import Callbacks, VerificationError

# Calls a function of the pipeline, by name, with one argument and the callbacks.
Call = Callable[[str, Any, Callbacks], Any]

_BOOTSTRAP = """
import sys
sys.path.pop(0)
import json
sys.path[:] = json.loads(sys.argv[1])
from apex.onnx import pipeline, worker
worker.serve(vars(pipeline))
"""


@contextlib.contextmanager
def started(log: Path) -> Iterator[Call]:
    """The child imports its libraries while the caller goes on. What it prints goes to `log`."""
    path = [*map(str, sys.path), str(Path(__file__).parents[2])]
    with log.open("wb") as stderr:
        child = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, json.dumps(path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
        )
    requests, replies = child.stdin, child.stdout
    assert requests is not None and replies is not None

    def call(function: str, argument: Any, callbacks: Callbacks) -> Any:
        stage = "starting"
        message: Any = function, argument, {name: bool(given) for name, given in vars(callbacks).items()}
        while True:
            try:
                _send(message, requests)
                name, arguments = pickle.load(replies)
            except (EOFError, OSError, pickle.UnpicklingError):  # on Windows, a broken pipe is EINVAL
                with contextlib.suppress(OSError):
                    requests.close()  # a child that still lives ends at that
                raise _crash(child.wait(), stage, log) from None
            if name == "return":
                return arguments
            if name == "raise":
                raise arguments
            stage = arguments[0] if name == "announce" else stage
            message = getattr(callbacks, name)(*arguments)

    try:
        yield call
    finally:
        child.kill()
        child.wait()
        replies.close()
        with contextlib.suppress(OSError):
            requests.close()


def serve(functions: Mapping[str, Any]) -> None:
    """The child's main loop."""
    requests: Any = sys.stdin.buffer
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies

    def ask(name: str, *arguments: Any) -> Any:
        _send((name, arguments), replies)
        return pickle.load(requests)

    while requests.peek(1):
        function, argument, given = pickle.load(requests)
        proxies: Any = {name: functools.partial(ask, name) if given[name] else None for name in given}
        try:
            _send(("return", functions[function](argument, Callbacks(**proxies))), replies)
        except Exception as error:
            if not (
                isinstance(error, VerificationError | OSError | MemoryError) or type(error) is ValueError
            ):
                summary = f"Converting the ONNX graph failed: {traceback.format_exception_only(error)[-1]}"
                error = RuntimeError(summary.strip())
                error.__notes__ = [traceback.format_exc()]
            _send(("raise", error), replies)


def _send(message: object, pipe: Any) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _crash(status: int, stage: str, log: Path) -> VerificationError:
    how = (signal.strsignal(-status) or f"signal {-status}") if status < 0 else f"exit status {status}"
    last_words = log.read_text(errors="replace").strip().rpartition("\n")[2][-500:]
    return VerificationError(
        f"The process that runs onnxruntime crashed ({how}) while {stage}. Unless memory ran out, try "
        f"another onnxruntime, or export with another opset or exporter. {last_words}".strip()
    )
