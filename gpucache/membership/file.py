"""Keeps a snapshot in a file. Any thread."""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpucache.base.files import write_atomically
from gpucache.errors import Unavailable
from gpucache.membership.directory import ShardDirectory
from gpucache.membership.snapshot_text import MAX_TEXT_BYTES

_LOCK_TIMEOUT_S = 5.0


class FileDirectory(ShardDirectory):
    """The `ShardDirectory` of a path. Any thread or process may use the same file.

    Writers exclude each other with a lock file beside it. Readers take no lock, because a new
    snapshot arrives by rename. A write that fails leaves the old snapshot or the new one, never a
    part of either.
    """

    _poll_s = 0.5

    def __init__(self, path: str) -> None:
        super().__init__(os.path.abspath(os.path.expanduser(path)))

    def _load(self) -> bytes | None:
        try:
            with open(self.location, "rb", opener=_open_nonblocking) as file:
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
                write_atomically(path, text, _mode_for(path), inherit_owner=False)
                return True
        except OSError as error:
            raise Unavailable(
                f"cannot write the snapshot {path}: {error.strerror}; its folder must exist and "
                "be writable"
            ) from None


def _open_nonblocking(path: str, flags: int) -> int:
    """Open without waiting, as a plain `open` would for the writer of a named pipe."""
    return os.open(path, flags | os.O_NONBLOCK)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    give_up_at = time.monotonic() + _LOCK_TIMEOUT_S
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


def _mode_for(path: Path) -> int:
    """The snapshot's permissions, or else those of any new file there. The lock must be held."""
    with contextlib.suppress(FileNotFoundError):
        return stat.S_IMODE(path.stat().st_mode)
    # Python reads the umask only by changing it for all threads, so an empty file shows it instead.
    probe = path.with_name(f".{path.name}.new")
    probe.unlink(missing_ok=True)
    with probe.open("xb") as file:
        probe.unlink()
        return stat.S_IMODE(os.fstat(file.fileno()).st_mode)
