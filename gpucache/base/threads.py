"""The clock, waits and threads that the client uses. Any thread."""

import contextlib
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from gpucache.errors import Cause, Fault

T = TypeVar("T")

MAX_HELPERS = 64  # This many of a client's threads may work on parts of other threads' calls.
_MAX_THREADS = 1024  # Each user of the pool bounds its own jobs, so this is only a backstop.


class Scheduler:
    """The system's clock, waits, threads and random tokens. It has no state.

    Routing gets these only from here, so the simulation's subclass can repeat a run from its seed.
    """

    now: Callable[[], float] = staticmethod(time.monotonic)

    def result(self, future: Future[T], timeout_s: float | None) -> T:
        return future.result(timeout_s)

    def start(self, work: Callable[[], None], name: str) -> None:
        threading.Thread(target=work, name=name, daemon=True).start()

    def workers(self, count: int, name: str) -> Executor:
        return PromptExecutor(count, name)

    def token(self) -> bytes:
        return secrets.token_bytes(16)

    def wait_all(self, workers: Iterable[Future[Any]]) -> None:
        """Returns once all the workers are done, whether they succeeded or not.

        They write to the caller's memory, so even a signal handler's exception is raised only then.
        """
        waiting = list(workers)
        try:
            for worker in waiting:
                worker.exception()
        except BaseException:
            self.wait_all(waiting)
            raise


SYSTEM = Scheduler()


class ThreadPool:
    """A client's one pool of threads. Any thread may call, also from inside a job.

    A job that raises leaves the pool as it was. If no thread can start, or the pool is closed,
    `start` raises a Fault and its job never runs, while `run` does the jobs on the caller's thread.
    """

    def __init__(self, scheduler: Scheduler = SYSTEM, helpers: int = MAX_HELPERS) -> None:
        self._scheduler = scheduler
        self._most_helpers = helpers
        self.after_fork()

    def after_fork(self) -> None:
        self._workers = self._scheduler.workers(_MAX_THREADS, "gpucache-worker")
        self._helpers = threading.Semaphore(self._most_helpers)

    def start(self, job: Callable[[], T]) -> Future[T]:
        """Begins a job on another thread. The caller must bound how many it has under way."""
        deciding, accepted = threading.Lock(), False

        def run() -> T:
            # If `submit` was interrupted after it had queued the job, nobody waits for it.
            with deciding:
                if not accepted:
                    raise CancelledError
            return job()

        try:
            with deciding:
                future = self._workers.submit(run)
                accepted = True
        except RuntimeError as why:
            raise Fault(Cause.BUSY, f"there is no thread for a call: {why}") from None
        return future

    def run(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Runs the jobs at the same time, and returns their results in order.

        The caller runs the first job, and any that no thread has taken. No job is still running
        when this returns or raises.
        """
        if len(jobs) == 1:
            return [jobs[0]()]
        futures: dict[int, Future[T]] = {}
        results: dict[int, T] = {}
        helpers, taken = self._helpers, 0
        try:
            with contextlib.suppress(Fault):
                while taken + 1 < len(jobs) and helpers.acquire(blocking=False):
                    taken += 1
                    futures[taken] = self.start(jobs[taken])
            for index, job in enumerate(jobs):
                if index not in futures or futures[index].cancel():
                    results[index] = job()
        finally:
            try:
                self._scheduler.wait_all(each for each in futures.values() if not each.cancel())
            finally:
                if taken:
                    helpers.release(taken)
        return [results[i] if i in results else futures[i].result() for i in range(len(jobs))]

    def close(self) -> None:
        """Returns at once. Each thread ends after its job."""
        self._workers.shutdown(wait=False)


class JobQueue:
    """Jobs that nobody waits for, of which `at_once` at a time run on a pool. Any thread may add.

    A job must not raise. If `add` raises a Fault, its job never runs.
    """

    def __init__(self, pool: ThreadPool, at_once: int, most_queued: int) -> None:
        self._pool = pool
        self._at_once = at_once
        self._most_queued = most_queued
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], None]] = deque()
        self._running = 0

    def add(self, job: Callable[[], None]) -> None:
        with self._lock:
            if len(self._jobs) >= self._most_queued:
                raise Fault(Cause.BUSY, f"{self._most_queued} calls wait for a thread")
            if self._running < self._at_once:
                self._pool.start(self._work)
                self._running += 1
            self._jobs.append(job)

    def _work(self) -> None:
        try:
            while job := self._next():
                job()
        except BaseException:
            with self._lock:
                self._running -= 1
            raise

    def _next(self) -> Callable[[], None] | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._running -= 1
            return None


class PromptExecutor(Executor):
    """Runs jobs in order on up to `count` threads, which start when needed. Any thread may submit.

    `submit` wakes an idle thread itself. The threads of one `ThreadPoolExecutor` wake each other in
    turn, each waiting for the GIL, which delays a transfer's lanes. Each thread here is therefore
    an executor of its own.

    A job's exception goes to its future, and the thread carries on. If a thread cannot start,
    `submit` raises and queues nothing. `shutdown` lets queued jobs run, whatever `cancel_futures`.
    """

    def __init__(self, count: int, name: str) -> None:
        self._count, self._name = count, name
        self._all: list[ThreadPoolExecutor] = []
        self._idle: list[ThreadPoolExecutor] = []
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, job: Callable[[], T], /) -> Future[T]:  # type: ignore[override]
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError("the thread pool was shut down")
            if self._idle:
                self._idle[-1].submit(self._work, self._idle[-1])
                self._idle.pop()
            elif len(self._all) < self._count:
                new = ThreadPoolExecutor(1, self._name)
                new.submit(self._work, new)
                self._all.append(new)
            self._jobs.append((future, job))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed = True
        for each in self._all:
            each.shutdown(wait)

    def _work(self, own: ThreadPoolExecutor) -> None:
        while taken := self._next(own):
            run_into(*taken)

    def _next(self, own: ThreadPoolExecutor) -> tuple[Future[Any], Callable[[], Any]] | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            # An interrupted `submit` may have left this executor out of `_all`, or in `_idle`.
            if own in self._all and own not in self._idle:
                self._idle.append(own)
            return None


def run_into(future: Future[T], job: Callable[[], T]) -> None:
    """Runs the job unless `future` was cancelled, and gives `future` its outcome."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:  # noqa: BLE001 - It goes to whoever waits for the result.
            future.set_exception(error)
            # The traceback refers to this frame, and a cycle would keep the caller's memory alive.
            del future
