"""HTTP connections that keep a total deadline and read straight into a buffer. Worker threads.

A socket's timeout applies to each read, so a server that drips its headers or its body never trips
it. Each connection therefore records itself on the `Call` that its thread is making, and one
watchdog thread shuts down the sockets of the calls that are overdue.
"""

import contextlib
import http.client
import io
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from urllib3.connection import HTTPConnection, HTTPSConnection

_TICK_S = 0.05
_READ_BUFFER_BYTES = 8 << 10
_SEND_BYTES = 128 << 10


@dataclass(slots=True, eq=False)
class Call:
    """One thread's call to the store, and the connection and response that it is using.

    The watchdog reads `connection` and `sock`, so they change only under the module's lock.
    """

    until: float
    connection: Any = None
    sock: socket.socket | None = None  # A connection forgets its socket on "Connection: close".
    response: http.client.HTTPResponse | None = None
    release_connection: Callable[[], None] = lambda: None

    def read_into(self, buffer: bytearray | memoryview) -> int:
        """Fill `buffer` from the response's body, and return how many bytes came.

        This reads the standard library's response, because the `readinto` of botocore and of
        urllib3 allocates the bytes and then copies them with the GIL held.
        """
        assert self.response is not None
        count = self.response.readinto(buffer)
        if self.response.length == 0:
            self.release_connection()
        return count


_lock = threading.Lock()
_calls: dict[int, Call] = {}  # by thread
_watchdog: threading.Thread | None = None


@contextlib.contextmanager
def call_until(until: float) -> Iterator[Call]:
    """Make the requests that this thread sends inside the block fail once `until` has passed."""
    global _watchdog
    with _lock:
        call = _calls[threading.get_ident()] = Call(until)
        if _watchdog is None:
            _watchdog = threading.Thread(target=_watch, name="gpucache-s3-deadline", daemon=True)
            _watchdog.start()
    try:
        yield call
    finally:
        with _lock:
            del _calls[threading.get_ident()]


def current_call() -> Call:
    return _calls[threading.get_ident()]


def _watch() -> None:
    """Shut down the sockets of overdue calls. The thread ends when no call is under way."""
    global _watchdog
    while True:
        time.sleep(_TICK_S)
        with _lock:
            if not _calls:
                _watchdog = None
                return
            for call in _calls.values():
                sock = getattr(call.connection, "sock", None) or call.sock
                sock = getattr(sock, "socket", sock)  # TLS inside a TLS proxy wraps the socket.
                if sock and call.until <= time.monotonic():
                    with contextlib.suppress(OSError):
                        # SSLSocket's own method would discard TLS state that the reader is using.
                        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _record(connection: Any) -> None:
    """Give `connection` to this thread's call, and take it from the call that had it before."""
    with _lock:
        for call in _calls.values():
            if call.connection is connection:
                call.connection = call.sock = None
        own = current_call()
        own.connection, own.sock = connection, connection.sock
        # The watchdog cannot reach a socket while it connects or shakes hands. Each of those steps
        # takes this timeout as its total.
        connection.timeout = max(own.until - time.monotonic(), _TICK_S)


class _Response(http.client.HTTPResponse):
    """A response that records itself on its thread's call."""

    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        if type(sock) is socket.socket:  # A TLS socket takes no flags.
            self.fp = io.BufferedReader(_WaitAllReader(sock, self.fp.detach()), _READ_BUFFER_BYTES)
        current_call().response = self


class _WaitAllReader(io.RawIOBase):
    """Fills a large buffer in one system call, so that it does not take the GIL for each packet."""

    def __init__(self, sock: socket.socket, file: io.RawIOBase) -> None:
        self._socket = sock
        self._file = file  # The socket stays open for as long as this file does.

    def readinto(self, buffer: Any) -> int:
        # BufferedReader reads ahead into its own buffer, so those bytes may never come. It passes
        # a larger buffer only for bytes that its caller asked for.
        is_expected = len(buffer) > _READ_BUFFER_BYTES
        return self._socket.recv_into(buffer, 0, socket.MSG_WAITALL if is_expected else 0)

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        super().close()
        self._file.close()


class _Recording:
    """A mixin by which a connection records itself on the call that uses it."""

    response_class: Any = _Response

    def connect(self) -> None:
        _record(self)
        super().connect()  # type: ignore[misc]
        _record(self)

    def request(self, *args: Any, **options: Any) -> None:
        _record(self)
        self.blocksize = _SEND_BYTES
        # A server may refuse a PUT and close before it has the body. Its answer says why.
        with contextlib.suppress(ssl.SSLEOFError):
            super().request(*args, **options)  # type: ignore[misc]


class _Connection(_Recording, HTTPConnection):
    pass


class _TlsConnection(_Recording, HTTPSConnection):
    pass


CONNECTION_CLASSES: dict[str, Any] = {"http": _Connection, "https": _TlsConnection}
