"""The client's end of a control connection. Any thread asks; one thread of its own listens."""

import contextlib
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from gpucache.errors import AuthenticationError, Cause, ConfigError, Error, Fault
from gpucache.transport import frames, messages, tls
from gpucache.transport.addresses import Address
from gpucache.transport.deadline import Deadline
from gpucache.transport.requests import Requests
from gpucache.transport.stats import Tally

_RECEIVE_BYTES = 64 << 10
_SPIN_S = 0.002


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
        tally: Tally,
        on_lost: Callable[[], None],
    ) -> None:
        super().__init__(address, timeout_s, tally, on_lost, time.monotonic)
        self._tls = credentials.session(address.host)
        self._frames = frames.FrameReader(messages.Reply)
        self._unsent = bytearray()
        self._reading = threading.Lock()
        deadline = Deadline.after(timeout_s)
        self._socket = dial(address, deadline)
        try:
            self.peer = Address(*self._socket.getpeername()[:2])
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

    def hasten(self, answer: Future[Any]) -> None:
        # Waking the listener, which then wakes us, takes as long as the server's own work.
        give_up_at = time.monotonic() + _SPIN_S
        try:
            while not answer.done() and self.lost is None and time.monotonic() < give_up_at:
                if not self._reading.acquire(timeout=_SPIN_S):
                    return
                try:
                    self._take_answers()
                finally:
                    self._reading.release()
        except (OSError, Fault) as error:
            self.end(self._explain(error))

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(self._timeout_s)  # it may be in a caller's callback

    def abandon(self) -> None:
        if self._socket.fileno() != -1:
            self._socket.close()
            os.close(self._wake)

    def _send(self, request_id: int, request: messages.Message) -> int:
        frame = frames.pack(request_id, request)
        with contextlib.suppress(OSError):  # the listener meets the same error, and ends all
            self._tls.send(frame)
            self._flush()
        if self._unsent:
            self._rouse()
        return len(frame)

    def _rouse(self) -> None:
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
        poller = select.poll()
        poller.register(self._wake, select.POLLIN)
        try:
            while self.lost is None:
                self._listen_once(poller)
        except Exception as error:  # noqa: BLE001 - whatever ends this thread must reach the askers
            self.end(self._explain(error))
        with self._reading, self._lock:  # others may be about to use FDs whose numbers get reused
            self.abandon()
        self._wind_up()

    def _listen_once(self, poller: "select.poll") -> None:
        with self._lock:
            self._flush()
            poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            overdue_at = self._overdue_at()
        # A later request is never overdue before this sleep ends, so it need not wake us.
        sleep_s = self._timeout_s if overdue_at is None else overdue_at - time.monotonic()
        events = dict(poller.poll(max(0.0, sleep_s) * 1000))
        if self._wake in events:
            os.eventfd_read(self._wake)
        if events.get(self._socket.fileno(), 0) & ~select.POLLOUT:
            with self._reading:
                self._take_answers()
        elif sleep_s <= 0 and self._is_oldest(overdue_at):
            raise TimeoutError

    def _is_oldest(self, overdue_at: float | None) -> bool:
        with self._reading, self._lock:  # a caller may have read its own answer meanwhile
            return self._overdue_at() == overdue_at

    def _take_answers(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if self.lost is None:
                data = self._read()
                with self._lock:
                    self._frames.feed(self._tls.receive(data))
                while frame := self._frames.next_frame():
                    self._answer(frame)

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
