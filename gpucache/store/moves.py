"""Plans the server's copies of blocks: to a GPU, back to the host, and within it. Trio thread."""

import sys
from collections import deque

import numpy as np

from gpucache.base.index import NO_ROWS, Names, Rows
from gpucache.store.allocator import Allocator, Move
from gpucache.store.blocks import Blocks
from gpucache.store.cleanup import KeySweep
from gpucache.store.eviction import Donation
from gpucache.store.keyspaces import Keyspace
from gpucache.store.tiers.segments import FIRST_GPU, HOST, SlotPool, TierId
from gpucache.store.tiers.tier import Tier

_MAX_REQUESTS = 256
_MAX_MOVE_BYTES = 256 << 20


class Moves:
    """The requests to promote blocks that were read, and the one move that is under way.

    MemoryStore calls `request`, and the server calls `plan`, makes the copy and calls `finish`, all
    on the trio thread. A block is in one tier at a time, and readers use its old slot until
    `finish`. After a failed copy the waiting requests are dropped, and the blocks stay where they
    were, unless their segment is being emptied.
    """

    def __init__(self, blocks: Blocks, allocator: Allocator, sweep: KeySweep) -> None:
        self.under_way: Move | None = None
        self.promoted_blocks = self.demoted_blocks = self.compacted_blocks = 0
        self._allocator = allocator
        self._blocks = blocks
        self._sweep = sweep
        self._requests: deque[tuple[Keyspace, Names, Tier]] = deque(maxlen=_MAX_REQUESTS)

    def request(self, keyspace: Keyspace, rows: Rows, to: TierId | None = FIRST_GPU) -> bool:
        """Ask to promote blocks that were read. Returns whether any of them can be promoted."""
        blocks = self._blocks
        if to is None or to not in blocks.tiers:
            return False
        if blocks.tiers[HOST].ready.keys().isdisjoint(blocks.slots.segment[rows].tolist()):
            return False
        rows = rows[blocks.ready_in(HOST, rows)]
        if len(rows):
            self._requests.append((keyspace, blocks.slots.name[rows], blocks.tiers[to]))
        return len(rows) > 0

    def unfinished(self) -> list[Move]:
        return [*self._allocator.queued, *filter(None, [self.under_way])]

    def plan(self, now: float, *, may_promote: bool = True) -> Move | None:
        """The next copy, which the caller makes and then passes to `finish`."""
        queued = self._allocator.queued
        if not (queued or self.under_way):
            self._allocator.shrink(now)
        while may_promote and self._requests and not (queued or self.under_way):
            keyspace, names, gpu = self._requests[0]
            rows = self._still_on_host(keyspace, names)
            if keyspace.flushed or not len(rows):
                self._requests.popleft()
            elif not self._promote(gpu, keyspace, rows, now):
                break
        while queued and not self.under_way:  # A put waits for these.
            move = queued.popleft()
            # A client that was cut off meanwhile may still map a target, and must see no new block.
            is_safe = self._blocks.ready_in(move.to, move.target_rows)
            if not is_safe.all():
                self.finish(move.part(~is_safe), now, copied=False)
            if is_safe.any():
                self.under_way = move.part(is_safe)
        return self.under_way

    def finish(self, move: Move, now: float, *, copied: bool) -> None:
        blocks, sources, targets = self._blocks, move.source_rows, move.target_rows
        if copied:
            good = (blocks.slots.keyspace[sources] != 0) & blocks.ready_in(move.to, targets)
            # A block that is to be swept could otherwise move to a row that the sweep has passed.
            good &= ~self._sweep.covers(blocks.slots.name[sources])
            blocks.relocate(sources[good], targets[good], move.to)
            if move.vacates:
                self.compacted_blocks += int(good.sum())
            elif move.to == HOST:
                self.demoted_blocks += int(good.sum())
            else:
                self.promoted_blocks += int(good.sum())
        else:
            self._requests.clear()
        if move.vacates:
            move.vacates.vacated_at = now
            blocks.evict(sources[blocks.slots.keyspace[sources] != 0])
        blocks.unhold(sources)
        blocks.unhold(targets)
        self.under_way = None

    def _still_on_host(self, keyspace: Keyspace, names: Names) -> Rows:
        """The next of a request's blocks to promote.

        The batch is small, because while blocks change places the host tier holds both sets.
        """
        blocks = self._blocks
        rows = blocks.index.find(names)
        rows = rows[rows >= 0]
        rows = rows[blocks.ready_in(HOST, rows)]
        most_bytes = min(_MAX_MOVE_BYTES, blocks.tiers[HOST].size.room_bytes // 16)
        rows = rows[: max(1, most_bytes // keyspace.contract.block_bytes)]
        return rows[np.sort(np.unique(rows, return_index=True)[1])]

    def _promote(self, gpu: Tier, keyspace: Keyspace, rows: Rows, now: float) -> bool:
        """Take one step towards promoting `rows`. Returns False to wait for a segment."""
        blocks, allocate = self._blocks, self._allocator.allocate
        tenant, (rows, size) = keyspace.tenant, self._of_one_size(rows)
        targets, coming = allocate(gpu.name, tenant, size, len(rows), None, now, may_wait=True)
        if len(targets):
            self.under_way = self._allocator.start(gpu.name, rows[: len(targets)], targets, size)
            return True
        if coming:
            return False
        pool = gpu.pool(tenant, size)
        before = int(blocks.slots.stamp[rows].min())
        if not len(leaving := self._blocks_to_demote(gpu, pool, len(rows), before, now)):
            self._requests.popleft()
            return True
        return self._demote(leaving, now)

    def _blocks_to_demote(
        self, gpu: Tier, pool: SlotPool, wanted: int, before: int, now: float
    ) -> Rows:
        """Blocks whose leaving the GPU tier gives `pool` room there."""
        eviction, most_bytes = self._allocator.eviction[gpu.name], gpu.most_bytes(pool.tenant)
        if pool.slot_bytes > most_bytes:
            return NO_ROWS
        if (
            pool.tenant in gpu.shares
            and gpu.taken_bytes(pool.tenant) + pool.slot_bytes > most_bytes
        ):
            return eviction.tenants_oldest(pool.tenant, wanted * pool.slot_bytes, before)
        choice = eviction.choose(pool, wanted, before, now, is_owed=gpu.is_owed(pool))
        if not isinstance(choice, Donation):
            return choice
        # The whole segment goes to the host, where its newer blocks take the room of older ones.
        rows = choice.segment.rows
        return rows[np.flatnonzero(self._blocks.slots.keyspace[rows])]

    def _demote(self, rows: Rows, now: float) -> bool:
        """Move blocks to the host, in place of older ones. If none finds room, they are evicted."""
        blocks, slots = self._blocks, self._blocks.slots
        if (is_kept := slots.kept[rows] != 0).any():
            rows = rows[is_kept]
        rows, size = self._of_one_size(rows[np.argsort(-slots.stamp[rows])])
        tenant = blocks.keyspaces.by_id[int(slots.keyspace[rows[0]])].tenant
        before = sys.maxsize if is_kept.any() else int(slots.stamp[rows[-1]])
        allocate = self._allocator.allocate
        targets, coming = allocate(HOST, tenant, size, len(rows), before, now, may_wait=True)
        if len(targets):
            self.under_way = self._allocator.start(HOST, rows[: len(targets)], targets, size)
        elif coming:
            return False
        elif is_kept.any():
            self._requests.popleft()
        else:
            blocks.evict(rows)
        return True

    def _of_one_size(self, rows: Rows) -> tuple[Rows, int]:
        """The blocks that are as large as the first, and that size, since a Move has only one."""
        sizes = self._blocks.stored_bytes(rows)
        return rows[sizes == sizes[0]], int(sizes[0])
