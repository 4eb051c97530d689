"""One-use tickets, which carry a grant from a TLS connection to another socket. Trio thread."""

import secrets
from collections import defaultdict
from collections.abc import Hashable
from typing import Generic, TypeVar

from gpucache.errors import Cause, Fault

TICKET_BYTES = 16
MAX_TICKETS_PER_OWNER = 64

T = TypeVar("T")


class Tickets(Generic[T]):
    """The tickets that are issued and not yet used. Only the trio thread calls it.

    A ticket that is unknown, used or older than `ttl_s` is denied, and the others stay valid. An
    owner at its limit loses its oldest, since a cancelled transfer can leave a ticket unused.
    """

    def __init__(self, ttl_s: float) -> None:
        self._ttl_s = ttl_s
        self._open: dict[bytes, tuple[float, Hashable, T]] = {}  # in order of expiry
        self._by_owner: dict[Hashable, dict[bytes, None]] = defaultdict(dict)

    def issue(self, owner: Hashable, grant: T, now: float) -> bytes:
        self.expire(now)
        if len(self._by_owner[owner]) >= MAX_TICKETS_PER_OWNER:
            self._remove(next(iter(self._by_owner[owner])))
        ticket = secrets.token_bytes(TICKET_BYTES)
        self._open[ticket] = (now + self._ttl_s, owner, grant)
        self._by_owner[owner][ticket] = None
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
        del self._by_owner[owner][ticket]
        if not self._by_owner[owner]:
            del self._by_owner[owner]
        return grant
