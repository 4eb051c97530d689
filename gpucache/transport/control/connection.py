"""The client's end of a control connection: a socket, and the listener thread that reads it."""

import contextlib
import os
import select
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from gpucache.base.deadline import Deadline
from gpucache.errors import AuthenticationError, Cause, ConfigError, Error, Fault
from gpucache.transport.addresses import Address
from gpucache.transport.control import tls
from gpucache.transport.control.requests import Requests
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.wire import frames, messages

_RECEIVE_BYTES = 64 << 10
_INLINE_READ_S = 0.002


def dial(address: Address, deadline: Deadline) -> socket.socket:
    """Open a TCP connection, or raise a Fault. The deadline does not bound resolving the name."""
    try:
        sock = socket.create_connection((address.host, address.port), deadline.left_s())
    except TimeoutError:
        raise Fault(Cause.TIMEOUT, f"{address} did not accept a connection in time") from None
    except OSError as error:
        raise Fault(Cause.UNREACHABLE, f"cannot reach {address}: {error.strerror}") from error
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


class Control(Requests):
    """`Requests` over a TLS socket. The constructor blocks to connect, and then any thread asks.

    A request is written by the thread that asks, and the listener sends whatever did not fit in the
    socket. Replies are read by the listener, or briefly by a caller in `read_inline`. `_reading` is
    held to read the socket, and `_lock` to use the TLS session.

    Any error on the socket ends the connection for good. The listener then closes the FDs, calls
    `on_lost`, fails every pending request and exits.
    """

    def __init__(
        self,
        address: Address,
        credentials: tls.ClientTls,
        timeout_s: float,
        recorder: StatsRecorder,
        on_lost: Callable[[], None],
    ) -> None:
        super().__init__(address, timeout_s, recorder, on_lost, time.monotonic)
        self._tls = credentials.session(address.host)
        self._frames = frames.FrameReader(messages.Reply)
        self._unsent = bytearray()
        self._reading = threading.Lock()
        self._inline_reader = threading.Lock()  # held by the caller that is in `read_inline`
        self._deferred: deque[frames.Frame] = deque()
        self._interest = select.EPOLLIN
        deadline = Deadline.after(timeout_s)
        self._socket = dial(address, deadline)
        try:
            with contextlib.ExitStack() as owned:
                owned.enter_context(self._socket)
                self.peer = Address(*self._socket.getpeername()[:2])
                self._handshake(deadline)
                self._wake = os.eventfd(0)
                owned.callback(os.close, self._wake)
                self._events = owned.enter_context(select.epoll())
                self._events.register(self._wake, select.EPOLLIN)
                self._events.register(self._socket, self._interest)
                self._owned = owned.pop_all()
        except (OSError, Fault) as error:
            raise self._explain(error) from None
        self._thread = threading.Thread(target=self._listen, name="gpucache-control", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self.abandon()
            raise

    def read_inline(self, answer: Future[Any], *, spin: bool = False) -> None:
        # Waking the listener, which then wakes the caller, takes as long as the server's work.
        if answer.done() or not self._inline_reader.acquire(blocking=False):
            return
        try:
            if self._reading.acquire(timeout=_INLINE_READ_S):
                try:
                    self._read_until(answer, spin)
                finally:
                    self._reading.release()
        except (OSError, Fault) as error:
            self.end(self._explain(error))
        finally:
            with self._lock:
                self._inline_reader.release()
                self._update_interest()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(self._timeout_s)  # The listener may be stuck in a user's callback.

    def abandon(self) -> None:
        self._owned.close()

    def _send(self, request_id: int, request: messages.Message) -> int:
        frame = frames.pack(request_id, request)
        # The listener meets the same error, and ends the connection.
        with contextlib.suppress(OSError):
            self._tls.send(frame)
            self._flush()
        if self._unsent:
            self._wake_listener()
        return len(frame)

    def _wake_listener(self) -> None:
        os.eventfd_write(self._wake, 1)

    def _handshake(self, deadline: Deadline) -> None:
        self._tls.receive(b"")
        while True:
            self._socket.settimeout(deadline.left_s())
            self._socket.sendall(self._tls.for_socket())
            if self._tls.established:
                break
            self._tls.receive(self._read())
        self._socket.setblocking(False)

    def _listen(self) -> None:
        try:
            while self.lost is None:
                self._listen_once()
        except Exception as error:  # noqa: BLE001 - every error must reach the pending requests
            self.end(self._explain(error))
        # The locks keep other threads from using an FD whose number is being reused.
        with self._reading, self._lock:
            self.abandon()
        self._fail_pending()

    def _listen_once(self) -> None:
        with self._lock:
            self._flush()
            self._update_interest()
            overdue_at = self._overdue_at()
        # A later request is never overdue before this sleep ends, so it needs no wake-up.
        sleep_s = self._timeout_s if overdue_at is None else overdue_at - time.monotonic()
        events = dict(self._events.poll(max(0.0, sleep_s), 2))
        if self._wake in events:
            os.eventfd_read(self._wake)
        while self._deferred:
            self._answer(self._deferred.popleft())
        if events.get(self._socket.fileno(), 0) & ~select.EPOLLOUT:
            with self._reading:
                self._read_replies()
        elif sleep_s <= 0 and self._is_still_overdue(overdue_at):
            raise TimeoutError

    def _update_interest(self) -> None:
        """Set which socket events wake the listener, without waking it. `_lock` must be held."""
        interest = 0 if self._inline_reader.locked() else select.EPOLLIN
        interest |= select.EPOLLOUT if self._unsent else 0
        if interest != self._interest and self.lost is None:
            self._interest = interest
            self._events.modify(self._socket, interest)

    def _read_until(self, answer: Future[Any], spin: bool) -> None:
        give_up_at, readable = time.monotonic() + _INLINE_READ_S, select.poll()
        with self._lock:
            if self.lost is not None:  # The listener may have closed the FDs.
                return
            self._update_interest()
        readable.register(self._socket, select.POLLIN)
        while not answer.done() and self.lost is None:
            if (left_s := give_up_at - time.monotonic()) <= 0:
                return
            if readable.poll(0 if spin else left_s * 1000):
                try:
                    self._read_replies()
                except (OSError, Fault):
                    raise
                except BaseException:  # A signal handler raised, so part of a frame may be lost.
                    self.end(Fault(Cause.CANCELLED, "the reading of an answer was interrupted"))
                    raise

    def _is_still_overdue(self, overdue_at: float | None) -> bool:
        # The reply may have arrived while a caller was reading, or while that caller was paused.
        with self._reading:
            self._read_replies()
            with self._lock:
                return self._overdue_at() == overdue_at

    def _read_replies(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if self.lost is None:
                data = self._read()
                with self._lock:
                    self._frames.feed(self._tls.receive(data))
                while frame := self._frames.next_frame():
                    self._answer_or_defer(frame)

    def _answer_or_defer(self, frame: frames.Frame) -> None:
        """Deliver a reply, unless it would run the user's callbacks on a caller's thread."""
        pending = self._pending.get(frame.request_id)
        if not (pending and pending.calls_back) or threading.current_thread() is self._thread:
            self._answer(frame)
            return
        with self._lock:
            if self.lost is None:
                self._deferred.append(frame)
                self._wake_listener()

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
        return super()._explain(error)
