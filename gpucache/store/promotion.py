"""Plans the copies that promote blocks to a GPU tier and demote them to the host. Trio thread."""

from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from gpucache.store import eviction
from gpucache.store.blocks import Blocks
from gpucache.store.cleanup import KeySweep
from gpucache.store.keyspaces import Keyspace
from gpucache.store.segments import FIRST_GPU, HOST, SlotPool, TierId
from gpucache.store.slots import NO_ROWS, Names, Rows
from gpucache.store.tier import Tier

_MAX_REQUESTS = 256
_MAX_MOVE_BYTES = 256 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Move:
    """One copy between tiers. Its source and target slots are held until it is finished."""

    to: TierId
    sources: Rows
    targets: Rows
    block_bytes: int


class Promotions:
    """The requests to promote blocks that were read, and the one move that is under way.

    MemoryStore calls `request`, and the server calls `plan`, makes the copy and calls `finish`, all
    on the trio thread. A block is in one tier at a time, and readers use its old slot until
    `finish`. After a failed copy the blocks stay where they were, and the waiting requests are
    dropped.
    """

    def __init__(self, blocks: Blocks, sweep: KeySweep) -> None:
        self.under_way: Move | None = None
        self.moved: Counter[TierId] = Counter()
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

    def plan(self, now: float) -> Move | None:
        """The next copy, which the caller makes and then passes to `finish`."""
        while self._requests and self.under_way is None:
            keyspace, names, gpu = self._requests[0]
            rows = self._still_on_host(keyspace, names)
            if keyspace.flushed or not len(rows):
                self._requests.popleft()
            elif not self._promote(gpu, keyspace, rows, now):
                break
        return self.under_way

    def finish(self, move: Move, *, copied: bool) -> None:
        blocks = self._blocks
        if copied:
            good = (blocks.slots.keyspace[move.sources] != 0) & blocks.ready_in(
                move.to, move.targets
            )
            # A block that is to be swept could otherwise move to a row that the sweep has passed.
            good &= ~self._sweep.covers(blocks.slots.name[move.sources])
            blocks.relocate(move.sources[good], move.targets[good])
            self.moved[move.to] += int(good.sum())
        else:
            self._requests.clear()
        blocks.unhold(move.sources)
        blocks.unhold(move.targets)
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
        blocks = self._blocks
        targets, coming = blocks.allocate(gpu.name, keyspace, len(rows), None, now, may_wait=True)
        if len(targets):
            self._start(gpu.name, rows[: len(targets)], targets, keyspace)
            return True
        if coming:
            return False
        pool = gpu.pool(keyspace.tenant, keyspace.contract.block_bytes)
        before = int(blocks.slots.stamp[rows].min())
        if not len(leaving := self._blocks_to_demote(gpu, pool, len(rows), before, now)):
            self._requests.popleft()
            return True
        return self._demote(leaving, now)

    def _blocks_to_demote(
        self, gpu: Tier, pool: SlotPool, wanted: int, before: int, now: float
    ) -> Rows:
        """Blocks whose leaving the GPU tier gives `pool` room there."""
        slots, most_bytes = self._blocks.slots, gpu.most_bytes(pool.tenant)
        if pool.slot_bytes > most_bytes:
            return NO_ROWS
        if (
            pool.tenant in gpu.shares
            and gpu.taken_bytes(pool.tenant) + pool.slot_bytes > most_bytes
        ):
            size_bytes = wanted * pool.slot_bytes
            return eviction.tenants_oldest(slots, gpu, pool.tenant, size_bytes, before)
        if gpu.is_owed(pool) and len(rows := eviction.borrowed(slots, gpu, pool, now)):
            return rows
        return eviction.victims(slots, gpu, pool, wanted, before, now)

    def _demote(self, rows: Rows, now: float) -> bool:
        """Move blocks to the host, in place of older ones. If none finds room, they are evicted."""
        blocks, slots = self._blocks, self._blocks.slots
        rows = rows[np.argsort(-slots.stamp[rows])]
        keyspace = blocks.keyspaces.by_id[int(slots.keyspace[rows[0]])]
        # Tiny blocks of several sizes share a pool, but a Move has only one block size.
        sizes = [
            blocks.keyspaces.by_id[each].contract.block_bytes
            for each in slots.keyspace[rows].tolist()
        ]
        rows = rows[np.array(sizes) == keyspace.contract.block_bytes]
        before = int(slots.stamp[rows[-1]])
        targets, coming = blocks.allocate(HOST, keyspace, len(rows), before, now, may_wait=True)
        if len(targets):
            self._start(HOST, rows[: len(targets)], targets, keyspace)
        elif coming:
            return False
        else:
            blocks.evict(rows)
        return True

    def _start(self, to: TierId, sources: Rows, targets: Rows, keyspace: Keyspace) -> None:
        self._blocks.hold(sources)
        self.under_way = Move(to, sources, targets, keyspace.contract.block_bytes)
