"""What a large fleet costs its client: time to route, memory, sockets and threads.

    python benchmarks/fleet_scale.py [--shards 1000]

It prints a JSON object for each experiment. Routing is timed from packed keys to each owner's
keys, beside rendezvous hashing with no table. For the footprint, every shard is a loopback port of
its own that leads to one real server, so the client has real TLS connections and lanes.
"""

import argparse
import asyncio
import contextlib
import hashlib
import json
import multiprocessing
import os
import resource
import tempfile
import threading
import time
import timeit
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import gpucache
from gpucache.base import argtypes
from gpucache.contract import select_keys
from gpucache.measuring.replay import replay_contract
from gpucache.membership.ownership_table import owner_table, slots_of
from gpucache.membership.snapshot import MAX_SHARDS
from gpucache.membership.snapshot_text import to_text
from gpucache.memory.headroom import resident_bytes
from gpucache.routing.routes import Routes, split
from gpucache.testing import EmbeddedServer
from gpucache.transport.addresses import Address

CONTRACT = replay_contract(4096)
CHAIN_BLOCKS = (32, 512, 8192)
KEYS_A_CALL = 25
PASSES = 3


def snapshot_of(ports: list[int]) -> gpucache.Snapshot:
    members = (gpucache.Member(f"s{at}", f"127.0.0.1:{port}") for at, port in enumerate(ports))
    return gpucache.Snapshot(1, members)


def scattered_keys(count: int) -> list[bytes]:
    """Returns keys outside any chain. Each is routed by itself, which is routing's worst case."""
    return [hashlib.sha256(b"%d" % number).digest() for number in range(count)]


def time_routing(shards: int) -> dict[str, Any]:
    snapshot, began = snapshot_of(list(range(1, shards + 1))), time.perf_counter()
    routes = Routes(snapshot)
    table_ms = (time.perf_counter() - began) * 1e3

    def shares(keys: bytes) -> Iterator[bytes]:
        return (select_keys(keys, positions) for _, positions in split(routes.keepers(keys)[0]))

    def ns_a_key(keys: list[bytes]) -> int:
        packed = b"".join(keys)
        times_s = timeit.repeat(lambda: deque(shares(packed), 0), number=1, repeat=500)
        return round(min(times_s) / len(keys) * 1e9)

    def without_a_table() -> bytes:
        return max(hashlib.sha256(each.name.encode() + key).digest() for each in snapshot.shards)

    key = scattered_keys(1)[0]
    return {
        "shards": shards,
        "table_ms": round(table_ms, 1),
        "table_bytes": owner_table(snapshot).nbytes,
        "ns_a_key_by_chain_length": {
            count: ns_a_key(CONTRACT.keys_from_hashes(range(count))) for count in CHAIN_BLOCKS
        },
        "ns_a_key_of_8192_scattered": ns_a_key(scattered_keys(8192)),
        "ns_a_route_without_a_table": round(min(timeit.repeat(without_a_table, number=1)) * 1e9),
    }


def forward(target: Address, count: int, parent: Connection) -> None:
    """Forwards `count` ports to `target`. Its own process keeps its sockets out of the figures."""

    async def pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while data := await source.read(1 << 16):
                sink.write(data)
                await sink.drain()

    async def link(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(target.host, target.port)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async def serve() -> None:
        listeners = [await asyncio.start_server(link, "127.0.0.1", 0) for _ in range(count)]
        parent.send([each.sockets[0].getsockname()[1] for each in listeners])
        await asyncio.Event().wait()

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    asyncio.run(serve())


def footprint() -> dict[str, int]:
    sockets = 0
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            sockets += os.readlink(f"/proc/self/fd/{fd}").startswith("socket:")
    return {
        "sockets": sockets,
        "fds": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "resident_mib": resident_bytes() >> 20,
    }


def a_key_for_each_shard(snapshot: gpucache.Snapshot) -> list[bytes]:
    keys = scattered_keys(40 * len(snapshot.shards))
    _, firsts = np.unique(owner_table(snapshot)[slots_of(b"".join(keys))], return_index=True)
    return [keys[first] for first in firsts]


def watch_footprint(shards: int) -> Iterator[dict[str, Any]]:
    """Puts and gets a block on every shard in each pass, and yields the pass's peak growth."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(EmbeddedServer("64MiB"))
        spawn = multiprocessing.get_context("spawn")
        ours, theirs = spawn.Pipe()
        forwarder = spawn.Process(
            target=forward, args=(Address.parse(server.address), shards, theirs)
        )
        forwarder.start()
        stack.callback(forwarder.kill)
        theirs.close()
        snapshot = snapshot_of(ours.recv())
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "fleet.toml")
        path.write_bytes(to_text(snapshot))
        keys, before = a_key_for_each_shard(snapshot), footprint()
        client = gpucache.connect(path, server.credentials, timeout=60, data_path="tcp")
        cache = stack.enter_context(client).cache(CONTRACT)
        for number in range(1, PASSES + 1):
            peaks, hits = footprint(), 0
            for start in range(0, len(keys), KEYS_A_CALL):
                some = keys[start : start + KEYS_A_CALL]
                blocks = [key * (CONTRACT.block_bytes // len(key)) for key in some]
                cache.put(some, blocks)
                hits += sum(a == b for a, b in zip(cache.get(some), blocks, strict=False))
                peaks = {name: max(peaks[name], now) for name, now in footprint().items()}
            yield {
                "pass": number,
                "shards_that_hit": hits,
                "shards_connected": client.stats.shards_connected,
                **{name: peak - before[name] for name, peak in peaks.items()},
                "faults": client.stats.faults,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shards", type=argtypes.count(9, MAX_SHARDS), default=1000)
    shards = parser.parse_args().shards
    for size in (8, shards):
        print(json.dumps(time_routing(size)), flush=True)
    for figures in watch_footprint(shards):
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
