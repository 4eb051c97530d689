"""Gets and puts over TCP beside Mooncake Store, which does not encrypt."""

import contextlib
import importlib.util
import itertools
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from loopback import await_port, free_port, raise_loopback

from gpucache.measuring.rows import Row, expect_count, gb_per_s
from gpucache.measuring.workload import Bytes, expect_equal
from gpucache.transport.parts import lanes_per_shard
from groups import GIB, MIB, Jobs, Scale, renamed
from groups.tcp import Rig

SETTINGS = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_LANES_PER_PEER": str(lanes_per_shard()),
    "MC_TCP_SLICE_SIZE": str(MIB),
    "GLOG_minloglevel": "2",
}
_BATCH_BLOCKS = 16


def jobs(scale: Scale) -> Jobs:
    raise_loopback()
    yield partial(beside_mooncake, scale)


def beside_mooncake(scale: Scale) -> list[Row]:
    with Rig(scale) as rig, Mooncake(rig) as peer:
        return renamed(rig.beside("TCP", {"Mooncake Store": peer}), "beside Mooncake Store")


class Mooncake(contextlib.ExitStack):
    """Runs a master and a process that holds the segment, and moves zero-copy batches.

    The main thread calls `get` and `put`, which use as many threads as gpucache has lanes, and
    raise if a block does not move. Closing it kills both processes.
    """

    def __init__(self, rig: Rig) -> None:
        super().__init__()
        os.environ.update({**SETTINGS, **os.environ})
        port, package = free_port(), Path(importlib.util.find_spec("mooncake").origin).parent
        command = [package / "mooncake_master", f"--rpc_port={port}"]
        master = self.enter_context(subprocess.Popen(command))
        self.callback(master.kill)
        await_port(master, port)
        spawn = multiprocessing.get_context("spawn")
        ours, theirs = spawn.Pipe()
        segment_bytes = max(rig.scale.of(2 * GIB), 64 * MIB)
        holder = spawn.Process(target=_hold_segment, args=(port, segment_bytes, theirs))
        holder.start()
        theirs.close()
        self.callback(holder.kill)
        ours.recv()
        self._store = _connect(port, 0)
        self.callback(self._store.close)
        blocks = rig.workload.blocks
        self._content, self._found = (each.reshape(blocks, -1) for each in (rig.content, rig.found))
        for memory in (rig.content, rig.found):
            self._store.register_buffer(memory.ctypes.data, memory.size)
        self._threads = self.enter_context(ThreadPoolExecutor(lanes_per_shard()))
        self._chains, self._chain = itertools.count(), 0

    def put(self) -> float:
        self._store.remove_all(True)  # Its timed puts then never evict, although gpucache's do.
        self._chain = next(self._chains)
        return self._rate(self._store.batch_put_from, self._content, good=0)

    def get(self) -> float:
        rate = self._rate(self._store.batch_get_into, self._found, good=self._found[0].size)
        expect_equal(len(self._found), lambda n: (self._found[n], self._content[n]), "Mooncake")
        return rate

    def _rate(self, move: Callable[..., list[int]], memory: Bytes, good: int) -> float:
        def move_batch(start: int) -> int:
            blocks = memory[start : start + _BATCH_BLOCKS]
            keys = [f"{self._chain}-{start + n}" for n in range(len(blocks))]
            return move(keys, [b.ctypes.data for b in blocks], [b.size for b in blocks]).count(good)

        def move_all() -> None:
            starts = range(0, len(memory), _BATCH_BLOCKS)
            expect_count(sum(self._threads.map(move_batch, starts)), len(memory))

        return gb_per_s(memory.size, move_all)


def _connect(port: int, segment_bytes: int) -> Any:
    from mooncake.store import MooncakeDistributedStore

    store, master = MooncakeDistributedStore(), f"127.0.0.1:{port}"
    if code := store.setup("127.0.0.1", "P2PHANDSHAKE", segment_bytes, 16 * MIB, "tcp", "", master):
        raise RuntimeError(f"Mooncake Store's setup returned {code}")
    return store


def _hold_segment(port: int, segment_bytes: int, pipe: Connection) -> None:
    with contextlib.closing(_connect(port, segment_bytes)):
        pipe.send("ready")
        time.sleep(3600)
