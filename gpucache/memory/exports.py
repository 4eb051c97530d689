"""The export cache: it keeps one FD for each shared GPU allocation, for all importers."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gpucache.errors import Cause, Fault


@dataclass(slots=True, eq=False)
class _Export:
    """One allocation's FD, if it has been made, and the number of threads that are using it."""

    make: Callable[[], int]
    fd: int | None = None
    pins: int = 0
    making: threading.Lock = field(default_factory=threading.Lock)

    def close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)


class ExportCache:
    """The FDs that a creator sends to its importers. Any thread may call.

    The cache's lock is never held across a driver call, so a request for an FD that exists waits
    neither for the tracker nor for another allocation's export. If making an FD fails, that request
    raises and the next one tries again.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._exports: dict[int, _Export] = {}
        self._quiesced = False

    def offer(self, key: int, make: Callable[[], int]) -> None:
        """Add an allocation. `make` gives its FD at the first need, and again after a `quiesce`."""
        with self._changed:
            self._exports.setdefault(key, _Export(make))

    @contextlib.contextmanager
    def pinned(self, key: int) -> Iterator[int]:
        """Give the FD, and keep it open meanwhile. The caller sends it, and never closes it."""
        with self._changed:
            if (export := self._exports.get(key)) is None:
                raise Fault(Cause.INVALID, "its creator has closed this GPU memory")
            if self._quiesced:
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
        """Do as `drop` does for every FD, since each keeps its memory alive, but keep the offers.

        Requests are refused until `resume`, even if this times out.
        """
        with self._changed:
            self._quiesced, exports = True, self._exports.values()
            if not self._changed.wait_for(lambda: not any(e.pins for e in exports), timeout_s):
                raise Fault(Cause.TIMEOUT, "an FD is still on its way to an importer")
            for export in exports:
                export.close()

    def resume(self) -> None:
        with self._changed:
            self._quiesced = False

    def abandon(self) -> None:
        """Close the FDs in a forked child, without the lock, whose holder may not exist there."""
        for export in self._exports.values():
            export.close()
