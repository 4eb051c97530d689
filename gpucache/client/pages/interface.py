"""What PagedKV needs of an engine's pages, on a GPU or the CPU."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.cuda.device import Device
from gpucache.memory.spans import Addresses
from gpucache.transport.checks import Checks
from gpucache.transport.data_path import Places

LAYER_GROUPS = 4  # A load delivers its layers in this many steps.
BOUNCE_BYTES = 32 << 20  # Blocks that travel by lane pass through host memory, this much at a time.


@dataclass(frozen=True, slots=True)
class PageCopy:
    """One copy between blocks that this process can reach and their pages."""

    places: Places
    page_ids: Addresses  # It has a row for each block.
    to_pages: bool
    deadline: Deadline
    # This is called with a number of layers, and the events after which they are in place.
    on_layers: Callable[[int, list[int]], None] | None = None
    is_packed: bool = False
    checks: Checks | None = None  # The copy notes what it finds here. Packed blocks need it.


class Pages(Protocol):
    """The engine's thread calls `mark` and `order`. The other methods run on any thread."""

    @property
    def device(self) -> Device | None: ...

    def mark(self, stream: Any) -> tuple[int, int] | None:
        """Return the engine's stream and an event after its queued work, or None on the CPU."""

    def wait_for_mark(self, event: int, deadline: Deadline, pause_s: float) -> None:
        """Wait until the engine's work before a mark is done, for `pause_s` at a time or more."""

    def order(self, stream: Any, events: list[int]) -> None:
        """Make the engine's stream wait for our events."""

    def discard(self, events: list[int]) -> None:
        """Destroy events that came from `mark` or through `on_layers`. It never fails."""

    def copying(self, job: PageCopy) -> AbstractContextManager[None]:
        """Entering starts the copy. After leaving, or a failure, nothing is still being copied."""

    def bounce(
        self, size_bytes: int, deadline: Deadline, *, to_pages: bool
    ) -> AbstractContextManager[int]:
        """Lend host memory that `copying` can reach, and give its address."""

    def close(self) -> None: ...


def stretches_of(addresses: Addresses, block_bytes: int) -> Iterator[tuple[int, int]]:
    """Return the start and stop of each stretch of blocks that lie end to end."""
    bounds = [0, *(np.flatnonzero(np.diff(addresses) != block_bytes) + 1).tolist(), len(addresses)]
    return itertools.pairwise(bounds)


def layer_groups(layers: int, *, by_layer: bool) -> list[int]:
    """Return the number of layers that are complete after each group."""
    groups = LAYER_GROUPS if by_layer else 1
    return sorted({-(-layers * group // groups) for group in range(1, groups + 1)})
