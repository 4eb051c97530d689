"""The records of a tier: its size, its segments, and the pools that they serve. Trio thread."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpucache.store.eviction_queue import EvictionQueue
from gpucache.store.slots import NO_ROWS, Rows, RowStack, SegmentId

# Each pair is a number of segments to divide a tier into, and the largest size at that number.
_SEGMENT_STEPS = ((32, 64 << 20), (128, 256 << 20), (1024, 1 << 40))


class TierId(NamedTuple):
    """Host memory, or the memory of one of the server's GPUs."""

    kind: Literal["host", "gpu"]
    number: int = 0

    def __str__(self) -> str:
        """The tier's name in status and metrics: host, gpu, gpu1, gpu2 and so on."""
        return f"{self.kind}{self.number or ''}"


HOST = TierId("host")
FIRST_GPU = TierId("gpu")
MAX_GPUS = 8


@dataclass(frozen=True, slots=True)
class TierSize:
    """The most bytes and blocks that a tier may hold."""

    room_bytes: int
    max_blocks: int
    granule_bytes: int = 1  # Every segment's size is a multiple of this.

    @property
    def segment_bytes(self) -> int:
        """The usual size: small enough to share the room, and large enough for long copies."""
        # Each pool needs a segment of its own, so their number bounds the pools that fit at once.
        room = self.room_bytes
        wanted = max(64 << 10, *(min(room // parts, most) for parts, most in _SEGMENT_STEPS))
        return max(1 << wanted.bit_length() - 1, self.granule_bytes)

    @property
    def least_slot_bytes(self) -> int:
        """A smaller block still takes a slot of this size, so that `max_blocks` holds."""
        return -(-self.room_bytes // self.max_blocks)


@dataclass(frozen=True, slots=True)
class Share:
    """A tenant's part of one tier."""

    guaranteed_bytes: int
    most_bytes: int


@dataclass(slots=True, eq=False)
class Segment:
    """The record of one allocation in a tier. It is used on the trio thread.

    Once it has a tenant it never gets another, since that tenant's clients may have mapped it. Once
    it is retired, it is destroyed when no slot is `used` and no importer has it mapped.
    """

    id: SegmentId
    tier: TierId
    size_bytes: int
    tenant: str | None  # None for a spare, which no client has been offered
    pool: "SlotPool | None" = None
    rows: Rows = field(default_factory=lambda: NO_ROWS)
    selector: Rows | slice = field(default_factory=lambda: NO_ROWS)  # `selector_of(rows)`
    used: int = 0  # slots that are not free
    stamp: float = 0  # the mean stamp of its blocks at the last check
    held_slot: int = 0  # which of its rows was held at the last check
    awaited_until: float = 0  # Until then it is not retired, because a pool is waiting for it.
    importers: set[str] = field(default_factory=set)  # the holders that may have it mapped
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
