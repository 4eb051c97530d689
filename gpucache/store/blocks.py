"""The blocks in memory: finding, holding, publishing and dropping them. Trio thread."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import prefix_length
from gpucache.store import eviction
from gpucache.store.index import Index
from gpucache.store.keyspaces import Keyspace, Keyspaces, keys_of
from gpucache.store.segments import HOST, Segment, SlotPool, TierId, TierSize
from gpucache.store.slots import NO_ROWS, Names, Rows, SegmentId, Slots
from gpucache.store.tenants import Tenant, Tenants
from gpucache.store.tier import Tier

_LONG_CHAIN = 64
_CHAINS_KEPT = 8


class Blocks:
    """The slots, the index and the tiers, which this class keeps consistent with each other.

    MemoryStore, its background work and the server's segment and cold tier tasks call it, on the
    trio thread. A block is visible from `publish` until `drop`. Its slot is free only when the
    block is dropped and its last hold has ended, so dropping a block that is being read is safe.
    Lack of room is not an error: `allocate` returns fewer slots.
    """

    def __init__(self, sizes: Mapping[TierId, TierSize], on_change: Callable[[], None]) -> None:
        self.slots = Slots(sum(size.max_blocks for size in sizes.values()))
        self.index = Index(self.slots.name)
        self.keyspaces = Keyspaces()
        self.tenants: Tenants = defaultdict(Tenant)
        ids = itertools.count(1)
        self.tiers = {
            name: Tier(name, size, self.slots, ids, on_change) for name, size in sizes.items()
        }
        self.held_by_server = NO_ROWS
        self.gpu_suspended = False  # While it is true, blocks on a GPU are kept but not found.
        self.evicted_stamp = 0  # of the oldest block in the latest eviction
        self._watchers: list[Callable[[Keyspace, bytes], None]] = []
        self._recent_chains: dict[bytes, Rows] = {}  # by first name, oldest first

    @property
    def evicted(self) -> int:
        return sum(each.evicted_blocks for each in self.tenants.values())

    def watch(self, watcher: Callable[[Keyspace, bytes], None]) -> None:
        """Have `watcher` told the keys of all blocks that are published or dropped from now on."""
        self._watchers.append(watcher)

    def listed(self, first_row: int, count: int) -> Iterator[tuple[Keyspace, bytes]]:
        """The keys of the blocks in these rows, by keyspace."""
        return self._by_keyspace(
            first_row + np.flatnonzero(self.slots.keyspace[first_row : first_row + count])
        )

    def stored_prefix(self, names: Names) -> Rows:
        """The rows of the names before the first that is missing."""
        # An engine looks a chain up and then gets it. Checking the rows that the lookup found is
        # faster than finding them again.
        rows = self._recent_chains.get(names[:1].tobytes(), NO_ROWS)[: len(names)]
        if len(rows) == len(names) and not self.gpu_suspended and self.slots.contain(rows, names):
            return rows
        rows = self.find(names)
        return rows[: prefix_length(rows >= 0)]

    def find(self, names: Names) -> Rows:
        """The row of each name, or -1."""
        rows = self.index.find(names)
        if self.gpu_suspended:
            rows = np.where(self.ready_in(HOST, rows), rows, -1)
        if len(rows) >= _LONG_CHAIN and rows[0] >= 0:
            self._recent_chains[names[:1].tobytes()] = rows[: prefix_length(rows >= 0)]
            if len(self._recent_chains) > _CHAINS_KEPT:
                del self._recent_chains[next(iter(self._recent_chains))]
        return rows

    def segments(self) -> Iterator[Segment]:
        """All the segments that exist, including the retired ones."""
        for tier in self.tiers.values():
            yield from tier.ready.values()
            yield from tier.retired.values()

    def segment(self, segment_id: SegmentId) -> Segment | None:
        for tier in self.tiers.values():
            if segment := tier.ready.get(segment_id) or tier.retired.get(segment_id):
                return segment
        return None

    def ready_in(self, tier: TierId, rows: Rows) -> NDArray[np.bool_]:
        """For each row, whether its segment is in `tier` and is not retired."""
        ready = self.tiers[tier].ready
        return np.array([each in ready for each in self.slots.segment[rows].tolist()], np.bool_)

    def count_by_tier(self, rows: Rows) -> dict[str, int]:
        """How many of these committed blocks are in host memory, and how many on any GPU."""
        on_gpu = 0
        if len(self.tiers) > 1:
            counts, host = self.slots.count_by_segment(rows), self.tiers[HOST].ready
            on_gpu = sum(count for segment, count in counts.items() if segment not in host)
        return {"host": len(rows) - on_gpu, "gpu": on_gpu}

    def allocate(
        self,
        name: TierId,
        keyspace: Keyspace,
        count: int,
        before: int | None,
        now: float,
        *,
        may_wait: bool,
    ) -> tuple[Rows, bool]:
        """Hold up to `count` free slots, evicting blocks older than `before` unless it is None.

        Also returns whether more room is on its way. Room is taken from other pools only if the
        caller `may_wait`, because the server must first destroy and make segments for it.
        """
        tier = self.tiers[name]
        pool = tier.pool(keyspace.tenant, keyspace.contract.block_bytes)
        if pool.slot_bytes > tier.most_bytes(pool.tenant):
            return NO_ROWS, False
        if pool.tenant in tier.shares:
            count = self._evict_for_quota(tier, pool, count, before)
        while True:
            tier.adopt(pool, count)
            coming = tier.grow(pool, count - len(pool.free), now) if may_wait else 0
            short = count - len(pool.free) - coming
            if short <= 0 or before is None:
                break
            if not may_wait:
                rows = eviction.oldest(self.slots, pool, short, before)
            elif not (
                tier.is_owed(pool, coming)
                and len(rows := eviction.borrowed(self.slots, tier, pool, now))
            ):
                rows = eviction.victims(self.slots, tier, pool, short, before, now)
            if not len(rows):
                break
            self.evict(rows)
        rows = tier.take(pool, count)
        self.hold(rows)
        return rows, coming > 0

    def hold(self, rows: Rows) -> None:
        """Keep these slots from reuse. A row that is listed twice counts once, as in `unhold`."""
        self.slots.holds[rows] += 1

    def unhold(self, rows: Rows) -> None:
        self.slots.holds[rows] -= 1
        self._free_unused(rows)
        self._requeue(rows)

    @contextlib.contextmanager
    def holding(self, rows: Rows) -> Iterator[None]:
        """Hold blocks while the server copies them, without changing their order of eviction.

        Only one such copy may be under way at a time.
        """
        self.held_by_server = rows
        self.hold(rows)
        try:
            yield
        finally:
            self.held_by_server = NO_ROWS
            self.unhold(rows)

    def touch(self, rows: Rows, stamps: Rows) -> None:
        """Record a use of these blocks. A block whose stamp is already greater keeps it."""
        if not len(rows):
            return
        np.maximum.at(self.slots.stamp, rows, stamps)
        self._requeue(rows)

    def age(self, rows: Rows, stamp: int) -> None:
        """Make a chain's held blocks at least as old as `stamp`, and its tail the oldest."""
        stamps = stamp - np.arange(len(rows))
        np.minimum.at(self.slots.stamp, rows, stamps)
        for segment_id in self.slots.count_by_segment(rows):
            if segment := self.segment(segment_id):
                segment.stamp = min(segment.stamp, int(stamps[-1]))

    def publish(self, keyspace: Keyspace, names: Names, rows: Rows) -> None:
        """Make held, filled slots visible. A name that is taken keeps the block that it has."""
        won = self.index.add(names, rows) == rows
        self.slots.keyspace[rows[won]] = keyspace.id
        count, tenant = int(np.count_nonzero(won)), self.tenants[keyspace.tenant]
        keyspace.blocks += count
        tenant.stored_blocks += count
        tenant.written_bytes += count * keyspace.contract.block_bytes
        for watcher in self._watchers:
            watcher(keyspace, keys_of(names[won]))

    def drop(self, rows: Rows, *, evicted: bool = False) -> None:
        """Make distinct committed blocks invisible. Their slots are free once nobody holds them."""
        self.index.remove(rows)
        for watcher in self._watchers:
            for keyspace, keys in self._by_keyspace(rows):
                watcher(keyspace, keys)
        for keyspace_id, count in Counter(self.slots.keyspace[rows].tolist()).items():
            keyspace = self.keyspaces.by_id[keyspace_id]
            keyspace.blocks -= count
            if evicted and not keyspace.flushed:
                self.tenants[keyspace.tenant].evicted_blocks += count
        self.slots.keyspace[rows] = 0
        self._free_unused(rows)

    def evict(self, rows: Rows) -> None:
        if len(rows):
            self.evicted_stamp = int(self.slots.stamp[rows].min())
        self.drop(rows, evicted=True)

    def relocate(self, sources: Rows, targets: Rows) -> None:
        """Record that the blocks in `sources` were copied to `targets`. The caller holds both."""
        slots = self.slots
        self.index.remove(sources)
        self.index.add(slots.name[sources], targets)
        for column in (slots.stamp, slots.keyspace):
            column[targets] = column[sources]
        slots.keyspace[sources] = 0

    def retire(self, segment: Segment, now: float) -> None:
        """Drop the segment's blocks, and never use its slots again."""
        self.drop(segment.rows[self.slots.keyspace[segment.rows] != 0])
        self.tiers[segment.tier].retire(segment, now)

    def _by_keyspace(self, rows: Rows) -> Iterator[tuple[Keyspace, bytes]]:
        ids = self.slots.keyspace[rows]
        for each in sorted(set(ids.tolist())):
            yield self.keyspaces.by_id[each], keys_of(self.slots.name[rows[ids == each]])

    def _evict_for_quota(self, tier: Tier, pool: SlotPool, count: int, before: int | None) -> int:
        """Evict the tenant's blocks until `count` more fit its quota. Returns how many do."""
        tenant = pool.tenant
        # After a quota is lowered, Cleanup evicts the excess, so that no single put has to.
        most_bytes = max(tier.most_bytes(tenant), tier.taken_bytes(tenant))
        while (left_bytes := most_bytes - tier.taken_bytes(tenant)) < count * pool.slot_bytes:
            excess_bytes = 0 if before is None else count * pool.slot_bytes - left_bytes
            rows = eviction.tenants_oldest(self.slots, tier, tenant, excess_bytes, before or 0)
            if not len(rows):
                return left_bytes // pool.slot_bytes
            self.evict(rows)
        return count

    def _requeue(self, rows: Rows) -> None:
        """Add these blocks to their pools' eviction queues, if they are old enough.

        A chain's tail, or a block that was held for long, can be older than the blocks queued.
        """
        slots = self.slots
        rows = rows[slots.evictable(rows)]
        if not len(rows):
            return
        ids, stamps = slots.segment[rows], slots.stamp[rows]
        by_pool: dict[SlotPool, list[SegmentId]] = defaultdict(list)
        for segment_id in set(ids.tolist()):
            if (segment := self.segment(segment_id)) and segment.pool:
                by_pool[segment.pool].append(segment_id)
        for pool, own in by_pool.items():
            old = stamps < pool.queue.horizon
            if old.any() and len(due := rows[old & np.isin(ids, own)]):
                pool.queue.enter(slots, due)

    def _free_unused(self, rows: Rows) -> None:
        slots = self.slots
        rows = rows[(slots.holds[rows] == 0) & (slots.keyspace[rows] == 0)]
        if not len(rows):
            return
        rows = slots.in_address_order(rows)
        rows = rows[np.append(True, rows[1:] != rows[:-1])]
        start = 0
        for segment_id, count in slots.count_by_segment(rows).items():
            segment = self.segment(segment_id)
            assert segment is not None
            self.tiers[segment.tier].give_back(segment, rows[start : start + count][::-1])
            start += count
