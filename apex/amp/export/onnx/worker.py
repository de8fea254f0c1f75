"""Run the graph work in a child process, so that a crash in onnxruntime cannot end the caller's.

The child starts before the export and imports its libraries meanwhile. It is a fresh interpreter:
forking a process that holds CUDA or threads is unsafe, and `multiprocessing` would rerun the caller's script.
"""

import contextlib
import json
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from apex.amp.export.onnx.errors import VerificationError
from apex.amp.export.onnx.graph.job import Job, Outcome

Build = Callable[[Job, Callable[[str], None]], Outcome]

# Bare stand-ins for the parent packages keep their `__init__` from importing torch into the child.
_BOOTSTRAP = """
import sys
sys.path.pop(0)
import json, types
sys.path[:], packages = json.loads(sys.argv[1])
for name, path in packages.items():
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = path
from apex.amp.export.onnx.graph.serve import serve
serve()
"""
_PARENTS = ("apex", "apex.amp", "apex.amp.export", "apex.amp.export.onnx")


@contextlib.contextmanager
def worker(log: Path) -> Iterator[Build]:
    """A function that runs `graph.build.build` in the child. The child's own output goes to `log`."""
    packages = {name: list(sys.modules[name].__path__) for name in _PARENTS}
    command = [sys.executable, "-c", _BOOTSTRAP, json.dumps([list(map(str, sys.path)), packages])]
    with log.open("wb") as stderr:
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr)
    requests, replies = child.stdin, child.stdout
    assert requests is not None and replies is not None

    def build(job: Job, announce: Callable[[str], None]) -> Outcome:
        stage = "starting"
        try:
            pickle.dump(job, requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            while isinstance(reply := pickle.load(replies), str):
                stage = reply
                announce(stage)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise _crash(child.wait(), stage, log) from None
        if isinstance(reply, BaseException):
            raise reply
        return reply

    try:
        yield build
    finally:
        child.kill()
        child.wait()
        replies.close()
        with contextlib.suppress(OSError):
            requests.close()


def _crash(status: int, stage: str, log: Path) -> VerificationError:
    how = (signal.strsignal(-status) or f"signal {-status}") if status < 0 else f"exit status {status}"
    last_words = log.read_text(errors="replace").strip()[-1000:]
    return VerificationError(
        f"The process that runs onnxruntime crashed ({how}) while {stage}. Unless memory ran out, try the "
        f"other exporter (`dynamo=`), another `opset_version` or another onnxruntime. {last_words}".strip()
    )
