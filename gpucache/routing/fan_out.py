"""The threads that run the parts of a call at the same time. Any thread may submit work."""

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
    """A bounded pool of threads, with a bounded queue for the jobs that nobody waits for.

    `run` does not depend on the pool: if that is busy, closed or cannot start a thread, the caller
    does the jobs itself. `start` raises a Fault if the queue is full or the pool refuses the job,
    and the job then never runs.
    """

    def __init__(
        self, scheduler: Scheduler, threads: int = MAX_THREADS, most_queued: int = MAX_QUEUED
    ) -> None:
        self._scheduler = scheduler
        self._threads = threads
        self._most_queued = most_queued
        self.after_fork()

    def after_fork(self) -> None:
        self._workers = self._scheduler.workers(self._threads, "gpucache-fan-out")
        self._room = threading.Semaphore(self._most_queued)

    def run(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Run the jobs, and return their results in order.

        The caller runs the first job, and any that no thread has taken. No job is still running
        when this returns or raises.
        """
        futures: dict[int, Future[T]] = {}
        results: dict[int, T] = {}
        try:
            # The pool refuses a job if it is closed, Python is exiting or no thread can start.
            with contextlib.suppress(RuntimeError):
                for index in range(1, len(jobs)):
                    futures[index] = hand_over(self._workers, jobs[index])
            for index, job in enumerate(jobs):
                if index not in futures or futures[index].cancel():
                    results[index] = job()
        finally:
            self._scheduler.wait_all(each for each in futures.values() if not each.cancel())
        return [results[i] if i in results else futures[i].result() for i in range(len(jobs))]

    def start(self, job: Callable[[], T]) -> Future[T]:
        """Queue a job without waiting."""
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
