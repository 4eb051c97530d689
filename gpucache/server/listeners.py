"""The listening sockets, and the rule that a connection's trouble stays its own. Trio thread."""

import contextlib
import errno
import grp
import os
import socket
import ssl
import stat
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import trio

from gpucache.errors import Cause, ConfigError, Fault
from gpucache.server.error_log import ErrorLog
from gpucache.transport import packets
from gpucache.transport.addresses import Address, bindable

AUTHENTICATE_S = 10.0
MAX_STRANGERS = 512
MAX_CONNECTIONS = 16384
_BACKLOG = 1024

Handler = Callable[[socket.socket, Callable[[], None]], Awaitable[None]]
"""Serves a connection, and calls its second argument once it knows who is there."""


def listen_tcp(address: Address) -> socket.socket:
    try:
        family, *_, where = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[
            0
        ]
        both = family == socket.AF_INET6 and address.host == "::"
        sock = socket.create_server(where, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"cannot listen on {address}: {why}; give another --listen") from None
    # Connections inherit these. A vanished machine is noticed within a minute.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, 30),
        (socket.TCP_KEEPINTVL, 10),
        (socket.TCP_KEEPCNT, 3),
    ):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return sock


@contextlib.contextmanager
def listen_unix(path: Path, group: str | None) -> Iterator[socket.socket]:
    with packets.new_socket() as sock:
        try:
            group_id = -1 if group is None else grp.getgrnam(group).gr_gid
        except KeyError:
            raise ConfigError(f"socket_group {group!r} is not a group on this machine") from None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with bindable(path) as name:
                _remove_if_stale(name)
                sock.bind(name)
            # Nobody can connect before `listen`, so there is no moment with looser rights.
            os.chown(path, -1, group_id)
            os.chmod(path, 0o600 if group is None else 0o660)
            sock.listen(_BACKLOG)
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {path}: {error.strerror or error}; set another socket"
            ) from None
        try:
            yield sock
        finally:
            path.unlink(missing_ok=True)


def _remove_if_stale(name: str) -> None:
    with contextlib.suppress(FileNotFoundError), packets.new_socket() as probe:
        if stat.S_ISSOCK(os.lstat(name).st_mode) and probe.connect_ex(name) == errno.ECONNREFUSED:
            os.unlink(name)


class Door:
    """Accepts connections. Strangers have little time, and the oldest makes way for the newest."""

    def __init__(self, errors: ErrorLog) -> None:
        self._errors = errors
        self._strangers: dict[trio.CancelScope, None] = {}
        self._open = 0

    async def accept(self, listener: socket.socket, handler: Handler) -> None:
        listener.setblocking(False)
        async with trio.open_nursery() as nursery:
            while True:
                await trio.lowlevel.wait_readable(listener)
                try:
                    sock, _ = listener.accept()
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError as error:  # out of FDs or memory, for now
                    self._errors.note("accept", error)
                    self._turn_away_oldest()
                    await trio.sleep(0.05)
                    continue
                nursery.start_soon(self._serve, sock, handler)

    async def _serve(self, sock: socket.socket, handler: Handler) -> None:
        scope = trio.move_on_after(AUTHENTICATE_S)

        def known() -> None:
            scope.deadline = float("inf")
            self._strangers.pop(scope, None)

        if len(self._strangers) >= MAX_STRANGERS:
            self._turn_away_oldest()
        self._strangers[scope] = None
        self._open += 1
        try:
            with sock, scope:
                if self._open > MAX_CONNECTIONS:
                    raise Fault(Cause.BUSY, f"there are {MAX_CONNECTIONS} connections")
                sock.setblocking(False)
                await handler(sock, known)
        except* (Fault, OSError, trio.BrokenResourceError, trio.TooSlowError) as group:
            self._note(group)
        except* Exception as group:  # noqa: BLE001
            self._errors.note("connection_bug", "an unexpected error", group)
        finally:
            self._strangers.pop(scope, None)
            self._open -= 1

    def _note(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ssl.SSLError):
            self._errors.note("connection_tls", error)
        elif isinstance(error, trio.TooSlowError):
            self._errors.note("connection_timeout", "a frame was left half sent, or a reply unread")
        elif isinstance(error, Fault) and error.cause is not Cause.UNREACHABLE:
            self._errors.note(f"connection_{error.cause.value}", error)

    def _turn_away_oldest(self) -> None:
        if (oldest := next(iter(self._strangers), None)) is not None:
            del self._strangers[oldest]
            oldest.cancel()
