"""Pinned host memory for blocks on their way between a lane and GPU pages. Any thread."""

import contextlib
import threading
from collections.abc import Iterator

from gpucache.base.deadline import Deadline, timed_out
from gpucache.cuda.device import Device
from gpucache.errors import Fault

MAX_BOUNCE_BUFFERS = 10  # for each direction, whatever the number of shards


class BounceBuffers:
    """Each is made at its first use, so a client that maps all its blocks has none."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._turns = threading.Semaphore(MAX_BOUNCE_BUFFERS)
        self._idle: list[tuple[int, int]] = []  # address and size

    @contextlib.contextmanager
    def borrowed(self, size_bytes: int, deadline: Deadline) -> Iterator[int]:
        if not self._turns.acquire(timeout=deadline.left_s()):
            raise timed_out()
        address = room = 0
        with contextlib.suppress(IndexError):
            address, room = self._idle.pop()
        try:
            if room < size_bytes:
                self._free(address)
                address = room = 0
                with self._device.current():
                    address, room = self._device.allocate_pinned(size_bytes), size_bytes
            yield address
        finally:
            self._idle.append((address, room))
            self._turns.release()

    def free_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._free(self._idle.pop()[0])

    def _free(self, address: int) -> None:
        if address:
            with contextlib.suppress(Fault), self._device.current():  # a dead context has freed it
                self._device.free_pinned(address)
