"""The export cache: one FD for each shared GPU allocation, made once. Any thread.

Its lock is its own and is never held across a driver call, so that a request for an FD waits
neither for the tracker nor for another allocation.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gpucache.errors import Cause, Fault


@dataclass(slots=True, eq=False)
class _Export:
    make: Callable[[], int]
    fd: int | None = None
    pins: int = 0
    making: threading.Lock = field(default_factory=threading.Lock)

    def close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)


class ExportCache:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._exports: dict[int, _Export] = {}
        self._quiet = False

    def offer(self, key: int, make: Callable[[], int]) -> None:
        """`make` gives a new FD. It is called at the first need, and again after `resume`."""
        with self._changed:
            self._exports.setdefault(key, _Export(make))

    @contextlib.contextmanager
    def pinned(self, key: int) -> Iterator[int]:
        """The FD, which stays open meanwhile. The caller sends it on, and never closes it."""
        with self._changed:
            if (export := self._exports.get(key)) is None:
                raise Fault(Cause.INVALID, "its creator has closed this GPU memory")
            if self._quiet:
                raise Fault(Cause.DRAINING, "its creator is suspended")
            export.pins += 1
        try:
            with export.making:
                if export.fd is None:
                    export.fd = export.make()
            yield export.fd
        finally:
            with self._changed:
                export.pins -= 1
                self._changed.notify_all()

    def drop(self, key: int) -> None:
        """Refuse new requests, wait for those in flight, and close the FD."""
        with self._changed:
            if export := self._exports.pop(key, None):
                self._changed.wait_for(lambda: not export.pins)
                export.close()

    def quiesce(self, timeout_s: float) -> None:
        """The same for every FD, since each keeps its memory alive. Undone by `resume` alone."""
        with self._changed:
            self._quiet, exports = True, self._exports.values()
            if not self._changed.wait_for(lambda: not any(e.pins for e in exports), timeout_s):
                raise Fault(Cause.TIMEOUT, "an FD is still on its way to an importer")
            for export in exports:
                export.close()

    def resume(self) -> None:
        with self._changed:
            self._quiet = False

    def abandon(self) -> None:
        """In a forked child, where the lock may be held by a thread that is not there."""
        for export in self._exports.values():
            export.close()
