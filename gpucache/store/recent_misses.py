"""Remembers which blocks lookups have just missed, so that each is counted once. Trio thread.

One request asks for its blocks several times: a router looks them up, the engine does at its
arrival and again at its turn, and then it gets them.
"""

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES
from gpucache.store.keyspaces import HASH_FACTOR, Keyspace

REMEMBERED_MS = 30_000
_PLACE_BITS = 18
RECENT_MISSES_BYTES = 16 << _PLACE_BITS
# A keyspace's id and each word of a key are multiplied by their own power of the factor.
_FACTORS = np.array([pow(HASH_FACTOR, 2 + n, 1 << 64) for n in range(KEY_BYTES // 8)], np.uint64)


class RecentMisses:
    """A table with one place for each hash. The store calls it on the trio thread.

    It decides nothing about any block, and no call fails. A block that has lost its place to
    another is only counted again.
    """

    def __init__(self) -> None:
        self._hashes = np.zeros(1 << _PLACE_BITS, np.uint64)
        self._missed_ms = np.zeros(1 << _PLACE_BITS, np.int64)

    def has(self, keyspace: Keyspace, key: bytes, now_ms: int) -> bool:
        return bool(self._are_known(*_locate(keyspace, key), now_ms).all())

    def add(self, keyspace: Keyspace, keys: bytes, now_ms: int) -> NDArray[np.bool_]:
        """Returns which of them are new."""
        places, hashes = _locate(keyspace, keys)
        new = ~self._are_known(places, hashes, now_ms)
        places = places[new]
        self._hashes[places], self._missed_ms[places] = hashes[new], now_ms
        return new

    def forget(self, keyspace: Keyspace, keys: bytes) -> None:
        """These blocks are stored, so their next miss is another one."""
        places, hashes = _locate(keyspace, keys)
        self._hashes[places[self._hashes[places] == hashes]] = 0

    def _are_known(
        self, places: NDArray[np.int64], hashes: NDArray[np.uint64], now_ms: int
    ) -> NDArray[np.bool_]:
        is_recent = abs(now_ms - self._missed_ms[places]) < REMEMBERED_MS
        known: NDArray[np.bool_] = (self._hashes[places] == hashes) & is_recent
        return known


def _locate(keyspace: Keyspace, keys: bytes) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    words = np.frombuffer(keys, np.uint64).reshape(-1, len(_FACTORS))
    hashes = words.dot(_FACTORS) + np.uint64(keyspace.id * HASH_FACTOR % (1 << 64))
    return (hashes >> np.uint64(64 - _PLACE_BITS)).view(np.int64), hashes
