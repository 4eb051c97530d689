"""Drops many blocks in short steps, so that no request waits long for it. Trio thread."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpucache.base.index import Names
from gpucache.store.allocator import Allocator
from gpucache.store.blocks import Blocks
from gpucache.store.events import Change
from gpucache.store.keyspaces import keys_of
from gpucache.store.tiers.segments import HOST

BLOCKS_PER_STEP = 512
_CLEANUP_ROWS_PER_STEP = 1 << 15
_EXPIRY_SCAN_PAUSE_MS = 1000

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
    """Frees the slots of flushed and expired blocks, and evicts what exceeds a lowered quota.

    The server calls `step` between requests, on the trio thread. Such blocks cannot be found
    even before their slots are free, so a delay here costs only room.
    """

    def __init__(self, blocks: Blocks, allocator: Allocator) -> None:
        self._blocks = blocks
        self._eviction = allocator.eviction
        self._next_row = 0
        self._expiry_row: int | None = None  # where the scan for expired blocks has got to
        self._expiry_scan_ms = 0

    def step(self) -> bool:
        """Drop at most `BLOCKS_PER_STEP` blocks. Returns whether there may be more to do."""
        return self._free_flushed() or self._free_expired() or self._trim()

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

    def _free_expired(self) -> bool:
        blocks, slots = self._blocks, self._blocks.slots
        if (first := self._expiry_row) is None:
            due_ms = max(blocks.next_expiry_ms, self._expiry_scan_ms + _EXPIRY_SCAN_PAUSE_MS)
            if due_ms == math.inf or blocks.now_ms() < due_ms:
                return False
            first, blocks.next_expiry_ms, self._expiry_scan_ms = 0, math.inf, blocks.now_ms()
        window = slice(first, first + _CLEANUP_ROWS_PER_STEP)
        expiries = slots.attributes["expires_ms"][window] * (slots.keyspace[window] != 0)
        rows = blocks.expired(first + np.flatnonzero(expiries))[:BLOCKS_PER_STEP]
        blocks.drop(rows, Change.EXPIRED)
        end = int(rows[-1]) + 1 if len(rows) == BLOCKS_PER_STEP else window.stop
        expiries[rows - first] = 0
        if len(later := (passed := expiries[: end - first])[passed > 0]):
            blocks.next_expiry_ms = min(blocks.next_expiry_ms, int(later.min()))
        self._expiry_row = end if end < slots.rows_used else None
        return True

    def _trim(self) -> bool:
        for tier in self._blocks.tiers.values():
            for tenant, share in tier.shares.items():
                if (excess_bytes := tier.taken_bytes(tenant) - share.most_bytes) <= 0:
                    continue
                eviction = self._eviction[tier.name]
                rows = eviction.tenants_oldest(tenant, excess_bytes, math.inf, BLOCKS_PER_STEP)
                if tier.name != HOST:  # A kept block stays until it is demoted.
                    rows = rows[self._blocks.slots.kept[rows] == 0]
                if len(rows):
                    self._blocks.evict(rows)
                    return True
        return False
