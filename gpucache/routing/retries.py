"""One commit or invalidation. It is sent once, unless the client opted into retries. One thread."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future

from gpucache.base.deadline import Deadline
from gpucache.errors import Cause, ConfigError, Error, Fault
from gpucache.routing.session import Session
from gpucache.routing.shard_connection import ShardConnection
from gpucache.transport.wire import messages

MAX_ENTRIES = 4096

MAX_SENDS = 3


class Mutation:
    def __init__(
        self, shard: ShardConnection, session: Session, request: Callable[[int], messages.Message]
    ) -> None:
        """Sends it. `request` is given its number in the ledger, or 0."""
        self._shard = shard
        self._ledger = shard.context.ledger
        self._number = self._ledger.enter(shard.context.scheduler.now()) if self._ledger else 0
        self._request = request(self._number)
        self._sends = 0
        try:
            self._send(session)
        except (Fault, Error):
            self._settle()
            raise

    @property
    def confirmed(self) -> bool:
        return self._answer.done() and self._answer.exception() is None

    def result(self, deadline: Deadline) -> messages.Counted:
        self._session.control.read_inline(self._answer, spin=deadline.spin)
        while True:
            try:
                return deadline.wait(self._answer)
            except Fault:
                if not self._number or self._session.alive or self._sends >= MAX_SENDS:
                    raise
                session = self._shard.session(deadline)
                deadline.left_s()
                if not session.continues(self._session):  # nobody there remembers the first
                    raise
                self._send(session)

    def _send(self, session: Session) -> None:
        self._answer = session.control.ask(self._request, messages.Counted)
        self._session = session
        self._sends += 1

        def settle_if_answered(answer: Future[messages.Counted]) -> None:
            if session.alive or answer.exception() is None:
                self._settle()

        if self._number:
            self._answer.add_done_callback(settle_if_answered)

    def _settle(self) -> None:
        if self._ledger:
            self._ledger.settle(self._number)


class Ledger:
    """An entry leaves when its request is answered, or when its time to live is over."""

    def __init__(self, ttl_s: float, capacity: int = MAX_ENTRIES) -> None:
        self._ttl_s = ttl_s
        self._capacity = capacity
        self._numbers = itertools.count(1)
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._expiry: dict[int, float] = {}  # oldest first

    def check_retention(self, retention_s: float, shard: object) -> None:
        if retention_s <= self._ttl_s:
            raise ConfigError(
                f"retry_mutations needs a server that remembers requests for longer than the "
                f"timeout of {self._ttl_s:g} s, and {shard} does for {retention_s:g} s; "
                "shorten the timeout, or leave retries off"
            )

    def check_room(self, now: float) -> None:
        with self._lock:
            self._check_room(now)

    def enter(self, now: float) -> int:
        """A new request's number. A full ledger refuses it, and forgets none."""
        with self._lock:
            self._check_room(now)
            number = next(self._numbers)
            self._expiry[number] = now + self._ttl_s
            return number

    def settle(self, number: int) -> None:
        with self._lock:
            self._expiry.pop(number, None)

    def size(self, now: float) -> int:
        with self._lock:
            return self._size(now)

    def _check_room(self, now: float) -> None:
        if self._size(now) >= self._capacity:
            raise Fault(Cause.BUSY, f"the outcome of {self._capacity} mutations is not known yet")

    def _size(self, now: float) -> int:
        while (oldest := next(iter(self._expiry), 0)) and self._expiry[oldest] <= now:
            del self._expiry[oldest]
        return len(self._expiry)
