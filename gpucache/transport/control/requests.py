"""Matches the replies of one control connection to its requests. No I/O. Any thread."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from gpucache.errors import Cause, Error, Fault, InvalidArgument, PermissionDenied
from gpucache.transport.addresses import Address
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.wire import frames, messages

MAX_REQUESTS_IN_FLIGHT = 4096
_MISTAKES = {Cause.DENIED: PermissionDenied, Cause.INVALID: InvalidArgument}

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _PendingRequest:
    """A request that was sent and has no reply yet."""

    future: Future[Any]
    expects: type
    size_bytes: int
    overdue_at: float
    calls_back: bool


class Requests(ABC):
    """The pending requests of one connection. A subclass supplies the I/O and the listener.

    Any thread may ask, and asking never blocks. A refusal fails only its own request, unless it
    says that the client was cut off. A request that stays unanswered for the whole timeout ends the
    connection. From then on `lost` holds the reason, pending requests fail with it, and `ask`
    raises it.
    """

    def __init__(
        self,
        address: Address,
        timeout_s: float,
        recorder: StatsRecorder,
        on_lost: Callable[[], None],
        now: Callable[[], float],
    ) -> None:
        self.address = address
        self.peer = address  # Once connected, this is the numeric address.
        self.lost: Exception | None = None
        self._timeout_s = timeout_s
        self._recorder = recorder
        self._on_lost = on_lost
        self._now = now
        self._lock = threading.Lock()
        self._pending: dict[int, _PendingRequest] = {}  # oldest first
        self._ids = itertools.count(1)

    def ask(
        self, request: messages.Message, expects: type[T], calls_back: bool = False
    ) -> Future[T]:
        """Send a request, and return the future of its reply.

        The future's callbacks run on whichever thread reads the reply, and must not wait. Set
        `calls_back` if they run the user's code. Only the listener then delivers the reply, since a
        caller's thread may hold any of the user's locks.
        """
        future: Future[T] = Future()
        with self._lock:
            if self.lost is not None:
                raise self._explain(self.lost)
            if len(self._pending) >= MAX_REQUESTS_IN_FLIGHT:
                raise Fault(Cause.BUSY, f"{MAX_REQUESTS_IN_FLIGHT} requests await an answer")
            request_id, overdue_at = next(self._ids), self._now() + self._timeout_s
            size_bytes = self._send(request_id, request)
            self._pending[request_id] = _PendingRequest(
                future, expects, size_bytes, overdue_at, calls_back
            )
        return future

    def read_inline(self, answer: Future[Any], *, spin: bool = False) -> None:  # noqa: B027
        """Read replies on this thread for a moment, so that `answer` arrives sooner.

        With `spin` the thread polls instead of sleeping. Without a socket this does nothing.
        """

    def end(self, why: Exception) -> None:
        """End the connection, and return at once. Only the first reason is kept."""
        with self._lock:
            if self.lost is None:
                self.lost = why
                self._wake_listener()

    def close(self) -> None:
        self.end(Fault(Cause.CANCELLED, "the client was closed"))

    @abstractmethod
    def join(self) -> None:
        """Wait, after `close`, until the socket is closed."""

    @abstractmethod
    def abandon(self) -> None:
        """In a forked child, close the inherited FDs without disturbing the parent's connection."""

    @abstractmethod
    def _send(self, request_id: int, request: messages.Message) -> int:
        """Send a request without blocking, and return its frame's size. `_lock` is held."""

    @abstractmethod
    def _wake_listener(self) -> None:
        """Wake the listener, which calls `_fail_pending` if the connection is over."""

    def _overdue_at(self) -> float | None:
        oldest = next(iter(self._pending.values()), None)
        return oldest.overdue_at if oldest else None

    def _answer(self, frame: frames.Frame) -> None:
        reply, pending = frame.message, self._pending.get(frame.request_id)
        refused = isinstance(reply, messages.Refused)
        if pending is None or not (refused or isinstance(reply, pending.expects)):
            raise Fault(Cause.CORRUPT, reply.detail if refused else "a reply answers no request")
        with self._lock:
            del self._pending[frame.request_id]
        self._recorder.add(
            rpcs=1, envelope_bytes_sent=pending.size_bytes, envelope_bytes_received=frame.size_bytes
        )
        if not refused:
            pending.future.set_result(reply)
        elif mistake := _MISTAKES.get(reply.cause):
            pending.future.set_exception(mistake(reply.detail))
        else:
            fault = Fault(reply.cause, f"{self.address}: {reply.detail}")
            if reply.cause is Cause.CUT_OFF:
                self.end(fault)
            pending.future.set_exception(fault)

    def _fail_pending(self) -> None:
        assert self.lost is not None
        self._on_lost()
        while self._pending:
            self._pending.popitem()[1].future.set_exception(self._explain(self.lost))

    def _explain(self, error: Exception) -> Error | Fault:
        """Make a new exception for one caller: an Error if someone must act, or else a Fault."""
        if isinstance(error, Fault):
            return error.without_traceback()
        if isinstance(error, Error):
            return type(error)(str(error))
        if isinstance(error, TimeoutError):
            return Fault(Cause.TIMEOUT, f"{self.address} did not answer in {self._timeout_s:g} s")
        return Fault(Cause.UNREACHABLE, f"the connection to {self.address} broke: {error}")
