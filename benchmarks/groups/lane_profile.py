"""Shows where a transfer over TCP spends its time, as the mean over the client's lanes in ms."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from gpucache.measuring.rows import Contender, Row
from gpucache.measuring.workload import Workload
from gpucache.transport.tcp.lane_io import Lane
from gpucache.transport.wire import records

# The time of each call includes the wait for the GIL at its end.
SOCKET, CIPHER = "in socket calls", "in the cipher or checksum"
TIMED = [
    (Lane, "_pump", SOCKET),
    (records._Encrypted, "update", CIPHER),
    (records._Checksummed, "update", CIPHER),
]


def lane_profile(work: str, workload: Workload, move: Contender) -> Row:
    calls: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
    thread = threading.local()

    def timing(name: str, method: Callable[..., None]) -> Callable[..., None]:
        def timed(owner: object, *arguments: Any, **options: Any) -> None:
            began = time.perf_counter()
            method(owner, *arguments, **options)
            if name == SOCKET:
                thread.lane = id(owner)
            calls[name].append((thread.lane, began, time.perf_counter()))

        return timed

    samples = defaultdict(list)
    with contextlib.ExitStack() as patches:
        for owner, method, name in TIMED:
            timed = timing(name, getattr(owner, method))
            patches.enter_context(mock.patch.object(owner, method, timed))
        for _ in range(workload.rounds):
            calls.clear()
            whole_s = workload.size_bytes / 1e9 / move()
            for name, seconds in _shares(calls, time.perf_counter(), whole_s).items():
                samples[name].append(1e3 * seconds)
    return Row(f"lanes of {work}", "ms", samples)


def _shares(calls: dict[str, list], ended: float, whole_s: float) -> dict[str, float]:
    by_lane = defaultdict(list)
    for lane, *moments in calls[SOCKET] + calls[CIPHER]:
        by_lane[lane] += moments
    first, last = np.mean([(min(each), max(each)) for each in by_lane.values()], axis=0).tolist()
    inside = {
        name: sum(stop - start for _, start, stop in calls[name]) / len(by_lane)
        for name in (SOCKET, CIPHER)
    }
    return {
        "before its first request": first - (ended - whole_s),
        **inside,
        "between those": last - first - sum(inside.values()),
        "after its last step": ended - last,
        "in all": whole_s,
    }
