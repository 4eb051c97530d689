"""The keys of the blocks that wait to be written to the cold tier. No I/O. Trio thread.

Each pack costs requests and a record in every shard's catalog, so blocks wait for others to fill
theirs: until no more come, or they could be evicted, or they have waited long.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gpucache.cold.format import MAX_PACK_BLOCKS
from gpucache.store.types import Keyspace

MAX_BLOCKS, MAX_QUEUES = 1 << 17, 1 << 13
SIZE_BYTES = MAX_BLOCKS * 192 + MAX_QUEUES * 1024  # A block costs its key and an entry in a dict.
LINGER_S = 2.0  # A pack that has gained no block for this long is written.
# These are multiples of that: the wait of a pack that keeps growing, and of any pack at most.
GROWING_LINGERS, MOST_LINGERS = 15, 60
# A keyspace may write this many small packs at once, and then one for each longest wait.
SMALL_PACKS_AT_ONCE, _SMALL_SHARE = 12, 8
_SAFE_TURNOVER = 0.25  # A block is written before this much of memory has been filled anew.
_EXPIRY_SPREAD = 16  # The blocks of a pack expire within this part of their lives of each other.

Chain = dict[str, None]
"""The names of the packs that have one transfer's earlier blocks, in order."""


class Group(NamedTuple):
    """What the blocks of one pack have in common, so that erasure and expiry take whole packs."""

    keyspace: Keyspace
    label: int = 0
    expiry_class: int = 0  # 0 if they do not expire
    is_packed: bool = False

    @property
    def block_bytes(self) -> int:
        return self.keyspace.stored_bytes(self.is_packed)

    @classmethod
    def of(
        cls, keyspace: Keyspace, label: int, expires_ms: int, now_ms: int, is_packed: bool = False
    ) -> "Group":
        step_ms = 1 << max(1, (expires_ms - now_ms) // _EXPIRY_SPREAD).bit_length() - 1
        expiry_class = expires_ms and expires_ms // step_ms * step_ms + step_ms // 2
        return cls(keyspace, label, expiry_class, is_packed)


@dataclass(slots=True)
class _Queue:
    """One group's waiting keys, and when and at what turnover their wait began."""

    since: float
    turnover: float
    grown_at: float
    keys: dict[bytes, Chain]  # in order of arrival, which keeps a chain's blocks together


class Backlog:
    """A bounded queue of keys for each group, which the server's writer uses on the trio thread.

    It holds no blocks, so a slow store never makes a put wait. A block that does not fit here, or
    is evicted before its turn, does not reach the cold tier. `turnover` gives how many times over a
    tenant's memory has been filled.
    """

    def __init__(
        self,
        pack_bytes: int,
        most_blocks: int = MAX_PACK_BLOCKS,
        linger_s: float = LINGER_S,
        turnover: Callable[[str], float] = lambda tenant: 0.0,
    ) -> None:
        self.blocks = self.size_bytes = 0
        self.pack_bytes = pack_bytes
        self._linger_s = linger_s
        self._most_blocks = min(most_blocks, MAX_PACK_BLOCKS)
        self._turnover = turnover
        self._queues: dict[Group, _Queue] = {}
        self._due: dict[Group, None] = {}
        self._scan_at = 0.0
        self._paid_until: dict[Keyspace, float] = {}  # when its small packs will be paid for

    def add(self, group: Group, keys: list[bytes], chain: Chain, now: float) -> int:
        """Queue the keys. Returns how many did not fit."""
        has_queue = group in self._queues or len(self._queues) < MAX_QUEUES
        if fitting := keys[: MAX_BLOCKS - self.blocks if has_queue else 0]:
            new = _Queue(now, self._turnover(group.keyspace.tenant), now, {})
            queue = self._queues.setdefault(group, new)
            before = len(queue.keys)
            queue.keys.update(dict.fromkeys(fitting, chain))
            self._count(group, len(queue.keys) - before)
            queue.grown_at = now if len(queue.keys) > before else queue.grown_at
            if len(queue.keys) >= self.pack_blocks(group):
                self._due[group] = None
        return len(keys) - len(fitting)

    def due(self, now: float, *, at_once: bool) -> Group | None:
        """A group that has a full pack or has waited long enough. With `at_once`, any one."""
        if now >= self._scan_at:
            self._scan_at = now + self._linger_s / 32
            self._paid_until = {each: at for each, at in self._paid_until.items() if at > now}
            for group, queue in self._queues.items():
                if group not in self._due and self._has_waited(group, queue, now):
                    self._due[group] = None
        is_crowded = 2 * len(self._queues) > MAX_QUEUES or 2 * self.blocks > MAX_BLOCKS
        return next(iter(self._due or (self._queues if at_once or is_crowded else ())), None)

    def take(self, group: Group, now: float) -> dict[bytes, Chain]:
        """Remove the keys of its next pack. The group goes to the back, so each gets a turn."""
        queue = self._queues.pop(group)
        taken = dict(itertools.islice(queue.keys.items(), self.pack_blocks(group)))
        for key in taken:
            del queue.keys[key]
        self._count(group, -len(taken))
        self._due.pop(group, None)
        if queue.keys:
            queue.since, queue.turnover = now, self._turnover(group.keyspace.tenant)
            self._queues[group] = queue
            if len(queue.keys) >= self.pack_blocks(group):
                self._due[group] = None
        return taken

    def pack_blocks(self, group: Group) -> int:
        return min(max(1, self.pack_bytes // group.block_bytes), self._most_blocks)

    def _has_waited(self, group: Group, queue: _Queue, now: float) -> bool:
        linger_s, keyspace = self._linger_s, group.keyspace
        if (
            len(queue.keys) >= self.pack_blocks(group)
            or now >= queue.since + MOST_LINGERS * linger_s
            or self._turnover(keyspace.tenant) >= queue.turnover + _SAFE_TURNOVER
        ):
            return True
        if now < min(queue.grown_at + linger_s, queue.since + GROWING_LINGERS * linger_s):
            return False
        if _SMALL_SHARE * len(queue.keys) >= self.pack_blocks(group):
            return True
        paid_until = self._paid_until.get(keyspace, now) + MOST_LINGERS * linger_s
        if is_affordable := paid_until <= now + SMALL_PACKS_AT_ONCE * MOST_LINGERS * linger_s:
            self._paid_until[keyspace] = paid_until
        return is_affordable

    def _count(self, group: Group, blocks: int) -> None:
        self.blocks += blocks
        self.size_bytes += blocks * group.block_bytes
