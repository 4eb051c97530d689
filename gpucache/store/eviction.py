"""Which blocks leave a tier first: the least recently used. Trio thread.

Within a pool that is exact. Room moves between pools a segment at a time, when a segment's blocks
are on average older than those that the pool in need would otherwise lose.
"""

import heapq

from gpucache.store.segments import Pool, Segment
from gpucache.store.slots import Rows, Slots
from gpucache.store.tier import Tier


def victims(slots: Slots, tier: Tier, pool: Pool, wanted: int, before: int, now: float) -> Rows:
    """Unheld blocks of one pool, older than the stamp `before`, whose leaving gives `pool` room."""
    own = oldest(slots, pool, wanted, before)
    bar = int(slots.stamp[own[-1]]) if len(own) == wanted else before
    # Blocks only get newer, so a remembered mean is a lower bound: most need no second look.
    donors = [
        (each.stamp, each.id, each)
        for each in tier.donors(pool, now)
        if each.stamp < bar and not _held(slots, each)
    ]
    heapq.heapify(donors)
    while donors:
        _, _, segment = donors[0]
        rows: Rows = segment.rows[slots.shelf[segment.rows] != 0]
        mean = float(slots.stamp[rows].mean())
        if mean <= segment.stamp:
            given = sum(each.size_bytes for _, _, each in donors)
            return rows if tier.could_serve(pool, given, now) else own
        segment.stamp = mean
        heapq.heappop(donors)
        if mean < bar:
            heapq.heappush(donors, (mean, segment.id, segment))
    return own


def oldest(slots: Slots, pool: Pool, wanted: int, before: int) -> Rows:
    """Up to `wanted` of the pool's own unheld blocks that are older than `before`, oldest first."""
    rows = pool.queue.front(slots, wanted, (segment.rows for segment in pool.segments))
    return rows[slots.stamp[rows] < before]


def _held(slots: Slots, segment: Segment) -> bool:
    """One slot that is still held saves looking at the rest."""
    if not slots.holds[segment.rows[segment.held_slot]]:
        segment.held_slot = int(slots.holds[segment.rows].argmax())
    return bool(slots.holds[segment.rows[segment.held_slot]])
