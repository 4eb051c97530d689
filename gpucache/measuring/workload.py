"""The blocks and keys that a measurement moves, and the waits for its server to be ready.

The caller's thread runs it. Filling and comparing memory use short-lived threads.
"""

import contextlib
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucache.client.connecting import open_shards
from gpucache.contract import EngineBlockContract
from gpucache.errors import Error
from gpucache.testing import EmbeddedServer
from gpucache.transport.wire import messages
from gpucache.transport.wire.status import Status, from_report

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
    """The size of one transfer, and how many times it is measured."""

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
        """A tier size that holds one large transfer but not two, so that timed puts evict."""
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
    """Keys that no server has seen, to be stored once and read often by one thread.

    `first` is the index of the key with which the last `rotated` began.
    """

    def __init__(self, workload: Workload) -> None:
        tokens = np.arange(BLOCK_TOKENS * workload.blocks)
        self.keys = workload.contract.keys(tokens, salt=secrets.token_bytes(16))
        self.first = 0

    def rotated(self) -> list[bytes]:
        """Starts one key later each time, since the server is faster on a chain it just saw."""
        self.first = (self.first + 1) % len(self.keys)
        return self.keys[self.first :] + self.keys[: self.first]


def fill_at_random(memory: Bytes) -> Bytes:
    def fill(words: NDArray[np.uint64]) -> None:
        words[:] = np.random.default_rng().integers(0, 2**64, len(words), np.uint64)

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(fill, np.array_split(memory.view(np.uint64), 1 + (memory.size >> 22))))
    return memory


def fill_with_bfloat16(memory: Bytes) -> Bytes:
    """Values of a normal distribution, which stand in for KV where no model is at hand."""
    for values in np.array_split(memory.view(np.uint16), 1 + (memory.size >> 22)):
        floats = np.random.default_rng().standard_normal(len(values), np.float32)
        values[:] = floats.view(np.uint32) >> 16
    return memory


def expect_equal(count: int, pair: Callable[[int], tuple[Bytes, Bytes]], work: str) -> None:
    """Raises `Error` unless `pair(n)` gives two equal arrays for each `n` below `count`."""

    def is_equal(index: int) -> bool:
        found, expected = pair(index)
        return np.array_equal(found.view(np.uint64), expected.view(np.uint64))

    with ThreadPoolExecutor(_THREADS) as threads:
        if not all(threads.map(is_equal, range(count))):
            raise Error(f"{work} gave wrong bytes; please report this")


def read_status(server: EmbeddedServer) -> Status:
    return _await_status(server, "answer", lambda _: True)


def await_memory(server: EmbeddedServer) -> None:
    """Waits until the server has allocated its tiers, which would otherwise slow a timed call."""

    def is_made(status: Status) -> bool:
        return all(each.allocated_bytes == each.room_bytes for each in status.tiers.values())

    _await_status(server, "make its memory", is_made)


def await_promotion(server: EmbeddedServer) -> None:
    _await_status(server, "promote the blocks", lambda now: not now.tiers["host"].blocks)


def _await_status(server: EmbeddedServer, what: str, ready: Callable[[Status], bool]) -> Status:
    give_up_at = time.monotonic() + TIMEOUT_S
    with contextlib.closing(open_shards(server.address, server.credentials)) as shards:
        while True:
            status = from_report(shards.operate(messages.Status(), messages.Report))
            if ready(status):
                return status
            if time.monotonic() > give_up_at:
                raise Error(f"the server did not {what} within {TIMEOUT_S:g} s")
            time.sleep(0.02)
