"""The work that every row does, and the record of its times."""

import contextlib
import json
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucache.client.connecting import open_shards
from gpucache.contract import EngineBlockContract
from gpucache.errors import ConfigError, Error
from gpucache.memory.headroom import headroom
from gpucache.memory.sizes import format_size
from gpucache.testing import EmbeddedServer
from gpucache.transport import messages

LAYERS = 32
TIMEOUT_S = 120.0
WARM_UP_ROUNDS = 1  # it fills the room, so that every timed put also evicts
BURST = 4  # transfers a round. The first finds both processes idle and their caches cold.
_COPIES_IN_MEMORY = 6

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Workload:
    blocks: int
    block_bytes: int
    rounds: int

    @classmethod
    def that_fits(cls, blocks: int, block_bytes: int, rounds: int) -> "Workload":
        needed, room = _COPIES_IN_MEMORY * blocks * block_bytes, headroom()
        if needed > room.size_bytes:
            raise ConfigError(
                f"this needs {format_size(needed)} of memory, and {room.source} leaves "
                f"{format_size(room.size_bytes)}; lower --size"
            )
        return cls(blocks, block_bytes, rounds)

    @property
    def size_bytes(self) -> int:
        return self.blocks * self.block_bytes

    @property
    def contract(self) -> EngineBlockContract:
        head_dim = self.block_bytes // (2 * LAYERS * 16)
        shape = {"layers": LAYERS, "kv_heads": 1, "head_dim": head_dim, "block_tokens": 16}
        fields: dict[str, Any] = {"model": "bench", "revision": "1", "dtype": "uint8", **shape}
        return EngineBlockContract(**fields)

    def fresh_chains(self) -> list[list[bytes]]:
        """The keys for each put of a burst."""
        tokens = np.arange(16 * self.blocks)
        return [self.contract.keys(tokens, salt=secrets.token_bytes(16)) for _ in range(BURST)]

    def random_bytes(self) -> NDArray[np.uint8]:
        words = np.random.default_rng().integers(0, 2**64, self.size_bytes // 8, np.uint64)
        return words.view(np.uint8)

    @contextlib.contextmanager
    def server(self, *, gpu_tier: bool = False) -> Iterator[EmbeddedServer]:
        """With room for two transfers in each tier, all of it made."""
        room = max(2 * self.size_bytes, 64 << 20)
        with EmbeddedServer(room, room if gpu_tier else 0) as server:
            await_status(
                server,
                "make its memory",
                lambda now: all(
                    t["allocated_bytes"] == t["room_bytes"] for t in now["tiers"].values()
                ),
            )
            yield server


@dataclass(frozen=True, slots=True)
class Row:
    work: str
    floor: str
    workload: Workload
    times_s: list[float] = field(default_factory=list)
    floor_times_s: list[float] = field(default_factory=list)

    def time(self, floor: Callable[[], object], work: Callable[[T], int], burst: list[T]) -> None:
        """One round: the floor and the work in turns, once for each item of `burst`."""
        for item in burst:
            began = time.perf_counter()
            floor()
            between = time.perf_counter()
            moved = work(item)
            self.times_s.append(time.perf_counter() - between)
            self.floor_times_s.append(between - began)
            if moved != self.workload.blocks:
                raise Error(f"{self.work} moved only {moved} blocks, so there is no rate to report")

    def summary(self) -> dict[str, Any]:
        rates, floors = (
            self.workload.size_bytes / 1e9 / np.reshape(times, (-1, BURST))[WARM_UP_ROUNDS:]
            for times in (self.times_s, self.floor_times_s)
        )
        rate, first, floor = (
            float(np.median(each)) for each in (rates[:, 1:], rates[:, 0], floors)
        )
        return {
            "work": self.work,
            "gb_per_s": round(rate, 2),
            "min_gb_per_s": round(float(rates[:, 1:].min()), 2),
            "max_gb_per_s": round(float(rates[:, 1:].max()), 2),
            "after_idle_gb_per_s": round(first, 2),
            "floor": self.floor,
            "floor_gb_per_s": round(floor, 2),
            "ratio": round(rate / floor, 3),
        }


def expect_equal(found: NDArray[np.uint8], expected: NDArray[np.uint8], work: str) -> None:
    if not np.array_equal(found.view(np.uint64), expected.view(np.uint64)):
        raise Error(f"{work} gave wrong bytes; please report this")


def await_status(
    server: EmbeddedServer, what: str, ready: Callable[[dict[str, Any]], bool]
) -> None:
    give_up_at = time.monotonic() + TIMEOUT_S
    with contextlib.closing(open_shards(server.address, server.credentials)) as shards:
        while not ready(json.loads(shards.operate(messages.Status(), messages.Report).json)):
            if time.monotonic() > give_up_at:
                raise Error(f"the server did not {what} within {TIMEOUT_S:g} s")
            time.sleep(0.02)
