"""The interfaces through which every block moves between a server and a caller. Any thread.

A `DataPath` reaches the server's end of a lease, and a `Memory` is the caller's end: buffers, pages
or another server. Any path works with any memory.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpucache.base.deadline import Deadline
from gpucache.cuda.device import Device
from gpucache.memory.spans import Addresses, Spans
from gpucache.transport.checks import Checks

Stream = Callable[[int, Spans], int]
"""Moves whole blocks of a grant, from the given one on, to or from host memory.

It returns how many of them are good, and has counted the fault if that is not all. Of a fill that
fell short, the commit may confirm fewer. Once it returns or raises, it does not touch that memory.
Several threads may call it at once, for other blocks. The blocks are in their stored form, and it
notes their CRCs in the grant's `checks`, unless the `Memory` has a device, which does that sooner.
"""


class Unmappable(Exception):
    """The shared path cannot be used, so the blocks must travel by lane."""


@dataclass(frozen=True, slots=True)
class Grant:
    """Blocks of one form that follow each other in one lease, which is a fill or a pin."""

    number: int
    is_fill: bool
    block_bytes: int  # as they are stored
    positions: Addresses  # each block's index among the caller's keys
    segments: Addresses  # each block's segment; empty unless it can be mapped, or read by RDMA
    offsets: Addresses
    checks: Checks
    is_packed: bool = False
    first: int = 0  # how many of the lease's blocks are before these
    agent: str = ""  # The segments can be read by RDMA from the NIXL agent of this name.
    by_rdma: bool = False  # The data path that does so sets this, for the `Memory`.


@dataclass(frozen=True, slots=True)
class Places:
    """The addresses at which this process can reach some blocks."""

    addresses: Addresses
    on_gpu: NDArray[np.bool_]


@dataclass(slots=True)
class Copy:
    """The copy of a grant's blocks, which may still be under way. Its own thread must `wait`."""

    count: int  # the blocks from the first that will have moved; a shortfall has been counted
    _ending: ExitStack = field(default_factory=ExitStack)

    def wait(self) -> None:
        """Return once nothing touches the blocks. If this raises a Fault, none of them is good."""
        self._ending.close()


class Memory(Protocol):
    """The caller's end of one get or put. Its grants come in any order and on several threads."""

    @property
    def device(self) -> Device | None:
        """The GPU that must be able to reach a grant's `Places`, or None for the CPU."""

    @property
    def is_background(self) -> bool:
        """Whether the process computes meanwhile, so that few calls matter more than the rate."""

    def copying(
        self, grant: Grant, places: Places, deadline: Deadline
    ) -> AbstractContextManager[int]:
        """Copy blocks that are mapped. Entering starts and gives the count, and leaving waits.

        By then it has noted their CRCs in the grant's `checks`.
        """

    def stream(self, grant: Grant, move: Stream, deadline: Deadline) -> int:
        """Move blocks that are not mapped, and return how many from the first are good."""

    def end_at(self, position: int) -> None:
        """Learn that a get's prefix ends before this key at the latest."""


class DataPath(Protocol):
    """A way to move the blocks of one server's leases."""

    @property
    def closing(self) -> bool:
        """Whether the path has ended, or has been told to."""

    def lease_bytes(self, *, is_fill: bool) -> int:
        """What one lease on this path should hold now, before it is rounded up to whole blocks."""

    def start(self, grant: Grant, memory: Memory, deadline: Deadline) -> Copy:
        """Start to move a grant's blocks. If this raises, nothing touches them any more.

        `Unmappable` means that nothing has moved, and that another path should be tried.
        """

    def close(self) -> None:
        """Begin to end the path, without waiting."""

    def join(self, timeout_s: float) -> None:
        """Wait, after `close`, until the path holds nothing."""

    def abandon(self) -> None:
        """In a forked child, close the inherited FDs without disturbing the parent's path."""
