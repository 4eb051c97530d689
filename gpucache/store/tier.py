"""Decides which segments a tier has, and which pool gets each. Trio thread."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from gpucache.store.eviction_queue import EvictionQueue
from gpucache.store.segments import Segment, Share, SlotPool, TierId, TierSize
from gpucache.store.slots import Rows, SegmentId, Slots, selector_of

UNMAP_WAIT_S = 1.0  # After this long, nobody waits for a retired segment's room.
_RETRY_AFTER_FAILURE_S = 5.0
_AWAITED_S = 1.0  # A fill that is still waiting asks again sooner than this.


class Tier:
    """The segments and pools of the host or of one GPU. It is used on the trio thread.

    A segment is ordered, then ready, then retired. The tier only decides. The server makes the
    `next_order` and destroys what is `disposable`, and reports back through `made`, `not_made` and
    `destroyed`. `on_change` tells it that there may be such work.

    A segment counts against the room from its order until its destruction, so the tier never has
    more than its room. After `not_made`, the tier orders no more spares, and for a few seconds
    nothing at all.
    """

    def __init__(
        self,
        name: TierId,
        size: TierSize,
        slots: Slots,
        ids: Iterator[int],
        on_change: Callable[[], None],
    ) -> None:
        self.name = name
        self.size = size
        self.ordered: dict[SegmentId, Segment] = {}
        self.ready: dict[SegmentId, Segment] = {}
        self.retired: dict[SegmentId, Segment] = {}
        self.shares: dict[str, Share] = {}  # Only tenants with a quota have one.
        self._slots = slots
        self._ids = ids
        self._on_change = on_change
        self._pools: dict[tuple[str, int], SlotPool] = {}
        self._unallocated_bytes = size.room_bytes - size.room_bytes % size.granule_bytes
        self._spare_bytes_to_make = self._unallocated_bytes
        self._no_orders_until = 0.0
        self._promised_until = 0.0  # Until then, only a tenant below its guarantee may order.

    # Tenants

    def pools(self) -> Iterable[SlotPool]:
        return self._pools.values()

    def pools_of(self, tenant: str) -> list[SlotPool]:
        return [each for each in self._pools.values() if each.tenant == tenant]

    def taken_bytes(self, tenant: str) -> int:
        """The bytes of the tenant's slots that are not free, which is what its quota limits."""
        return sum(each.taken_bytes for each in self.pools_of(tenant))

    def most_bytes(self, tenant: str) -> int:
        return self.shares[tenant].most_bytes if tenant in self.shares else self.size.room_bytes

    def is_owed(self, pool: SlotPool, coming: int = 0) -> bool:
        """Whether the pool's tenant is below its guarantee, even with `coming` more slots."""
        if (share := self.shares.get(pool.tenant)) is None or not share.guaranteed_bytes:
            return False
        own = (each for own in self.pools_of(pool.tenant) for each in own.segments)
        held_bytes = sum(each.size_bytes for each in own if each.used or each.pool is pool)
        return held_bytes + coming * pool.slot_bytes < share.guaranteed_bytes

    # Slots

    def pool(self, tenant: str, block_bytes: int) -> SlotPool:
        """The pool for such blocks. Do not keep it: the tier forgets a pool without segments."""
        slot_bytes = max(block_bytes, self.size.least_slot_bytes)
        return self._pools.get((tenant, slot_bytes)) or SlotPool(tenant, slot_bytes)

    def take(self, pool: SlotPool, most: int) -> Rows:
        """Take up to `most` free slots, in address order so that neighbours are copied at once."""
        rows = self._slots.in_address_order(pool.free.pop(most))
        for segment_id, count in self._slots.count_by_segment(rows).items():
            self.ready[segment_id].used += count
        return rows

    def give_back(self, segment: Segment, rows: Rows) -> None:
        segment.used -= len(rows)
        if segment.pool is not None:
            segment.pool.free.push(rows)
        elif not segment.used:
            self._on_change()

    # Finding room for a pool without evicting

    def adopt(self, pool: SlotPool, wanted: int) -> None:
        """Cut up empty segments that suit the pool until it has `wanted` free slots."""
        if len(pool.free) >= wanted:
            return
        empty = [each for each in self._empty(pool) if self._suits(each, pool)]
        for segment in sorted(empty, key=lambda each: each.tenant is None):
            self._leave_pool(segment)
            self._slots.forget(segment.rows)
            count = segment.size_bytes // pool.slot_bytes
            segment.rows = self._slots.cut(segment.id, pool.slot_bytes, count)
            segment.selector = selector_of(segment.rows)
            segment.pool = pool
            segment.stamp = segment.held_slot = segment.awaited_until = 0
            pool.segments.append(segment)
            pool.slots += count
            pool.free.push(segment.rows[::-1])
            self._pools[pool.tenant, pool.slot_bytes] = pool
            self.assign(segment, pool.tenant)
            if len(pool.free) >= wanted:
                return

    def grow(self, pool: SlotPool, missing: int, now: float) -> int:
        """Order segments, and retire empty ones to make room. Returns the slots on their way."""
        if missing <= 0:
            return 0
        coming = 0
        for segment in self.ordered.values():
            if self._suits(segment, pool):
                segment.awaited_until = now + _AWAITED_S
                coming += segment.size_bytes // pool.slot_bytes
        if not self._may_order(pool, now):
            return coming
        while coming < missing and (size := self._order_bytes(pool, self._unallocated_bytes)):
            self._order(size, pool.tenant).awaited_until = now + _AWAITED_S
            coming += size // pool.slot_bytes
        movable, room = self._movable(pool, now), self._room_soon(now)
        if self._order_bytes(pool, room + sum(each.size_bytes for each in movable)):
            while movable and coming + self._slots_in(pool, room) < missing:
                room += movable[-1].size_bytes
                self.retire(movable.pop(), now)
        awaits_room = room > self._unallocated_bytes
        if self.is_owed(pool):
            self._promised_until = now + _AWAITED_S if awaits_room and coming < missing else 0
        return coming + (self._slots_in(pool, room) if awaits_room else 0)

    def _may_order(self, pool: SlotPool, now: float) -> bool:
        return now >= self._no_orders_until and (now >= self._promised_until or self.is_owed(pool))

    # Whose blocks are worth evicting for a pool

    def donors(self, pool: SlotPool, now: float) -> list[Segment]:
        """Other pools' segments whose room could reach `pool` once they are empty."""
        others = [each for each in self.ready.values() if each.used and each.pool is not pool]
        if self.shares:
            surplus = self._surplus(others, pool)
            others = [each for each in others if each.size_bytes <= surplus[each.tenant]]
        if not self._may_order(pool, now):
            return [each for each in others if self._suits(each, pool)]
        late_importers = self._late_importers(now)
        return [
            each
            for each in others
            if not each.importers & late_importers or self._suits(each, pool)
        ]

    def could_serve(self, pool: SlotPool, donors: list[Segment], now: float) -> bool:
        """Whether `pool` would gain a slot if as many of these were emptied as guarantees allow."""
        surplus = self._surplus([each for each in self.ready.values() if each.used], pool)
        given_bytes = 0
        for each in donors:
            if each.size_bytes <= surplus[each.tenant]:
                surplus[each.tenant] -= each.size_bytes
                given_bytes += each.size_bytes
        empty_bytes = sum(each.size_bytes for each in self._movable(pool, now))
        return self._order_bytes(pool, self._room_soon(now) + empty_bytes + given_bytes) > 0

    def _surplus(self, used: list[Segment], pool: SlotPool) -> Counter[str | None]:
        """The bytes of these segments that each tenant can be made to give to `pool`."""
        surplus: Counter[str | None] = Counter()
        for each in used:
            surplus[each.tenant] += each.size_bytes
        for tenant in self.shares.keys() & surplus.keys() - {pool.tenant}:
            surplus[tenant] -= self.shares[tenant].guaranteed_bytes
        return surplus

    def _movable(self, pool: SlotPool, now: float) -> list[Segment]:
        """The empty segments that may be retired to make room for `pool`.

        One that another pool waits for is left out, or the two pools would take the same room from
        each other for ever.
        """
        late_importers = self._late_importers(now)
        unclaimed = (each for each in self._empty(pool) if each.awaited_until <= now)
        return [each for each in unclaimed if not each.importers & late_importers]

    def _late_importers(self, now: float) -> set[str]:
        """The holders that are late to unmap. Retiring more of their segments frees nothing."""
        return {
            name for each in self.retired.values() if _late(each, now) for name in each.importers
        }

    def _empty(self, but: SlotPool) -> list[Segment]:
        return [each for each in self.ready.values() if not each.used and each.pool is not but]

    def _suits(self, segment: Segment, pool: SlotPool) -> bool:
        count, waste = divmod(segment.size_bytes, pool.slot_bytes)
        tight = waste <= max(segment.size_bytes // 16, self.size.granule_bytes - 1)
        return segment.tenant in (None, pool.tenant) and count > 0 and tight

    def _order_bytes(self, pool: SlotPool, room_bytes: int) -> int:
        """The size of the segment to make for `pool` from `room_bytes`, or 0 if too small."""
        usual, granule = self.size.segment_bytes, self.size.granule_bytes
        count = min(max(1, usual // pool.slot_bytes), room_bytes // pool.slot_bytes)
        size = -(-count * pool.slot_bytes // granule) * granule
        return size if size >= min(usual, self.size.room_bytes) // 4 else 0

    def _room_soon(self, now: float) -> int:
        leaving = sum(each.size_bytes for each in self.retired.values() if not _late(each, now))
        return self._unallocated_bytes + leaving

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
        self._on_change()

    # A segment's life

    def next_order(self) -> Segment | None:
        """The segment to make next: one that a pool waits for, or else a spare to fill the room."""
        spare = min(self._spare_bytes_to_make, self._unallocated_bytes, self.size.segment_bytes)
        if spare > 0 and not self.ordered:
            self._order(spare, None)
        return next(iter(self.ordered.values()), None)

    def made(self, segment: Segment) -> None:
        self.ready[segment.id] = self.ordered.pop(segment.id)
        self._on_change()

    def not_made(self, segment: Segment, now: float) -> None:
        self._unallocated_bytes += self.ordered.pop(segment.id).size_bytes
        self._spare_bytes_to_make = 0
        self._no_orders_until = now + _RETRY_AFTER_FAILURE_S
        self._on_change()

    def assign(self, segment: Segment, tenant: str) -> None:
        if segment.tenant is None:
            segment.tenant = tenant
            self._on_change()

    def retire(self, segment: Segment, now: float) -> None:
        """Never use the segment's slots again. The caller has dropped its blocks."""
        self._leave_pool(segment)
        segment.retired_at = now
        self.retired[segment.id] = self.ready.pop(segment.id)
        self._on_change()

    def disposable(self) -> list[Segment]:
        return [each for each in self.retired.values() if not each.used and not each.importers]

    def destroyed(self, segment: Segment) -> None:
        self._unallocated_bytes += self.retired.pop(segment.id).size_bytes
        self._slots.forget(segment.rows)
        self._on_change()

    def _order(self, size_bytes: int, tenant: str | None) -> Segment:
        segment = Segment(SegmentId(next(self._ids)), self.name, size_bytes, tenant)
        self.ordered[segment.id] = segment
        self._unallocated_bytes -= size_bytes
        self._spare_bytes_to_make = max(0, self._spare_bytes_to_make - size_bytes)
        self._on_change()
        return segment

    def _leave_pool(self, segment: Segment) -> None:
        pool, segment.pool = segment.pool, None
        if pool is None:
            return
        free = pool.free.pop(len(pool.free))
        pool.free.push(free[self._slots.segment[free] != segment.id])
        pool.queue = EvictionQueue()
        pool.segments.remove(segment)
        pool.slots -= len(segment.rows)
        if not pool.segments:
            del self._pools[pool.tenant, pool.slot_bytes]


def _late(segment: Segment, now: float) -> bool:
    """Whether a segment is still mapped or held `UNMAP_WAIT_S` after it was retired."""
    held = bool(segment.importers or segment.used)
    return held and segment.retired_at is not None and now - segment.retired_at > UNMAP_WAIT_S
