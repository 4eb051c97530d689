"""Moves one transfer in parts at the same time, on the caller's thread and on pool threads."""

import os
import threading
from collections.abc import Callable

from gpucache.base.threads import ThreadPool
from gpucache.errors import Fault

_MAX_LANES_PER_SHARD = 8


def lanes_per_shard() -> int:
    """How many lanes a shard gets, which is also how many threads share a copy in host memory."""
    return min(_MAX_LANES_PER_SHARD, max(2, len(os.sched_getaffinity(0))))


def move_in_parts(
    total: int,
    part_size: Callable[[], int],
    move: Callable[[int, int], int],
    pool: ThreadPool,
    threads: int,
) -> tuple[int, Fault | None]:
    """Return how many of `total` blocks are good, from the first, and the first fault if any.

    Parts are cut in order, each as large as `part_size` then says. `move` takes a part's first
    block and its count, and returns how many of them are good. No part begins after one has fallen
    short, and none is still moving when this returns or raises.
    """
    lock, cut, good_end = threading.Lock(), 0, total
    faults: list[Fault] = []

    def work() -> None:
        nonlocal cut, good_end
        while True:
            with lock:
                if cut == total or good_end < total:
                    return
                start, count = cut, min(part_size(), total - cut)
                cut += count
            good = 0
            try:
                good = move(start, count)
            except Fault as fault:
                faults.append(fault.without_traceback())
            finally:
                if good < count:
                    with lock:
                        good_end = min(good_end, start + good)

    pool.run([work] * min(threads, -(-total // part_size())))
    return good_end, faults[0] if faults else None
