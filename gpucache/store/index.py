"""From a block's name to its row. Trio thread."""

import numpy as np

from gpucache.store.slots import Names, Rows

_PARTS = 256  # many small dicts, because resizing one large one stalls the server


class Index:
    def __init__(self) -> None:
        self._parts: list[dict[bytes, int]] = [{} for _ in range(_PARTS)]

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def find(self, names: Names) -> Rows:
        """The row of each name, or -1."""
        parts = self._parts
        rows = [parts[hash(name) % _PARTS].get(name, -1) for name in names.tolist()]
        return np.array(rows, np.int64)

    def add(self, names: Names, rows: Rows) -> Rows:
        """Enter the names that are new. Returns the row that each name now has."""
        parts = self._parts
        pairs = zip(names.tolist(), rows.tolist(), strict=True)
        return np.array([parts[hash(n) % _PARTS].setdefault(n, row) for n, row in pairs], np.int64)

    def remove(self, names: Names) -> None:
        parts = self._parts
        for name in names.tolist():
            del parts[hash(name) % _PARTS][name]
