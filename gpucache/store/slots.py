"""The state of each slot, in columns, so that no block costs a Python object. Trio thread."""

from collections import Counter
from typing import NewType

import numpy as np
import numpy.ma  # Otherwise the first np.unique would import it while requests wait.
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES

SegmentId = NewType("SegmentId", int)
Rows = NDArray[np.int64]
Names = NDArray[np.void]

NO_ROWS: Rows = np.empty(0, np.int64)
NAME = np.dtype(f"V{4 + KEY_BYTES}")  # a keyspace's id, then a key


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
        return evictable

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


class RowStack:
    """A stack of rows in one growing array. Its owner uses it on the trio thread."""

    def __init__(self) -> None:
        self._rows = NO_ROWS
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def push(self, rows: Rows) -> None:
        end = self._count + len(rows)
        if end > len(self._rows):
            self._rows = np.resize(self._rows[: self._count], max(end, 2 * self._count))
        self._rows[self._count : end] = rows
        self._count = end

    def pop(self, most: int) -> Rows:
        start = max(0, self._count - most)
        rows, self._count = self._rows[start : self._count].copy(), start
        return rows
