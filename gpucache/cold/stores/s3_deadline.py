"""A total deadline for boto3, which has a timeout only for each read. Any thread.

A server that drips bytes never trips such a timeout. So each connection notes which call it
serves, and one thread shuts down the sockets of calls that are overdue.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from botocore import awsrequest

from gpucache.cold.stores.s3_response import Response

_TICK_S = 0.05


@dataclass(slots=True, eq=False)
class _Call:
    until: float
    connection: Any = None
    sock: socket.socket | None = None  # a connection lets go of it if the answer is its last


_lock = threading.Lock()
_calls: dict[int, _Call] = {}  # by thread
_watcher: threading.Thread | None = None


def enforce_on(client: Any) -> None:
    # boto3 has no public way to its connections. The tests' dripping server guards this line.
    client._endpoint.http_session._pool_classes_by_scheme.update(http=_Pool, https=_TlsPool)


@contextlib.contextmanager
def deadline(until: float) -> Iterator[None]:
    """For what this thread does inside it."""
    global _watcher
    with _lock:
        _calls[threading.get_ident()] = _Call(until)
        if _watcher is None:
            _watcher = threading.Thread(target=_watch, name="gpucache-s3-deadline", daemon=True)
            _watcher.start()
    try:
        yield
    finally:
        with _lock:
            del _calls[threading.get_ident()]


def _watch() -> None:
    global _watcher
    while True:
        time.sleep(_TICK_S)
        with _lock:
            if not _calls:
                _watcher = None
                return
            for call in _calls.values():
                sock = getattr(call.connection, "sock", None) or call.sock
                sock = getattr(sock, "socket", sock)  # TLS through a TLS proxy is a wrapper
                if sock and call.until <= time.monotonic():
                    with contextlib.suppress(OSError):
                        # Not SSLSocket's own, which would pull its state from under the reader.
                        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _note(connection: Any) -> None:
    with _lock:
        for call in _calls.values():
            if call.connection is connection:  # it has been back in the pool since
                call.connection = call.sock = None
        if own := _calls.get(threading.get_ident()):
            own.connection, own.sock = connection, connection.sock
            # Connecting and the TLS handshake each take this as their total.
            connection.timeout = max(own.until - time.monotonic(), _TICK_S)


class _Noting:
    def connect(self) -> None:
        _note(self)
        super().connect()  # type: ignore[misc]
        _note(self)

    def request(self, *args: Any, **options: Any) -> Any:
        _note(self)
        return super().request(*args, **options)  # type: ignore[misc]


class _Connection(_Noting, awsrequest.AWSHTTPConnection):  # type: ignore[misc]
    response_class = Response  # type: ignore[assignment]


class _TlsConnection(_Noting, awsrequest.AWSHTTPSConnection):  # type: ignore[misc]
    pass


class _Pool(awsrequest.AWSHTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(awsrequest.AWSHTTPSConnectionPool):
    ConnectionCls = _TlsConnection
