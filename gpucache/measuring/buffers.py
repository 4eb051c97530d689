"""Measures both data paths with host buffers, beside a plain copy and plain sockets.

The caller's thread runs it.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from gpucache.client.client import Client
from gpucache.measuring.rows import OURS, Contender, Row, expect_count, gb_per_s, in_turns
from gpucache.measuring.sockets import PlainSockets
from gpucache.measuring.workload import (
    TIMEOUT_S,
    Bytes,
    Chain,
    Workload,
    await_memory,
    expect_equal,
    fill_at_random,
    fill_with_bfloat16,
    read_status,
)
from gpucache.testing import EmbeddedServer

Others = Mapping[str, Contender]
_MOST_PACKED_BYTES = 128 << 20  # The CPU packs slowly, and more would only take longer.


class HostBuffers:
    """Puts `content` under new keys, and gets the latest of those into the rows of `found`.

    One thread calls it at a time. `put` and `get` return a rate in GB/s. If a block does not move
    they raise `Error`, and a new `put` must succeed before the next `get`.
    """

    def __init__(
        self,
        client: Client,
        workload: Workload,
        content: Bytes,
        found: Bytes,
        *,
        packed: bool = False,
    ) -> None:
        self._workload = workload
        self._cache = client.cache(workload.contract, packed=packed)
        self._content, self._found = (
            each[: workload.size_bytes].reshape(workload.blocks, -1) for each in (content, found)
        )
        self.chain = Chain(workload)

    def put(self) -> float:
        self.chain = Chain(self._workload)
        return self._rate(functools.partial(self._cache.put, self.chain.keys, list(self._content)))

    def get(self) -> float:
        keys = self.chain.rotated()
        return self._rate(functools.partial(self._cache.get_into, keys, list(self._found)))

    def check(self, work: str) -> None:
        """Checks the last get. Each has its own order, so bytes of an earlier one cannot pass."""
        found = np.array_split(self._found, min(self._workload.blocks, 256))
        blocks = np.array_split(np.arange(self._workload.blocks) + self.chain.first, len(found))
        expect_equal(
            len(found), lambda n: (found[n], self._content.take(blocks[n], 0, None, "wrap")), work
        )

    def rows(self, path: str, gets: Others, puts: Others) -> list[Row]:
        """The other contenders run before ours in each round, so they may overwrite `found`."""
        put = in_turns(f"{path} put", self._workload.rounds, {**puts, OURS: self.put})
        get = in_turns(f"{path} get", self._workload.rounds, {**gets, OURS: self.get})
        self.check(get.work)
        return [get, put]

    def _rate(self, move: functools.partial[int]) -> float:
        workload = self._workload
        return gb_per_s(workload.size_bytes, lambda: expect_count(move(), workload.blocks))


def measure(workload: Workload) -> Iterator[Row]:
    content = fill_at_random(np.empty(workload.size_bytes, np.uint8))
    found = np.ones_like(content)
    with EmbeddedServer(workload.room_bytes) as server:
        yield from _shared_rows(server, workload, content, found, packed=False)
        with (
            server.connect(timeout=TIMEOUT_S, data_path="tcp") as client,
            PlainSockets(found) as plain,
        ):
            floors = {"plain sockets": plain.get}, {"plain sockets": plain.put}
            yield from HostBuffers(client, workload, content, found).rows("TCP", *floors)


def measure_packed(workload: Workload) -> tuple[list[Row], float]:
    """The shared path's rates in raw bytes a second, and the ratio that the server reports."""
    blocks = min(workload.blocks, max(1, _MOST_PACKED_BYTES // workload.block_bytes))
    workload = dataclasses.replace(workload, blocks=blocks)
    content = fill_with_bfloat16(np.empty(workload.size_bytes, np.uint8))
    with EmbeddedServer(workload.room_bytes) as server:
        rows = _shared_rows(server, workload, content, np.ones_like(content), packed=True)
        return rows, read_status(server).packing_ratio


def _shared_rows(
    server: EmbeddedServer, workload: Workload, content: Bytes, found: Bytes, *, packed: bool
) -> list[Row]:
    copy = {"memory copy": lambda: gb_per_s(found.size, lambda: np.copyto(found, content))}
    await_memory(server)
    with server.connect(timeout=TIMEOUT_S, data_path="shared") as client:
        ours = HostBuffers(client, workload, content, found, packed=packed)
        return ours.rows("packed shared" if packed else "shared", copy, copy)
