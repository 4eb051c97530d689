"""One-use tickets, which carry a grant from a TLS connection to another socket. Trio thread."""

import secrets
from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

from gpucache.errors import Cause, Fault

TICKET_BYTES = 16
MAX_TICKETS_PER_OWNER = 64

T = TypeVar("T")


class Tickets(Generic[T]):
    """The tickets that are issued and not yet used. Only the trio thread calls it.

    A ticket that is unknown, used or older than `ttl_s` is denied, and the others stay valid.
    """

    def __init__(self, ttl_s: float) -> None:
        self._ttl_s = ttl_s
        self._open: dict[bytes, tuple[float, Hashable, T]] = {}  # in order of expiry
        self._count_by_owner: Counter[Hashable] = Counter()

    def issue(self, owner: Hashable, grant: T, now: float) -> bytes:
        self.expire(now)
        if self._count_by_owner[owner] >= MAX_TICKETS_PER_OWNER:
            raise Fault(Cause.BUSY, f"this client has {MAX_TICKETS_PER_OWNER} unused tickets")
        ticket = secrets.token_bytes(TICKET_BYTES)
        self._open[ticket] = (now + self._ttl_s, owner, grant)
        self._count_by_owner[owner] += 1
        return ticket

    def redeem(self, ticket: bytes, now: float) -> T:
        self.expire(now)
        if ticket not in self._open:
            raise Fault(Cause.DENIED, "the ticket is unknown, used or expired")
        return self._remove(ticket)

    def expire(self, now: float) -> None:
        while (oldest := next(iter(self._open), None)) and self._open[oldest][0] <= now:
            self._remove(oldest)

    def _remove(self, ticket: bytes) -> T:
        _, owner, grant = self._open.pop(ticket)
        self._count_by_owner[owner] -= 1
        if not self._count_by_owner[owner]:
            del self._count_by_owner[owner]
        return grant
