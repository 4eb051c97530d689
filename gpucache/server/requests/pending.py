"""A request whose answer is on its way. No I/O. Trio thread."""

from collections.abc import Callable
from dataclasses import dataclass

from gpucache.cold.catalog import TombstoneRecord
from gpucache.errors import Fault
from gpucache.transport.wire.messages import Reply


@dataclass(frozen=True, slots=True)
class PendingReply:
    """Pass it to the dispatcher's `resume` on any progress, and at `until`."""

    until: float
    attempt: Callable[[float, bool], Reply | None]  # given the time, and whether it may wait on
    undo: Callable[[], None] = lambda: None

    def advance(self, now: float, *, may_wait: bool) -> "Reply | PendingReply":
        """The answer, or else itself. After a Fault it has been undone."""
        try:
            return self.attempt(now, may_wait) or self
        except Fault:
            self.undo()
            raise


def when_durable(
    tombstone: TombstoneRecord | None,
    wait_ms: int,
    now: float,
    confirmed: Callable[[], Reply],
    otherwise: Reply,
) -> Reply | PendingReply:
    """Nothing is confirmed before its tombstone is durable."""
    if tombstone is None:
        return otherwise

    def attempt(now: float, may_wait: bool) -> Reply | None:
        if tombstone.written_at is not None:
            return confirmed()
        return None if may_wait else otherwise

    return PendingReply(now + wait_ms / 1000, attempt)
