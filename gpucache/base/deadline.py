"""The moment by which a call must return. Any thread."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from gpucache.base.threads import SYSTEM, Scheduler
from gpucache.errors import Cause, Fault

T = TypeVar("T")


@dataclass(slots=True)
class Deadline:
    at: float
    cancelled: bool = False
    scheduler: Scheduler = SYSTEM

    @classmethod
    def after(cls, seconds: float, scheduler: Scheduler = SYSTEM) -> "Deadline":
        return cls(scheduler.now() + seconds, False, scheduler)

    def left_s(self) -> float:
        """The time left. Raises once there is none, or once the call was cancelled."""
        if self.cancelled:
            raise Fault(Cause.CANCELLED, "the transfer was cancelled")
        if (left := self.at - self.scheduler.now()) <= 0:
            raise timed_out()
        return left

    def share(self, part: float) -> "Deadline":
        """For a step that must leave time to those after it."""
        now = self.scheduler.now()
        return Deadline(now + part * (self.at - now), self.cancelled, self.scheduler)

    def wait(self, future: Future[T]) -> T:
        try:
            return self.scheduler.result(future, 0 if future.done() else self.left_s())
        except TimeoutError:
            raise timed_out() from None
        except Fault as kept:
            raise kept.with_traceback(None).without_traceback() from None


def timed_out() -> Fault:
    return Fault(Cause.TIMEOUT, "no answer within the timeout")
