"""Who gets a connection, and the rule that a connection's trouble stays its own. Trio thread."""

import math
import resource
import socket
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable

import trio

from gpucache.errors import Cause, Fault
from gpucache.server.error_log import ErrorLog

AUTHENTICATE_S = 10.0
MAX_STRANGERS = 512
MAX_CONNECTIONS = 16384

Known = Callable[[str], None]
"""To be called once, with the tenant, when it is known. Raises a Fault if there is no place."""
Handler = Callable[[socket.socket, Known], Awaitable[None]]


class Door:
    """Accepts connections. Strangers have little time, and the oldest makes way for the newest."""

    def __init__(self, errors: ErrorLog, tenant_count: int) -> None:
        self._errors = errors
        self._strangers: dict[trio.CancelScope, None] = {}
        self._open: Counter[str] = Counter()
        # Segments and pidfds need FDs too, and one tenant must leave places for the others.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most_strangers = min(MAX_STRANGERS, files // 4)
        self._most = min(MAX_CONNECTIONS, files // 2)
        self._share = self._most if tenant_count == 1 else self._most // 2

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
        admitted: list[str] = []

        def known(tenant: str) -> None:
            if self._open[tenant] >= self._share or self._open.total() >= self._most:
                limits = f"{self._most} connections, and {self._share} of one tenant"
                raise Fault(Cause.BUSY, f"the server takes at most {limits}")
            self._open[tenant] += 1
            admitted.append(tenant)
            scope.deadline = math.inf
            self._strangers.pop(scope, None)

        if len(self._strangers) >= self._most_strangers:
            self._turn_away_oldest()
        self._strangers[scope] = None
        try:
            with sock, scope:
                sock.setblocking(False)
                await handler(sock, known)
        except* (Fault, OSError, trio.BrokenResourceError, trio.TooSlowError) as group:
            self._note(group)
        except* Exception as group:  # noqa: BLE001
            self._errors.note("connection_bug", "an unexpected error", group)
        finally:
            self._strangers.pop(scope, None)
            self._open.subtract(admitted)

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
