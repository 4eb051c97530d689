"""A lease as the client sees it, and the one interface of the paths that move its bytes."""

from dataclasses import dataclass
from typing import Protocol

from gpucache.base.deadline import Deadline
from gpucache.memory.spans import Addresses, Spans


@dataclass(frozen=True, slots=True)
class Grant:
    number: int
    is_fill: bool
    block_bytes: int
    positions: Addresses  # for each of its blocks, which of the caller's keys it is for
    segments: Addresses  # the blocks' places; empty unless the shared path was asked for
    offsets: Addresses


class DataPath(Protocol):
    def move(self, grant: Grant, first: int, memory: Spans, deadline: Deadline) -> int:
        """Copy whole blocks, from the grant's `first` on: from `memory` if a fill, else into it.

        Returns how many, from `first`, are good. Nothing touches `memory` afterwards.
        """
