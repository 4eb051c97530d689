"""The work that every row does: its blocks, their keys and their server."""

import contextlib
import json
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucache.client.connecting import open_shards
from gpucache.contract import EngineBlockContract
from gpucache.errors import Error
from gpucache.testing import EmbeddedServer
from gpucache.transport.wire import messages

LAYERS = 32
BLOCK_TOKENS = 16
BLOCK_UNIT_BYTES = 2 * LAYERS * BLOCK_TOKENS
TIMEOUT_S = 120.0
_SPARE_ROOM_BYTES = 256 << 20
_ROOM_UNIT_BYTES = 64 << 20
_THREADS = 8

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class Workload:
    blocks: int
    block_bytes: int
    rounds: int

    @classmethod
    def of(cls, size_bytes: int, block_bytes: int, rounds: int) -> "Workload":
        return cls(size_bytes // block_bytes, block_bytes, rounds)

    @property
    def size_bytes(self) -> int:
        return self.blocks * self.block_bytes

    @property
    def room_bytes(self) -> int:
        """Enough for one transfer and not for two, so that every timed put also evicts."""
        room = self.size_bytes + min(self.size_bytes // 2, _SPARE_ROOM_BYTES)
        return -(-room // _ROOM_UNIT_BYTES) * _ROOM_UNIT_BYTES

    @property
    def contract(self) -> EngineBlockContract:
        return EngineBlockContract(
            model="bench",
            revision="1",
            dtype="uint8",
            layers=LAYERS,
            kv_heads=1,
            head_dim=self.block_bytes // BLOCK_UNIT_BYTES,
            block_tokens=BLOCK_TOKENS,
        )


class Chain:
    """New keys, to be stored once and read often."""

    def __init__(self, workload: Workload) -> None:
        tokens = np.arange(BLOCK_TOKENS * workload.blocks)
        self.keys = workload.contract.keys(tokens, salt=secrets.token_bytes(16))
        self.first = 0

    def turned(self) -> list[bytes]:
        """From one block further on each time: the server is quicker with a chain just seen."""
        self.first = (self.first + 1) % len(self.keys)
        return self.keys[self.first :] + self.keys[: self.first]


def fill_at_random(memory: Bytes) -> Bytes:
    def fill(words: NDArray[np.uint64]) -> None:
        words[:] = np.random.default_rng().integers(0, 2**64, len(words), np.uint64)

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(fill, np.array_split(memory.view(np.uint64), 1 + (memory.size >> 22))))
    return memory


def expect_equal(count: int, pair: Callable[[int], tuple[Bytes, Bytes]], work: str) -> None:
    """`pair` gives what was found and what was expected, for each number below `count`."""

    def is_equal(index: int) -> bool:
        found, expected = pair(index)
        return np.array_equal(found.view(np.uint64), expected.view(np.uint64))

    with ThreadPoolExecutor(_THREADS) as threads:
        if not all(threads.map(is_equal, range(count))):
            raise Error(f"{work} gave wrong bytes; please report this")


def await_memory(server: EmbeddedServer) -> None:
    def is_made(status: dict[str, Any]) -> bool:
        return all(t["allocated_bytes"] == t["room_bytes"] for t in status["tiers"].values())

    _await_status(server, "make its memory", is_made)


def await_promotion(server: EmbeddedServer) -> None:
    _await_status(server, "promote the blocks", lambda now: not now["tiers"]["host"]["blocks"])


def _await_status(
    server: EmbeddedServer, what: str, ready: Callable[[dict[str, Any]], bool]
) -> None:
    give_up_at = time.monotonic() + TIMEOUT_S
    with contextlib.closing(open_shards(server.address, server.credentials)) as shards:
        while not ready(json.loads(shards.operate(messages.Status(), messages.Report).json)):
            if time.monotonic() > give_up_at:
                raise Error(f"the server did not {what} within {TIMEOUT_S:g} s")
            time.sleep(0.02)
