"""The TCP link between an engine and its server, and its real rate. A child's main thread."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from . import shaper

_HOST = "127.0.0.1"
_PROBE_STREAMS = 8
_PROBE_CALL_BYTES = 2 << 20


@dataclass(frozen=True, slots=True)
class Rates:
    """What plain sockets get out of a link. Saves go up, and loads come down."""

    up_bytes_per_s: float
    down_bytes_per_s: float


@dataclass(frozen=True, slots=True)
class Carried:
    up_bytes: int
    down_bytes: int


class Link:
    """Loopback to a server: direct, or with `bytes_per_s` through a shaper in its own process.

    Clients connect to `address`. The shaper ends with `close`.
    """

    def __init__(self, server_port: int, bytes_per_s: float | None) -> None:
        self.rates: Rates | None = None
        self._listener = socket.create_server((_HOST, 0))
        self._shaper: subprocess.Popen[str] | None = None
        self._totals = Carried(0, 0)
        ports = [server_port, self._listener.getsockname()[1]]
        if bytes_per_s:
            ports = self._start_shaper(ports, bytes_per_s)
        self.address, self._probe_port = f"{_HOST}:{ports[0]}", ports[1]

    def measure(self, size_bytes: int = 1 << 30) -> Rates:
        """Sends this much each way over the idle link, and sets `rates`."""
        with contextlib.ExitStack() as ends:
            probe, streams = (_HOST, self._probe_port), range(_PROBE_STREAMS)
            near = [ends.enter_context(socket.create_connection(probe)) for _ in streams]
            far = [ends.enter_context(self._listener.accept()[0]) for _ in streams]
            self.rates = Rates(_rate(near, far, size_bytes), _rate(far, near, size_bytes))
        self.take_carried()
        return self.rates

    def take_carried(self) -> Carried | None:
        """The bytes that crossed since the last call. Only a shaper counts them."""
        if self._shaper is None:
            return None
        assert self._shaper.stdin and self._shaper.stdout
        print(file=self._shaper.stdin, flush=True)
        last, now = self._totals, Carried(*map(int, self._shaper.stdout.readline().split()))
        self._totals = now
        return Carried(now.up_bytes - last.up_bytes, now.down_bytes - last.down_bytes)

    def close(self) -> None:
        self._listener.close()
        if self._shaper:
            self._shaper.kill()
            self._shaper.communicate()

    def _start_shaper(self, ports: Sequence[int], bytes_per_s: float) -> list[int]:
        """Returns the shaper's port for each of these."""
        with contextlib.ExitStack() as stack:
            listeners = {
                port: stack.enter_context(socket.create_server((_HOST, 0))) for port in ports
            }
            routes = [f"{each.fileno()}:{port}" for port, each in listeners.items()]
            self._shaper = subprocess.Popen(
                [sys.executable, "-I", shaper.__file__, str(bytes_per_s), *routes],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                pass_fds=[each.fileno() for each in listeners.values()],
            )
            return [each.getsockname()[1] for each in listeners.values()]


def _rate(senders: list[socket.socket], receivers: list[socket.socket], size_bytes: int) -> float:
    calls = max(1, size_bytes // len(senders) // _PROBE_CALL_BYTES)

    def send(end: socket.socket) -> None:
        piece = bytes(_PROBE_CALL_BYTES)
        for _ in range(calls):
            end.sendall(piece)

    def receive(end: socket.socket) -> int:
        piece = bytearray(_PROBE_CALL_BYTES)
        return sum(end.recv_into(piece, 0, socket.MSG_WAITALL) for _ in range(calls))

    with ThreadPoolExecutor(len(senders) + len(receivers)) as threads:
        started = time.perf_counter()
        sent, received = threads.map(send, senders), threads.map(receive, receivers)
        rate = sum(received) / (time.perf_counter() - started)
        list(sent)  # This raises what a sender raised.
    return rate
