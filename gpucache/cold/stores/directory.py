"""A local directory as an object store. Worker threads."""

import contextlib
import errno
import os
import shutil
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from gpucache.base.files import UNFINISHED, make_directory, write_atomically
from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.format import SETTLE_S, Kind
from gpucache.cold.stores.interface import Listed, Listing, Read
from gpucache.errors import ConfigError

_TROUBLES = {
    errno.ENOENT: Trouble.MISSING,
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], Trouble.FULL),
    **dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], Trouble.DENIED),
}


class Directory:
    """The `Adapter` for a directory. Any number of worker threads may call it at once.

    Without a limit, it takes half of the space that is available to it. Only payloads are refused
    at the limit, because a tombstone must always be written.

    A failure or a crash never leaves a partial object. A call to a disk that hangs can outlast its
    deadline.
    """

    def __init__(self, path: str, limit_bytes: int | None) -> None:
        self.limit_bytes = limit_bytes
        self.warning: str | None = None
        self._root = Path(path).absolute()
        self._lock = threading.Lock()
        self._used_bytes: dict[str, int] = {}  # by folder, once it has been listed
        self._writing_bytes = 0
        try:
            make_directory(self._root, 0o700)
        except OSError as error:
            raise ConfigError(
                f"cannot use the cold directory {self._root}: {error.strerror}; give another --cold"
            ) from None

    def put(self, path: str, data: bytes | memoryview, until: float) -> None:
        target = self._root / path
        with _translated(path, until), self._reserving(target.parent.name, len(data), until):
            self._check_root()
            write_atomically(target, data, inherit_owner=False, check=lambda: _check(until))

    def size(self, path: str, until: float) -> int:
        with self._opened(path, until) as (_, size_bytes):
            return size_bytes

    def get(self, path: str, most_bytes: int, until: float) -> bytes:
        with self._opened(path, until) as (fd, size_bytes):
            if size_bytes > most_bytes:
                raise ColdFault(Trouble.CORRUPT, f"{path} is over {most_bytes} bytes")
            _fill(fd, data := bytearray(size_bytes), path)
            return bytes(data)

    @contextlib.contextmanager
    def read(self, path: str, start: int, stop: int, until: float) -> Iterator[Read]:
        with self._opened(path, until) as (fd, _):
            os.lseek(fd, start, os.SEEK_SET)

            def read(buffer: bytearray | memoryview) -> None:
                _check(until)
                _fill(fd, buffer, path)

            yield read

    def delete(self, path: str, until: float) -> None:
        target = self._root / path
        with _translated(path, until), contextlib.suppress(FileNotFoundError):
            size_bytes = target.lstat().st_size
            target.unlink()
            self._count(target.parent.name, -size_bytes)

    def list(self, folder: str, until: float) -> Listing:
        """List a folder, count its bytes again, and delete what a killed writer left in it."""
        listing, used_bytes = Listing({}, time.time()), 0
        with _translated(folder, until):
            self._check_root()
            for name, info in _files(self._root / folder):
                _check(until)
                if not UNFINISHED.fullmatch(name):
                    listing.objects[name] = Listed(info.st_size, info.st_mtime)
                elif info.st_mtime < listing.began_at - SETTLE_S:
                    (self._root / folder / name).unlink(missing_ok=True)
                    continue
                used_bytes += info.st_size
            with self._lock:
                self._used_bytes[folder] = used_bytes
                if self.limit_bytes is None and len(self._used_bytes) == len(Kind):
                    free_bytes = shutil.disk_usage(self._root).free
                    self.limit_bytes = (free_bytes + sum(self._used_bytes.values())) // 2
        return listing

    @contextlib.contextmanager
    def _reserving(self, folder: str, size_bytes: int, until: float) -> Iterator[None]:
        """Count a write against the limit while it is under way, and afterwards if it succeeds."""
        limited = folder == Kind.PAYLOAD.folder
        for kind in Kind:
            if limited and kind.folder not in self._used_bytes:
                self.list(kind.folder, until)
        with self._lock:
            wanted = sum(self._used_bytes.values()) + self._writing_bytes + size_bytes
            if limited and wanted > (self.limit_bytes or 0):
                raise ColdFault(Trouble.FULL, f"{self._root} is at its size limit")
            self._writing_bytes += size_bytes
        try:
            yield
            self._count(folder, size_bytes)
        finally:
            with self._lock:
                self._writing_bytes -= size_bytes

    def _check_root(self) -> None:
        """A directory that has gone, as with its disk, must not pass for an empty one."""
        if not self._root.is_dir():
            raise ColdFault(Trouble.FAILED, f"the directory {self._root} has gone")

    def _count(self, folder: str, size_bytes: int) -> None:
        with self._lock:
            if folder in self._used_bytes:
                self._used_bytes[folder] += size_bytes

    @contextlib.contextmanager
    def _opened(self, path: str, until: float) -> Iterator[tuple[int, int]]:
        with _translated(path, until):
            try:
                # Without O_NONBLOCK, opening a named pipe would wait for ever.
                fd = os.open(f"{self._root}/{path}", os.O_RDONLY | os.O_NONBLOCK)
            except FileNotFoundError:
                self._check_root()
                raise
            try:
                info = os.fstat(fd)
                if not stat.S_ISREG(info.st_mode):
                    raise ColdFault(Trouble.CORRUPT, f"{path} is not a file")
                yield fd, info.st_size
            finally:
                os.close(fd)


def _files(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # Another shard may have deleted it.
                if entry.is_file(follow_symlinks=False):
                    yield entry.name, entry.stat(follow_symlinks=False)


def _fill(fd: int, buffer: bytearray | memoryview, path: str) -> None:
    if os.readv(fd, [buffer]) < len(buffer):
        raise ColdFault(Trouble.TRUNCATED, f"{path} ends early")


def _check(until: float) -> None:
    if time.monotonic() >= until:
        raise ColdFault(Trouble.TIMEOUT, "the cold directory is too slow")


@contextlib.contextmanager
def _translated(path: str, until: float) -> Iterator[None]:
    _check(until)
    try:
        yield
    except OSError as error:
        trouble = _TROUBLES.get(error.errno or 0, Trouble.FAILED)
        raise ColdFault(trouble, f"{path}: {error.strerror}") from None
