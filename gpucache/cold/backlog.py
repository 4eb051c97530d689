"""The keys of the blocks that wait to be written to the cold tier. No I/O. Trio thread."""

import itertools
from dataclasses import dataclass

from gpucache.cold.format import MAX_PACK_BLOCKS
from gpucache.store.keyspaces import Keyspace

MAX_BLOCKS = 1 << 17
SIZE_BYTES = MAX_BLOCKS * 192  # Each block costs its key and an entry in a dict.
LINGER_S = 1.0  # how long a block waits for others to share its pack


@dataclass(slots=True)
class _Queue:
    """One keyspace's waiting keys, and when their wait began."""

    since: float
    keys: dict[bytes, None]  # in order of arrival, which keeps a chain's blocks together


class Backlog:
    """A bounded queue of keys for each keyspace, which the server's writer uses on the trio thread.

    It holds no blocks, so a slow store never makes a put wait. A block that does not fit here, or
    is evicted before its turn, does not reach the cold tier.
    """

    def __init__(
        self, pack_bytes: int, most_blocks: int = MAX_PACK_BLOCKS, linger_s: float = LINGER_S
    ) -> None:
        self.blocks = 0
        self._linger_s = linger_s
        self._pack_bytes = pack_bytes
        self._most_blocks = min(most_blocks, MAX_PACK_BLOCKS)
        self._queues: dict[Keyspace, _Queue] = {}

    @property
    def size_bytes(self) -> int:
        queues = self._queues.items()
        return sum(len(queue.keys) * keyspace.contract.block_bytes for keyspace, queue in queues)

    def add(self, keyspace: Keyspace, keys: list[bytes], now: float) -> int:
        """Queue the keys. Returns how many did not fit."""
        fitting = keys[: MAX_BLOCKS - self.blocks]
        if fitting:
            waiting = self._queues.setdefault(keyspace, _Queue(now, {})).keys
            self.blocks -= len(waiting)
            waiting.update(dict.fromkeys(fitting))
            self.blocks += len(waiting)
        return len(keys) - len(fitting)

    def due(self, now: float, *, at_once: bool) -> Keyspace | None:
        """A keyspace that has a full pack or has waited long enough. With `at_once`, any one."""
        for keyspace, queue in self._queues.items():
            if (
                at_once
                or len(queue.keys) >= self.pack_blocks(keyspace)
                or now >= queue.since + self._linger_s
            ):
                return keyspace
        return None

    def take(self, keyspace: Keyspace, now: float) -> list[bytes]:
        """Remove the keys of its next pack. The keyspace goes to the back, so each gets a turn."""
        waiting = self._queues.pop(keyspace).keys
        keys = list(itertools.islice(waiting, self.pack_blocks(keyspace)))
        for key in keys:
            del waiting[key]
        self.blocks -= len(keys)
        if waiting:
            self._queues[keyspace] = _Queue(now, waiting)
        return keys

    def pack_blocks(self, keyspace: Keyspace) -> int:
        return min(max(1, self._pack_bytes // keyspace.contract.block_bytes), self._most_blocks)
