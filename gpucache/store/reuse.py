"""Estimates what memory would hit at other sizes, from a sample of the keys. Trio thread.

Under LRU, a block hits if the blocks used since its last use fit in memory. So this keeps a sample
of the keys in order of use, as far back as four times the memory would reach, whether or not their
blocks are still stored. A key is in the sample by its hash, so every use of it is seen. A larger
block is sampled more often, so that each sampled key stands for about the same number of bytes.

The sample only estimates how the real hits would change. A few blocks that every request hits, as
a system prompt's do, therefore add no error by being in the sample or out of it.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES, select_keys
from gpucache.store.keyspaces import HASH_FACTOR, Keyspace

MEMORY_FACTORS = (0.5, 2, 4)
SAMPLED_KEYS = 4096  # or a third more, if their blocks are packed
MAX_QUEUED_KEYS = 1 << 16
REUSE_SAMPLE_BYTES = 6 << 20  # for the sample and the queue
_KEYS_PER_NOTE = 16  # A note takes the memory of this many keys, besides its own.
_WORK_PER_STEP = 256  # in notes and sampled keys, which each take about a microsecond
_WORK_PER_KEY = 1 / 64
_HASHES = 1 << 64

Flags = NDArray[np.bool_]


class Use(Enum):
    """What happened to some blocks."""

    HIT = auto()
    MISSED = auto()
    STORED = auto()  # or named by a put, though they were stored already
    REMOVED = auto()  # for a cause that more memory would not have changed


class ReuseSample:
    """The sample, and the changes in hits that it shows. The store calls it on the trio thread.

    `note` only queues a request's keys, and the server calls `step` between requests. The sample
    decides nothing about any block, and no call fails.
    """

    def __init__(self, room_bytes: int, least_slot_bytes: int) -> None:
        self.room_bytes = room_bytes
        self.sampled_blocks = 0  # of those that were asked for
        self._least_slot_bytes = least_slot_bytes
        self._bytes_per_key = room_bytes * MEMORY_FACTORS[-1] / SAMPLED_KEYS
        self._queue: deque[tuple[Use, Keyspace, bytes, Flags | None]] = deque()
        self._queued_keys = 0
        # Each zone has the keys that its size of memory would hold and the size before would not.
        # They are in order of use, the least recent first, each with the bytes that it stands for.
        self._zones = [OrderedDict[int, int]() for _ in MEMORY_FACTORS]
        self._zone_bytes = [0] * len(MEMORY_FACTORS)
        self._changes = [0.0] * len(MEMORY_FACTORS)

    def hit_changes(self) -> dict[float, int]:
        """For each factor of the memory, how many more blocks would have hit."""
        return dict(zip(MEMORY_FACTORS, map(round, self._changes), strict=True))

    def note(self, use: Use, keyspace: Keyspace, keys: bytes, but: Flags | None = None) -> None:
        """`keys` are in their chain's order. Those whose flag is set in `but` do not count."""
        if keys:
            self._queue.append((use, keyspace, keys, but))
            self._queued_keys += _KEYS_PER_NOTE + len(keys) // KEY_BYTES
            while self._queued_keys > MAX_QUEUED_KEYS:
                self.step()

    def step(self) -> bool:
        """Enter the sampled keys of the oldest few notes. Returns whether there are more."""
        notes, chains, work = [], [], 0.0
        while self._queue and work < _WORK_PER_STEP:
            use, keyspace, keys, but = self._queue.popleft()
            count, share = len(keys) // KEY_BYTES, self._share(keyspace)
            self._queued_keys -= _KEYS_PER_NOTE + count
            work += 1 + count * (share + _WORK_PER_KEY)
            notes.append((use, keyspace, share))
            chains.append(keys if but is None else select_keys(keys, ~but))
        if notes:
            _, keyspaces, shares = zip(*notes, strict=True)
            for note, hashes in zip(notes, _sampled(chains, keyspaces, shares), strict=True):
                if hashes:
                    self._enter(*note, hashes[:SAMPLED_KEYS])
        return bool(self._queue)

    def _share(self, keyspace: Keyspace) -> float:
        """The part of its keys that are sampled."""
        raw_bytes = max(keyspace.contract.block_bytes, self._least_slot_bytes)
        return min(1.0, raw_bytes / self._bytes_per_key)

    def _enter(self, use: Use, keyspace: Keyspace, share: float, hashes: list[int]) -> None:
        is_packed = 2 * keyspace.packed_blocks > keyspace.blocks
        size_bytes = int(max(keyspace.stored_bytes(is_packed), self._least_slot_bytes) / share)
        # A chain's head is entered last, since the store evicts it last.
        entries, zones = dict.fromkeys(reversed(hashes), size_bytes), self._zones
        found = [[each for each in entries if each in zone] for zone in zones]
        if use in (Use.HIT, Use.MISSED):
            self.sampled_blocks += len(entries)
        if use is Use.MISSED:
            # A block of the first zone did not miss for lack of memory.
            for number in range(1, len(zones)):
                self._changes[number] += sum(map(len, found[1 : number + 1])) / share
            return
        if use is Use.HIT:
            self._changes[0] -= (len(entries) - len(found[0])) / share
        for number, (zone, own) in enumerate(zip(zones, found, strict=True)):
            self._zone_bytes[number] -= sum(map(zone.pop, own))
        if use is not Use.REMOVED:
            zones[0].update(entries)
            self._zone_bytes[0] += len(entries) * size_bytes
            self._pass_on_oldest()

    def _pass_on_oldest(self) -> None:
        newer_bytes = 0
        for number, (factor, zone) in enumerate(zip(MEMORY_FACTORS, self._zones, strict=True)):
            while newer_bytes + self._zone_bytes[number] > factor * self.room_bytes:
                oldest, size_bytes = zone.popitem(last=False)
                self._zone_bytes[number] -= size_bytes
                if number + 1 < len(self._zones):
                    self._zones[number + 1][oldest] = size_bytes
                    self._zone_bytes[number + 1] += size_bytes
            newer_bytes += self._zone_bytes[number]


def _sampled(
    chains: Sequence[bytes], keyspaces: Sequence[Keyspace], shares: Sequence[float]
) -> list[list[int]]:
    """The hashes of each chain's sampled keys. Equal keys of two keyspaces get different ones."""
    counts = [len(keys) // KEY_BYTES for keys in chains]
    factors = np.array([(2 * e.id + 1) * HASH_FACTOR % _HASHES for e in keyspaces], np.uint64)
    limits = np.array([int(share * _HASHES) - 1 for share in shares], np.uint64)
    last_words = np.frombuffer(b"".join(chains), np.uint64).reshape(-1, KEY_BYTES // 8)[:, -1]
    hashes = last_words * factors.repeat(counts)
    places = np.flatnonzero(hashes <= limits.repeat(counts))
    sampled, ends = hashes[places].tolist(), places.searchsorted(np.cumsum([0, *counts])).tolist()
    return [sampled[start:end] for start, end in itertools.pairwise(ends)]
