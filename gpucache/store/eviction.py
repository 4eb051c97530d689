"""Which blocks leave a tier first: the least recently used. Trio thread.

Within a pool that is exact. Room moves between pools a segment at a time, when a segment's blocks
are on average older than those that the pool in need would otherwise lose.
"""

import numpy as np
from numpy.typing import NDArray

from gpucache.store.segments import Pool
from gpucache.store.slots import NO_ROWS, Rows, Slots
from gpucache.store.tier import Tier

_QUEUE_SHARE = 8  # list this part of a pool at a time, so that one scan serves many evictions


def victims(slots: Slots, tier: Tier, pool: Pool, wanted: int, before: int, now: float) -> Rows:
    """Unheld blocks of one pool, older than the stamp `before`, whose leaving gives `pool` room."""
    own = oldest(slots, pool, wanted, before)
    bar = int(slots.stamp[own[-1]]) if len(own) == wanted else before
    laggards = tier.laggards(now)
    others = [
        each
        for each in tier.ready.values()
        if each.used and each.pool is not pool and not each.importers & laggards
    ]
    # Stamps only grow, so a remembered mean is a lower bound, and most need no second look.
    while others and (segment := min(others, key=lambda each: each.stamp)).stamp < bar:
        rows: Rows = segment.rows[slots.shelf[segment.rows] != 0]
        if slots.holds[segment.rows].any():
            others.remove(segment)
        elif (mean := float(slots.stamp[rows].mean())) > segment.stamp:
            segment.stamp = mean
        else:
            return rows
    return own


def oldest(slots: Slots, pool: Pool, wanted: int, before: int) -> Rows:
    """Up to `wanted` of the pool's own unheld blocks that are older than `before`, oldest first."""
    rows = _front_of_queue(slots, pool, wanted)
    if len(rows) < wanted:
        _refill_queue(slots, pool, wanted)
        rows = pool.queue[:wanted]
    return rows[slots.stamp[rows] < before]


def _front_of_queue(slots: Slots, pool: Pool, wanted: int) -> Rows:
    """Pass over what was used, held or dropped since it was listed."""
    width = 2 * wanted
    while True:
        rows, stamps = pool.queue[:width], pool.queue_stamps[:width]
        valid = np.flatnonzero((slots.stamp[rows] == stamps) & _evictable(slots, rows))
        if len(valid) >= wanted or width >= len(pool.queue):
            start = valid[0] if len(valid) else width
            pool.queue, pool.queue_stamps = pool.queue[start:], pool.queue_stamps[start:]
            return rows[valid[:wanted]]
        width *= 4


def _refill_queue(slots: Slots, pool: Pool, wanted: int) -> None:
    rows = np.concatenate([NO_ROWS, *(segment.rows for segment in pool.segments)])
    rows = rows[_evictable(slots, rows)]
    count = wanted + len(rows) // _QUEUE_SHARE
    if count < len(rows):
        rows = rows[np.argpartition(slots.stamp[rows], count)[:count]]
    pool.queue = rows[np.argsort(slots.stamp[rows])]
    pool.queue_stamps = slots.stamp[pool.queue]


def _evictable(slots: Slots, rows: Rows) -> NDArray[np.bool_]:
    evictable: NDArray[np.bool_] = (slots.shelf[rows] != 0) & (slots.holds[rows] == 0)
    return evictable
