"""The threads that run a call's legs side by side. Any thread."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from gpucache.base.threads import Scheduler, hand_over
from gpucache.errors import Cause, Fault

MAX_THREADS = 32
MAX_QUEUED = 4096

T = TypeVar("T")


class FanOut:
    def __init__(
        self, scheduler: Scheduler, threads: int = MAX_THREADS, most_queued: int = MAX_QUEUED
    ) -> None:
        self._scheduler = scheduler
        self._threads = threads
        self._most_queued = most_queued
        self.after_fork()

    def after_fork(self) -> None:
        self._workers = self._scheduler.workers(self._threads, "gpucache-leg")
        self._room = threading.Semaphore(self._most_queued)

    def run(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """All are over when this ends. The caller runs the first, and any that no thread took."""
        helpers: dict[int, Future[T]] = {}
        results: dict[int, T] = {}
        try:
            with contextlib.suppress(RuntimeError):  # closed, exiting or out of threads: work alone
                for index in range(1, len(jobs)):
                    helpers[index] = hand_over(self._workers, jobs[index])
            for index, job in enumerate(jobs):
                if index not in helpers or helpers[index].cancel():
                    results[index] = job()
        finally:
            self._scheduler.wait_all(each for each in helpers.values() if not each.cancel())
        return [results[i] if i in results else helpers[i].result() for i in range(len(jobs))]

    def start(self, job: Callable[[], T]) -> Future[T]:
        """Never waits."""
        if not self._room.acquire(blocking=False):
            raise Fault(Cause.BUSY, f"{self._most_queued} calls wait for a thread")
        try:
            future = hand_over(self._workers, job)
        except RuntimeError:
            self._room.release()
            raise Fault(Cause.CANCELLED, "the client was closed, or is out of threads") from None
        future.add_done_callback(lambda _: self._room.release())
        return future

    def close(self, *, wait: bool = False) -> None:
        self._workers.shutdown(wait=wait)
