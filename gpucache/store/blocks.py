"""The blocks in memory: finding, holding, publishing and dropping them. Trio thread."""

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from gpucache.base.attributes import Attributes, are_set
from gpucache.base.index import NO_ROWS, Index, Names, Rows
from gpucache.contract import prefix_length
from gpucache.store.events import BlockEvent, Change, Events
from gpucache.store.keyspaces import Keyspace, Keyspaces, keys_of
from gpucache.store.recent_misses import RecentMisses
from gpucache.store.reuse import ReuseSample, Use
from gpucache.store.slots import KEPT_ON_GPU, KEPT_ON_HOST, SegmentId, Slots
from gpucache.store.tenants import Tenant, Tenants
from gpucache.store.tiers.inventory import OnChange
from gpucache.store.tiers.segments import HOST, Segment, SlotPool, TierId, TierSize
from gpucache.store.tiers.tier import Tier

# A stamp is about the time of a use, less the block's place in its chain. Each use takes at least a
# millisecond of them, and 63 bits last for years.
_STAMPS_PER_USE = 1 << 20
STAMPS_PER_S = 1000 * _STAMPS_PER_USE
_LONG_CHAIN = 64
_CHAINS_KEPT = 8


class Blocks:
    """The slots, the index and the tiers, which this class keeps consistent with each other.

    Only the store's other parts call it, on the trio thread. A block is visible from `publish`
    until `drop` or its expiry. Its slot is free only when the block is dropped and its last hold
    has ended, so dropping a block that is being read is safe.
    """

    def __init__(
        self, sizes: Mapping[TierId, TierSize], on_change: OnChange, unix_time: Callable[[], float]
    ) -> None:
        self.events = Events()
        self.slots = Slots(sum(size.max_blocks for size in sizes.values()))
        self.index = Index(self.slots.name)
        self.keyspaces = Keyspaces()
        self.tenants: Tenants = defaultdict(Tenant)
        ids = itertools.count(1)
        self.tiers = {
            name: Tier(name, size, self.slots, ids, on_change) for name, size in sizes.items()
        }
        room_bytes = sum(size.room_bytes for size in sizes.values())
        self.reuse = ReuseSample(room_bytes, sizes[HOST].least_slot_bytes)
        self.recent_misses = RecentMisses()
        self.held_by_server = NO_ROWS
        self.gpu_suspended = False  # While it is true, blocks on a GPU are kept but not found.
        self.evicted_stamp = 0  # of the oldest block in the latest eviction
        self.latest_stamp = 0
        self.next_expiry_ms: float = math.inf  # of any block that Cleanup is not about to scan
        self._unix_time = unix_time
        self._began_at: float | None = None
        self._recent_chains: dict[bytes, Rows] = {}  # by first name, oldest first

    @property
    def evicted(self) -> int:
        return sum(each.evicted_blocks for each in self.tenants.values())

    def now_ms(self) -> int:
        return int(self._unix_time() * 1000)

    def note_time(self, now: float) -> None:
        self._began_at = now if self._began_at is None else self._began_at
        self.latest_stamp = max(self.latest_stamp, int((now - self._began_at) * STAMPS_PER_S))

    def next_stamp(self) -> int:
        self.latest_stamp += _STAMPS_PER_USE
        return self.latest_stamp

    def stored_bytes(self, rows: Rows) -> NDArray[np.int64]:
        """The size of each of these committed blocks, in its form."""
        ids, inverse = np.unique(self.slots.keyspace[rows], return_inverse=True)
        keyspaces = (self.keyspaces.by_id[each] for each in ids.tolist())
        sizes = np.array([[*map(e.stored_bytes, (False, True))] for e in keyspaces], np.int64)
        return sizes.reshape(-1, 2)[inverse, self.slots.is_packed[rows].view(np.uint8)]

    def slot_bytes(self, rows: Rows) -> NDArray[np.int64]:
        return np.maximum(self.stored_bytes(rows), self.tiers[HOST].size.least_slot_bytes)

    def by_keyspace(self, rows: Rows) -> Iterator[tuple[Keyspace, bytes]]:
        ids = self.slots.keyspace[rows]
        for each in sorted(set(ids.tolist())):
            yield self.keyspaces.by_id[each], keys_of(self.slots.name[rows[ids == each]])

    def stored_prefix(self, names: Names) -> Rows:
        """The rows of the names before the first that is missing."""
        # An engine looks a chain up and then gets it. Checking the rows that the lookup found is
        # faster than finding them again.
        rows = self._recent_chains.get(names[:1].tobytes(), NO_ROWS)[: len(names)]
        is_same = len(rows) == len(names) and self.slots.contain(rows, names)
        if is_same and not self.gpu_suspended and not len(self.expired(rows)):
            return rows
        rows = self.find(names)
        return rows[: prefix_length(rows >= 0)]

    def find(self, names: Names) -> Rows:
        """The row of each name, or -1."""
        rows = self.find_anywhere(names)
        if self.gpu_suspended:
            rows = np.where(self.ready_in(HOST, rows), rows, -1)
        if len(rows) >= _LONG_CHAIN and rows[0] >= 0:
            self._recent_chains[names[:1].tobytes()] = rows[: prefix_length(rows >= 0)]
            if len(self._recent_chains) > _CHAINS_KEPT:
                del self._recent_chains[next(iter(self._recent_chains))]
        return rows

    def find_anywhere(self, names: Names) -> Rows:
        """Like `find`, with the blocks of a suspended GPU. It drops those that have expired."""
        rows = self.index.find(names)
        if self.slots.has_attributes and len(expired := self.expired(rows[rows >= 0])):
            self.drop(np.unique(expired), Change.EXPIRED)
            rows[np.isin(rows, expired)] = -1
        return rows

    def expired(self, rows: Rows) -> Rows:
        if not self.slots.has_attributes:
            return NO_ROWS
        expiries = self.slots.attributes["expires_ms"][rows]
        expired: Rows = rows[(expiries > 0) & (expiries <= self.now_ms())]
        return expired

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

    def touch_chain(self, stamp: int, rows: Rows) -> None:
        """`rows` has the row of each of a chain's keys, or -1; `stamp` is for the first."""
        positions = np.flatnonzero(rows >= 0)
        self.touch(rows[positions], stamp - positions)

    def age(self, rows: Rows, stamp: int) -> None:
        """Make a chain's held blocks at least as old as `stamp`, and its tail the oldest."""
        stamps = stamp - np.arange(len(rows))
        np.minimum.at(self.slots.stamp, rows, stamps)
        for segment_id in self.slots.count_by_segment(rows):
            if (segment := self.segment(segment_id)) and segment.pool:
                segment.pool.note_price(-math.inf)

    def keep(self, keyspace: Keyspace, rows: Rows) -> None:
        """Exempt distinct blocks from eviction. None of them may be kept already."""
        self.slots.kept[rows] = np.where(self.ready_in(HOST, rows), KEPT_ON_HOST, KEPT_ON_GPU)
        self.slots.has_kept = True
        self._count_kept(keyspace, rows, 1)

    def stop_keeping(self, rows: Rows) -> None:
        rows = rows[self.slots.kept[rows] != 0]
        ids = self.slots.keyspace[rows]
        for each in set(ids.tolist()):
            self._count_kept(self.keyspaces.by_id[each], rows[ids == each], -1)
        self.slots.kept[rows] = 0
        self._requeue(rows)

    def publish(
        self, keyspace: Keyspace, names: Names, rows: Rows, attributes: Attributes | None
    ) -> None:
        """Make held, filled slots visible. A name that is taken keeps the block that it has."""
        if self.slots.has_attributes:
            self.find_anywhere(names)  # An expired block must not win.
        won = self.index.add(names, rows) == rows
        self.slots.keyspace[rows[won]] = keyspace.id
        if attributes is not None and are_set(attributes).any():
            self.slots.has_attributes = True
            self._set_attributes(rows[won], attributes[won])
        count, tenant = int(np.count_nonzero(won)), self.tenants[keyspace.tenant]
        keyspace.blocks += count
        keyspace.packed_blocks += int(np.count_nonzero(self.slots.is_packed[rows[won]]))
        tenant.stored_blocks += count
        tenant.written_bytes += count * keyspace.contract.block_bytes
        if count:
            self.recent_misses.forget(keyspace, keys := keys_of(names[won]))
            self.events.tell(BlockEvent(Change.STORED, keyspace, keys))

    def drop(self, rows: Rows, why: Change = Change.REMOVED) -> None:
        """Make distinct committed blocks invisible. Their slots are free once nobody holds them."""
        self.index.remove(rows)
        self._tell(why, rows)
        if why is not Change.EVICTED:
            for keyspace, keys in self.by_keyspace(rows):
                self.reuse.note(Use.REMOVED, keyspace, keys)
        if self.slots.has_kept:
            self.stop_keeping(rows)
        for keyspace_id, count in Counter(self.slots.keyspace[rows].tolist()).items():
            keyspace = self.keyspaces.by_id[keyspace_id]
            keyspace.blocks -= count
            if why is Change.EVICTED and not keyspace.flushed:
                self.tenants[keyspace.tenant].evicted_blocks += count
            elif why is Change.EXPIRED and not keyspace.flushed:
                self.tenants[keyspace.tenant].expired_blocks += count
        packed = rows[self.slots.is_packed[rows]]
        for keyspace_id, count in Counter(self.slots.keyspace[packed].tolist()).items():
            self.keyspaces.by_id[keyspace_id].packed_blocks -= count
        self.slots.keyspace[rows] = 0
        self._free_unused(rows)

    def evict(self, rows: Rows) -> None:
        if len(rows):
            self.evicted_stamp = int(self.slots.stamp[rows].min())
            self.drop(rows, Change.EVICTED)

    def relocate(self, sources: Rows, targets: Rows, to: TierId) -> None:
        """Record that the blocks in `sources` were copied to `targets`. The caller holds both."""
        slots = self.slots
        self.index.remove(sources)
        self.index.add(slots.name[sources], targets)
        for column in (
            slots.stamp,
            slots.keyspace,
            slots.is_packed,
            slots.checksum,
            slots.is_damaged,
        ):
            column[targets] = column[sources]
        slots.keyspace[sources] = 0
        if slots.has_attributes:
            self._set_attributes(targets, slots.attributes[sources])
        if slots.has_kept:
            kind = KEPT_ON_HOST if to == HOST else KEPT_ON_GPU
            slots.kept[targets] = (slots.kept[sources] != 0) * kind
            slots.kept[sources] = 0
        self._tell(Change.MOVED, targets)

    def retire(self, segment: Segment, now: float) -> None:
        """Drop the segment's blocks, and never use its slots again."""
        self.drop(segment.rows[self.slots.keyspace[segment.rows] != 0])
        self.tiers[segment.tier].retire(segment, now)

    def _tell(self, change: Change, rows: Rows) -> None:
        if self.events.has_listeners:
            for keyspace, keys in self.by_keyspace(rows):
                self.events.tell(BlockEvent(change, keyspace, keys))

    def _count_kept(self, keyspace: Keyspace, rows: Rows, sign: int) -> None:
        keyspace.kept_blocks += sign * len(rows)
        self.tenants[keyspace.tenant].kept_bytes += sign * int(self.slot_bytes(rows).sum())

    def _set_attributes(self, rows: Rows, attributes: Attributes) -> None:
        self.slots.attributes[rows] = attributes
        if len(expiries := attributes["expires_ms"][attributes["expires_ms"] > 0]):
            self.next_expiry_ms = min(self.next_expiry_ms, int(expiries.min()))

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
        if slots.has_attributes:  # A pin may still have needed them until now.
            slots.attributes[rows] = 0
        rows = slots.in_address_order(rows)
        rows = rows[np.append(True, rows[1:] != rows[:-1])]
        start = 0
        for segment_id, count in slots.count_by_segment(rows).items():
            segment = self.segment(segment_id)
            assert segment is not None
            self.tiers[segment.tier].give_back(segment, rows[start : start + count][::-1])
            start += count
