"""The records of a tier: its size, its segments, and the pools that they serve. Trio thread."""

from dataclasses import dataclass, field
from enum import StrEnum

from gpucache.store.slots import NO_ROWS, Rows, RowStack, SegmentId

_MIB = 1 << 20


class TierName(StrEnum):
    HOST = "host"
    GPU = "gpu"


@dataclass(frozen=True, slots=True)
class TierSize:
    room_bytes: int
    max_blocks: int
    granule_bytes: int = 1  # every segment is a multiple of this

    @property
    def segment_bytes(self) -> int:
        """The usual segment: small enough to share out the room, large enough for long copies."""
        wanted = max(min(self.room_bytes // 32, 256 * _MIB), self.room_bytes // 1024, 64 << 10)
        return max(1 << wanted.bit_length() - 1, self.granule_bytes)

    @property
    def least_slot_bytes(self) -> int:
        """A smaller block still takes this much room, so that the index stays in bounds."""
        return -(-self.room_bytes // self.max_blocks)


@dataclass(slots=True, eq=False)
class Segment:
    id: SegmentId
    tier: TierName
    size_bytes: int
    tenant: str | None  # None while it is a spare that nobody has seen
    pool: "Pool | None" = None
    rows: Rows = field(default_factory=lambda: NO_ROWS)
    used: int = 0  # slots that are not free
    stamp: float = 0  # the mean stamp of its blocks when last looked at
    importers: set[str] = field(default_factory=set)
    retired_at: float | None = None


@dataclass(slots=True, eq=False)
class Pool:
    """One tenant's slots of one size in one tier."""

    tenant: str
    slot_bytes: int
    segments: list[Segment] = field(default_factory=list)
    free: RowStack = field(default_factory=RowStack)
    # The next blocks to evict, oldest first, and the stamps that they had when they were listed.
    queue: Rows = field(default_factory=lambda: NO_ROWS)
    queue_stamps: Rows = field(default_factory=lambda: NO_ROWS)
