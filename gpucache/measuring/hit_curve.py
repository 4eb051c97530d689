"""The hits that the store's eviction would give a trace at every capacity, in one pass. Any thread.

Under LRU a larger store holds all that a smaller one does. So each block of a request has a least
capacity at which it hits: the number of distinct blocks used since, itself included. A test checks
that the curve agrees with MemoryStore.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_FAN_BITS = 6


@dataclass(frozen=True, slots=True)
class HitCurve:
    """How many blocks of a trace hit at each capacity. A capacity is a number of blocks."""

    blocks: int
    distinct_blocks: int
    needs: NDArray[np.int64]  # the least capacity of each block that can hit, in rising order

    def hits(self, capacity: int) -> int:
        return int(self.needs.searchsorted(min(capacity, self.blocks), "right"))

    def capacity_for(self, hits: int) -> int:
        return int(self.needs[hits - 1]) if hits else 0


def hit_curve(requests: Iterable[Sequence[int]], blocks: int) -> HitCurve:
    """Each request gets its stored prefix, then puts its chain. `blocks` is their total length."""
    last_use: dict[int, int] = {}
    superseded, now = _CountingSet(blocks), 0
    needs = [np.empty(0, np.int64)]
    for chain in requests:
        uses = np.array([last_use.get(block, -1) for block in chain], np.int64)
        prefix = uses[np.logical_and.accumulate(uses >= 0)]
        if len(prefix):
            needs.append(np.maximum.accumulate(now - prefix - superseded.count_from(prefix)))
        superseded.add(np.unique(uses[uses >= 0]))
        distinct = dict.fromkeys(chain)
        last_use.update(zip(reversed(distinct), range(now, now + len(distinct)), strict=True))
        now += len(distinct)
    return HitCurve(blocks, len(last_use), np.sort(np.concatenate(needs)))


class _CountingSet:
    """A set of numbers below `size` that can count its members from any number upwards.

    It is a tree of prefix sums with 64 children a node, so that a batch takes a few NumPy calls.
    One call of `hit_curve` owns it.
    """

    def __init__(self, size: int) -> None:
        self._count = 0
        self._shifts = np.arange(0, max(1, size.bit_length()), _FAN_BITS)[:, None]
        rows = (size >> self._shifts + _FAN_BITS) + 1
        self._first_rows = np.cumsum(rows, axis=0) - rows
        # For each level, node and child, this counts the members under the earlier children.
        self._before = np.zeros((int(rows.sum()), 1 << _FAN_BITS), np.int32)
        self._later = np.triu(np.ones((1 << _FAN_BITS,) * 2, np.int32), 1)

    def add(self, numbers: NDArray[np.int64]) -> None:
        """`numbers` must be in rising order, and not yet in the set."""
        if not len(numbers):
            return
        rows, children = (each.ravel() for each in self._places(numbers))
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        self._before[rows[starts]] += np.add.reduceat(self._later[children], starts)
        self._count += len(numbers)

    def count_from(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        counts: NDArray[np.int64] = self._count - self._before[self._places(numbers)].sum(axis=0)
        return counts

    def _places(self, numbers: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        rows, children = np.divmod(numbers >> self._shifts, 1 << _FAN_BITS)
        return self._first_rows + rows, children
