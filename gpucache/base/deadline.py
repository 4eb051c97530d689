"""The moment by which a call must return. Any thread."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from gpucache.base.threads import SYSTEM, Scheduler
from gpucache.errors import Cause, Fault

T = TypeVar("T")


@dataclass(slots=True)
class Deadline:
    """One call's time limit, on its scheduler's clock. The call's threads share it.

    Any thread may set `cancelled`. That wakes nobody: a waiter notices it at its next `left_s`.
    Once the time is over or the call is cancelled, every `left_s` raises a `Fault`.
    """

    at: float
    cancelled: bool = False
    scheduler: Scheduler = SYSTEM

    @classmethod
    def after(cls, seconds: float, scheduler: Scheduler = SYSTEM) -> "Deadline":
        return cls(scheduler.now() + seconds, False, scheduler)

    def left_s(self) -> float:
        """Returns the time left. Raises once there is none, or once the call was cancelled."""
        if self.cancelled:
            raise Fault(Cause.CANCELLED, "the transfer was cancelled")
        if (left := self.at - self.scheduler.now()) <= 0:
            raise timed_out()
        return left

    def share(self, part: float) -> "Deadline":
        """Returns a deadline with `part` of the time left, for a step that others must follow.

        Cancelling this deadline afterwards does not cancel the new one.
        """
        now = self.scheduler.now()
        return Deadline(now + part * (self.at - now), self.cancelled, self.scheduler)

    def wait(self, future: Future[T]) -> T:
        """Returns the future's result. A timeout raises a `Fault`, and leaves the future alone."""
        try:
            return self.scheduler.result(future, 0 if future.done() else self.left_s())
        except TimeoutError:
            raise timed_out() from None
        except Fault as stored:
            # The future stores this fault, so it must not refer to the waiter's frames.
            raise stored.with_traceback(None).without_traceback() from None


def timed_out() -> Fault:
    return Fault(Cause.TIMEOUT, "no answer within the timeout")
