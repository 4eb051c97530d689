"""A client's connection to one shard, which is made again whenever it is lost."""

import contextlib
import itertools
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

from gpucache.base.deadline import Deadline
from gpucache.base.threads import SYSTEM, Scheduler, ThreadPool
from gpucache.errors import Cause, Error, Fault, PermissionDenied, Unavailable, without_traceback
from gpucache.routing.breaker import Breaker
from gpucache.routing.ledger import Ledger
from gpucache.routing.outage_log import OutageLog
from gpucache.transport.addresses import Address
from gpucache.transport.control.requests import Requests
from gpucache.transport.data_path import DataPath, Unmappable
from gpucache.transport.network import Network
from gpucache.transport.session import Session
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.wire import messages

PathChoice = Literal["auto", "tcp", "shared"]
_SLOW_SHARE = 0.25  # A failure that took this share of the timeout trips the breaker.
_LASTING_REFUSALS = (Cause.DRAINING, Cause.STALE_EPOCH, Cause.SHARD_BEHIND)


@dataclass(frozen=True, slots=True)
class ClientContext:
    """The settings and services that all of one client's connections share."""

    network: Network
    timeout_s: float
    data_path: PathChoice
    recorder: StatsRecorder
    pool: ThreadPool
    ledger: Ledger | None = None  # None unless mutations are retried
    scheduler: Scheduler = SYSTEM
    may_attach: Callable[[], bool] = lambda: True  # asked at each new connection
    hello: Callable[[bytes], messages.Hello] = messages.Hello  # makes it from the client's id

    def deadline(self) -> Deadline:
        return Deadline.after(self.timeout_s, self.scheduler)


class ShardConnection:
    """One shard as the client sees it, across a series of `Session`s. Any thread may call.

    When there is no live session, a dialer thread connects, so that no caller waits past its
    deadline even for a name to resolve. The dialer keeps trying, with the breaker's pauses, until
    it succeeds or the connection is closed.

    A lost session fails the calls that were using it. The client id, the lease numbers and the
    unconfirmed releases carry over to the next session, so the server can still be told of every
    lease. The releases are dropped if the server has restarted, and the id is replaced if the
    client was cut off or its attachment ended.
    """

    def __init__(
        self, locate: Callable[[], Address], context: ClientContext, breaker: Breaker | None = None
    ) -> None:
        self.context = context
        self.welcome: messages.Welcome | None = None  # of the latest session
        self.is_member = False
        self._locate = locate
        self._address: Address | None = None  # that was dialled last
        self._outages = OutageLog()
        self._now = context.scheduler.now
        self._closed = False
        self._reset(breaker or Breaker())

    def _reset(self, breaker: Breaker) -> None:
        self.breaker = breaker
        self.is_dialing = False
        self.refusal: Cause | None = None  # the last lease's refusal, if it is likely to last
        self._lock = threading.RLock()
        self._wakeup: Future[None] = Future()  # Setting this ends the dialer's pause.
        self._client_id = self.context.scheduler.token()
        self._session: Session | None = None  # the latest session, alive or not
        self._attempt: Future[Session] | None = None
        self._numbers = itertools.count(1)
        self._unreleased: set[int] = set()

    @property
    def connected(self) -> bool:
        return self._session is not None and self._session.alive

    @property
    def attached(self) -> bool:
        return self._session is not None and self._session.attachment is not None

    @property
    def credit_bytes(self) -> int:
        return self._session.welcome.max_lease_bytes if self._session else sys.maxsize

    @property
    def is_down(self) -> bool:
        return not self.connected and self.breaker.failing

    @property
    def unreleased(self) -> int:
        return len(self._unreleased)

    def count(self, fault: Fault) -> None:
        """Count a fault, and remember a refusal that is likely to last, for the client's stats."""
        self.context.recorder.fault(fault)
        if fault.cause in _LASTING_REFUSALS:
            self.refusal = fault.cause

    def session(self, deadline: Deadline | None) -> Session:
        """Return the live session, or raise why there is none.

        This waits for one attempt to connect, unless the breaker is tripped or `deadline` is None.
        """
        if (session := self._session) and session.alive:
            return session
        with self._lock:
            if self._closed:
                raise Fault(Cause.CANCELLED, "the client was closed")
            if (session := self._session) and session.alive:
                return session
            self.dial()
            if tripped := self.breaker.tripped_by:
                raise tripped.without_traceback()
            if deadline is None:
                raise Fault(Cause.UNREACHABLE, "there is no connection to the server")
            attempt = self._attempt = self._attempt or Future()
            self._wake_dialer()
        began = self._now()
        try:
            return deadline.wait(attempt)
        except Fault as fault:
            with self._lock:
                if not attempt.done() and self._was_slow(began):
                    self.breaker.tripped_by = fault.without_traceback()
            raise

    def take_lease(
        self, session: Session, request: Callable[[int], messages.Message]
    ) -> tuple[int, Future[messages.Granted]]:
        """Number a lease and request it under one lock, since the server needs rising numbers."""
        with self._lock:
            number = next(self._numbers)
            return number, session.control.ask(request(number), messages.Granted)

    def release(self, taken_on: Session, *numbers: int) -> None:
        """Release leases without waiting. Each new session repeats this until it is answered."""
        with self._lock:
            session = self._session
            if session is None or session.welcome.generation != taken_on.welcome.generation:
                return
            self._unreleased.update(numbers)
            if not self._unreleased:
                return
            sent = sorted(self._unreleased)[: messages.MAX_KEYS]
            self._unreleased.difference_update(sent)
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
            elif self._unreleased:  # These did not fit, or their request could not be sent.
                self.release(session)

        answer.add_done_callback(again_if_lost)

    def close(self) -> None:
        """Begin to close the session and stop the dialer, without waiting for either."""
        with self._lock:
            self._closed = True
            self._finish_attempt(Fault(Cause.CANCELLED, "the client was closed"))
            self._wake_dialer()
            session = self._session
        if session is not None:
            self._end(session)

    def join(self) -> None:
        """Wait, after `close`, until the control socket is closed and the segments are unmapped."""
        if session := self._session:
            session.control.join()
            for path in filter(None, (session.lanes, session.attachment)):
                path.join(self.context.timeout_s)

    def after_fork(self) -> None:
        """Close the inherited FDs and take a new client id, without disturbing the parent."""
        if session := self._session:
            for part in (session.control, session.lanes, session.attachment):
                if part is not None:
                    part.abandon()
        self._reset(Breaker())

    def _end(self, session: Session) -> None:
        session.control.close()
        session.lanes.close()
        if session.attachment is not None:
            session.attachment.close()

    def dial(self) -> None:
        """Start the dialer, unless it is running or there is a live session."""
        with self._lock:
            session = self._session
            if self._closed or self.is_dialing or (session and session.alive):
                return
            if session is not None:
                session.lanes.close()
                self.breaker.tripped_by = session.lost_to(Cause.TIMEOUT)
            with contextlib.suppress(RuntimeError):  # Python is exiting, or no thread can start.
                self.context.scheduler.start(self._dial_until_connected, "gpucache-dial")
                self.is_dialing = True

    def _wake_dialer(self) -> None:
        if not self._wakeup.done():
            self._wakeup.set_result(None)

    def _was_slow(self, began: float) -> bool:
        return self._now() - began > _SLOW_SHARE * self.context.timeout_s

    def _name(self) -> str:
        name = f"the shard {self.welcome.shard}" if self.welcome and self.welcome.shard else None
        return (name or "the server") + (f" at {self._address}" if self._address else "")

    def _note_outage(self, why: Exception) -> None:
        if not self._closed:
            self._outages.down(self._name(), why, self._now())

    def _dial_until_connected(self) -> None:
        if hang := self.breaker.tripped_by:
            self._note_outage(hang)
        while self._await_next_attempt():
            began = self._now()
            try:
                session = self._connect()
            except Exception as error:  # noqa: BLE001 - the waiting callers get the error
                why = without_traceback(error)
                if not isinstance(why, Error | Fault):  # FDs or threads may have run out.
                    why = Fault(Cause.UNREACHABLE, f"cannot connect: {error!r}")
                slow = why if isinstance(why, Fault) and self._was_slow(began) else None
                self._note_outage(why)
                with self._lock:
                    self.breaker.failed(self._now(), slow)
                    self._finish_attempt(why)
                continue
            with self._lock:
                if self._session and self._session.welcome.generation != session.welcome.generation:
                    self._unreleased.clear()
                self.is_member = messages.LOCATIONS in session.welcome.features
                self.welcome = session.welcome
                self._session, closed, self.refusal = session, self._closed, None
                self.breaker.succeeded(self._now())
                # The attachment's callback may have fired before `_session` was this session.
                self._attachment_lost()
                if self._unreleased:
                    self.release(session)
                self._finish_attempt(session)
            self._outages.up(self._name(), self._now())
            if closed:
                self._end(session)

    def _finish_attempt(self, outcome: Session | Exception) -> None:
        """Give the outcome to the callers that wait for a connection. `_lock` must be held."""
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        if isinstance(outcome, Session):
            attempt.set_result(outcome)
        else:
            attempt.set_exception(outcome)

    def _await_next_attempt(self) -> bool:
        """Sleep until the breaker's pause ends or a caller asks. Return whether to dial again."""
        wakeup: Future[None] = Future()
        with self._lock:
            self._wakeup = wakeup
            pauses = not (self.connected or self._closed or self._attempt)
        if pauses:
            with contextlib.suppress(Fault):
                Deadline(self.breaker.retry_at, scheduler=self.context.scheduler).wait(wakeup)
        with self._lock:
            self.is_dialing = not (self.connected or self._closed)
            return self.is_dialing

    def _connect(self) -> Session:
        context, previous = self.context, self._session
        attachment = previous.attachment if previous else None
        if previous is not None:
            previous.lanes.close()
            if previous.lost_to(Cause.CUT_OFF) or (attachment and attachment.closing):
                # The server frees all that the old client id held once that id has detached.
                self._client_id = context.scheduler.token()
                if attachment is not None:
                    attachment.close()
                attachment = None
        deadline = context.deadline()
        self._address = self._locate()
        control = context.network.control(self._address, _weakly(self.dial))
        try:
            welcome = deadline.wait(control.ask(context.hello(self._client_id), messages.Welcome))
            if context.ledger:
                context.ledger.check_retention(welcome.retention_ms / 1000, control.address)
            if previous and attachment and previous.welcome.generation != welcome.generation:
                attachment.close()
                attachment = None
            if attachment is None and context.data_path != "tcp" and context.may_attach():
                attachment = self._attach(control, deadline)
        except BaseException:
            control.close()
            raise
        lanes = context.network.lanes(control)
        return Session(control, self._client_id, welcome, lanes, attachment, context.recorder)

    def _attach(self, control: Requests, deadline: Deadline) -> DataPath | None:
        def attach() -> DataPath:
            ticket = deadline.wait(control.ask(messages.Attach(), messages.AttachTicket))
            return self.context.network.attach(ticket, deadline, _weakly(self._attachment_lost))

        recorder = self.context.recorder
        is_required = self.context.data_path == "shared" and self._session is None
        try:
            if is_required:
                # Attaching also fails if the server has just died or dropped this client. The
                # second try then gets no ticket and raises a Fault, which is a miss.
                with contextlib.suppress(Unmappable):
                    return attach()
            return attach()
        except (Unmappable, PermissionDenied) as why:
            if is_required:
                if isinstance(why, PermissionDenied):
                    raise
                raise Unavailable(f"data_path='shared' is not possible: {why}") from None
            recorder.log_once("attach", f"blocks travel over TCP: {why}", logging.INFO)
            return None

    def _attachment_lost(self) -> None:
        if (session := self._session) and session.attachment and session.attachment.closing:
            session.control.end(Fault(Cause.UNREACHABLE, "the server ended the shared path"))


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """Wrap a method so that a callback does not keep its object alive.

    In a reference cycle, a closed shard's TLS buffers would be freed only by the garbage collector,
    which engines turn off.
    """
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    return call
