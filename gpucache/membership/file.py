"""A snapshot in a file. Readers take no lock, since a new one arrives by rename."""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpucache.errors import Unavailable
from gpucache.membership.directory import ShardDirectory
from gpucache.membership.snapshot_text import MAX_TEXT_BYTES

_LOCK_PATIENCE_S = 5.0


class FileDirectory(ShardDirectory):
    _poll_s = 0.5

    def __init__(self, path: str) -> None:
        super().__init__(os.path.abspath(os.path.expanduser(path)))

    def _load(self) -> bytes | None:
        try:
            with open(self.location, "rb", opener=_open_at_once) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise OSError(0, "Not a file")
                return file.read(MAX_TEXT_BYTES + 1)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise Unavailable(
                f"cannot read the snapshot {self.location}: {error.strerror}; check the path"
            ) from None

    def _swap(self, is_expected: Callable[[bytes | None], bool], text: bytes) -> bool:
        path = Path(os.path.realpath(self.location))
        try:
            with _locked(path.with_name(f".{path.name}.lock")):
                if not is_expected(self._load()):
                    return False
                _replace(path, text)
                return True
        except OSError as error:
            raise Unavailable(
                f"cannot write the snapshot {path}: {error.strerror}; its folder must exist and "
                "be writable"
            ) from None


def _open_at_once(path: str, flags: int) -> int:
    """Opening a pipe would wait for its writer."""
    return os.open(path, flags | os.O_NONBLOCK)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    give_up_at = time.monotonic() + _LOCK_PATIENCE_S
    with path.open("ab") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > give_up_at:
                    raise Unavailable(f"another command holds {path}; end it, and retry") from None
                time.sleep(0.01)
        yield


def _replace(path: Path, text: bytes) -> None:
    """The lock is held, so one name serves for the new file, and a crash leaves at most one."""
    fresh = path.with_name(f".{path.name}.new")
    fresh.unlink(missing_ok=True)
    with fresh.open("xb") as file:
        with contextlib.suppress(FileNotFoundError):
            os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    fresh.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
