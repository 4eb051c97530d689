"""A program that relays loopback connections at a fixed rate, with two threads for each.

    shaper.py BYTES_PER_S LISTENER_FD:TARGET_PORT ...

As on a full-duplex link, all connections share the rate in each direction. It answers every line of
its input with the bytes carried so far, up and down, and ends when its input does.
"""

import contextlib
import socket
import sys
import threading
import time

_PIECE_BYTES = 256 << 10  # a short message waits behind one piece of each busy connection
_CATCH_UP_S = 0.002  # without this, every late wake-up would lower the rate


class Pace:
    """One direction of the link. Any thread may call it."""

    def __init__(self, bytes_per_s: float) -> None:
        self.carried_bytes = 0
        self._bytes_per_s = bytes_per_s
        self._free_at = 0.0
        self._lock = threading.Lock()

    def book(self, size_bytes: int, now: float) -> float:
        """Queues a piece behind all earlier ones, and returns the time at which it has crossed."""
        with self._lock:
            self.carried_bytes += size_bytes
            self._free_at = max(self._free_at, now - _CATCH_UP_S) + size_bytes / self._bytes_per_s
            return self._free_at


def main(bytes_per_s: str, *routes: str) -> None:
    up, down = Pace(float(bytes_per_s)), Pace(float(bytes_per_s))
    for route in routes:
        descriptor, port = map(int, route.split(":"))
        arguments = (socket.socket(fileno=descriptor), port, up, down)
        threading.Thread(target=_accept, args=arguments, daemon=True).start()
    for _ in sys.stdin:
        print(up.carried_bytes, down.carried_bytes, flush=True)


def _accept(listener: socket.socket, port: int, up: Pace, down: Pace) -> None:
    while True:
        arguments = (listener.accept()[0], port, up, down)
        threading.Thread(target=_relay, args=arguments, daemon=True).start()


def _relay(near: socket.socket, port: int, up: Pace, down: Pace) -> None:
    with near, socket.create_connection(("127.0.0.1", port)) as far:
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=_carry, args=(far, near, down), daemon=True)
        back.start()
        _carry(near, far, up)
        back.join()


def _carry(source: socket.socket, sink: socket.socket, pace: Pace) -> None:
    piece = memoryview(bytearray(_PIECE_BYTES))
    try:
        while size_bytes := source.recv_into(piece):
            now = time.monotonic()
            if (wait_s := pace.book(size_bytes, now) - now) > 0:
                time.sleep(wait_s)
            sink.sendall(piece[:size_bytes])
        sink.shutdown(socket.SHUT_WR)
    except OSError:  # One end broke off. The other end, and the other thread, must hear of it.
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    main(*sys.argv[1:])
