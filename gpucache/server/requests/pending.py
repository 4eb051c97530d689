"""Replies that must wait, for memory, the cold tier or a snapshot. No I/O. Trio thread."""

from collections.abc import Callable
from dataclasses import dataclass

from gpucache.cold.catalog import TombstoneRecord
from gpucache.errors import Fault
from gpucache.transport.wire.messages import Reply


@dataclass(frozen=True, slots=True)
class PendingReply:
    """A reply that is not ready. The dispatcher must `resume` it on progress, and at `until`."""

    until: float
    attempt: Callable[[float, bool], Reply | None]  # takes the time, and whether to wait more
    undo: Callable[[], None] = lambda: None

    def advance(self, now: float, *, may_wait: bool) -> "Reply | PendingReply":
        """Returns the reply, or itself if there is none yet. A Fault undoes the request."""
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
    """Answers `confirmed()` once the tombstone is durable, or `otherwise` after `wait_ms`."""
    if tombstone is None:
        return otherwise

    def attempt(now: float, may_wait: bool) -> Reply | None:
        if tombstone.written_at is not None:
            return confirmed()
        return None if may_wait else otherwise

    return PendingReply(now + wait_ms / 1000, attempt)
