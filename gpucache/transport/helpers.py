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
                raise RuntimeError("the helpers were shut down")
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
            if own in self._all and own not in self._idle:  # unless its `submit` was interrupted
                self._idle.append(own)
            return None


def _run(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:  # noqa: BLE001 - it goes to whoever waits for the result
            future.set_exception(error)
            del future  # in a cycle with the traceback, the caller's memory would stay
