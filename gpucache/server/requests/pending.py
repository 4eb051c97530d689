"""A request whose answer is on its way. No I/O. Trio thread."""

from collections.abc import Callable
from dataclasses import dataclass

from gpucache.cold.catalog import Grave
from gpucache.errors import Fault
from gpucache.transport.wire.messages import Reply


@dataclass(frozen=True, slots=True)
class Waiting:
    """Pass it to the dispatcher's `resume` on any progress, and at `until`."""

    until: float
    attempt: Callable[[float, bool], Reply | None]  # given the time, and whether it may wait on
    undo: Callable[[], None] = lambda: None

    def advance(self, now: float, *, patient: bool) -> "Reply | Waiting":
        """The answer, or else itself. After a Fault it has been undone."""
        try:
            return self.attempt(now, patient) or self
        except Fault:
            self.undo()
            raise


def when_buried(
    grave: Grave | None, wait_ms: int, now: float, confirmed: Callable[[], Reply], otherwise: Reply
) -> Reply | Waiting:
    """Nothing is confirmed before its tombstone is durable."""
    if grave is None:
        return otherwise

    def attempt(now: float, patient: bool) -> Reply | None:
        if grave.written_at is not None:
            return confirmed()
        return None if patient else otherwise

    return Waiting(now + wait_ms / 1000, attempt)
