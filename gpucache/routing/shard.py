"""The client's hold on one shard, which outlasts its connections.

Any thread calls. While there is no connection, a thread of its own dials, so that no caller waits
past its deadline, even for a name to resolve.
"""

import contextlib
import itertools
import logging
import secrets
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

from gpucache.cuda.device import Device
from gpucache.errors import Cause, Error, Fault, PermissionDenied, Unavailable
from gpucache.routing.breaker import Breaker
from gpucache.routing.session import Session
from gpucache.transport import messages
from gpucache.transport.addresses import Address
from gpucache.transport.attachment import Attachment, Unmappable
from gpucache.transport.control import Control, wait
from gpucache.transport.deadline import Deadline
from gpucache.transport.lanes import Lanes
from gpucache.transport.stats import Tally

PathChoice = Literal["auto", "tcp", "shared"]
_SLOW_SHARE = 0.25  # a failure that took this much of the timeout trips the breaker


@dataclass(frozen=True, slots=True)
class Dialing:
    tls: ssl.SSLContext
    timeout_s: float
    data_path: PathChoice
    tally: Tally


class Shard:
    def __init__(self, locate: Callable[[], Address], dialing: Dialing) -> None:
        self._locate = locate
        self._dialing = dialing
        self._closed = False
        self._warm_for: Device | None = None
        self._begin()

    def _begin(self) -> None:
        self._changed = threading.Condition()
        self._breaker = Breaker()
        self._client_id = secrets.token_bytes(16)
        self._session: Session | None = None  # the latest, alive or not
        self._attempt: Future[Session] | None = None
        self._dialer: threading.Thread | None = None
        self._numbers = itertools.count(1)
        self._unreleased: set[int] = set()

    def session(self, deadline: Deadline | None) -> Session:
        """The live session. With no deadline, this does not wait for a connection."""
        if (session := self._session) and session.alive:
            return session
        with self._changed:
            if self._closed:
                raise Fault(Cause.CANCELLED, "the client was closed")
            if (session := self._session) and session.alive:
                return session
            self._notice_loss()
            if tripped := self._breaker.tripped_by:
                raise Fault(tripped.cause, str(tripped))
            if deadline is None:
                raise Fault(Cause.UNREACHABLE, "there is no connection to the server")
            attempt = self._attempt = self._attempt or Future()
            self._changed.notify_all()
        began = time.monotonic()
        try:
            return wait(attempt, deadline)
        except Fault as fault:
            with self._changed:
                if not attempt.done() and self._was_slow(began):
                    self._breaker.tripped_by = fault
            raise

    def take_lease(
        self, session: Session, request: Callable[[int], messages.Message]
    ) -> tuple[int, Future[messages.Granted]]:
        """Number a lease and ask for it in one step: the server wants numbers in rising order."""
        with self._changed:
            number = next(self._numbers)
            return number, session.control.ask(request(number), messages.Granted)

    def release(self, taken_on: Session, *numbers: int) -> None:
        """Returns at once. It is sent again on each new connection until it is answered."""
        with self._changed:
            session = self._session
            if session is None or session.welcome.generation != taken_on.welcome.generation:
                return
            self._unreleased.update(numbers)
            sent, self._unreleased = sorted(self._unreleased), set()
            request = messages.ReleaseCancel(
                session.welcome.generation, messages.pack_numbers(sent)
            )
            try:
                answer = session.control.ask(request, messages.Counted)
            except (Fault, Error):
                self._unreleased.update(sent)
                return

        def again_if_lost(answer: Future[Any]) -> None:
            if answer.exception() and not session.alive:
                self.release(session, *sent)

        answer.add_done_callback(again_if_lost)

    def warm(self, device: Device) -> None:
        with self._changed:
            self._warm_for = device
            if self._session and self._session.attachment:
                self._session.attachment.warm(device)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._conclude(Fault(Cause.CANCELLED, "the client was closed"))
            self._changed.notify_all()
            session = self._session
        if session is not None:
            self._end(session)

    def after_fork(self) -> None:
        """The child is a new client. What the parent has open stays the parent's."""
        if session := self._session:
            for part in (session.control, session.lanes, session.attachment):
                if part is not None:
                    part.abandon()
        self._warm_for = None
        self._begin()

    def _end(self, session: Session) -> None:
        session.control.close()
        session.lanes.close()
        if session.attachment is not None:
            session.attachment.close()
            session.attachment.join(self._dialing.timeout_s)

    def _notice_loss(self) -> None:
        """Start dialing, unless there is a live session or that has begun."""
        with self._changed:
            session = self._session
            if self._closed or self._dialer is not None or (session and session.alive):
                return
            if session is not None:
                session.lanes.close()
                self._breaker.tripped_by = session.lost_to(Cause.TIMEOUT)
            dialer = threading.Thread(
                target=self._dial_until_connected, name="gpucache-dial", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # Python is exiting
                dialer.start()
                self._dialer = dialer

    def _was_slow(self, began: float) -> bool:
        return time.monotonic() - began > _SLOW_SHARE * self._dialing.timeout_s

    def _dial_until_connected(self) -> None:
        while self._await_turn():
            began = time.monotonic()
            try:
                session = self._connect()
            except Exception as error:  # noqa: BLE001 - it goes to whoever waits for this attempt
                why = error
                if not isinstance(why, Error | Fault):  # out of FDs or threads, say
                    why = Fault(Cause.UNREACHABLE, f"cannot connect: {error!r}")
                slow = why if isinstance(why, Fault) and self._was_slow(began) else None
                with self._changed:
                    self._breaker.failed(time.monotonic(), slow)
                    self._conclude(why)
                continue
            with self._changed:
                if self._session and self._session.welcome.generation != session.welcome.generation:
                    self._unreleased.clear()
                self._session, closed = session, self._closed
                self._breaker.succeeded(time.monotonic())
                self._attachment_lost()  # in case that was before this session was the latest
                if self._unreleased:
                    self.release(session)
                if self._warm_for is not None:
                    self.warm(self._warm_for)
                self._conclude(session)
            if closed:
                self._end(session)

    def _conclude(self, outcome: Session | Exception) -> None:
        """Answer the callers who wait for a connection. The lock is held."""
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        if isinstance(outcome, Session):
            attempt.set_result(outcome)
        else:
            attempt.set_exception(outcome)

    def _await_turn(self) -> bool:
        """Waits for the breaker's pause, or for a caller. False when the dialer's work is done."""
        with self._changed:
            if not (self._session and self._session.alive):
                pause_s = self._breaker.retry_at - time.monotonic()
                self._changed.wait_for(lambda: self._closed or self._attempt, pause_s)
                if not self._closed:
                    return True
            self._dialer = None
            return False

    def _connect(self) -> Session:
        dialing, previous = self._dialing, self._session
        attachment = previous.attachment if previous else None
        if previous is not None:
            previous.lanes.close()
            if previous.lost_to(Cause.CUT_OFF) or (attachment and attachment.closing):
                # Detaching settles all that the old name held.
                self._client_id = secrets.token_bytes(16)
                if attachment is not None:
                    attachment.close()
                attachment = None
        deadline = Deadline.after(dialing.timeout_s)
        control = Control(
            self._locate(), dialing.tls, dialing.timeout_s, dialing.tally, self._notice_loss
        )
        try:
            welcome = wait(control.ask(messages.Hello(self._client_id), messages.Welcome), deadline)
            if previous and attachment and previous.welcome.generation != welcome.generation:
                attachment.close()
                attachment = None
            if attachment is None and dialing.data_path != "tcp":
                attachment = self._attach(control, deadline)
        except BaseException:
            control.close()
            raise
        lanes = Lanes(control, dialing.timeout_s, dialing.tally)
        return Session(control, welcome, lanes, attachment, dialing.tally)

    def _attach(self, control: Control, deadline: Deadline) -> Attachment | None:
        tally = self._dialing.tally
        try:
            ticket = wait(control.ask(messages.Attach(), messages.AttachTicket), deadline)
            return Attachment(ticket, deadline, tally, self._attachment_lost)
        except (Unmappable, PermissionDenied) as why:
            if self._dialing.data_path == "shared" and self._session is None:
                if isinstance(why, PermissionDenied):
                    raise
                raise Unavailable(f"data_path='shared' is not possible: {why}") from None
            tally.log_once("attach", f"blocks travel over TCP: {why}", logging.INFO)
            return None

    def _attachment_lost(self) -> None:
        if (session := self._session) and session.attachment and session.attachment.closing:
            session.control.end(Fault(Cause.UNREACHABLE, "the server ended the shared path"))
