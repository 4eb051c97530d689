"""Drops many blocks in short steps, so that no request waits long for it. Trio thread."""

import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpucache.store import eviction
from gpucache.store.blocks import Blocks
from gpucache.store.keyspaces import keys_of
from gpucache.store.slots import Names

BLOCKS_PER_STEP = 512
_CLEANUP_ROWS_PER_STEP = 1 << 15

ROWS_PER_STEP = 2048

KeyTest = Callable[[bytes], NDArray[np.bool_]]  # from packed keys to a flag for each


class KeySweep:
    """A pass over all the slots that drops the blocks whose keys the shard has ceased to own.

    MemoryStore begins it, and the server calls `step` between requests, on the trio thread. While
    it is `pending`, some of those blocks are still in the index, so the server must neither serve
    nor store the keys that it `covers`.
    """

    def __init__(self, blocks: Blocks) -> None:
        self.dropped = 0
        self._blocks = blocks
        self._should_drop: KeyTest | None = None
        self._next_row = 0

    @property
    def pending(self) -> bool:
        return self._should_drop is not None

    def begin(self, should_drop: KeyTest) -> None:
        """Replace any sweep under way. `should_drop` must cover that sweep's keys too."""
        self._should_drop = should_drop if len(self._blocks.index) else None
        self._next_row = 0

    def covers(self, names: Names) -> NDArray[np.bool_]:
        return (
            self._should_drop(keys_of(names))
            if self._should_drop
            else np.zeros(len(names), np.bool_)
        )

    def step(self) -> None:
        if not self.pending:
            return
        slots, first = self._blocks.slots, self._next_row
        self._next_row += ROWS_PER_STEP
        rows = first + np.flatnonzero(slots.keyspace[first : self._next_row])
        rows = rows[self.covers(slots.name[rows])]
        self._blocks.drop(rows)
        self.dropped += len(rows)
        if self._next_row >= slots.rows_used:
            self._should_drop = None


class Cleanup:
    """Frees the slots of flushed blocks, and evicts what exceeds a tenant's lowered quota.

    The server calls `step` between requests, on the trio thread. Flushed blocks cannot be found
    even before their slots are free, so a delay here costs only room.
    """

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._next_row = 0

    def step(self) -> bool:
        """Drop at most `BLOCKS_PER_STEP` blocks. Returns whether there may be more to do."""
        return self._free_flushed() or self._trim()

    def _free_flushed(self) -> bool:
        """The scan repeats until none is left, since a block can move to a row behind it."""
        blocks, first = self._blocks, self._next_row
        if not (flushed := blocks.keyspaces.flushed_ids()):
            return False
        window = blocks.slots.keyspace[first : first + _CLEANUP_ROWS_PER_STEP]
        rows = first + np.flatnonzero(np.isin(window, flushed))[:BLOCKS_PER_STEP]
        blocks.drop(rows)
        end = int(rows[-1]) + 1 if len(rows) == BLOCKS_PER_STEP else first + _CLEANUP_ROWS_PER_STEP
        self._next_row = end if end < blocks.slots.rows_used else 0
        return True

    def _trim(self) -> bool:
        for tier in self._blocks.tiers.values():
            for tenant, share in tier.shares.items():
                excess_bytes = tier.taken_bytes(tenant) - share.most_bytes
                rows = eviction.tenants_oldest(
                    self._blocks.slots, tier, tenant, excess_bytes, sys.maxsize, BLOCKS_PER_STEP
                )
                if len(rows):
                    self._blocks.evict(rows)
                    return True
        return False
