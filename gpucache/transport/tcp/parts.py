"""Moves one transfer in parts at the same time, on the caller's thread and on pool threads."""

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future

from gpucache.base.deadline import Deadline
from gpucache.base.threads import hand_over
from gpucache.errors import Fault


def move_in_parts(
    parts: range,
    move: Callable[[int, int], int],
    workers: Executor | None,
    threads: int,
    deadline: Deadline,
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
            if moved[start] < count:
                todo.clear()

    futures: list[Future[None]] = []
    try:
        # The caller works alone if the pool is closed, Python is exiting or no thread can start.
        with contextlib.suppress(RuntimeError):
            while workers and len(futures) + 1 < min(threads, len(parts)):
                futures.append(hand_over(workers, work))
        work()
    finally:
        todo.clear()
        deadline.scheduler.wait_all(future for future in futures if not future.cancel())
    for future in futures:
        if not future.cancelled():
            future.result()
    ends = (start + good for start, good in moved.items() if good < parts.step)
    return next(ends, parts.stop), faults[0] if faults else None
