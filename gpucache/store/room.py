"""The segments that the server makes and destroys, and the room that it borrows. Trio thread."""

from collections.abc import Iterator

import numpy as np

from gpucache.store.blocks import Blocks
from gpucache.store.slots import SegmentId
from gpucache.store.tiers.segments import HOST, Segment, TierId


class Room:
    """The store's commands for segments. The server calls it on the trio thread.

    For each tier, the server destroys what is `disposable` and makes the `next_order`, and reports
    each outcome. A tier whose segment was not made orders none for a few seconds.
    """

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._host = blocks.tiers[HOST]

    @property
    def tier_ids(self) -> list[TierId]:
        return list(self._blocks.tiers)

    @property
    def host_bytes(self) -> int:
        return self._host.size.room_bytes

    def host_bytes_of(self, tenant: str) -> int:
        """The most that the tenant may have in host memory."""
        return self._host.most_bytes(tenant)

    def find(self, segment_id: SegmentId) -> Segment | None:
        return self._blocks.segment(segment_id)

    def gpu_segments(self) -> list[Segment]:
        return [each for each in self._blocks.segments() if each.tier != HOST]

    def is_held(self, segment: Segment) -> bool:
        """Whether a lease or one of the server's copies may be touching it."""
        return bool(self._blocks.slots.holds[segment.rows].any())

    # A segment's life

    def next_order(self, tier: TierId) -> Segment | None:
        return self._blocks.tiers[tier].next_order()

    def made(self, segment: Segment) -> None:
        self._blocks.tiers[segment.tier].made(segment)

    def not_made(self, segment: Segment, now: float) -> None:
        self._blocks.tiers[segment.tier].not_made(segment, now)

    def retire(self, segment_id: SegmentId, now: float) -> bool:
        """Drop its blocks, and never use its slots again. Returns whether it was still in use."""
        if (segment := self.find(segment_id)) is None or segment.retired_at is not None:
            return False
        self._blocks.retire(segment, now)
        return True

    def disposable(self, tier: TierId) -> Segment | None:
        return next(iter(self._blocks.tiers[tier].disposable()), None)

    def destroyed(self, segment: Segment) -> None:
        self._blocks.tiers[segment.tier].destroyed(segment)

    # A suspend

    @property
    def gpu_suspended(self) -> bool:
        return self._blocks.gpu_suspended

    def set_gpu_suspended(self, is_suspended: bool) -> None:
        """While it is suspended, the blocks on a GPU are kept but not found."""
        self._blocks.gpu_suspended = is_suspended

    def lend(self, size_bytes: int) -> None:
        """Take room out of the host tier. A negative size gives it back."""
        self._host.lend(size_bytes)

    def clear_lent(self, now: float) -> int:
        """Retire the host segments that are worth least, and return the lent bytes still in use."""
        host, blocks = self._host, self._blocks
        short = host.overdrawn_bytes - sum(each.size_bytes for each in host.retired.values())
        idle = [each for each in host.ready.values() if short > 0 and not self.is_held(each)]
        for segment in sorted(idle, key=self._worth):
            blocks.evict(segment.rows[blocks.slots.keyspace[segment.rows] != 0])
            blocks.retire(segment, now)
            if (short := short - segment.size_bytes) <= 0:
                break
        return host.overdrawn_bytes

    def retired_on_host(self) -> Iterator[Segment]:
        return iter(self._host.retired.values())

    def _worth(self, segment: Segment) -> tuple[bool, bool, float]:
        slots, share = self._blocks.slots, self._host.shares.get(segment.tenant or "")
        if not len(rows := segment.rows[slots.keyspace[segment.rows] != 0]):
            return False, False, -np.inf
        is_guaranteed = bool(share and share.guaranteed_bytes)
        return bool(slots.kept[rows].any()), is_guaranteed, float(slots.stamp[rows].mean())
