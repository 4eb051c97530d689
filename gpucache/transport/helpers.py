"""Threads that all start at once. Any thread.

Those of a ThreadPoolExecutor wake each other in turn, and each must get the GIL first: beside an
engine that runs Python, the seventh starts after 35 ms. Here each has a pool of its own.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Helpers(Executor):
    """Use it through `hand_over`: if `submit` raises, its job may still be taken."""

    def __init__(self, count: int, name: str) -> None:
        self._all = [ThreadPoolExecutor(1, name) for _ in range(count)]
        self._idle = list(self._all)  # the last to have worked is next, so few threads are made
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def submit(self, job: Callable[[], T], /) -> Future[T]:  # type: ignore[override]
        future: Future[T] = Future()
        with self._lock:
            self._jobs.append((future, job))
            if self._idle:
                try:
                    self._idle[-1].submit(self._work, self._idle[-1])
                except RuntimeError:
                    self._jobs.pop()
                    raise
                self._idle.pop()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for each in self._all:
            each.shutdown(wait)

    def _work(self, own: ThreadPoolExecutor) -> None:
        while taken := self._next(own):
            _run(*taken)

    def _next(self, own: ThreadPoolExecutor) -> tuple[Future[Any], Callable[[], Any]] | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            if own not in self._idle:  # a `submit` that failed has left it there
                self._idle.append(own)
            return None


def _run(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:  # noqa: BLE001 - it goes to whoever waits for the result
            future.set_exception(error)
