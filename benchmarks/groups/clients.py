"""Many TCP clients at once, and lookups while they keep the lanes full."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import gpucache
from gpucache.measuring.buffers import HostBuffers
from gpucache.measuring.rows import OURS, Row, expect_count, in_turns, seconds
from gpucache.measuring.workload import TIMEOUT_S, Workload, await_memory, fill_at_random
from gpucache.testing import EmbeddedServer
from groups import GIB, MIB, Jobs, Scale
from groups.control import stored_chains
from groups.crowd import Crowd, Transfer


def room_bytes(scale: Scale) -> int:
    return max(scale.of(2 * GIB + 256 * MIB), 256 * MIB)


def jobs(scale: Scale) -> Jobs:
    with EmbeddedServer(room_bytes(scale)) as server:
        await_memory(server)
        yield partial(lookups_beside_lanes, scale, server)
        yield partial(many_clients, scale, server)


@contextlib.contextmanager
def getter(address: str, credentials: Path, workload: Workload) -> Iterator[Transfer]:
    content = fill_at_random(np.empty(workload.size_bytes, np.uint8))
    with gpucache.connect(address, credentials, timeout=TIMEOUT_S, data_path="tcp") as client:
        buffers = HostBuffers(client, workload, content, np.ones_like(content))
        buffers.put()
        yield lambda: buffers.get() and workload.size_bytes
        buffers.check("a client among many")


def timed_lookup(client: gpucache.Client, scale: Scale) -> Callable[[], float]:
    """Stores some chains, and returns a call that looks the next one up and gives its seconds."""
    cache, chains = stored_chains(client, scale)
    in_turn = itertools.cycle(chains)

    def lookup() -> None:
        expect_count(cache.lookup(keys := next(in_turn)), len(keys))

    return partial(seconds, lookup)


def many_clients(scale: Scale, server: EmbeddedServer) -> list[Row]:
    setup = partial(
        getter, server.address, server.credentials, scale.workload(32 * MIB, 2 * MIB, 1)
    )
    with Crowd(setup, 3 if scale.tiny else 64) as crowd:
        return crowd.rows("64 clients", [2, 8], 0.1 if scale.tiny else 1.2, scale.rounds(3))


def lookups_beside_lanes(scale: Scale, server: EmbeddedServer) -> list[Row]:
    setup = partial(getter, server.address, server.credentials, scale.workload(GIB, 2 * MIB, 1))
    duration_s, rates = 0.1 if scale.tiny else 0.8, []
    with server.connect(timeout=TIMEOUT_S) as client, Crowd(setup, 1) as crowd:
        lookup_s = timed_lookup(client, scale)

        def p99_us() -> float:
            times_s = crowd.meanwhile(1, duration_s, lookup_s)
            rates.append(sum(crowd.shares()))
            return 1e6 * float(np.percentile(times_s, 99))

        row = in_turns("lookup p99 with full lanes", scale.rounds(3), {OURS: p99_us}, "µs")
        crowd.check()
    return [row, Row("TCP get during those lookups", "GB/s", {OURS: rates[1:]})]
