"""Dropping blocks by their keys, a few at a time, so that no request waits long. Trio thread."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpucache.store.blocks import Blocks
from gpucache.store.shelves import keys_of
from gpucache.store.slots import Names

ROWS_PER_STEP = 2048

KeyTest = Callable[[bytes], NDArray[np.bool_]]  # from packed keys to a flag for each


class Sweep:
    """Until it is over, whoever began it must neither serve nor store the keys that it covers."""

    def __init__(self, blocks: Blocks) -> None:
        self.dropped = 0
        self._blocks = blocks
        self._doomed: KeyTest | None = None
        self._next_row = 0

    @property
    def pending(self) -> bool:
        return self._doomed is not None

    def begin(self, doomed: KeyTest) -> None:
        """This replaces a sweep that is under way, so `doomed` must cover that one's keys too."""
        self._doomed = doomed if len(self._blocks.index) else None
        self._next_row = 0

    def covers(self, names: Names) -> NDArray[np.bool_]:
        return self._doomed(keys_of(names)) if self._doomed else np.zeros(len(names), np.bool_)

    def step(self) -> None:
        if not self.pending:
            return
        slots, first = self._blocks.slots, self._next_row
        self._next_row += ROWS_PER_STEP
        rows = first + np.flatnonzero(slots.shelf[first : self._next_row])
        rows = rows[self.covers(slots.name[rows])]
        self._blocks.drop(rows)
        self.dropped += len(rows)
        if self._next_row >= slots.rows_used:
            self._doomed = None
