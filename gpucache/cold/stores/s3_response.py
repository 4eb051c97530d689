"""An HTTP response that fills a large buffer in one call to its socket. One thread at a time.

The standard one returns to Python, and so takes the GIL, for every burst of packets.
"""

import http.client
import io
import socket
from typing import Any

_BUFFER_BYTES = 8 << 10


class Response(http.client.HTTPResponse):
    """Not for TLS, whose sockets take no flags."""

    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        self.fp = io.BufferedReader(_Filling(sock, self.fp.detach()), _BUFFER_BYTES)


class _Filling(io.RawIOBase):
    def __init__(self, sock: socket.socket, file: io.RawIOBase) -> None:
        self._socket = sock
        self._file = file  # while it is open, so is the socket

    def readinto(self, buffer: Any) -> int:
        # Into its own buffer a reader asks for more than may come; past it, only for what is due.
        is_due = len(buffer) > _BUFFER_BYTES
        return self._socket.recv_into(buffer, 0, socket.MSG_WAITALL if is_due else 0)

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        super().close()
        self._file.close()
