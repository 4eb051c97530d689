"""A lease as the client sees it, and the interface of the paths that move its bytes. Any thread."""

from dataclasses import dataclass
from typing import Protocol

from gpucache.base.deadline import Deadline
from gpucache.memory.spans import Addresses, Spans


@dataclass(frozen=True, slots=True)
class Grant:
    """The blocks that the server granted under one lease, which is a fill or a pin."""

    number: int
    is_fill: bool
    block_bytes: int
    positions: Addresses  # each block's index among the caller's keys
    segments: Addresses  # each block's segment; empty unless the shared path was asked for
    offsets: Addresses


class DataPath(Protocol):
    """A way to move a lease's blocks between the server and host memory."""

    def move(self, grant: Grant, first: int, memory: Spans, deadline: Deadline) -> int:
        """Copy whole blocks, starting at the grant's block `first`.

        A fill is copied from `memory`, and a pin into it. The result is how many blocks from
        `first` on are good. Once this returns or raises, nothing touches `memory`.
        """
