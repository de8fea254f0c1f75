"""Build beside the target, and replace the earlier file and its data only when all is well."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path


class Destination:
    """Raises at once if `f` cannot be written."""

    def __init__(self, f: str | os.PathLike[str]) -> None:
        if not isinstance(f, str | os.PathLike):
            raise TypeError(f"The destination must be a path (str or Path), not {type(f).__name__}.")
        text = os.fsdecode(f)
        # Like open(), write through a link.
        self.path = Path(os.path.realpath(text) if os.path.islink(text) else text).absolute()
        # A reader looks for external data beside the path that it is given, the link's or the target's.
        self.allows_data = Path(text).parent.resolve() == self.path.parent.resolve()
        self.data = self.path.with_name(f"{self.path.name}.data") if self.path.name else self.path
        if not os.path.basename(text):
            raise IsADirectoryError(f"The destination must name a file, such as 'model.onnx', not {text!r}.")
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {str(self.path.parent)!r}: create it first.")
        for path in (self.path, self.data):
            if path.is_dir():
                raise IsADirectoryError(f"{str(path)!r} is a folder: choose another file name.")
            if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
                raise PermissionError(f"{str(path)!r} cannot be replaced: choose another file name.")

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder on the target's file system, gone afterwards whatever happens."""
        try:
            folder = tempfile.mkdtemp(prefix=".apex-onnx-", dir=self.path.parent)
        except OSError as error:
            raise type(error)(
                error.errno, f"Cannot write there ({error.strerror})", str(self.path.parent)
            ) from None
        try:
            yield Path(folder)
        finally:
            with _uninterrupted():
                shutil.rmtree(folder, ignore_errors=True)

    def commit(self, staged: Path) -> None:
        """Move `staged` and its data, if any, into place: both or neither."""
        staged_data = staged.with_name(self.data.name)
        moves = [(staged_data, self.data)] if staged_data.exists() else []
        for new, old in (*moves, (staged, self.path)):
            with new.open("rb+") as file:
                os.fsync(file.fileno())
            if old.exists():
                shutil.copymode(old, new)
        if self.data.exists() and (moves or self._refers_to_data()):
            moves.insert(0, (self.data, staged.with_name(f"{staged.name}.old")))
        with _uninterrupted():
            try:
                for source, target in (*moves, (staged, self.path)):
                    os.replace(source, target)
            except BaseException:
                # The last move is the moment of change: before it, everything goes back.
                if staged.exists():
                    for source, target in reversed(moves):
                        if target.exists() and not source.exists():
                            os.rename(target, source)
                raise

    def _refers_to_data(self) -> bool:
        """Is the data file beside the earlier model its own, and so stale once that model is gone?"""
        if not self.path.exists() or self.path.stat().st_size > 1 << 28:
            return False
        return self.data.name.encode() in self.path.read_bytes()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    held: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if held:
            signal.raise_signal(signal.SIGINT)
