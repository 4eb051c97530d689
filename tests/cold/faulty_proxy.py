"""An HTTP proxy in front of the S3 server, which spoils the requests that a test picks."""

import contextlib
import http.client
import http.server
import select
import socket
import threading
import urllib.parse

_STATUSES = {"403": 403, "404": 404, "503": 503}
_EXPIRED = b"<Error><Code>ExpiredToken</Code></Error>"


class FaultyProxy(contextlib.ExitStack):
    """A request is known by its method and folder; a listing is ("LIST", "").

    A client may use it as its endpoint or as its proxy. With the context `tls`, it speaks TLS.
    """

    def __init__(self, upstream_port, tls=None):
        super().__init__()
        self.seen = []
        self.peers = set()
        self.logins = set()  # the Proxy-Authorization of each request that used it as a proxy
        self.faults = {}
        self.healed = threading.Event()
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler, False)
        server.request_queue_size = 128
        server.server_bind()
        server.server_activate()
        if tls:
            server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        server.proxy, server.upstream_port = self, upstream_port
        server.handle_error = lambda *_: None  # A client that gives up closes its socket.
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        self.callback(server.server_close)
        self.callback(server.shutdown)
        self.callback(self.heal)

    def spoil(self, method, folder, fault):
        self.faults[method, folder] = fault

    def heal(self):
        """Stalled requests go on."""
        self.faults = {}
        healed, self.healed = self.healed, threading.Event()
        healed.set()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, url = self.server.proxy, urllib.parse.urlsplit(self.path)
        kind = ("LIST", "") if url.query else (self.command, url.path.split("/")[-2])
        healed, fault = proxy.healed, proxy.faults.get(kind)
        if fault == "early 403":
            self.close_connection = True
            self._answer(403, {"Content-Length": 0, "Connection": "close"}, b"")
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.seen.append(kind)
        proxy.peers.add(self.client_address)
        if url.netloc:
            proxy.logins.add(self.headers["Proxy-Authorization"])
        if fault == "stall":
            healed.wait()
        if fault in _STATUSES:
            self._answer(_STATUSES[fault], {"Content-Length": 0}, b"")
        elif fault == "expired token":
            self._answer(
                400, {"Content-Length": len(_EXPIRED)}, _EXPIRED * (self.command != "HEAD")
            )
        elif fault == "lie":
            self._answer(204, {}, b"")
        elif fault == "header drip":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nPadding: ")
            self._drip(b"x" * 60_000, healed)
        elif fault == "refusal":
            self.close_connection = True
        else:
            self._spoilt(fault, healed, *self._forwarded(body))

    do_GET = do_HEAD = do_PUT = do_DELETE = relay

    def do_CONNECT(self):
        self.server.proxy.logins.add(self.headers["Proxy-Authorization"])
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as upstream:
            self._answer(200, {}, b"")
            other = {self.connection: upstream, upstream: self.connection}
            while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)

    def log_message(self, *_):
        pass

    def _forwarded(self, body):
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, body or None, headers)
            answer = upstream.getresponse()
            return answer.status, dict(answer.getheaders()), answer.read()

    def _spoilt(self, fault, healed, status, headers, body):
        if fault == "lost answer":
            self.close_connection = True
            return
        if fault in ("truncation", "flipped bit") and self.command == "HEAD":
            size = int(headers["Content-Length"])
            headers["Content-Length"] = size // 2 if fault == "truncation" else size ^ 4
        elif fault == "truncation":
            body, self.close_connection = body[: len(body) // 2], True
        elif fault == "flipped bit":
            body = body[:-20] + bytes([body[-20] ^ 4]) + body[-19:]
        elif fault == "drip":
            self._answer(status, headers, b"")
            self._drip(body, healed)
            return
        self._answer(status, headers, body)

    def _drip(self, data, healed):
        while data and not healed.wait(0.02):
            self.wfile.write(data[:1])
            data = data[1:]
        self.close_connection = True

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
