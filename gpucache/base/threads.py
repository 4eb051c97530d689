"""The clock, waits and threads that the client uses. Any thread."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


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
        return ThreadPoolExecutor(count, name)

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


class ThreadPool(Executor):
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
            _run(*taken)

    def _next(self, own: ThreadPoolExecutor) -> tuple[Future[Any], Callable[[], Any]] | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            # An interrupted `submit` may have left this executor out of `_all`, or in `_idle`.
            if own in self._all and own not in self._idle:
                self._idle.append(own)
            return None


def _run(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:  # noqa: BLE001 - It goes to whoever waits for the result.
            future.set_exception(error)
            # The traceback refers to this frame, and a cycle would keep the caller's memory alive.
            del future
