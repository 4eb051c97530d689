"""Decides which segments a tier has, and which pool gets each. Trio thread."""

import itertools
from collections.abc import Iterator, Mapping

from gpucache.store.slots import Slots
from gpucache.store.tiers.inventory import Inventory, OnChange
from gpucache.store.tiers.segments import Segment, Share, SlotPool, TierId, TierSize

_RETRY_AFTER_FAILURE_S = 5.0
_AWAITED_S = 1.0  # A fill that is still waiting asks again sooner than this.
_MOST_WASTE = 16  # A segment suits a pool if whole slots leave less than this part of it.
_LARGE_POOL_SEGMENTS = 8  # A pool of this many times a segment's size can afford that segment.


class Tier(Inventory):
    """An `Inventory` that orders segments and gives them to pools. It is used on the trio thread.

    It only decides. The server makes the `next_order` and destroys what is `disposable`, and
    reports back through `made`, `not_made` and `destroyed`. After `not_made`, the tier orders no
    more spares, and for a few seconds nothing at all.

    Room passes between pools in whole segments, so the more pools there are, the smaller it makes
    them. Where guarantees leave little room for rounding, a tenant's first segments add up to
    exactly its guarantee, and only the others pass to other tenants.
    """

    def __init__(
        self, name: TierId, size: TierSize, slots: Slots, ids: Iterator[int], on_change: OnChange
    ) -> None:
        super().__init__(name, size, slots, ids, on_change)
        self.shares: Mapping[str, Share] = {}  # Only tenants with a quota have one.
        self._tenants = 1
        self._has_exact_guarantees = False
        self._spare_bytes_to_make = self._unallocated_bytes
        self._large: list[Segment] = []  # over twice the size that they were `_measured_for`
        self._measured_for = 0
        self._no_orders_until = 0.0
        self._promised_until = 0.0  # Until then, only a tenant below its guarantee may order.

    @property
    def segment_bytes(self) -> int:
        return self.size.segment_bytes_for(max(self._tenants, len(self._pools)))

    # Tenants

    def share_out(self, shares: Mapping[str, Share], tenants: int) -> None:
        for tenant, before in self.shares.items():
            if tenant not in shares or shares[tenant].guaranteed_bytes < before.guaranteed_bytes:
                for segment in self.by_tenant[tenant].values():
                    segment.is_guaranteed = False
        self.shares, self._tenants = shares, tenants
        guaranteed_bytes = sum(each.guaranteed_bytes for each in shares.values())
        self._has_exact_guarantees = 2 * guaranteed_bytes > self.size.room_bytes

    def most_bytes(self, tenant: str) -> int:
        return self.shares[tenant].most_bytes if tenant in self.shares else self.size.room_bytes

    def is_owed(self, pool: SlotPool, coming: int = 0) -> bool:
        """Whether the pool's tenant is below its guarantee, even with `coming` more slots."""
        return self._owed_slots(pool) > coming

    def surplus_bytes(self, donor: SlotPool, pool: SlotPool) -> int:
        """How much of the donor's room may pass to `pool`. Guarantees count in whole blocks."""
        if donor.tenant == pool.tenant or not self._guaranteed_bytes(donor.tenant):
            return self.size.room_bytes
        beyond_bytes = self._held_bytes(donor.tenant) - self._guaranteed_bytes(donor.tenant)
        return beyond_bytes + donor.slot_bytes - 1

    def _guaranteed_bytes(self, tenant: str) -> int:
        return self.shares[tenant].guaranteed_bytes if tenant in self.shares else 0

    def _held_bytes(self, tenant: str, but: SlotPool | None = None) -> int:
        """The bytes of the tenant's slots, without the empty segments of any pool `but` this."""
        empty = (each for each in self._empty.get(tenant, {}).values() if each.pool)
        lent_bytes = sum(each.slots_bytes for each in empty if each.pool is not but)
        return sum(each.slots * each.slot_bytes for each in self.pools_of(tenant)) - lent_bytes

    def _owed_slots(self, pool: SlotPool) -> int:
        if not (guaranteed_bytes := self._guaranteed_bytes(pool.tenant)):
            return 0
        return (guaranteed_bytes - self._held_bytes(pool.tenant, pool)) // pool.slot_bytes

    def _exact_slots(self, pool: SlotPool, coming: int = 0) -> int:
        """The most slots that the pool's next segment may have, or 0 if that does not matter."""
        return max(0, self._owed_slots(pool) - coming) if self._has_exact_guarantees else 0

    # Finding room for a pool without evicting

    def adopt(self, pool: SlotPool, wanted: int, now: float) -> None:
        """Cut up empty segments that suit the pool until it has `wanted` free slots."""
        while len(pool.free) < wanted:
            exact, late = self._exact_slots(pool), self.late_importers(now)
            empty = (e for own in (pool.tenant, None) for e in self._empty.get(own, {}).values())
            unsuited: set[int] = set()  # Thousands of spares may be of one size.
            for segment in empty:
                if segment.pool is pool or (segment.size_bytes in unsuited and not late):
                    continue
                if self._suits(segment, pool, exact, late):
                    break
                unsuited.add(segment.size_bytes)
            else:
                return
            self._join_pool(segment, pool)
            segment.is_guaranteed = exact > 0

    def grow(self, pool: SlotPool, missing: int, now: float) -> int:
        """Order segments, and retire empty ones to make room. Returns the slots on their way."""
        if missing <= 0:
            return 0
        coming = 0
        for segment in self.ordered.values():
            if coming < missing and self._suits(segment, pool, self._exact_slots(pool, coming)):
                segment.awaited_until = now + _AWAITED_S
                coming += segment.size_bytes // pool.slot_bytes
        if not self._may_order(pool, now):
            suited = (each for each in self.vacating.values() if self._suits(each, pool))
            awaited = (each.size_bytes for each in suited if not each.is_late(now))
            return coming + sum(size // pool.slot_bytes for size in awaited)
        while coming < missing and (
            size := self._order_bytes(pool, self._unallocated_bytes, coming)
        ):
            self._order(size, pool.tenant).awaited_until = now + _AWAITED_S
            coming += size // pool.slot_bytes
        room, chosen = self._room_soon(now), []
        for segment in self._movable(pool, now):
            if coming + self._slots_in(pool, room) >= missing:
                break
            room += segment.size_bytes
            chosen.append(segment)
        if self._order_bytes(pool, room):
            for segment in chosen:
                self.retire(segment, now)
        awaits_room = self._room_soon(now) > self._unallocated_bytes
        if self.is_owed(pool):
            self._promised_until = now + _AWAITED_S if awaits_room and coming < missing else 0
        return coming + (self._slots_in(pool, self._room_soon(now)) if awaits_room else 0)

    def oversized(self) -> Iterator[Segment]:
        """The segments that are too large for their pools, and at least half empty."""
        if self._measured_for != self.segment_bytes:
            self._measured_for = usual = self.segment_bytes
            self._large = [each for each in self.ready.values() if each.size_bytes > 2 * usual]
        self._large = [each for each in self._large if each.retired_at is None]
        for each in self._large:
            is_sparse = 0 < 2 * each.used <= len(each.rows)
            if is_sparse and each.pool and each.size_bytes > self._most_segment_bytes(each.pool):
                yield each

    # Whose blocks are worth evicting for a pool

    def may_pass(self, segment: Segment, pool: SlotPool, late: set[str], now: float) -> bool:
        """Whether another pool's segment could reach `pool` once it is empty."""
        if segment.is_guaranteed and segment.tenant != pool.tenant:
            return False
        if self._may_order(pool, now) and not segment.importers & late:
            return True
        return self._suits(segment, pool, self._exact_slots(pool), late)

    def lacking_bytes(self, pool: SlotPool, now: float) -> int:
        """How much room other pools must give up before a segment can be made for `pool`."""
        lacking = self._least_order_bytes(pool) - self._room_soon(now)
        for segment in self._movable(pool, now):
            if (lacking := lacking - segment.size_bytes) <= 0:
                break
        return lacking

    def late_importers(self, now: float) -> set[str]:
        """The holders that are late to unmap. Retiring more of their segments frees nothing."""
        late = (each for each in self.retired.values() if each.is_late(now))
        return {name for each in late for name in each.importers}

    def _may_order(self, pool: SlotPool, now: float) -> bool:
        return now >= self._no_orders_until and (now >= self._promised_until or self.is_owed(pool))

    def _movable(self, pool: SlotPool, now: float) -> Iterator[Segment]:
        """The empty segments that may be retired to make room for `pool`, the spares first.

        One that another pool waits for is left out, or the two pools would take the same room from
        each other for ever.
        """
        late = self.late_importers(now)
        assigned = (own for tenant, own in self._empty.items() if tenant is not None)
        for own in itertools.chain([self._empty.get(None, {})], assigned):
            for each in reversed(own.values()):
                if (
                    each.pool is not pool
                    and each.awaited_until <= now
                    and not each.importers & late
                ):
                    yield each

    def _suits(
        self, segment: Segment, pool: SlotPool, exact: int = 0, late: set[str] | None = None
    ) -> bool:
        count, waste = divmod(segment.size_bytes, pool.slot_bytes)
        if segment.tenant not in (None, pool.tenant) or not count:
            return False
        if late and segment.importers & late:  # It cannot be replaced by one that fits better.
            return True
        is_whole = waste < self.size.granule_bytes
        if exact:
            return is_whole and (count - exact) * pool.slot_bytes < self.size.granule_bytes
        is_tight = is_whole or waste <= segment.size_bytes // _MOST_WASTE
        return is_tight and segment.size_bytes <= self._most_segment_bytes(pool)

    def _most_segment_bytes(self, pool: SlotPool) -> int:
        affordable_bytes = pool.taken_bytes // _LARGE_POOL_SEGMENTS
        return max(2 * self.segment_bytes, 2 * pool.slot_bytes, affordable_bytes)

    def _order_bytes(self, pool: SlotPool, room_bytes: int, coming: int = 0) -> int:
        """The size of the segment to make for `pool` from `room_bytes`, or 0 if too small."""
        count = min(max(1, self.segment_bytes // pool.slot_bytes), room_bytes // pool.slot_bytes)
        size = self._rounded(min(count, self._exact_slots(pool, coming) or count) * pool.slot_bytes)
        return size if size >= self._least_order_bytes(pool, coming) else 0

    def _least_order_bytes(self, pool: SlotPool, coming: int = 0) -> int:
        worth_bytes = min(self.segment_bytes, self.size.room_bytes) // 4
        count = 1 if self.is_owed(pool, coming) else max(1, -(-worth_bytes // pool.slot_bytes))
        return self._rounded(count * pool.slot_bytes)

    def _rounded(self, size_bytes: int) -> int:
        return size_bytes + -size_bytes % self.size.granule_bytes

    def _room_soon(self, now: float) -> int:
        leaving = (*self.retired.values(), *self.vacating.values())
        return self._unallocated_bytes + sum(e.size_bytes for e in leaving if not e.is_late(now))

    def _slots_in(self, pool: SlotPool, room_bytes: int) -> int:
        return room_bytes // pool.slot_bytes if self._order_bytes(pool, room_bytes) else 0

    # Room that is used outside the tier

    @property
    def overdrawn_bytes(self) -> int:
        """The bytes of segments that must be destroyed before the room that was lent is free."""
        return max(0, -self._unallocated_bytes)

    def lend(self, size_bytes: int) -> None:
        """Take room out of the tier, for the carriers of a suspend. A negative size returns it."""
        self._unallocated_bytes -= size_bytes
        if size_bytes < 0:
            # Whole segments were destroyed, which may have been more than was lent.
            self._spare_bytes_to_make = self._unallocated_bytes
        self._on_change(None)

    # Orders

    def next_order(self) -> Segment | None:
        """The segment to make next: one that a pool waits for, or else a spare to fill the room."""
        spare = min(self._spare_bytes_to_make, self._unallocated_bytes, self.segment_bytes)
        if spare > 0 and not self.ordered:
            self._order(spare, None)
        return next(iter(self.ordered.values()), None)

    def not_made(self, segment: Segment, now: float) -> None:
        self._unallocated_bytes += self.ordered.pop(segment.id).size_bytes
        self._spare_bytes_to_make = 0
        self._no_orders_until = now + _RETRY_AFTER_FAILURE_S
        self._on_change(segment.tenant)

    def _order(self, size_bytes: int, tenant: str | None) -> Segment:
        self._spare_bytes_to_make = max(0, self._spare_bytes_to_make - size_bytes)
        return super()._order(size_bytes, tenant)
