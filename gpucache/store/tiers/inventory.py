"""Tracks a tier's segments and pools, so that no decision has to scan them all. Trio thread."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from gpucache.base.index import Rows
from gpucache.store.slots import SegmentId, Slots, selector_of
from gpucache.store.tiers.eviction_queue import EvictionQueue
from gpucache.store.tiers.segments import Segment, SlotPool, TierId, TierSize

Segments = dict[SegmentId, Segment]
OnChange = Callable[[str | None], None]  # It gets the segment's tenant, if that has one.


class Inventory:
    """The segments and pools of the host or of one GPU. It is used on the trio thread.

    A segment is ordered, then ready, then retired. It counts against the room from its order until
    its destruction, so there are never more than the room holds. A ready segment that has left its
    pool while some slots are in use is `vacating`.
    """

    def __init__(
        self, name: TierId, size: TierSize, slots: Slots, ids: Iterator[int], on_change: OnChange
    ) -> None:
        self.name = name
        self.size = size
        self.ordered: Segments = {}
        self.ready: Segments = {}
        self.retired: Segments = {}
        self.vacating: Segments = {}
        # These have ready segments by tenant. The spares are under None.
        self.by_tenant: dict[str | None, Segments] = defaultdict(dict)
        self._empty: dict[str | None, Segments] = defaultdict(dict)
        self._pools: dict[SlotPool, None] = {}
        self._pools_by_tenant: dict[str, dict[int, SlotPool]] = defaultdict(dict)
        self._slots = slots
        self._ids = ids
        self._on_change = on_change
        self._unallocated_bytes = size.room_bytes - size.room_bytes % size.granule_bytes

    # Pools and their slots

    def pools(self) -> Iterable[SlotPool]:
        return self._pools

    def pools_of(self, tenant: str) -> Iterable[SlotPool]:
        return self._pools_by_tenant[tenant].values()

    def pool(self, tenant: str, block_bytes: int) -> SlotPool:
        """The pool for such blocks. Do not keep it: a pool without segments is forgotten."""
        slot_bytes = max(block_bytes, self.size.least_slot_bytes)
        return self._pools_by_tenant[tenant].get(slot_bytes) or SlotPool(tenant, slot_bytes)

    def taken_bytes(self, tenant: str) -> int:
        """The bytes of the tenant's slots that are not free, which is what its quota limits."""
        return sum(each.taken_bytes for each in self.pools_of(tenant))

    def take(self, pool: SlotPool, most: int) -> Rows:
        """Take up to `most` free slots, in address order so that neighbours are copied at once."""
        rows = self._slots.in_address_order(pool.free.pop(most))
        for segment_id, count in self._slots.count_by_segment(rows).items():
            self.ready[segment_id].used += count
            self._unlist(self._empty, self.ready[segment_id])
        return rows

    def give_back(self, segment: Segment, rows: Rows) -> None:
        segment.used -= len(rows)
        if not segment.used and segment.retired_at is None:
            self._empty[segment.tenant][segment.id] = segment
            self.vacating.pop(segment.id, None)
        if segment.pool is not None:
            segment.pool.free.push(rows)
        elif not segment.used:
            self._on_change(segment.tenant)

    def vacate(self, segment: Segment) -> None:
        """Hand out none of its slots again until all are free."""
        self._leave_pool(segment)
        if segment.used:
            segment.vacated_at = None
            self.vacating[segment.id] = segment

    # A segment's life

    def made(self, segment: Segment) -> None:
        self.ready[segment.id] = self.ordered.pop(segment.id)
        for listing in (self.by_tenant, self._empty):
            listing[segment.tenant][segment.id] = segment
        self._on_change(segment.tenant)

    def assign(self, segment: Segment, tenant: str) -> None:
        if segment.tenant is None:
            for listing in (self.by_tenant, self._empty):
                self._unlist(listing, segment)
                listing[tenant][segment.id] = segment
            segment.tenant = tenant
            self._on_change(tenant)

    def retire(self, segment: Segment, now: float) -> None:
        """Never use the segment's slots again. The caller has dropped its blocks."""
        self._leave_pool(segment)
        for listing in (self.by_tenant, self._empty):
            self._unlist(listing, segment)
        self.vacating.pop(segment.id, None)
        segment.retired_at = now
        self.retired[segment.id] = self.ready.pop(segment.id)
        self._on_change(segment.tenant)

    def disposable(self) -> list[Segment]:
        return [each for each in self.retired.values() if not each.used and not each.importers]

    def destroyed(self, segment: Segment) -> None:
        self._unallocated_bytes += self.retired.pop(segment.id).size_bytes
        self._slots.forget(segment.rows)
        self._on_change(segment.tenant)

    def _order(self, size_bytes: int, tenant: str | None) -> Segment:
        segment = Segment(SegmentId(next(self._ids)), self.name, size_bytes, tenant)
        self.ordered[segment.id] = segment
        self._unallocated_bytes -= size_bytes
        self._on_change(tenant)
        return segment

    def _join_pool(self, segment: Segment, pool: SlotPool) -> None:
        """Cut an empty segment into the pool's slots."""
        self._leave_pool(segment)
        self._slots.forget(segment.rows)
        count = segment.size_bytes // pool.slot_bytes
        segment.rows = self._slots.cut(segment.id, pool.slot_bytes, count)
        segment.selector = selector_of(segment.rows)
        segment.pool, segment.slot_bytes = pool, pool.slot_bytes
        segment.held_slot = segment.awaited_until = 0
        pool.segments[segment] = None
        pool.slots += count
        pool.free.push(segment.rows[::-1])
        self._pools[pool] = None
        self._pools_by_tenant[pool.tenant][pool.slot_bytes] = pool
        self.assign(segment, pool.tenant)

    def _leave_pool(self, segment: Segment) -> None:
        pool, segment.pool = segment.pool, None
        if pool is None:
            return
        free = pool.free.pop(len(pool.free))
        pool.free.push(free[self._slots.segment[free] != segment.id])
        pool.queue = EvictionQueue()
        del pool.segments[segment]
        pool.slots -= len(segment.rows)
        if not pool.segments:
            del self._pools[pool], self._pools_by_tenant[pool.tenant][pool.slot_bytes]

    @staticmethod
    def _unlist(listing: dict[str | None, Segments], segment: Segment) -> None:
        own = listing[segment.tenant]
        own.pop(segment.id, None)
        if not own:
            del listing[segment.tenant]
