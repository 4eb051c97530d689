"""A loopback TCP proxy in front of a test's own server, to play a bad network."""

import contextlib
import socket
import threading
import time

import gpucache
from gpucache.transport.addresses import Address
from gpucache.transport.wire.records import LANE_MAGIC


class Link:
    """One proxied connection. A hook takes a chunk and returns the chunks to pass on."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.is_lane = None  # The connection's first bytes decide this.
        self.half_open = False

    def cut(self):
        _shut(self.client)
        _shut(self.server)

    def cut_client_off(self):
        """Closes only the client's side, so the server never learns that the connection is over."""
        self.half_open = True
        _shut(self.client)


def forward(link, chunk):
    return [chunk]


def swallow(link, chunk):
    return []


def drip(link, chunk):
    for index in range(len(chunk)):
        time.sleep(0.02)
        yield chunk[index : index + 1]


def lose(link, chunk):
    link.cut_client_off()
    return []


def on_lanes(hook):
    return lambda link, chunk: (hook if link.is_lane else forward)(link, chunk)


def after(size_bytes, hook):
    """Passes that many bytes, and gives the rest to `hook`."""
    lock = threading.Lock()

    def counting(link, chunk):
        nonlocal size_bytes
        with lock:
            passed = min(size_bytes, len(chunk))
            size_bytes -= passed
        yield chunk[:passed]
        if passed < len(chunk):
            yield from hook(link, chunk[passed:])

    return counting


def once(hook):
    hooks = [hook]
    return lambda link, chunk: (hooks.pop() if hooks else forward)(link, chunk)


def flip(link, chunk):
    return [bytes([chunk[0] ^ 1]) + chunk[1:]]


class Proxy:
    """Passes each chunk through the hook `to_server` or `to_client`, on a thread for each way."""

    def __init__(self, server):
        self.to_server = self.to_client = forward
        self.links = []
        self._target = Address.parse(server.address)
        self._credentials = server.credentials
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._pumps = []
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def connect(self, timeout=60, **options):
        return gpucache.connect(self.address, self._credentials, timeout=timeout, **options)

    def heal(self):
        """Removes the hooks, and cuts all connections, since any of them may have lost bytes."""
        self.to_server = self.to_client = forward
        for link in list(self.links):
            link.cut()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.heal()
        for pump in self._pumps:
            pump.join()
        for link in self.links:
            link.client.close()
            link.server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                link = Link(
                    client, socket.create_connection((self._target.host, self._target.port))
                )
                self.links.append(link)
                for way in ("to_server", "to_client"):
                    self._pumps.append(
                        threading.Thread(target=self._pump, args=[link, way], daemon=True)
                    )
                    self._pumps[-1].start()

    def _pump(self, link, way):
        source, target = link.client, link.server
        if way == "to_client":
            source, target = target, source
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(1 << 18):
                if link.is_lane is None:
                    link.is_lane = chunk.startswith(LANE_MAGIC)
                for piece in getattr(self, way)(link, chunk):
                    target.sendall(piece)
        if not link.half_open:
            link.cut()


def _shut(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
