"""Shows where the time goes in the two rows that load a whole server, from the kernel's counts.

    python benchmarks/crowd_profile.py [--lanes 8] [--tiny]

For the slowest lookups beside full lanes, it prints how long each end ran and how long it waited
for a core. For 8 and for 64 clients, it prints the CPU time that a get of 32 MiB takes on the
server's trio thread and on its other threads.
"""

import argparse
import contextlib
import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from groups import GIB, MIB, Scale
from groups.clients import getter, room_bytes, timed_lookup
from groups.crowd import ClientSetup, Crowd, Transfer

from gpucache.measuring.workload import TIMEOUT_S, await_memory
from gpucache.testing import EmbeddedServer
from gpucache.transport.tcp import lanes


def ran_and_waited_ms(thread: Path) -> np.ndarray:
    return np.array((thread / "schedstat").read_text().split()[:2], float) / 1e6


@contextlib.contextmanager
def getter_with(lane_count: int, *arguments: Any) -> Iterator[Transfer]:
    lanes.lanes_per_shard = lambda: lane_count
    with getter(*arguments) as transfer:
        yield transfer


def slowest_lookups(
    server: EmbeddedServer, scale: Scale, setup: ClientSetup, duration_s: float
) -> dict[str, float]:
    ends = Path("/proc/thread-self"), Path(f"/proc/{server.pid}/task/{server.pid}")
    crowd = Crowd(partial(setup, scale.workload(GIB, 2 * MIB, 1)), 1)
    with crowd, server.connect(timeout=TIMEOUT_S) as client:
        lookup_s = timed_lookup(client, scale)

        def sample() -> list[float]:
            before = np.concatenate([ran_and_waited_ms(end) for end in ends])
            took_ms = 1e3 * lookup_s()
            after = np.concatenate([ran_and_waited_ms(end) for end in ends])
            return [took_ms, *(after - before)]

        table = np.array(crowd.meanwhile(1, duration_s, sample))
        crowd.shares()
        crowd.check()
    p99_ms = np.percentile(table[:, 0], 99)
    names = ("took", "client_ran", "client_waited", "server_ran", "server_waited")
    means = zip(names, table[table[:, 0] >= p99_ms].mean(axis=0), strict=True)
    return {"p99_ms": p99_ms} | {f"{name}_ms": mean for name, mean in means}


def cost_of_gets(
    server: EmbeddedServer, scale: Scale, setup: ClientSetup, duration_s: float
) -> Iterator[dict[str, float]]:
    def ran_ms() -> np.ndarray:
        threads = Path(f"/proc/{server.pid}/task")
        ran = {}
        for thread in threads.iterdir():
            with contextlib.suppress(OSError):  # The thread has ended.
                ran[int(thread.name)] = ran_and_waited_ms(thread)[0]
        return np.array([ran.pop(server.pid), sum(ran.values())])

    workload, counts = scale.workload(32 * MIB, 2 * MIB, 1), (2, 3) if scale.tiny else (8, 64)
    with Crowd(partial(setup, workload), counts[-1]) as crowd:
        for count in counts:
            before, began = ran_ms(), crowd.start(count, duration_s)
            gb_s = sum(crowd.shares())
            gets = gb_s * 1e9 * (time.monotonic() - began) / workload.size_bytes
            trio_ms, others_ms = (ran_ms() - before) / gets
            yield {"clients": count, "gb_s": gb_s, "trio_ms": trio_ms, "others_ms": others_ms}
        crowd.check()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanes", type=int, default=lanes.lanes_per_shard(), help="of a client")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    scale = Scale(options.tiny)
    with EmbeddedServer(room_bytes(scale)) as server:
        await_memory(server)
        setup = partial(getter_with, options.lanes, server.address, server.credentials)
        terms = (server, scale, setup, 0.1 if scale.tiny else 8)
        for figures in (slowest_lookups(*terms), *cost_of_gets(*terms)):
            print(json.dumps({name: round(each, 2) for name, each in figures.items()}))


if __name__ == "__main__":
    main()
