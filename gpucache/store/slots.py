"""The state of each slot, in columns, so that no block costs a Python object. Trio thread."""

from collections import Counter
from typing import NamedTuple, NewType

import numpy as np
import numpy.ma  # Otherwise the first np.unique would import it while requests wait.
from numpy.typing import NDArray

from gpucache.base.attributes import ATTRIBUTES, Attributes
from gpucache.base.index import Names, Rows, RowStack
from gpucache.contract import KEY_BYTES

SegmentId = NewType("SegmentId", int)
NAME = np.dtype(f"V{4 + KEY_BYTES}")  # a keyspace's id, then a key
# A kept block is never evicted, but one on a GPU may be demoted like any other.
KEPT_ON_HOST, KEPT_ON_GPU = 1, 2


class Placement(NamedTuple):
    """Where some blocks lie, and their size, or each one's if they differ."""

    segments: NDArray[np.int64]
    offsets: NDArray[np.int64]
    block_bytes: int | NDArray[np.int64]

    @property
    def sizes(self) -> list[int]:
        return list(np.broadcast_to(self.block_bytes, len(self.offsets)).tolist())


class Slots:
    """One NumPy column for each property of a slot. Blocks and Tier write them, on the trio thread.

    A slot is the space for one block in a segment. It has a row from when its segment is `cut` into
    slots until the tier has those rows forgotten. It is free when it has no keyspace and no hold.
    """

    def __init__(self, capacity: int) -> None:
        self.segment = np.zeros(capacity, np.int64)
        self.offset = np.zeros(capacity, np.int64)
        self.stamp = np.zeros(capacity, np.int64)  # A greater stamp is a more recent use.
        self.holds = np.zeros(capacity, np.int32)
        self.keyspace = np.zeros(capacity, np.uint32)  # 0 unless it has a committed block
        self.name: Names = np.zeros(capacity, NAME)
        # A fill sets these three, and they mean nothing in a free slot.
        self.is_packed = np.zeros(capacity, np.bool_)
        self.checksum = np.zeros(capacity, np.uint32)
        self.is_damaged = np.zeros(capacity, np.bool_)  # and invalidated, but perhaps still pinned
        # These two are zero in a free slot, and take no memory until a block has either.
        self.attributes: Attributes = np.zeros(capacity, ATTRIBUTES)
        self.kept = np.zeros(capacity, np.uint8)
        self.has_attributes = self.has_kept = False
        self._unused = RowStack()
        self._fresh = 0

    @property
    def rows_used(self) -> int:
        """No row from this one on has ever been a slot."""
        return self._fresh

    def cut(self, segment: SegmentId, slot_bytes: int, count: int) -> Rows:
        """Give rows to the `count` slots of a segment."""
        reused = self._unused.pop(count)
        fresh = np.arange(self._fresh, self._fresh + count - len(reused))
        self._fresh += len(fresh)
        rows = np.concatenate([reused, fresh])
        self.segment[rows] = segment
        self.offset[rows] = np.arange(count) * slot_bytes
        return rows

    def forget(self, rows: Rows) -> None:
        """Let `cut` use these rows again. Their slots must be free."""
        self._unused.push(rows)

    def evictable(self, rows: Rows) -> NDArray[np.bool_]:
        evictable: NDArray[np.bool_] = (self.keyspace[rows] != 0) & (self.holds[rows] == 0)
        return evictable & (self.kept[rows] != KEPT_ON_HOST) if self.has_kept else evictable

    def placement(self, rows: Rows, block_bytes: int | NDArray[np.int64]) -> Placement:
        return Placement(self.segment[rows], self.offset[rows], block_bytes)

    def contain(self, rows: Rows, names: Names) -> bool:
        """Whether these rows hold exactly these committed blocks."""
        return bool(self.keyspace[rows].all()) and self.name.take(rows).tobytes() == names.tobytes()

    def count_by_segment(self, rows: Rows) -> Counter[SegmentId]:
        return Counter(self.segment[rows].tolist())

    def in_address_order(self, rows: Rows) -> Rows:
        return rows[np.lexsort((self.offset[rows], self.segment[rows]))]


def selector_of(rows: Rows) -> Rows | slice:
    """`rows` as a slice if they are consecutive, since indexing by a slice is much faster."""
    is_run = len(rows) and (np.diff(rows) == 1).all()
    return slice(int(rows[0]), int(rows[-1]) + 1) if is_run else rows
