"""A pool's next blocks to evict, listed ahead so that one scan serves many. Trio thread."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from gpucache.store.slots import NO_ROWS, Rows, Slots

_SHARE = 8  # list this part of a pool at a time ...
_MAX_LISTED = 1 << 14  # ... but no more than sorts in a millisecond or two
_SAMPLE_ROWS = 4096
_CHUNK_ROWS = 1 << 15
_MAX_COMPLETE_BLOCKS = 4096  # a longer queue costs too much to keep complete


class EvictionQueue:
    """Lists every evictable block whose stamp is below `horizon`, oldest first.

    An entry is stale once its block was used, held or dropped, and is then passed over. Whoever
    makes a block evictable, or changes its stamp, calls `enter`.
    """

    def __init__(self) -> None:
        self.horizon: float = -math.inf
        self._rows = NO_ROWS
        self._stamps = NO_ROWS

    def front(self, slots: Slots, wanted: int, pool_rows: Iterable[Rows]) -> Rows:
        """The `wanted` oldest. `pool_rows` is looked at only if too few are listed."""
        rows = self._listed(slots, wanted)
        if len(rows) < wanted and self.horizon < math.inf:
            self._refill(slots, wanted, list(pool_rows))
            rows = self._rows[:wanted].copy()
        return rows

    def enter(self, slots: Slots, rows: Rows) -> None:
        """These evictable blocks are below the horizon."""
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
            # Close the gaps, so that no stale entry is looked at twice.
            start = len(rows) - count
            rows[start:], stamps[start:] = rows[fresh], stamps[fresh]
            self._rows, self._stamps = self._rows[start:], self._stamps[start:]
            if count >= wanted or count == len(self._rows):
                return self._rows[:wanted].copy()
            width *= 4

    def _refill(self, slots: Slots, wanted: int, pool_rows: list[Rows]) -> None:
        """A sample says how old is old enough, so that most blocks cost one comparison."""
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
    """Large enough to be worth a call, and small enough to stay in the CPU's cache."""
    chunk, count = [NO_ROWS], 0
    for rows in parts:
        chunk.append(rows)
        if (count := count + len(rows)) >= _CHUNK_ROWS:
            yield np.concatenate(chunk)
            chunk, count = [NO_ROWS], 0
    yield np.concatenate(chunk)
