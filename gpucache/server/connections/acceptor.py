"""Accepts connections, limits their number, and keeps their errors apart. Trio thread."""

import math
import resource
import socket
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from gpucache.errors import Cause, Fault
from gpucache.security.hot_security import HotSecurity
from gpucache.server.access.audit import Audit
from gpucache.server.error_counts import ErrorCounts
from gpucache.transport.addresses import Address

MAX_UNAUTHENTICATED = 2048
MAX_CONNECTIONS = 16384


class OnAuthenticated(Protocol):
    def __call__(self, tenant: str, *, is_client: bool = False) -> None:
        """Call it once, when the tenant is known. It raises a Fault if a limit is reached.

        `is_client` is for a control connection. A client's lanes and unix socket are not clients.
        """


Handler = Callable[[socket.socket, OnAuthenticated], Awaitable[None]]


class Acceptor:
    """Runs a task for each connection, and counts them by tenant. Only the trio thread calls it.

    An unauthenticated connection is closed after `authenticate_s`, or earlier to make room for a
    newer one. An error in a handler, even a bug, is counted and closes only that connection.
    """

    def __init__(
        self,
        errors: ErrorCounts,
        authenticate_s: float,
        security: HotSecurity | None = None,
        audit: Audit | None = None,
    ) -> None:
        self._errors = errors
        self._authenticate_s = authenticate_s
        self._security = security or HotSecurity((), {})
        self._audit = audit
        self._unauthenticated: dict[str, dict[trio.CancelScope, None]] = {}  # by host, oldest first
        self._unauthenticated_count = 0
        self._open: Counter[str] = Counter()
        self._clients: Counter[str] = Counter()
        # Segments and pidfds need FDs too.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most_unauthenticated = min(MAX_UNAUTHENTICATED, files // 4)
        self._most = min(MAX_CONNECTIONS, files // 2)

    async def accept(self, listener: socket.socket, handler: Handler) -> None:
        listener.setblocking(False)
        async with trio.open_nursery() as nursery:
            while True:
                await trio.lowlevel.wait_readable(listener)
                try:
                    # Accepting one at a time would leave a client queued behind a flood.
                    for _ in range(1 + self._most_unauthenticated // 16):
                        sock, where = listener.accept()
                        peer = Address(*where[:2]) if isinstance(where, tuple) else None
                        nursery.start_soon(self._serve, sock, peer, handler)
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError as error:  # The process is out of FDs or memory for now.
                    self._errors.note("accept", error)
                    self._evict_unauthenticated()
                    await trio.sleep(0.05)

    async def _serve(self, sock: socket.socket, peer: Address | None, handler: Handler) -> None:
        scope, host = trio.move_on_after(self._authenticate_s), peer.host if peer else ""
        admitted: list[tuple[Counter[str], str]] = []

        def on_authenticated(tenant: str, *, is_client: bool = False) -> None:
            self._check_limits(tenant, is_client)
            for counts in (self._open, self._clients) if is_client else (self._open,):
                counts[tenant] += 1
                admitted.append((counts, tenant))
            scope.deadline = math.inf
            self._forget(host, scope)

        if self._unauthenticated_count >= self._most_unauthenticated:
            self._evict_unauthenticated()
        self._unauthenticated.setdefault(host, {})[scope] = None
        self._unauthenticated_count += 1
        try:
            with sock, scope:
                sock.setblocking(False)
                await handler(sock, on_authenticated)
        except* (Fault, OSError, trio.BrokenResourceError, trio.TooSlowError) as group:
            self._note(group, peer)
        except* Exception as group:  # noqa: BLE001
            self._errors.note("connection_bug", "an unexpected error", group)
        finally:
            self._forget(host, scope)
            for counts, tenant in admitted:
                counts[tenant] -= 1

    def _check_limits(self, tenant: str, is_client: bool) -> None:
        # One tenant must leave places for the others.
        share = self._most if self._security.tenant_count == 1 else self._most // 2
        if self._open[tenant] >= share or self._open.total() >= self._most:
            limits = f"{self._most} connections, and {share} of one tenant"
            raise Fault(Cause.BUSY, f"the server takes at most {limits}")
        most = self._security.most_connections(tenant)
        if is_client and most is not None and self._clients[tenant] >= most:
            raise Fault(
                Cause.BUSY,
                f"the tenant {tenant!r} has its {most} connections; close one, or raise the limit",
            )

    def _note(self, error: BaseException, peer: Address | None) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        is_denial = isinstance(error, Fault) and error.cause is Cause.DENIED
        if self._audit and (is_denial or isinstance(error, ssl.SSLError)):
            where = str(peer or "unix")
            self._audit.record("turned_away", peer and peer.host, address=where, why=str(error))
        if isinstance(error, ssl.SSLError):
            self._errors.note("connection_tls", error)
        elif isinstance(error, trio.TooSlowError):
            self._errors.note("connection_timeout", "a frame was left half sent, or a reply unread")
        elif isinstance(error, Fault) and error.cause is not Cause.UNREACHABLE:
            self._errors.note(f"connection_{error.cause.value}", error)

    def _evict_unauthenticated(self) -> None:
        """Closes the oldest from the host that has most, so that a flood displaces only itself."""
        if self._unauthenticated:
            host = max(self._unauthenticated, key=lambda each: len(self._unauthenticated[each]))
            oldest = next(iter(self._unauthenticated[host]))
            self._forget(host, oldest)
            oldest.cancel()

    def _forget(self, host: str, scope: trio.CancelScope) -> None:
        if scope in (own := self._unauthenticated.get(host, {})):
            del own[scope]
            self._unauthenticated_count -= 1
            if not own:
                del self._unauthenticated[host]
