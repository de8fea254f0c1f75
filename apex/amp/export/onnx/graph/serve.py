"""The worker's main loop: a pickled Job in; names of stages, then an Outcome or an exception, out."""

import os
import pickle
import sys
import traceback

from apex.amp.export.onnx.errors import VerificationError
from apex.amp.export.onnx.graph.build import build
from apex.amp.export.onnx.graph.job import UnseenInputFailed


def serve() -> None:
    # Whatever a library prints must not land among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        try:
            send(build(pickle.load(sys.stdin.buffer), send))
        except (VerificationError, UnseenInputFailed, OSError, MemoryError) as error:
            send(error)
        except Exception:
            send(RuntimeError(f"Converting the ONNX graph failed.\n{traceback.format_exc()}"))
