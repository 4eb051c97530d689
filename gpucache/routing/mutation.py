"""Sends a commit or an invalidation, and retries it if the client has opted into that."""

from collections.abc import Callable
from concurrent.futures import Future

from gpucache.base.deadline import Deadline
from gpucache.errors import Error, Fault
from gpucache.routing.shard_connection import ShardConnection
from gpucache.transport.session import Session
from gpucache.transport.wire import messages

MAX_SENDS = 3


class Mutation:
    """One commit or invalidation and its reply. One thread at a time may call it.

    Without a ledger it is sent once. With one, `result` sends it again after a lost connection, but
    only to the same server process under the same client id, which applies it at most once. If
    `result` raises a Fault, the mutation may or may not have been applied.
    """

    def __init__(
        self, shard: ShardConnection, session: Session, request: Callable[[int], messages.Message]
    ) -> None:
        """Send the message that `request` makes from the ledger's number, or from 0 without one."""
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

    def result(self, deadline: Deadline, *, spin: bool = False) -> messages.Counted:
        self._session.control.read_inline(self._answer, spin=spin)
        while True:
            try:
                return deadline.wait(self._answer)
            except Fault:
                if not self._number or self._session.alive or self._sends >= MAX_SENDS:
                    raise
                session = self._shard.session(deadline)
                deadline.left_s()
                # A server that does not remember the first send could apply the mutation twice.
                if not session.continues(self._session):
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
