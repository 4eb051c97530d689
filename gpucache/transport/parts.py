"""Moves one transfer in parts at the same time, on the caller's thread and on pool threads."""

import os
from collections import deque
from collections.abc import Callable

from gpucache.base.threads import ThreadPool
from gpucache.errors import Fault

_MAX_LANES_PER_SHARD = 8


def lanes_per_shard() -> int:
    """How many lanes a shard gets, which is also how many threads share a copy in host memory."""
    return min(_MAX_LANES_PER_SHARD, max(2, len(os.sched_getaffinity(0))))


def move_in_parts(
    parts: range, move: Callable[[int, int], int], pool: ThreadPool, threads: int
) -> tuple[int, Fault | None]:
    """Return how many blocks from the first are good, and the first fault if there was one.

    `parts` has each part's first block. `move` takes that block and a count, and returns how many
    of them are good. No part begins after one has fallen short, and none is still moving when this
    returns or raises.
    """
    todo, moved = deque(parts), dict.fromkeys(parts, 0)
    faults: list[Fault] = []

    def work() -> None:
        while True:
            try:
                start = todo.popleft()
            except IndexError:
                return
            count = min(parts.step, parts.stop - start)
            try:
                moved[start] = move(start, count)
            except Fault as fault:
                faults.append(fault.without_traceback())
            finally:
                if moved[start] < count:
                    todo.clear()

    pool.run([work] * min(threads, len(parts)))
    ends = (start + good for start, good in moved.items() if good < parts.step)
    return next(ends, parts.stop), faults[0] if faults else None
