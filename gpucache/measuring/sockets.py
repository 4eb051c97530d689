"""The floor for lanes: plain blocking sockets to another process, with a thread at each end.

That process runs this module as its program.
"""

import contextlib
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gpucache.measuring.rows import gb_per_s
from gpucache.measuring.workload import TIMEOUT_S, Bytes
from gpucache.transport.parts import lanes_per_shard

_CALL_BYTES = 2 << 20
_GET, _PUT = b"g", b"p"


class PlainSockets(contextlib.ExitStack):
    """Moves `memory` over as many sockets as a client has lanes. With `pem`, they use TLS.

    One thread calls `get` and `put`, which return a rate in GB/s. If the other process dies, they
    raise `OSError` and the sockets are of no more use. Closing it kills that process.
    """

    def __init__(self, memory: Bytes, pem: Path | None = None) -> None:
        super().__init__()
        self._size_bytes = memory.size
        self._shares = [each.data for each in np.array_split(memory, lanes_per_shard())]
        self._threads = self.enter_context(ThreadPoolExecutor(len(self._shares)))
        self._sockets = []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(TIMEOUT_S)
            terms = (listener.getsockname()[1], bool(pem), *map(len, self._shares))
            command = [sys.executable, "-m", __name__, *(str(int(each)) for each in terms)]
            self.callback(self.enter_context(subprocess.Popen(command)).kill)
            for _ in self._shares:
                sock = listener.accept()[0]
                if pem:
                    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                    context.load_cert_chain(pem)
                    sock = context.wrap_socket(sock, server_side=True)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(self.enter_context(sock))

    def get(self) -> float:
        def get_share(sock: socket.socket, share: memoryview) -> None:
            sock.sendall(_GET)
            _receive(sock, share)

        shares = self._sockets, self._shares
        return gb_per_s(self._size_bytes, lambda: list(self._threads.map(get_share, *shares)))

    def put(self) -> float:
        def put_share(sock: socket.socket, share: memoryview) -> None:
            sock.sendall(_PUT)
            _send(sock, share)
            sock.recv(1)

        shares = self._sockets, self._shares
        return gb_per_s(self._size_bytes, lambda: list(self._threads.map(put_share, *shares)))


def _send(sock: socket.socket, data: memoryview) -> None:
    for start in range(0, len(data), _CALL_BYTES):
        sock.sendall(data[start : start + _CALL_BYTES])


def _receive(sock: socket.socket, target: memoryview) -> None:
    flags = 0 if isinstance(sock, ssl.SSLSocket) else socket.MSG_WAITALL
    while target:
        if not (count := sock.recv_into(target, min(len(target), _CALL_BYTES), flags)):
            raise ConnectionError("the other process hung up")
        target = target[count:]


def _far_end(port: int, with_tls: int, *sizes: int) -> None:
    def serve(sock: socket.socket, size_bytes: int) -> None:
        share = np.ones(size_bytes, np.uint8).data
        while command := sock.recv(1):
            if command == _GET:
                _send(sock, share)
            else:
                _receive(sock, share)
                sock.sendall(command)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The peer is not verified, because the sockets are on loopback and carry only filler.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with ThreadPoolExecutor(len(sizes)) as threads:
        for size_bytes in sizes:
            sock = socket.create_connection(("127.0.0.1", port))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threads.submit(serve, context.wrap_socket(sock) if with_tls else sock, size_bytes)


if __name__ == "__main__":
    _far_end(*map(int, sys.argv[1:]))
