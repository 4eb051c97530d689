"""The socket calls of a lane, in client and server alike.

They block, so the server makes those that move a payload on worker threads.
"""

import fcntl
import math
import socket
import struct
import termios
from collections.abc import Callable

from gpucache.base.threads import SYSTEM
from gpucache.errors import Cause, Fault
from gpucache.transport.tcp.payload import Receiver, Sender
from gpucache.transport.tcp.steps import Scratch
from gpucache.transport.wire.records import TAG_BYTES, ByteViews, Seal

_TIMEOUT_SLACK_S = 0.01  # A socket's timeout may be this much too long, which saves setting it.
_NO_SIGNAL, _WAIT_ALL = int(socket.MSG_NOSIGNAL), int(socket.MSG_WAITALL)
_INT = struct.Struct("i")


class Lane:
    """One end of a lane: a socket, and a seal for each direction. One thread at a time may use it.

    A method that takes `left_s` goes on until it is done or `left_s` raises. That function returns
    how long the next socket call may take, and is asked again at least every `poll_s`. After a
    Fault the stream may have stopped inside a record, so the owner must close the socket.
    """

    def __init__(
        self, sock: socket.socket, send_key: bytes, receive_key: bytes, poll_s: float = math.inf
    ) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.outgoing = Seal(send_key)
        self.incoming = Seal(receive_key)
        self.pumped_bytes = 0  # in both directions, including those that are `queued_bytes`
        self.moved_at = 0.0  # when a call that waited last saw a byte come or go
        self._poll_s = poll_s
        self._timeout_s = 0.0
        self._queued_bytes = 0

    def queued_bytes(self) -> int:
        """How many of the bytes that were sent the other end has yet to acknowledge."""
        try:
            return int(_INT.unpack(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(_INT.size)))[0])
        except OSError:  # Some sandboxed kernels do not say.
            return 0

    def send_small(self, plain: bytes, left_s: Callable[[], float]) -> None:
        self._pump([memoryview(self.outgoing.close_small(plain))], left_s, sending=True)

    def receive_small(self, size_bytes: int, left_s: Callable[[], float]) -> bytes:
        record = bytearray(size_bytes + TAG_BYTES)
        self._pump([memoryview(record)], left_s, sending=False)
        return self.incoming.open_small(bytes(record))

    def carry(
        self, payload: Sender | Receiver, scratch: Scratch, left_s: Callable[[], float]
    ) -> None:
        sending = isinstance(payload, Sender)

        def pump(buffers: ByteViews) -> bool:
            self._pump(buffers, left_s, sending=sending)
            return True

        payload.advance(scratch, pump)

    def pump_once(self, buffers: ByteViews, timeout_s: float, *, sending: bool) -> int:
        """Move the bytes that can cross in this time, take them off the list, and count them."""
        try:
            if not 0 <= self._timeout_s - timeout_s < _TIMEOUT_SLACK_S:
                self._set_timeout(timeout_s)
            if sending:
                moved = self.socket.sendmsg(buffers, (), _NO_SIGNAL)
            else:
                moved = self.socket.recvmsg_into(buffers, 0, _WAIT_ALL)[0]
        except BlockingIOError:
            return 0
        except OSError as error:
            raise Fault(Cause.UNREACHABLE, f"a lane broke: {error.strerror}") from None
        if not (done := moved):
            raise Fault(Cause.UNREACHABLE, "a lane was closed by its other end")
        self.pumped_bytes += moved
        while buffers and done >= len(buffers[0]):
            done -= len(buffers.pop(0))
        if done:
            buffers[0] = buffers[0][done:]
        return moved

    def _pump(self, buffers: ByteViews, left_s: Callable[[], float], *, sending: bool) -> None:
        while buffers:
            moved = self.pump_once(buffers, min(left_s(), self._poll_s), sending=sending)
            if not moved:  # A slow link may still be emptying the socket.
                before, self._queued_bytes = self._queued_bytes, self.queued_bytes()
                moved = before != self._queued_bytes
            if moved:
                self.moved_at = SYSTEM.now()

    def _set_timeout(self, timeout_s: float) -> None:
        # These are the kernel's timeouts, since Python's would wake this thread for every packet.
        limit = struct.pack("ll", *divmod(int(timeout_s * 1e6) + 1, 1_000_000))
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, limit)
        self._timeout_s = timeout_s
