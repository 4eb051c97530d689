"""A simulated clock, its queue of events, and tasks that run one at a time.

The client's calls block, so a task is a real thread. Only the task that has the turn runs, and it
keeps the turn until it waits. The queue of events therefore decides the order of everything.
"""

import contextlib
import functools
import heapq
import itertools
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from gpucache.base.threads import Scheduler
from gpucache.errors import Error, Fault

T = TypeVar("T")
_MAX_EVENTS = 200_000
_THREAD_START_S = 0.0005


class _Unwind(BaseException):
    """Ends a task that still waits when the run is over."""


class ClientCall:
    """Identifies one call of a client across all the tasks that work on it."""

    returned = False


class _Task:
    """A thread of the simulation. It waits on `turn` until the clock lets it run."""

    def __init__(self, name: str, client_call: ClientCall) -> None:
        self.name = name
        self.client_call = client_call
        self.turn = threading.Lock()
        self.turn.acquire()


Event = Callable[[], _Task | None]  # An event may return the task that runs next.


class Clock(Scheduler):
    """The Scheduler of a run. Time passes only when every task waits, and jumps to the next event.

    Only the task that has the turn calls it. An exception in a task or an event goes to
    `on_failure`, and the run goes on. The number of events is bounded, so a run that would never
    end is stopped.
    """

    def __init__(self, rng: random.Random, on_failure: Callable[[BaseException], None]) -> None:
        self.time_s = 0.0
        self.now = lambda: self.time_s
        self._rng = rng
        self.on_failure = on_failure
        self._queue: list[tuple[float, int, Event]] = []
        self._order = itertools.count()
        self._events_left = _MAX_EVENTS
        self.task = self._main = _Task("main", ClientCall())
        self._threads: dict[_Task, threading.Thread] = {}
        self._over = False

    def after(self, delay_s: float, event: Event) -> None:
        self.at(self.time_s + delay_s, event)

    def at(self, time_s: float, event: Event) -> None:
        heapq.heappush(self._queue, (time_s, next(self._order), event))

    def run(self) -> list[str]:
        """Run until no event is left. Returns the names of the tasks that never ended."""
        self._pass_turn(self._main)
        stuck, self._over = dict(self._threads), True
        for task, thread in stuck.items():
            self.task = task
            task.turn.release()
            thread.join()
        return [task.name for task in stuck]

    @contextlib.contextmanager
    def client_call(self) -> Iterator[None]:
        """Treat the work inside the block, and the tasks that it starts, as one call."""
        self.task.client_call = client_call = ClientCall()
        yield
        client_call.returned = True

    def sleep(self, seconds: float) -> None:
        task = self.task
        self.after(seconds, lambda: task)
        self._pass_turn(task)

    def result(self, future: Future[T], timeout_s: float | None) -> T:
        self._await(future, timeout_s)
        return future.result(0)

    def wait_all(self, workers: Iterable[Future[Any]]) -> None:
        for worker in list(workers):
            self._await(worker, None)

    def start(self, work: Callable[[], None], name: str) -> None:
        task = _Task(name, self.task.client_call)

        def begin() -> _Task:
            thread = threading.Thread(
                target=self._run_task, args=(task, work), name=name, daemon=True
            )
            self._threads[task] = thread
            thread.start()
            return task

        self.after(self._rng.uniform(0, _THREAD_START_S), begin)

    def workers(self, count: int, name: str) -> Executor:
        return _Workers(self, count, name)

    def token(self) -> bytes:
        return self._rng.randbytes(16)

    def _await(self, future: Future[Any], timeout_s: float | None) -> None:
        if future.done():
            return
        waiting = [self.task]

        def wake() -> _Task | None:
            return waiting.pop() if waiting else None

        future.add_done_callback(lambda _: self.after(0, wake))
        if timeout_s is not None:
            # The nanosecond ensures that the deadline has passed in spite of rounding.
            self.after(timeout_s + 1e-9, wake)
        self._pass_turn(self.task)

    def _run_task(self, task: _Task, work: Callable[[], None]) -> None:
        task.turn.acquire()
        try:
            work()
        except _Unwind:
            pass
        except Exception as error:  # noqa: BLE001 - it fails the run
            self.on_failure(error)
        if not self._over:
            del self._threads[task]
            self._next_task().turn.release()

    def _pass_turn(self, task: _Task) -> None:
        if not self._over and (following := self._next_task()) is not task:
            following.turn.release()
            task.turn.acquire()
        if self._over:
            raise _Unwind

    def _next_task(self) -> _Task:
        """Run events until one names a task. They run on this thread, to save thread switches."""
        self.task = self._main
        while self._queue and self._events_left:
            self._events_left -= 1
            time_s, _, event = heapq.heappop(self._queue)
            self.time_s = max(self.time_s, time_s)
            try:
                if task := event():
                    self.task = task
                    break
            except Exception as error:  # noqa: BLE001 - it fails the run
                self.on_failure(error)
        return self.task


class _Workers(Executor):
    """A thread pool of at most `count` tasks. A job belongs to the call that submitted it."""

    def __init__(self, clock: Clock, count: int, name: str) -> None:
        self._clock = clock
        self._idle = count
        self._name = name
        self._jobs: deque[tuple[Future[Any], Callable[[], Any], ClientCall]] = deque()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.append(
            (future, functools.partial(fn, *args, **kwargs), self._clock.task.client_call)
        )
        if self._idle:
            self._idle -= 1
            self._clock.start(self._work, self._name)
        return future

    def _work(self) -> None:
        while self._jobs:
            future, job, client_call = self._jobs.popleft()
            # A job that begins after its call has returned, such as a fetch, is a new call.
            self._clock.task.client_call = ClientCall() if client_call.returned else client_call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:  # noqa: BLE001 - as a thread pool does
                    # An unexpected error must fail the run even if nobody reads the future.
                    if not isinstance(error, Fault | Error):
                        self._clock.on_failure(error)
                    future.set_exception(error)
        self._idle += 1
