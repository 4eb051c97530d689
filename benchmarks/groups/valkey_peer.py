"""Valkey with I/O threads and no TLS, through redis-py with hiredis."""

import contextlib
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from loopback import await_port, free_port

from gpucache.measuring.rows import gb_per_s
from gpucache.measuring.workload import Bytes, expect_equal
from gpucache.transport.parts import lanes_per_shard

_READ_BYTES = 1 << 20
_PIPELINE_BLOCKS = 4


class Valkey(contextlib.ExitStack):
    """A Valkey server on a loopback port. Closing it closes its clients and kills it.

    The main thread calls it. If the server ends before it listens, the constructor raises.
    """

    def __init__(self) -> None:
        super().__init__()
        self._port = free_port()
        command = ["valkey-server", "--bind", "127.0.0.1", "--port", str(self._port), "--save", ""]
        command += ["--appendonly", "no", "--io-threads", str(lanes_per_shard())]
        server = self.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        self.callback(server.kill)
        await_port(server, self._port)

    def connect(self) -> Any:
        import hiredis  # noqa: F401 - Without it, redis-py silently parses in Python.
        import redis

        pool = redis.ConnectionPool(host="127.0.0.1", port=self._port, socket_read_size=_READ_BYTES)
        return self.enter_context(redis.Redis(connection_pool=pool, single_connection_client=True))


class ValkeyBlocks(contextlib.ExitStack):
    """Puts and gets blocks with a thread and a connection for each of gpucache's lanes.

    The main thread calls it. A get is not charged for a copy into the caller's buffers, and raises
    if a byte is wrong.
    """

    def __init__(self, valkey: Valkey, blocks: Bytes) -> None:
        super().__init__()
        self._blocks = blocks
        self._clients = [valkey.connect() for _ in range(lanes_per_shard())]
        self._threads = self.enter_context(ThreadPoolExecutor(len(self._clients)))
        self._found: dict[int, bytes] = {}

    def put(self) -> float:
        return self._rate(lambda client, keys: client.mset({k: self._blocks[k].data for k in keys}))

    def get(self) -> float:
        rate = self._rate(
            lambda client, keys: self._found.update(zip(keys, client.mget(keys), strict=True))
        )
        found = [np.frombuffer(self._found.pop(key), np.uint8) for key in range(len(self._blocks))]
        expect_equal(len(found), lambda key: (found[key], self._blocks[key]), "Valkey")
        return rate

    def _rate(self, move: Callable[[Any, list[int]], object]) -> float:
        def move_share(index: int) -> None:
            keys = range(index, len(self._blocks), len(self._clients))
            for start in range(0, len(keys), _PIPELINE_BLOCKS):
                move(self._clients[index], list(keys[start : start + _PIPELINE_BLOCKS]))

        shares = range(len(self._clients))
        return gb_per_s(self._blocks.size, lambda: list(self._threads.map(move_share, shares)))
