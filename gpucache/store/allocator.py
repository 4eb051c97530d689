"""Finds slots for new blocks, and empties segments that pass to another pool. Trio thread."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucache.base.index import NO_ROWS, Rows
from gpucache.store.blocks import Blocks
from gpucache.store.eviction import Donation, Eviction
from gpucache.store.slots import Placement
from gpucache.store.tiers.segments import HOST, Segment, SlotPool, TierId
from gpucache.store.tiers.tier import Tier


@dataclass(frozen=True, slots=True, eq=False)
class Move:
    """One copy of blocks to other slots. The slots at both ends are held until it is finished."""

    to: TierId
    source: Placement
    target: Placement
    source_rows: Rows
    target_rows: Rows
    vacates: Segment | None = None  # It is set if the blocks cannot stay where they are.

    def part(self, chosen: NDArray[np.bool_]) -> "Move":
        """The move of the chosen blocks alone. They all have one size."""
        source, target = (
            Placement(end.segments[chosen], end.offsets[chosen], end.block_bytes)
            for end in (self.source, self.target)
        )
        rows = self.source_rows[chosen], self.target_rows[chosen]
        return Move(self.to, source, target, *rows, self.vacates)


class Allocator:
    """Hands out each tier's slots, and queues the moves that empty host segments. Trio thread.

    Lack of room is not an error: `allocate` returns fewer slots. `on_move` is called when a move
    has been queued.
    """

    def __init__(self, blocks: Blocks, on_move: Callable[[], None]) -> None:
        self.eviction = {name: Eviction(blocks, tier) for name, tier in blocks.tiers.items()}
        self.queued: deque[Move] = deque()
        self._blocks = blocks
        self._on_move = on_move

    def allocate(
        self,
        name: TierId,
        tenant: str,
        block_bytes: int,
        count: int,
        before: int | None,
        now: float,
        *,
        may_wait: bool,
    ) -> tuple[Rows, bool]:
        """Hold up to `count` free slots, evicting blocks older than `before` unless it is None.

        Also returns whether more room is on its way. Room is taken from other pools only if the
        caller `may_wait`, because the server must first empty, destroy and make segments for it.
        """
        tier, eviction = self._blocks.tiers[name], self.eviction[name]
        pool = tier.pool(tenant, block_bytes)
        if pool.slot_bytes > tier.most_bytes(pool.tenant):
            return NO_ROWS, False
        if pool.tenant in tier.shares:
            count = self._evict_for_quota(tier, pool, count, before)
        while True:
            tier.adopt(pool, count, now)
            coming = tier.grow(pool, count - len(pool.free), now) if may_wait else 0
            short = count - len(pool.free) - coming
            if short <= 0 or before is None:
                break
            if may_wait:
                is_owed = tier.is_owed(pool, coming)
                choice = eviction.choose(pool, short, before, now, is_owed=is_owed)
            else:
                choice = eviction.oldest(pool, short, before)
            if isinstance(choice, Donation):
                self._blocks.evict(choice.victims)
                self._vacate(tier, choice.segment)
            elif len(choice):
                self._blocks.evict(choice)
            else:
                break
        rows = tier.take(pool, count)
        self._blocks.hold(rows)
        return rows, coming > 0

    def shrink(self, now: float) -> None:
        """Move the blocks of a half-empty, oversized segment to smaller ones. It evicts nothing."""
        tier = self._blocks.tiers[HOST]
        unheld = (each for each in tier.oversized() if not self.eviction[HOST].is_held(each))
        if (segment := next(unheld, None)) and (pool := segment.pool):
            tier.adopt(pool, len(segment.rows), now)
            if (missing := len(segment.rows) - len(pool.free)) > 0:
                tier.grow(pool, missing, now)
            else:
                self._vacate(tier, segment)

    def start(
        self, to: TierId, sources: Rows, targets: Rows, size: int, vacates: Segment | None = None
    ) -> Move:
        """Hold the sources of a move, whose targets are held already."""
        assert len(sources) == len(targets), f"{len(sources)} blocks for {len(targets)} slots"
        self._blocks.hold(sources)
        ends = (self._blocks.slots.placement(rows, size) for rows in (sources, targets))
        return Move(to, next(ends), next(ends), sources, targets, vacates)

    def _vacate(self, tier: Tier, segment: Segment) -> None:
        """The segment's pool must have enough free slots elsewhere for the blocks in it."""
        pool, blocks = segment.pool, self._blocks
        assert pool is not None
        tier.vacate(segment)
        if len(sources := segment.rows[np.flatnonzero(blocks.slots.keyspace[segment.selector])]):
            blocks.hold(targets := tier.take(pool, len(sources)))
            self.queued.append(self.start(tier.name, sources, targets, pool.slot_bytes, segment))
            self._on_move()

    def _evict_for_quota(self, tier: Tier, pool: SlotPool, count: int, before: int | None) -> int:
        """Evict the tenant's blocks until `count` more fit its quota. Returns how many do."""
        tenant = pool.tenant
        # After a quota is lowered, Cleanup evicts the excess, so that no single put has to.
        most_bytes = max(tier.most_bytes(tenant), tier.taken_bytes(tenant))
        while (left_bytes := most_bytes - tier.taken_bytes(tenant)) < count * pool.slot_bytes:
            excess_bytes = 0 if before is None else count * pool.slot_bytes - left_bytes
            rows = self.eviction[tier.name].tenants_oldest(tenant, excess_bytes, before or 0)
            if not len(rows):
                return left_bytes // pool.slot_bytes
            self._blocks.evict(rows)
        return count
