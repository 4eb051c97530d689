"""The keys of blocks that wait to be written behind. No I/O. Trio thread.

It holds no block: one that is evicted before its turn is lost to the cold tier, and no put waits.
"""

import itertools
from dataclasses import dataclass

from gpucache.cold.format import MAX_PACK_BLOCKS
from gpucache.store.keyspaces import Shelf

MAX_BLOCKS = 1 << 17
SIZE_BYTES = MAX_BLOCKS * 192  # a key, and its entry in a dict
LINGER_S = 1.0  # how long a block waits for others to share its pack


@dataclass(slots=True)
class _Line:
    since: float
    keys: dict[bytes, None]  # in order of arrival, which keeps a chain's blocks together


class Backlog:
    def __init__(self, pack_bytes: int, most_blocks: int = MAX_PACK_BLOCKS) -> None:
        self.blocks = 0
        self._pack_bytes = pack_bytes
        self._most_blocks = min(most_blocks, MAX_PACK_BLOCKS)
        self._lines: dict[Shelf, _Line] = {}

    @property
    def size_bytes(self) -> int:
        lines = self._lines.items()
        return sum(len(line.keys) * shelf.contract.block_bytes for shelf, line in lines)

    def add(self, shelf: Shelf, keys: list[bytes], now: float) -> int:
        """Returns how many did not fit."""
        fitting = keys[: MAX_BLOCKS - self.blocks]
        if fitting:
            waiting = self._lines.setdefault(shelf, _Line(now, {})).keys
            self.blocks -= len(waiting)
            waiting.update(dict.fromkeys(fitting))
            self.blocks += len(waiting)
        return len(keys) - len(fitting)

    def due(self, now: float, *, hurry: bool) -> Shelf | None:
        """A shelf with a full pack, or one that has waited long enough. They take turns."""
        for shelf, line in self._lines.items():
            if hurry or len(line.keys) >= self.pack_blocks(shelf) or now >= line.since + LINGER_S:
                return shelf
        return None

    def take(self, shelf: Shelf, now: float) -> list[bytes]:
        """The keys of its next pack."""
        waiting = self._lines.pop(shelf).keys
        keys = list(itertools.islice(waiting, self.pack_blocks(shelf)))
        for key in keys:
            del waiting[key]
        self.blocks -= len(keys)
        if waiting:
            self._lines[shelf] = _Line(now, waiting)
        return keys

    def pack_blocks(self, shelf: Shelf) -> int:
        return min(max(1, self._pack_bytes // shelf.contract.block_bytes), self._most_blocks)
