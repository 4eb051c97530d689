"""Chooses the blocks that leave a tier first: the least recently used. Trio thread.

Within a pool the order is exact. Between pools, room moves a segment at a time, when the donor can
empty one by losing only blocks well older than those that the pool in need would otherwise lose. A
guarantee comes before age: a tenant never gives up room within its guarantee, and is given room up
to it.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpucache.base.index import NO_ROWS, Rows
from gpucache.store.blocks import STAMPS_PER_S, Blocks
from gpucache.store.keyspaces import keys_of
from gpucache.store.tiers.segments import Segment, SlotPool
from gpucache.store.tiers.tier import Tier

ONE_USE_S = 5  # Ranks and cache groups that use a key within this long serve the same request.
_MARGIN = 8  # A donor's blocks must be older by this part, or equals would trade segments for ever.
_MOST_LEVELLED = 8192  # at once


@dataclass(frozen=True, slots=True)
class Donation:
    """Once `victims` have left, the rest of the segment's blocks fit in the pool's other slots."""

    segment: Segment
    victims: Rows


class Eviction:
    """The choices of one tier. It is used on the trio thread, and drops nothing itself."""

    def __init__(self, blocks: Blocks, tier: Tier) -> None:
        self._blocks = blocks
        self._slots = blocks.slots
        self._tier = tier

    def oldest(self, pool: SlotPool, wanted: int, before: float) -> Rows:
        """Up to `wanted` of the pool's evictable blocks that are older than `before`, in order."""
        width = wanted
        while wanted > 0:
            rows = pool.queue.front(self._slots, width, (each.rows for each in pool.segments))
            rows = rows[self._slots.stamp[rows] < before]
            if not self._level(pool.tenant, rows):
                return rows[:wanted]
            width = max(wanted, min(4 * width, _MOST_LEVELLED))
        return NO_ROWS

    def tenants_oldest(
        self, tenant: str, size_bytes: int, before: float, most: float = math.inf
    ) -> Rows:
        """Up to `size_bytes` of blocks, from whichever of the tenant's pools has its oldest."""
        fronts = [
            self.oldest(pool, int(min(most, -(-size_bytes // pool.slot_bytes))), before)
            for pool in self._tier.pools_of(tenant)
        ]
        stamp = self._slots.stamp
        first, *others = sorted(filter(len, fronts), key=lambda rows: stamp[rows[0]]) or [NO_ROWS]
        return first[stamp[first] <= stamp[others[0][-1]]] if others else first

    def choose(
        self, pool: SlotPool, wanted: int, before: int, now: float, *, is_owed: bool
    ) -> Donation | Rows:
        """Another pool's segment that is worth less than the pool's own oldest, or else those."""
        if is_owed and (borrowed := self._donation(pool, math.inf, now, pool.tenant)):
            return borrowed
        own = self.oldest(pool, wanted, before)
        stamp_limit = before
        if len(own) == wanted:
            stamp_limit = int(self._slots.stamp[own[-1]])
            stamp_limit -= (self._blocks.latest_stamp - stamp_limit) // _MARGIN
        return self._donation(pool, stamp_limit, now) or own

    def is_held(self, segment: Segment) -> bool:
        """Whether any slot is held. The last one found held is checked first, to save a scan."""
        holds = self._slots.holds
        if not holds[segment.rows[segment.held_slot]]:
            segment.held_slot = int(holds[segment.selector].argmax())
        return bool(holds[segment.rows[segment.held_slot]])

    def _level(self, tenant: str, rows: Rows) -> bool:
        """Give each block the stamp of its key's last use by the other ranks of its request.

        A hit needs every rank, but the ranks come one after another, so the first one's head would
        leave before the last one's tail. Returns whether any stamp has risen.
        """
        blocks, stamp, has_risen = self._blocks, self._slots.stamp, False
        if not len(rows) or blocks.keyspaces.count(tenant) < 2:
            return False
        ids = self._slots.keyspace[rows]
        for keyspace in map(blocks.keyspaces.by_id.__getitem__, set(ids.tolist())):
            if siblings := blocks.keyspaces.siblings(keyspace):
                own = rows[ids == keyspace.id]
                keys = keys_of(self._slots.name[own])
                found = blocks.index.find(np.concatenate([each.names(keys) for each in siblings]))
                found = found.reshape(len(siblings), -1)
                leads = stamp[found] - stamp[own]
                leads = (leads * ((found >= 0) & (leads <= ONE_USE_S * STAMPS_PER_S))).max(axis=0)
                if (rises := leads > 0).any():
                    blocks.touch(own[rises], (stamp[own] + leads)[rises])
                    has_risen = True
        return has_risen

    def _donation(
        self, pool: SlotPool, stamp_limit: float, now: float, but_tenant: str | None = None
    ) -> Donation | None:
        """The donation whose newest victim is the oldest, if that is below `stamp_limit`."""
        # Stamps only rise, so a pool's last price is a lower bound, and few need computing again.
        donors = [
            (price, number, each)
            for number, each in enumerate(self._tier.pools())
            if (price := each.least_price) < stamp_limit
            and each is not pool
            and each.tenant != but_tenant
        ]
        heapq.heapify(donors)
        late = self._tier.late_importers(now) if donors else set()
        while donors:
            least_price, number, donor = heapq.heappop(donors)
            if (offer := self._offer(donor, pool, late, now)) is None:
                continue
            price = int(self._slots.stamp[offer.victims[-1]]) if len(offer.victims) else -math.inf
            donor.note_price(price)
            if price <= least_price:
                others = [donor, *(each for *_, each in donors)]
                is_useful = self._is_enough(offer.segment, others, pool, stamp_limit, late, now)
                return offer if is_useful else None
            if price < stamp_limit:
                heapq.heappush(donors, (price, number, donor))
        return None

    def _offer(
        self, donor: SlotPool, pool: SlotPool, late: set[str], now: float
    ) -> Donation | None:
        """The donor's segment with the fewest blocks to move, and what it would lose."""
        if (surplus_bytes := self._tier.surplus_bytes(donor, pool)) < donor.slot_bytes:
            return None
        usual = len(next(reversed(donor.segments)).rows)
        leaving = self.oldest(donor, usual - len(donor.free), math.inf)
        for segment in self._emptiest_first(donor, leaving, usual):
            if segment.slots_bytes <= surplus_bytes and self._may_pass(segment, pool, late, now):
                wanted = len(segment.rows) - len(donor.free)
                victims = (
                    leaving if wanted == len(leaving) else self.oldest(donor, wanted, math.inf)
                )
                return Donation(segment, victims) if len(victims) >= wanted else None
        return None

    def _emptiest_first(self, donor: SlotPool, leaving: Rows, usual: int) -> Iterator[Segment]:
        ready, gone = self._tier.ready, self._slots.count_by_segment(leaving)
        likely = map(ready.__getitem__, gone | self._slots.count_by_segment(donor.free.top(usual)))
        ranked = sorted(likely, key=lambda each: each.used - gone[each.id])
        return itertools.chain(ranked, donor.segments)

    def _may_pass(self, segment: Segment, pool: SlotPool, late: set[str], now: float) -> bool:
        is_allowed = segment.used > 0 and self._tier.may_pass(segment, pool, late, now)
        return is_allowed and not self.is_held(segment)

    def _is_enough(
        self,
        first: Segment,
        donors: list[SlotPool],
        pool: SlotPool,
        stamp_limit: float,
        late: set[str],
        now: float,
    ) -> bool:
        """Whether these donors could give up the room for one of the pool's segments."""
        if (lacking_bytes := self._tier.lacking_bytes(pool, now)) <= first.size_bytes:
            return True
        given_bytes: Counter[str] = Counter()
        for donor in donors:
            surplus_bytes = self._tier.surplus_bytes(donor, pool)
            wanted = (lacking_bytes + self._tier.size.segment_bytes_for(1)) // donor.slot_bytes + 1
            spare = len(donor.free) + len(self.oldest(donor, wanted, stamp_limit))
            for segment in donor.segments:
                fits = given_bytes[donor.tenant] + segment.slots_bytes <= surplus_bytes
                if fits and len(segment.rows) <= spare and self._may_pass(segment, pool, late, now):
                    given_bytes[donor.tenant] += segment.slots_bytes
                    spare -= len(segment.rows)
                    if (lacking_bytes := lacking_bytes - segment.size_bytes) <= 0:
                        return True
        return False
