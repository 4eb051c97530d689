"""What PagedKV needs of an engine's pages, wherever they are."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.cuda.device import Device
from gpucache.memory.spans import Addresses
from gpucache.transport.shared.attachment import Places

LAYER_GROUPS = 4  # a load delivers its layers in this many steps
BOUNCE_BYTES = 32 << 20  # blocks that travel by lane pass through host memory, this much at a time


@dataclass(frozen=True, slots=True)
class PageCopy:
    places: Places
    page_ids: Addresses  # a row for each block
    to_pages: bool
    deadline: Deadline
    # Called with n once the layers below n are in place, or queued before the events beside it.
    on_layers: Callable[[int, list[int]], None] | None = None


class Pages(Protocol):
    @property
    def device(self) -> Device | None: ...

    def mark(self, stream: Any) -> tuple[int, int] | None:
        """The engine's stream, and an event at its present end. The engine's thread."""

    def reach(self, event: int, deadline: Deadline) -> None:
        """Wait until the engine's work before a mark is done."""

    def order(self, stream: Any, events: list[int]) -> None:
        """Make the engine's stream wait for our events. The engine's thread."""

    def discard(self, events: list[int]) -> None: ...

    def copying(self, job: PageCopy) -> AbstractContextManager[None]:
        """Entering starts the copy. After leaving, or a failure, nothing is still being copied."""

    def bounce(
        self, size_bytes: int, deadline: Deadline, *, to_pages: bool
    ) -> AbstractContextManager[int]:
        """The address of host memory that `copying` can reach."""

    def close(self) -> None: ...


def runs(addresses: Addresses, block_bytes: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each stretch of blocks that lie end to end."""
    bounds = [0, *(np.flatnonzero(np.diff(addresses) != block_bytes) + 1).tolist(), len(addresses)]
    return itertools.pairwise(bounds)


def layer_groups(layers: int, *, by_layer: bool) -> list[int]:
    """Where each group of layers ends."""
    groups = LAYER_GROUPS if by_layer else 1
    return sorted({-(-layers * group // groups) for group in range(1, groups + 1)})
