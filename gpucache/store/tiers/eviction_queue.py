"""Lists a pool's oldest blocks ahead of time, so one scan serves many evictions. Trio thread."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from gpucache.base.index import NO_ROWS, Rows
from gpucache.store.slots import Slots

_SHARE = 8  # One scan lists an eighth of the pool.
_MAX_LISTED = 1 << 14  # This many can be sorted in a millisecond or two.
_SAMPLE_ROWS = 4096
_CHUNK_ROWS = 1 << 15
_MAX_COMPLETE_BLOCKS = 4096  # Beyond this, inserting every new block costs too much.


class EvictionQueue:
    """Every evictable block of one pool whose stamp is below `horizon`, oldest first.

    Whoever makes a block evictable, or changes its stamp, calls `enter`, on the trio thread. An
    entry is stale once its block has been used, held or dropped, and is then skipped. The queue
    holds nothing that the slots do not, so it can be replaced by an empty one at any time.
    """

    def __init__(self) -> None:
        self.horizon: float = -math.inf
        self._rows = NO_ROWS
        self._stamps = NO_ROWS

    def front(self, slots: Slots, wanted: int, pool_rows: Iterable[Rows]) -> Rows:
        """The `wanted` oldest blocks. `pool_rows` is scanned only if too few are listed."""
        rows = self._listed(slots, wanted)
        if len(rows) < wanted and self.horizon < math.inf:
            self._refill(slots, wanted, list(pool_rows))
            rows = self._rows[:wanted].copy()
        return rows

    def enter(self, slots: Slots, rows: Rows) -> None:
        """Add evictable blocks whose stamps are below the horizon."""
        stamps = slots.stamp[rows]
        near = slice(*self._stamps.searchsorted([stamps.min(), stamps.max() + 1]))
        listed = self._rows[near][slots.stamp[self._rows[near]] == self._stamps[near]]
        rows = np.setdiff1d(rows, listed)
        rows = rows[np.argsort(slots.stamp[rows])]
        places = self._stamps.searchsorted(slots.stamp[rows])
        self._rows = np.insert(self._rows, places, rows)
        self._stamps = np.insert(self._stamps, places, slots.stamp[rows])
        if self.horizon == math.inf and len(self._rows) > _MAX_COMPLETE_BLOCKS:
            self.horizon = int(self._stamps[-1])

    def _listed(self, slots: Slots, wanted: int) -> Rows:
        width = 2 * wanted
        while True:
            rows, stamps = self._rows[:width], self._stamps[:width]
            fresh = (slots.stamp[rows] == stamps) & slots.evictable(rows)
            count = int(fresh.sum())
            # Stale entries are removed here, so that none is checked twice.
            start = len(rows) - count
            rows[start:], stamps[start:] = rows[fresh], stamps[fresh]
            self._rows, self._stamps = self._rows[start:], self._stamps[start:]
            if count >= wanted or count == len(self._rows):
                return self._rows[:wanted].copy()
            width *= 4

    def _refill(self, slots: Slots, wanted: int, pool_rows: list[Rows]) -> None:
        """Choose the horizon from a sample, so that most blocks cost only one comparison."""
        total = sum(map(len, pool_rows))
        stride = total // _SAMPLE_ROWS | 1
        sample = np.concatenate([NO_ROWS, *(rows[::stride] for rows in pool_rows)])
        stamps = np.sort(slots.stamp[sample[slots.evictable(sample)]])
        place = (wanted + min(total // _SHARE, _MAX_LISTED)) // stride + 1
        while True:
            self.horizon = int(stamps[place]) if place < len(stamps) else math.inf
            old = [rows[slots.stamp.take(rows) < self.horizon] for rows in _chunks(pool_rows)]
            rows = np.concatenate([each[slots.evictable(each)] for each in old])
            if len(rows) >= wanted or self.horizon == math.inf:
                break
            place *= 2
        self._rows = rows[np.argsort(slots.stamp[rows])]
        self._stamps = slots.stamp[self._rows]


def _chunks(parts: list[Rows]) -> Iterator[Rows]:
    """Join arrays into chunks that are worth a NumPy call and still fit the CPU's cache."""
    chunk, count = [NO_ROWS], 0
    for rows in parts:
        chunk.append(rows)
        if (count := count + len(rows)) >= _CHUNK_ROWS:
            yield np.concatenate(chunk)
            chunk, count = [NO_ROWS], 0
    yield np.concatenate(chunk)
