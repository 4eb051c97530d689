"""The HTTP routes of `--metrics`: one request a connection, and no authentication.

The trio thread answers, so a server whose loop hangs fails its health check.
"""

import socket
from collections.abc import Callable
from http import HTTPStatus

import h11
import trio

MAX_REQUEST_BYTES = 16 << 10
_METRICS_FRESH_S = 0.25  # so that no flood of scrapes can take the loop from clients
_LEFT_OUT = b"ready to join; its fleet's snapshot does not name it, so it owns no key\n"
_PLAIN = "text/plain; version=0.0.4; charset=utf-8"


class HttpEndpoints:
    """Answers HTTP requests, and keeps the last metrics for a moment. Trio thread.

    A request that is not valid HTTP gets an error status, and affects no other connection.
    """

    def __init__(
        self,
        metrics: Callable[[], bytes],
        why_not_ready: Callable[[], str | None],
        is_left_out: Callable[[], bool] = lambda: False,
    ) -> None:
        self._metrics = metrics
        self._why_not_ready = why_not_ready
        self._is_left_out = is_left_out
        self._scraped = (b"", -_METRICS_FRESH_S)

    async def serve(self, sock: socket.socket) -> None:
        """Answers one request. The caller bounds its time."""
        http = h11.Connection(h11.SERVER, MAX_REQUEST_BYTES)
        async with trio.SocketStream(trio.socket.socket(fileno=sock.detach())) as stream:
            try:
                while (request := http.next_event()) is h11.NEED_DATA:
                    http.receive_data(await stream.receive_some(MAX_REQUEST_BYTES))
            except h11.RemoteProtocolError as error:
                status, body = HTTPStatus(error.error_status_hint), b"not an HTTP request\n"
                is_head = False
            else:
                if not isinstance(request, h11.Request):
                    return
                (status, body), is_head = self._answer(request), request.method == b"HEAD"
            headers = [("Content-Type", _PLAIN), ("Content-Length", str(len(body)))]
            headers += [("Connection", "close"), ("Allow", "GET, HEAD")]
            head = h11.Response(status_code=status, reason=status.phrase, headers=headers)
            await stream.send_all(http.send(head) + (b"" if is_head else body))

    def _answer(self, request: h11.Request) -> tuple[HTTPStatus, bytes]:
        if request.method not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b"use GET\n"
        match request.target.partition(b"?")[0]:
            case b"/metrics":
                if trio.current_time() >= self._scraped[1] + _METRICS_FRESH_S:
                    self._scraped = (self._metrics(), trio.current_time())
                return HTTPStatus.OK, self._scraped[0]
            case b"/healthz":
                return HTTPStatus.OK, b"alive\n"
            case b"/readyz":
                if why := self._why_not_ready():
                    return HTTPStatus.SERVICE_UNAVAILABLE, f"{why}\n".encode()
                # A shard that is left out stays ready, since whatever admits it may wait for that.
                return HTTPStatus.OK, _LEFT_OUT if self._is_left_out() else b"ready\n"
        return HTTPStatus.NOT_FOUND, b"the routes are /metrics, /healthz and /readyz\n"
