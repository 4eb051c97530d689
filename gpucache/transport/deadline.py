"""The moment by which a call must return. Any thread."""

import time
from dataclasses import dataclass

from gpucache.errors import Cause, Fault


@dataclass(slots=True)
class Deadline:
    at: float
    cancelled: bool = False

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(time.monotonic() + seconds)

    def left_s(self) -> float:
        """The time left. Raises once there is none, or once the call was cancelled."""
        if self.cancelled:
            raise Fault(Cause.CANCELLED, "the transfer was cancelled")
        if (left := self.at - time.monotonic()) <= 0:
            raise timed_out()
        return left


def timed_out() -> Fault:
    return Fault(Cause.TIMEOUT, "no answer within the timeout")
