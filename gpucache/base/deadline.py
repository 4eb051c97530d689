"""The moment by which a call must return. Any thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TypeVar

from gpucache.base.threads import SYSTEM, Scheduler
from gpucache.errors import Cause, Fault

T = TypeVar("T")

# Locks and sockets cannot be woken from outside, so a wait looks for a cancel this often. Each look
# takes the GIL, and most waits are over before the first.
CANCEL_POLL_S = 0.05


@dataclass(frozen=True, slots=True)
class Deadline:
    """One call's time limit, on its scheduler's clock. The call's threads share it.

    Any thread may `cancel` one that was made by `cancellable`. Once the time is over or the call is
    cancelled, `left_s` raises a `Fault`, and so does every wait, within `CANCEL_POLL_S`.
    """

    at: float
    scheduler: Scheduler = SYSTEM
    _cancellation: threading.Event | None = None

    @classmethod
    def after(cls, seconds: float, scheduler: Scheduler = SYSTEM) -> "Deadline":
        return cls(scheduler.now() + seconds, scheduler)

    def cancellable(self) -> "Deadline":
        return Deadline(self.at, self.scheduler, threading.Event())

    def cancel(self) -> None:
        assert self._cancellation is not None
        self._cancellation.set()

    @property
    def cancelled(self) -> bool:
        return self._cancellation is not None and self._cancellation.is_set()

    def left_s(self) -> float:
        """Returns the time left. Raises once there is none, or once the call was cancelled."""
        if self.cancelled:
            raise Fault(Cause.CANCELLED, "the transfer was cancelled")
        if (left := self.at - self.scheduler.now()) <= 0:
            raise timed_out()
        return left

    def share(self, part: float) -> "Deadline":
        """Returns a deadline with `part` of the time left, which is cancelled with this one."""
        now = self.scheduler.now()
        return replace(self, at=now + part * (self.at - now))

    def by(self, at: float) -> "Deadline":
        """Returns a deadline that is no later than `at`, which is cancelled with this one."""
        return replace(self, at=min(self.at, at))

    def wait(self, future: Future[T]) -> T:
        """Returns the future's result. A timeout raises a `Fault`, and leaves the future alone."""
        while True:
            left_s = 0 if future.done() else self.left_s()
            wait_s = self._next_wait_s(left_s)
            try:
                return self.scheduler.result(future, wait_s)
            except TimeoutError:
                if wait_s == left_s:
                    raise timed_out() from None
            except Fault as stored:
                # The future stores this fault, so it must not refer to the waiter's frames.
                raise stored.with_traceback(None).without_traceback() from None

    def wait_for(self, attempt: Callable[[float], bool]) -> None:
        """Calls `attempt` with a time to wait, again and again until it returns True."""
        while not attempt(self._next_wait_s(self.left_s())):
            pass

    def acquire(self, lock: "threading.Lock | threading.Semaphore") -> None:
        self.wait_for(lambda wait_s: lock.acquire(timeout=wait_s))

    def _next_wait_s(self, left_s: float) -> float:
        return left_s if self._cancellation is None else min(left_s, CANCEL_POLL_S)


def timed_out() -> Fault:
    return Fault(Cause.TIMEOUT, "no answer within the timeout")
