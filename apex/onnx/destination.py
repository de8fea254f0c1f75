"""Build beside the target, and replace the earlier file and its data only when all is well."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_STOPS = (signal.SIGINT, signal.SIGTERM)
_LARGEST_GRAPH = 1 << 28  # a larger file holds its weights itself


def signature(name: str) -> bytes:
    """The end of the external data that is written for the model of this name."""
    return b"\0written by apex.onnx for " + os.fsencode(name)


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
        if not os.path.basename(text):
            raise IsADirectoryError(f"The destination must name a file, such as 'model.onnx', not {text!r}.")
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {str(self.path.parent)!r}: create it first.")
        if self.path.is_dir():
            raise IsADirectoryError(f"{str(self.path)!r} is a folder: choose another file name.")
        if self.path.exists() and not (self.path.is_file() and os.access(self.path, os.W_OK)):
            raise PermissionError(f"{str(self.path)!r} cannot be replaced: choose another file name.")

    def data_name(self) -> str:
        """For new external data: that of the earlier file if it may go, or else a name that nothing has."""
        free = (name for name in self._data_names() if not os.path.lexists(self.path.with_name(name)))
        return own.name if (own := self._own_data()) else next(free)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder on the target's file system, gone afterwards whatever happens."""
        try:
            folder = tempfile.mkdtemp(prefix=".apex-onnx-", dir=self.path.parent)
        except OSError as error:
            raise type(error)(
                error.errno, f"Cannot write there ({error.strerror})", str(self.path.parent)
            ) from None
        with _cleaning_up_on_sigterm():
            try:
                yield Path(folder)
            finally:
                with _uninterrupted():
                    shutil.rmtree(folder, ignore_errors=True)

    def commit(self, staged: Path) -> None:
        """Move `staged`, and its data if any lies beside it, into place: both or neither."""
        moves = [(new, self.path.with_name(new.name)) for new in staged.parent.iterdir() if new != staged]
        own = self._own_data()
        for new, old in (*moves, (staged, self.path)):
            if old not in (own, self.path) and os.path.lexists(old):
                raise FileExistsError(f"{str(old)!r} is in use by now, and is left alone: convert again.")
            with new.open("rb+") as file:
                os.fsync(file.fileno())
            if old.exists():
                shutil.copymode(old, new)
        if own:
            moves.insert(0, (own, staged.with_name(f"{staged.name}.old")))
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

    def _data_names(self) -> Iterator[str]:
        yield f"{self.path.name}.data"
        yield from (f"{self.path.name}.{number}.data" for number in itertools.count(1))

    def _own_data(self) -> Path | None:
        """The data that was written here for the earlier file, unless another model reads it too."""
        if not self.path.exists():
            return None
        others = [path for path in self.path.parent.iterdir() if path != self.path and _is_plain(path)]
        for data in (path for path in others if path.name.endswith(".data") and os.access(path, os.W_OK)):
            if _ends_with(data, signature(self.path.name)) and _reads(self.path, data):
                return None if any(_reads(path, data) for path in others if path != data) else data
        return None


def _reads(model: Path, data: Path) -> bool:
    """Whether it is an ONNX file, which starts with its version, and names that location for a tensor."""
    if not os.access(model, os.R_OK) or model.stat().st_size > _LARGEST_GRAPH:
        return False
    location = rb"(?s)location\x12.{1,2}(\./)?" + re.escape(os.fsencode(data.name))
    with model.open("rb") as file:
        return file.read(1) == b"\x08" and re.search(location, file.read()) is not None


def _is_plain(path: Path) -> bool:
    return os.path.isfile(path) and not path.is_symlink()


def _ends_with(path: Path, ending: bytes) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(ending), 0))
        return file.read() == ending


@contextlib.contextmanager
def _postponing(numbers: Iterable[int], meanwhile: Callable[[int], object]) -> Iterator[None]:
    """These signals wait until the block has ended. Python allows that on the main thread only."""
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        held.append(number)
        meanwhile(number)

    is_main = threading.current_thread() is threading.main_thread()
    previous = {n: signal.signal(n, hold) for n in numbers if is_main and signal.getsignal(n) is not None}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


def _uninterrupted() -> contextlib.AbstractContextManager[None]:
    return _postponing(_STOPS, lambda number: None)


def _cleaning_up_on_sigterm() -> contextlib.AbstractContextManager[None]:
    """By default SIGTERM ends Python on the spot. Here the block unwinds first, as it does for Ctrl-C."""

    def unwind(number: int) -> None:
        raise SystemExit(128 + number)

    return _postponing([signal.SIGTERM] if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL else [], unwind)
