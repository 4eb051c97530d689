"""The records of a tier: its size, its segments, and the pools that they serve. Trio thread."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpucache.base.index import NO_ROWS, Rows, RowStack
from gpucache.store.slots import SegmentId
from gpucache.store.tiers.eviction_queue import EvictionQueue

# Each pair is a number of segments to divide a tier into, and the largest size at that number.
_SEGMENT_STEPS = ((32, 64 << 20), (128, 256 << 20), (1024, 1 << 40))
SEGMENTS_PER_POOL = 8  # A pool leaves half a segment empty on average.
MAX_SEGMENTS = 16384
UNMAP_WAIT_S = 1.0  # After this long, nobody waits for a retired segment's room.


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
    max_segments: int = MAX_SEGMENTS  # Each takes an FD.

    def segment_bytes_for(self, pools: int) -> int:
        """The usual size: small enough to share the room, and large enough for long copies."""
        room = self.room_bytes
        alone = max(min(room // parts, most) for parts, most in _SEGMENT_STEPS)
        shared = max(room // (SEGMENTS_PER_POOL * pools), 2 * room // self.max_segments - 1)
        wanted = max(64 << 10, min(alone, shared))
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
    slot_bytes: int = 0
    is_guaranteed: bool = False  # It never passes to another tenant while it has a block.
    held_slot: int = 0  # which of its rows was held at the last check
    awaited_until: float = 0  # Until then it is not retired, because a pool is waiting for it.
    importers: set[str] = field(default_factory=set)  # the holders that may have it mapped
    vacated_at: float | None = None  # when its blocks had been moved out
    retired_at: float | None = None

    @property
    def slots_bytes(self) -> int:
        return len(self.rows) * self.slot_bytes

    def is_late(self, now: float) -> bool:
        """Whether its room should have been free `UNMAP_WAIT_S` ago, and is still not."""
        if self.retired_at is None:
            return self.vacated_at is not None and now - self.vacated_at > UNMAP_WAIT_S
        return bool(self.importers or self.used) and now - self.retired_at > UNMAP_WAIT_S


@dataclass(slots=True, eq=False)
class SlotPool:
    """One tenant's slots of one size in one tier."""

    tenant: str
    slot_bytes: int
    segments: dict[Segment, None] = field(default_factory=dict)
    slots: int = 0
    free: RowStack = field(default_factory=RowStack)
    queue: EvictionQueue = field(default_factory=EvictionQueue)
    _price: float = -math.inf
    _priced_free: int = 0

    @property
    def least_price(self) -> float:
        """To give up a segment, the pool must lose a block whose stamp is at least this."""
        return self._price if len(self.free) <= self._priced_free else -math.inf

    def note_price(self, stamp: float) -> None:
        self._price, self._priced_free = stamp, len(self.free)

    @property
    def taken_bytes(self) -> int:
        return (self.slots - len(self.free)) * self.slot_bytes
