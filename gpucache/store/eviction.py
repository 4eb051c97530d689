"""Chooses the blocks that leave a tier first: the least recently used. Trio thread.

Within a pool the order is exact. Between pools, room moves a segment at a time, when that segment's
blocks are on average older than those that the pool in need would otherwise lose. A guarantee comes
before age: a tenant never gives up room within its guarantee, and is given room up to it.
"""

import heapq
import math

from gpucache.store.segments import Segment, SlotPool
from gpucache.store.slots import NO_ROWS, Rows, Slots
from gpucache.store.tier import Tier


def victims(slots: Slots, tier: Tier, pool: SlotPool, wanted: int, before: int, now: float) -> Rows:
    """Unheld blocks of one pool, older than the stamp `before`, whose leaving gives `pool` room."""
    own = oldest(slots, pool, wanted, before)
    stamp_limit = int(slots.stamp[own[-1]]) if len(own) == wanted else before
    rows = _oldest_segment(slots, tier, pool, tier.donors(pool, now), stamp_limit, now)
    return rows if len(rows) else own


def borrowed(slots: Slots, tier: Tier, pool: SlotPool, now: float) -> Rows:
    """Another tenant's blocks, of any age, in room that is guaranteed to the tenant of `pool`."""
    donors = [each for each in tier.donors(pool, now) if each.tenant != pool.tenant]
    return _oldest_segment(slots, tier, pool, donors, math.inf, now)


def tenants_oldest(
    slots: Slots, tier: Tier, tenant: str, size_bytes: int, before: int, most: float = math.inf
) -> Rows:
    """Up to `size_bytes` of unheld blocks, from whichever of the tenant's pools has its oldest."""
    if size_bytes <= 0:
        return NO_ROWS
    fronts = (
        oldest(slots, pool, int(min(most, -(-size_bytes // pool.slot_bytes))), before)
        for pool in tier.pools_of(tenant)
    )
    return min(filter(len, fronts), key=lambda rows: slots.stamp[rows[0]], default=NO_ROWS)


def oldest(slots: Slots, pool: SlotPool, wanted: int, before: int) -> Rows:
    """Up to `wanted` of the pool's own unheld blocks that are older than `before`, oldest first."""
    rows = pool.queue.front(slots, wanted, (segment.rows for segment in pool.segments))
    return rows[slots.stamp[rows] < before]


def _oldest_segment(
    slots: Slots,
    tier: Tier,
    pool: SlotPool,
    segments: list[Segment],
    stamp_limit: float,
    now: float,
) -> Rows:
    """The blocks of the unheld segment with the least mean stamp, if below `stamp_limit`."""
    # Stamps only rise, so a segment's last mean is a lower bound, and few need computing again.
    donors = [
        (each.stamp, each.id, each)
        for each in segments
        if each.stamp < stamp_limit and not _held(slots, each)
    ]
    heapq.heapify(donors)
    while donors:
        _, _, segment = donors[0]
        committed = slots.keyspace[segment.selector] != 0
        mean = float(slots.stamp[segment.selector][committed].mean())
        if mean <= segment.stamp:
            rows: Rows = segment.rows[committed]
            return rows if tier.could_serve(pool, [each for *_, each in donors], now) else NO_ROWS
        segment.stamp = mean
        heapq.heappop(donors)
        if mean < stamp_limit:
            heapq.heappush(donors, (mean, segment.id, segment))
    return NO_ROWS


def _held(slots: Slots, segment: Segment) -> bool:
    """Whether any slot is held. The last one found held is checked first, to save a scan."""
    if not slots.holds[segment.rows[segment.held_slot]]:
        segment.held_slot = int(slots.holds[segment.selector].argmax())
    return bool(slots.holds[segment.rows[segment.held_slot]])
