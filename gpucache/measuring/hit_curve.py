"""The hits that the store's eviction would give a trace at every capacity, in one pass. Any thread.

Under LRU a larger store holds all that a smaller one does. So each block of a request has a least
capacity at which it hits: the number of distinct blocks used since, itself included. A test checks
that the curve agrees with MemoryStore.
"""

import itertools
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


def hit_curve(
    requests: Iterable[Sequence[int]], blocks: int, engine_hits: Iterable[int] = ()
) -> HitCurve:
    """Each request gets its stored prefix, then puts its chain. `blocks` is their total length.

    `engine_hits` has the blocks at the head of each request that its engine needs no load for.
    """
    order, needs = _UseOrder(blocks), [np.empty(0, np.int64)]
    for chain, own in zip(
        requests, itertools.chain(engine_hits, itertools.repeat(0)), strict=False
    ):
        needs.append(order.use(chain)[own:])
    return HitCurve(blocks, len(order), np.sort(np.concatenate(needs)))


def hits_in_engines(requests: Sequence[Sequence[int]], engines: int, capacity: int) -> list[int]:
    """Each request's hits in its engine's own cache, if the engines take the requests in turn."""
    hits = [0] * len(requests)
    for engine in range(engines):
        own = requests[engine::engines]
        order = _UseOrder(sum(map(len, own)))
        hits[engine::engines] = [int((order.use(chain) <= capacity).sum()) for chain in own]
    return hits


class _UseOrder:
    """The order in which blocks were last used, over at most `uses` uses. One call owns it."""

    def __init__(self, uses: int) -> None:
        self._last_use: dict[int, int] = {}
        self._superseded = _CountingSet(uses)
        self._now = 0

    def __len__(self) -> int:
        return len(self._last_use)

    def use(self, chain: Sequence[int]) -> NDArray[np.int64]:
        """Returns the least capacity at which each block of the chain's known prefix hits."""
        uses = np.array([self._last_use.get(block, -1) for block in chain], np.int64)
        prefix = uses[np.logical_and.accumulate(uses >= 0)]
        needs = np.maximum.accumulate(self._now - prefix - self._superseded.count_from(prefix))
        self._superseded.add(np.unique(uses[uses >= 0]))
        distinct = dict.fromkeys(chain)
        self._last_use.update(zip(reversed(distinct), itertools.count(self._now)))
        self._now += len(distinct)
        return needs


class _CountingSet:
    """A set of numbers below `size` that can count its members from any number upwards.

    It is a tree of prefix sums with 64 children a node, so that a batch takes a few NumPy calls.
    One `_UseOrder` owns it.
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
