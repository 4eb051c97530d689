"""The client's end of a control connection. Any thread asks; one thread of its own listens.

A caller that is about to wait for its answer may do the listening itself for a moment.
"""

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
    try:
        sock = socket.create_connection((address.host, address.port), deadline.left_s())
    except TimeoutError:
        raise Fault(Cause.TIMEOUT, f"{address} did not accept a connection in time") from None
    except OSError as error:
        raise Fault(Cause.UNREACHABLE, f"cannot reach {address}: {error.strerror}") from error
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


class Control(Requests):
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
        self._hastening = threading.Lock()  # held by the one caller that reads for the listener
        self._left_to_listener: deque[frames.Frame] = deque()
        self._interest = select.EPOLLIN
        deadline = Deadline.after(timeout_s)
        self._socket = dial(address, deadline)
        try:
            with contextlib.ExitStack() as owned:
                owned.enter_context(self._socket)
                self.peer = Address(*self._socket.getpeername()[:2])
                self._shake_hands(deadline)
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
        # Waking the listener, which then wakes us, takes as long as the server's own work.
        if answer.done() or not self._hastening.acquire(blocking=False):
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
                self._hastening.release()
                self._renew_interest()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(self._timeout_s)  # it may be in a caller's callback

    def abandon(self) -> None:
        self._owned.close()

    def _send(self, request_id: int, request: messages.Message) -> int:
        frame = frames.pack(request_id, request)
        with contextlib.suppress(OSError):  # the listener meets the same error, and ends all
            self._tls.send(frame)
            self._flush()
        if self._unsent:
            self._wake_listener()
        return len(frame)

    def _wake_listener(self) -> None:
        os.eventfd_write(self._wake, 1)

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
        try:
            while self.lost is None:
                self._listen_once()
        except Exception as error:  # noqa: BLE001 - whatever ends this thread must reach the askers
            self.end(self._explain(error))
        with self._reading, self._lock:  # others may be about to use FDs whose numbers get reused
            self.abandon()
        self._fail_pending()

    def _listen_once(self) -> None:
        with self._lock:
            self._flush()
            self._renew_interest()
            overdue_at = self._overdue_at()
        # A later request is never overdue before this sleep ends, so it need not wake us.
        sleep_s = self._timeout_s if overdue_at is None else overdue_at - time.monotonic()
        events = dict(self._events.poll(max(0.0, sleep_s), 2))
        if self._wake in events:
            os.eventfd_read(self._wake)
        while self._left_to_listener:
            self._answer(self._left_to_listener.popleft())
        if events.get(self._socket.fileno(), 0) & ~select.EPOLLOUT:
            with self._reading:
                self._take_answers()
        elif sleep_s <= 0 and self._is_oldest(overdue_at):
            raise TimeoutError

    def _renew_interest(self) -> None:
        """What wakes the listener. Changing that does not wake it. The lock is held."""
        interest = 0 if self._hastening.locked() else select.EPOLLIN
        interest |= select.EPOLLOUT if self._unsent else 0
        if interest != self._interest and self.lost is None:
            self._interest = interest
            self._events.modify(self._socket, interest)

    def _read_until(self, answer: Future[Any], spin: bool) -> None:
        give_up_at, readable = time.monotonic() + _INLINE_READ_S, select.poll()
        with self._lock:
            if self.lost is not None:  # its FDs may be closed
                return
            self._renew_interest()
        readable.register(self._socket, select.POLLIN)
        while not answer.done() and self.lost is None:
            if (left_s := give_up_at - time.monotonic()) <= 0:
                return
            if readable.poll(0 if spin else left_s * 1000):
                try:
                    self._take_answers()
                except (OSError, Fault):
                    raise
                except BaseException:  # a signal handler's, which may have cost part of a frame
                    self.end(Fault(Cause.CANCELLED, "the reading of an answer was interrupted"))
                    raise

    def _is_oldest(self, overdue_at: float | None) -> bool:
        with self._reading:  # a caller may have been reading meanwhile, or have been stopped at it
            self._take_answers()
            with self._lock:
                return self._overdue_at() == overdue_at

    def _take_answers(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if self.lost is None:
                data = self._read()
                with self._lock:
                    self._frames.feed(self._tls.receive(data))
                while frame := self._frames.next_frame():
                    self._answer_or_leave(frame)

    def _answer_or_leave(self, frame: frames.Frame) -> None:
        asked = self._asked.get(frame.request_id)
        if not (asked and asked.calls_back) or threading.current_thread() is self._thread:
            self._answer(frame)
            return
        with self._lock:
            if self.lost is None:
                self._left_to_listener.append(frame)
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
