"""The client's end of a control connection. Any thread asks; one thread of its own listens.

Asking never blocks. A request that stays unanswered for the whole timeout ends the connection.
"""

import contextlib
import itertools
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from gpucache.errors import (
    AuthenticationError,
    Cause,
    ConfigError,
    Error,
    Fault,
    InvalidArgument,
    PermissionDenied,
)
from gpucache.transport import frames, messages, tls
from gpucache.transport.addresses import Address
from gpucache.transport.deadline import Deadline, timed_out
from gpucache.transport.stats import Tally

MAX_REQUESTS_IN_FLIGHT = 4096
_RECEIVE_BYTES = 64 << 10
_MISTAKES = {Cause.DENIED: PermissionDenied, Cause.INVALID: InvalidArgument}

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Asked:
    future: Future[Any]
    expects: type
    size_bytes: int
    overdue_at: float


def wait(future: Future[T], deadline: Deadline) -> T:
    try:
        return future.result(0 if future.done() else deadline.left_s())
    except TimeoutError:
        raise timed_out() from None


def dial(address: Address, deadline: Deadline) -> socket.socket:
    try:
        sock = socket.create_connection((address.host, address.port), deadline.left_s())
    except TimeoutError:
        raise Fault(Cause.TIMEOUT, f"{address} did not accept a connection in time") from None
    except OSError as error:
        raise Fault(Cause.UNREACHABLE, f"cannot reach {address}: {error.strerror}") from error
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


class Control:
    def __init__(
        self,
        address: Address,
        context: ssl.SSLContext,
        timeout_s: float,
        tally: Tally,
        on_lost: Callable[[], None],
    ) -> None:
        self.address = address
        self.lost: Exception | None = None
        self._timeout_s = timeout_s
        self._tally = tally
        self._on_lost = on_lost
        self._lock = threading.Lock()
        self._tls = tls.TlsSession(context, tls.expected_name(context, address.host))
        self._frames = frames.FrameReader(messages.Reply)
        self._unsent = bytearray()
        self._asked: dict[int, _Asked] = {}  # oldest first
        self._ids = itertools.count(1)
        deadline = Deadline.after(timeout_s)
        self._socket = dial(address, deadline)
        try:
            self.peer = Address(*self._socket.getpeername()[:2])  # needs no name to be resolved
            self._shake_hands(deadline)
            self._wake = os.eventfd(0)
        except (OSError, Fault) as error:
            self._socket.close()
            raise self._explain(error) from None
        self._thread = threading.Thread(target=self._listen, name="gpucache-control", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self.abandon()
            raise

    def ask(self, request: messages.Message, expects: type[T]) -> Future[T]:
        """Callbacks on the future run on the listening thread, and must not wait."""
        future: Future[T] = Future()
        with self._lock:
            if self.lost is not None:
                raise self._explain(self.lost)
            if len(self._asked) >= MAX_REQUESTS_IN_FLIGHT:
                raise Fault(Cause.BUSY, f"{MAX_REQUESTS_IN_FLIGHT} requests await an answer")
            request_id = next(self._ids)
            frame = frames.pack(request_id, request)
            overdue_at = time.monotonic() + self._timeout_s
            self._asked[request_id] = _Asked(future, expects, len(frame), overdue_at)
            # The listener meets the same error, and ends the connection.
            with contextlib.suppress(OSError):
                self._tls.send(frame)
                self._flush()
            if self._unsent:
                os.eventfd_write(self._wake, 1)
        return future

    def end(self, why: Exception) -> None:
        with self._lock:
            if self.lost is None:
                self.lost = why
                os.eventfd_write(self._wake, 1)

    def close(self) -> None:
        self.end(Fault(Cause.CANCELLED, "the client was closed"))
        if threading.current_thread() is not self._thread:
            self._thread.join(self._timeout_s)  # it may be in a caller's callback

    def abandon(self) -> None:
        """In a forked child: let go of the parent's FDs without disturbing its connection."""
        if self._socket.fileno() != -1:
            self._socket.close()
            os.close(self._wake)

    def _shake_hands(self, deadline: Deadline) -> None:
        self._tls.receive(b"")
        while True:
            self._socket.settimeout(deadline.left_s())
            self._socket.sendall(self._tls.for_socket())
            if self._tls.established:
                break
            self._tls.receive(self._read())
        self._socket.setblocking(False)

    def _listen(self) -> None:
        poller = select.poll()
        poller.register(self._wake, select.POLLIN)
        try:
            while self.lost is None:
                self._listen_once(poller)
        except Exception as error:  # noqa: BLE001 - whatever ends this thread must reach the askers
            self.end(self._explain(error))
        assert self.lost is not None
        with self._lock:  # `end` may be about to write to the FD, whose number could be reused
            self.abandon()
        self._on_lost()
        while self._asked:
            self._asked.popitem()[1].future.set_exception(self._explain(self.lost))

    def _listen_once(self, poller: "select.poll") -> None:
        with self._lock:
            self._flush()
            poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            oldest = next(iter(self._asked.values()), None)
        # A later request is never overdue before this sleep ends, so it need not wake us.
        sleep_s = oldest.overdue_at - time.monotonic() if oldest else self._timeout_s
        events = dict(poller.poll(max(0.0, sleep_s) * 1000))
        if self._wake in events:
            os.eventfd_read(self._wake)
        if events.get(self._socket.fileno(), 0) & ~select.POLLOUT:
            data = self._read()
            with self._lock:
                self._frames.feed(self._tls.receive(data))
            while frame := self._frames.next_frame():
                self._answer(frame)
        elif sleep_s <= 0:
            raise TimeoutError

    def _answer(self, frame: frames.Frame) -> None:
        reply, asked = frame.message, self._asked.get(frame.request_id)
        refused = isinstance(reply, messages.Refused)
        if asked is None or not (refused or isinstance(reply, asked.expects)):
            raise Fault(Cause.CORRUPT, reply.detail if refused else "a reply answers no request")
        with self._lock:
            del self._asked[frame.request_id]
        self._tally.add(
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

    def _read(self) -> bytes:
        if data := self._socket.recv(_RECEIVE_BYTES):
            return data
        raise Fault(Cause.UNREACHABLE, f"{self.address} closed the connection")

    def _flush(self) -> None:
        self._unsent += self._tls.for_socket()
        if self._unsent:
            with contextlib.suppress(BlockingIOError):
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]

    def _explain(self, error: Exception) -> Error | Fault:
        """A fresh exception for each asker: a mistake if someone must act, else a fault."""
        where = self.address
        if isinstance(error, ssl.SSLCertVerificationError):
            return AuthenticationError(
                f"the certificate of {where} is not trusted ({error.verify_message}); "
                "use credentials from that server's CA"
            )
        if isinstance(error, ssl.SSLError):
            reason = str(getattr(error, "reason", None) or error)
            if "ALERT" in reason and any(word in reason for word in ("CERT", "_CA", "DECRYPT")):
                return AuthenticationError(
                    f"{where} refused our certificate ({reason.lower().replace('_', ' ')}); "
                    "use unexpired client credentials from that server's CA"
                )
            return Fault(
                Cause.CORRUPT, f"TLS with {where} failed ({reason}); is it gpucache-server?"
            )
        if isinstance(error, frames.OtherVersion):
            return ConfigError(f"{where}: {error}")
        if isinstance(error, Fault):
            return Fault(error.cause, str(error))
        if isinstance(error, Error):
            return type(error)(str(error))
        if isinstance(error, TimeoutError):
            return Fault(Cause.TIMEOUT, f"{where} did not answer in {self._timeout_s:g} s")
        return Fault(Cause.UNREACHABLE, f"the connection to {where} broke: {error}")
