"""Time, waiting and threads, as the client's routing uses them. A simulation brings its own."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Scheduler:
    now: Callable[[], float] = staticmethod(time.monotonic)

    def result(self, future: Future[T], timeout_s: float | None) -> T:
        return future.result(timeout_s)

    def start(self, work: Callable[[], None], name: str) -> None:
        threading.Thread(target=work, name=name, daemon=True).start()

    def workers(self, count: int, name: str) -> Executor:
        return ThreadPoolExecutor(count, name)

    def token(self) -> bytes:
        return secrets.token_bytes(16)

    def outlast(self, helpers: Iterable[Future[Any]]) -> None:
        """Even a signal handler's exception waits for them: they write to the caller's memory."""
        waiting = list(helpers)
        try:
            for helper in waiting:
                helper.exception()
        except BaseException:
            self.outlast(waiting)
            raise


SYSTEM = Scheduler()


def hand_over(workers: Executor, job: Callable[[], T]) -> Future[T]:
    """Like `submit`, but if this raises, the job never runs.

    A pool queues a job before it starts a thread. If that fails or is interrupted, another of its
    threads would still take the job, and nobody would wait for it.
    """
    deciding, accepted = threading.Lock(), False

    def run() -> T:
        with deciding:
            if not accepted:
                raise CancelledError
        return job()

    with deciding:
        future = workers.submit(run)
        accepted = True
    return future
