"""Both data paths to and from host buffers, beside a plain copy and plain sockets."""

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
)
from gpucache.testing import EmbeddedServer

Others = Mapping[str, Contender]


class HostBuffers:
    """Puts `content` under new keys, and gets the latest of them into the rows of `found`."""

    def __init__(self, client: Client, workload: Workload, content: Bytes, found: Bytes) -> None:
        self._workload = workload
        self._cache = client.cache(workload.contract)
        self._content, self._found = (
            each[: workload.size_bytes].reshape(workload.blocks, -1) for each in (content, found)
        )
        self.chain = Chain(workload)

    def put(self) -> float:
        self.chain = Chain(self._workload)
        return self._rate(functools.partial(self._cache.put, self.chain.keys, list(self._content)))

    def get(self) -> float:
        keys = self.chain.turned()
        return self._rate(functools.partial(self._cache.get_into, keys, list(self._found)))

    def check(self, work: str) -> None:
        """Each get has an order of its own, so this shows that the last one moved every block."""
        found = np.array_split(self._found, min(self._workload.blocks, 256))
        blocks = np.array_split(np.arange(self._workload.blocks) + self.chain.first, len(found))
        expect_equal(
            len(found), lambda n: (found[n], self._content.take(blocks[n], 0, None, "wrap")), work
        )

    def rows(self, path: str, gets: Others, puts: Others) -> list[Row]:
        """The others go first in each round, so they may use `found` too."""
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
    copy = {"memory copy": lambda: gb_per_s(found.size, lambda: np.copyto(found, content))}
    with EmbeddedServer(workload.room_bytes) as server:
        await_memory(server)
        with server.connect(timeout=TIMEOUT_S, data_path="shared") as client:
            yield from HostBuffers(client, workload, content, found).rows("shared", copy, copy)
        with (
            server.connect(timeout=TIMEOUT_S, data_path="tcp") as client,
            PlainSockets(found) as plain,
        ):
            floors = {"plain sockets": plain.get}, {"plain sockets": plain.put}
            yield from HostBuffers(client, workload, content, found).rows("TCP", *floors)
