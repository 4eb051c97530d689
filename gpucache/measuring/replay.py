"""Sends a trace's requests through a cache on the caller's thread, and checks every hit."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from gpucache.client.block_cache import BlockCache
from gpucache.contract import EngineBlockContract
from gpucache.transport.stats import ClientIoStats

TRACE_BLOCK_TOKENS = 512
_WINDOW_BYTES = 1 << 30  # A longer request goes in parts, to bound this process's memory.


def replay_contract(
    block_bytes: int, block_tokens: int = TRACE_BLOCK_TOKENS
) -> EngineBlockContract:
    return EngineBlockContract(
        model="gpucache/replay",
        revision="1",  # This must change whenever the bytes of `Replay.bytes_of` do.
        dtype="uint8",
        layers=1,
        kv_heads=1,
        head_dim=1,
        block_tokens=block_tokens,
        layer_bytes=[block_bytes],
    )


class Replay:
    """Gets each request's prefix, puts the rest, and keeps the counts and times for `report`.

    One thread calls it. A wrong block is counted in `corrupt_blocks`, and a fault of the cache
    counts as a miss. Neither stops the replay.
    """

    def __init__(self, cache: BlockCache) -> None:
        self._cache = cache
        self._block_bytes = cache.contract.block_bytes
        self._pattern = np.random.PCG64(0).random_raw(-(-self._block_bytes // 8))
        self._requests = self._blocks = self.hit_blocks = self.corrupt_blocks = 0
        self._get_s: list[float] = []
        self._put_s: list[float] = []
        self._began = time.perf_counter()

    def send(self, ids: Sequence[int]) -> None:
        self._requests += 1
        self._blocks += len(ids)
        keys = self._cache.contract.keys_from_hashes(ids)
        step, unbroken = _WINDOW_BYTES // self._block_bytes, True
        for start in range(0, len(ids), step):
            part, blocks = keys[start : start + step], self.bytes_of(ids[start : start + step])
            unbroken = unbroken and self._get(part, blocks) == len(part)
            if not unbroken:
                # The put has all the keys, as an engine's does. Only missing blocks move, and the
                # server learns which end of the chain is its tail.
                began = time.perf_counter()
                self._cache.put(part, blocks)
                self._put_s.append(time.perf_counter() - began)

    def report(self, stats: ClientIoStats) -> dict[str, Any]:
        elapsed_s = time.perf_counter() - self._began
        return {
            "requests": self._requests,
            "blocks": self._blocks,
            "hit_blocks": self.hit_blocks,
            "corrupt_blocks": self.corrupt_blocks,
            "hit_rate": self.hit_blocks / max(1, self._blocks),
            "block_bytes": self._block_bytes,
            "elapsed_s": elapsed_s,
            "requests_per_s": self._requests / elapsed_s,
            "get": _timing(self._get_s, stats.payload_bytes_received + stats.shared_bytes_read),
            "put": _timing(self._put_s, stats.payload_bytes_sent + stats.shared_bytes_written),
            "tcp_bytes": stats.payload_bytes_received + stats.payload_bytes_sent,
            "shared_bytes": stats.shared_bytes_read + stats.shared_bytes_written,
            "faults": dict(stats.faults),
        }

    def _get(self, keys: list[bytes], expected: NDArray[np.uint8]) -> int:
        found = ~expected  # Every byte starts out wrong, so one that is left unwritten shows.
        began = time.perf_counter()
        hits = self._cache.get_into(keys, found)
        self._get_s.append(time.perf_counter() - began)
        self.hit_blocks += hits
        self.corrupt_blocks += int((found[:hits] != expected[:hits]).any(axis=1).sum())
        return hits

    def bytes_of(self, ids: Sequence[int]) -> NDArray[np.uint8]:
        """Makes blocks whose every word depends on its id and offset, so a misplaced one shows."""
        seeds = np.array([xxhash.xxh3_64_intdigest(b"%d" % each) for each in ids], np.uint64)
        words = (seeds[:, None] ^ self._pattern).astype("<u8", copy=False)
        return np.ascontiguousarray(words.view(np.uint8)[:, : self._block_bytes])


def _timing(calls_s: list[float], size_bytes: int) -> dict[str, float]:
    median_s, tail_s = np.percentile(calls_s or [0.0], [50, 99]).tolist()
    return {
        "calls": len(calls_s),
        "bytes": size_bytes,
        "bytes_per_s": size_bytes / sum(calls_s) if calls_s else 0.0,
        "p50_ms": 1000 * median_s,
        "p99_ms": 1000 * tail_s,
    }
