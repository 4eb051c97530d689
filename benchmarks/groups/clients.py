"""Many TCP clients at once, and lookups while they keep the lanes full."""

import contextlib
import itertools
import time
from functools import partial

import numpy as np

import gpucache
from gpucache.measuring.buffers import HostBuffers
from gpucache.measuring.rows import OURS, Row, expect_count, in_turns, seconds
from gpucache.measuring.workload import TIMEOUT_S, Workload, await_memory, fill_at_random
from gpucache.testing import EmbeddedServer
from groups import GIB, MIB, Jobs, Scale
from groups.control import stored_chains
from groups.crowd import Crowd


def room_bytes(scale: Scale) -> int:
    return max(scale.of(2 * GIB + 256 * MIB), 256 * MIB)


def jobs(scale: Scale) -> Jobs:
    with EmbeddedServer(room_bytes(scale)) as server:
        await_memory(server)
        yield partial(lookups_beside_lanes, scale, server)
        yield partial(many_clients, scale, server)


@contextlib.contextmanager
def getter(address: str, credentials: str, workload: Workload):
    content = fill_at_random(np.empty(workload.size_bytes, np.uint8))
    with gpucache.connect(address, credentials, timeout=TIMEOUT_S, data_path="tcp") as client:
        buffers = HostBuffers(client, workload, content, np.ones_like(content))
        buffers.put()
        yield lambda: buffers.get() and workload.size_bytes
        buffers.check("a client among many")


def many_clients(scale: Scale, server: EmbeddedServer) -> list[Row]:
    member = partial(
        getter, server.address, server.credentials, scale.workload(32 * MIB, 2 * MIB, 1)
    )
    with Crowd(member, 3 if scale.tiny else 64) as crowd:
        return crowd.rows("64 clients", [2, 8], 0.1 if scale.tiny else 1.2, scale.rounds(3))


def lookups_beside_lanes(scale: Scale, server: EmbeddedServer) -> list[Row]:
    member = partial(getter, server.address, server.credentials, scale.workload(GIB, 2 * MIB, 1))
    stretch_s, rates = 0.1 if scale.tiny else 0.8, []
    with server.connect(timeout=TIMEOUT_S) as client, Crowd(member, 1) as crowd:
        cache, chains = stored_chains(client, scale)
        chains = itertools.cycle(chains)

        def lookup() -> None:
            expect_count(cache.lookup(keys := next(chains)), len(keys))

        def p99_us() -> float:
            began, times = crowd.start(1, stretch_s), []
            time.sleep(max(0, began - time.monotonic()))
            while not times or time.monotonic() < began + stretch_s:
                times.append(seconds(lookup))
            rates.append(sum(crowd.shares()))
            return 1e6 * float(np.percentile(times, 99))

        row = in_turns("lookup p99 with full lanes", scale.rounds(3), {OURS: p99_us}, "µs")
        crowd.check()
    return [row, Row("TCP get during those lookups", "GB/s", {OURS: rates[1:]})]
