"""Pinned host memory for blocks on their way between a lane and GPU pages."""

import contextlib
from collections.abc import Iterator

from gpucache.base.deadline import Deadline
from gpucache.base.turns import Turns
from gpucache.cuda.device import Device
from gpucache.errors import Fault

MAX_BOUNCE_BUFFERS = 10  # Each direction has this many at most, whatever the number of shards.


class BounceBuffers:
    """One GpuCopier's bounded pool of pinned buffers. Any thread may borrow, and calls take turns.

    A buffer is allocated at its first use, so a client that maps all its blocks has none. If an
    allocation or a borrower fails, the pool keeps its capacity.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._turns = Turns(MAX_BOUNCE_BUFFERS)
        self._idle: list[tuple[int, int]] = []  # Each is an address and a size, or zeros.

    @contextlib.contextmanager
    def borrowed(self, size_bytes: int, deadline: Deadline) -> Iterator[int]:
        with self._turns.taken(deadline):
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

    def free_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._free(self._idle.pop()[0])

    def _free(self, address: int) -> None:
        if address:
            # If this fails, the context has died, and its memory is free anyway.
            with contextlib.suppress(Fault), self._device.current():
                self._device.free_pinned(address)
