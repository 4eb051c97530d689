"""One transfer's blocks, moved in parts side by side. The caller's thread, and helpers."""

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
    """How many blocks from the first are good, and the first fault. Nothing is moving afterwards.

    `parts` has each part's first block. `move` takes that and a count, and returns the good ones.
    No part is begun after one has fallen short.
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

    helping: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # closed, exiting or out of threads: work alone
            while workers and len(helping) + 1 < min(threads, len(parts)):
                helping.append(hand_over(workers, work))
        work()
    finally:
        todo.clear()
        deadline.scheduler.wait_all(helper for helper in helping if not helper.cancel())
    for helper in helping:
        if not helper.cancelled():
            helper.result()
    ends = (start + good for start, good in moved.items() if good < parts.step)
    return next(ends, parts.stop), faults[0] if faults else None
