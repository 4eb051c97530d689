"""The requests of one control connection that await an answer. No I/O. Any thread.

Asking never blocks. A request that stays unanswered for the whole timeout ends the connection.
"""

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
class _Asked:
    future: Future[Any]
    expects: type
    size_bytes: int
    overdue_at: float
    calls_back: bool


class Requests(ABC):
    def __init__(
        self,
        address: Address,
        timeout_s: float,
        recorder: StatsRecorder,
        on_lost: Callable[[], None],
        now: Callable[[], float],
    ) -> None:
        self.address = address
        self.peer = address  # once connected, one that needs no name to be resolved
        self.lost: Exception | None = None
        self._timeout_s = timeout_s
        self._recorder = recorder
        self._on_lost = on_lost
        self._now = now
        self._lock = threading.Lock()
        self._asked: dict[int, _Asked] = {}  # oldest first
        self._ids = itertools.count(1)

    def ask(
        self, request: messages.Message, expects: type[T], calls_back: bool = False
    ) -> Future[T]:
        """Callbacks on the future run on whichever thread reads the answer, and must not wait.

        If it `calls_back` into the user's code, that thread is never a caller's, which may hold
        any of the user's locks.
        """
        future: Future[T] = Future()
        with self._lock:
            if self.lost is not None:
                raise self._explain(self.lost)
            if len(self._asked) >= MAX_REQUESTS_IN_FLIGHT:
                raise Fault(Cause.BUSY, f"{MAX_REQUESTS_IN_FLIGHT} requests await an answer")
            request_id = next(self._ids)
            size_bytes = self._send(request_id, request)
            overdue_at = self._now() + self._timeout_s
            self._asked[request_id] = _Asked(future, expects, size_bytes, overdue_at, calls_back)
        return future

    def read_inline(self, answer: Future[Any], *, spin: bool = False) -> None:  # noqa: B027
        """Spend a moment of this thread on getting the answer sooner. Only a socket can."""

    def end(self, why: Exception) -> None:
        with self._lock:
            if self.lost is None:
                self.lost = why
                self._wake_listener()

    def close(self) -> None:
        self.end(Fault(Cause.CANCELLED, "the client was closed"))

    @abstractmethod
    def join(self) -> None:
        """After `close`: wait until the socket is closed."""

    @abstractmethod
    def abandon(self) -> None:
        """In a forked child: let go of the parent's FDs without disturbing its connection."""

    @abstractmethod
    def _send(self, request_id: int, request: messages.Message) -> int:
        """Returns the frame's size. The lock is held."""

    @abstractmethod
    def _wake_listener(self) -> None:
        """Make the listener see that the connection is over, and call `_fail_pending`."""

    def _overdue_at(self) -> float | None:
        oldest = next(iter(self._asked.values()), None)
        return oldest.overdue_at if oldest else None

    def _answer(self, frame: frames.Frame) -> None:
        reply, asked = frame.message, self._asked.get(frame.request_id)
        refused = isinstance(reply, messages.Refused)
        if asked is None or not (refused or isinstance(reply, asked.expects)):
            raise Fault(Cause.CORRUPT, reply.detail if refused else "a reply answers no request")
        with self._lock:
            del self._asked[frame.request_id]
        self._recorder.add(
            rpcs=1, envelope_bytes_sent=asked.size_bytes, envelope_bytes_received=frame.size_bytes
        )
        if not refused:
            asked.future.set_result(reply)
        elif mistake := _MISTAKES.get(reply.cause):
            asked.future.set_exception(mistake(reply.detail))
        else:
            fault = Fault(reply.cause, f"{self.address}: {reply.detail}")
            if reply.cause is Cause.CUT_OFF:
                self.end(fault)
            asked.future.set_exception(fault)

    def _fail_pending(self) -> None:
        assert self.lost is not None
        self._on_lost()
        while self._asked:
            self._asked.popitem()[1].future.set_exception(self._explain(self.lost))

    def _explain(self, error: Exception) -> Error | Fault:
        """A fresh exception for each asker: a mistake if someone must act, else a fault."""
        if isinstance(error, Fault):
            return error.without_traceback()
        if isinstance(error, Error):
            return type(error)(str(error))
        if isinstance(error, TimeoutError):
            return Fault(Cause.TIMEOUT, f"{self.address} did not answer in {self._timeout_s:g} s")
        return Fault(Cause.UNREACHABLE, f"the connection to {self.address} broke: {error}")
