"""The records of a tier: its size, its segments, and the pools that they serve. Trio thread."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpucache.store.eviction_queue import EvictionQueue
from gpucache.store.slots import NO_ROWS, Rows, RowStack, SegmentId

# A room is cut into this many segments while they stay below this size.
_SEGMENT_STEPS = ((32, 64 << 20), (128, 256 << 20), (1024, 1 << 40))


class TierId(NamedTuple):
    """Host memory, or the memory of one of the server's GPUs."""

    kind: Literal["host", "gpu"]
    number: int = 0

    def __str__(self) -> str:
        """Its word in status and metrics: host, gpu, gpu1, gpu2 and so on."""
        return f"{self.kind}{self.number or ''}"


HOST = TierId("host")
FIRST_GPU = TierId("gpu")
MAX_GPUS = 8


@dataclass(frozen=True, slots=True)
class TierSize:
    room_bytes: int
    max_blocks: int
    granule_bytes: int = 1  # every segment is a multiple of this

    @property
    def segment_bytes(self) -> int:
        """The usual segment: small enough to share out the room, large enough for long copies."""
        # Each pool needs a segment of its own, so their number bounds the pools that fit at once.
        room = self.room_bytes
        wanted = max(64 << 10, *(min(room // parts, most) for parts, most in _SEGMENT_STEPS))
        return max(1 << wanted.bit_length() - 1, self.granule_bytes)

    @property
    def least_slot_bytes(self) -> int:
        """A smaller block still takes this much room, so that the index stays in bounds."""
        return -(-self.room_bytes // self.max_blocks)


@dataclass(frozen=True, slots=True)
class Share:
    """A tenant's part of one tier."""

    guaranteed_bytes: int
    most_bytes: int


@dataclass(slots=True, eq=False)
class Segment:
    id: SegmentId
    tier: TierId
    size_bytes: int
    tenant: str | None  # None while it is a spare that nobody has seen
    pool: "SlotPool | None" = None
    rows: Rows = field(default_factory=lambda: NO_ROWS)
    selector: Rows | slice = field(default_factory=lambda: NO_ROWS)  # `rows`, in its quickest form
    used: int = 0  # slots that are not free
    stamp: float = 0  # the mean stamp of its blocks when last looked at
    held_slot: int = 0  # which of its rows was held when last looked at
    awaited_until: float = 0  # while it is new, it is kept for the pool that ordered it
    importers: set[str] = field(default_factory=set)
    retired_at: float | None = None


@dataclass(slots=True, eq=False)
class SlotPool:
    """One tenant's slots of one size in one tier."""

    tenant: str
    slot_bytes: int
    segments: list[Segment] = field(default_factory=list)
    slots: int = 0
    free: RowStack = field(default_factory=RowStack)
    queue: EvictionQueue = field(default_factory=EvictionQueue)

    @property
    def taken_bytes(self) -> int:
        return (self.slots - len(self.free)) * self.slot_bytes
