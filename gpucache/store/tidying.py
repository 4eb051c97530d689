"""Freeing what a flush or a lowered quota left behind, a little at a time. Trio thread."""

import sys

import numpy as np

from gpucache.store import eviction
from gpucache.store.blocks import Blocks

BLOCKS_PER_STEP = 512
_ROWS_PER_STEP = 1 << 15


class Tidying:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._next_row = 0

    def step(self) -> bool:
        """Returns whether there may be more to do."""
        return self._free_flushed() or self._trim()

    def _free_flushed(self) -> bool:
        """It goes round until they are gone, since a block may move to a row that it has passed."""
        blocks, first = self._blocks, self._next_row
        if not (flushed := blocks.shelves.flushed_ids()):
            return False
        window = blocks.slots.shelf[first : first + _ROWS_PER_STEP]
        rows = first + np.flatnonzero(np.isin(window, flushed))[:BLOCKS_PER_STEP]
        blocks.drop(rows)
        end = int(rows[-1]) + 1 if len(rows) == BLOCKS_PER_STEP else first + _ROWS_PER_STEP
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
