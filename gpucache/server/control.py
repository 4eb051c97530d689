"""The server's end of a control connection: TLS, frames, and requests in order. Trio thread."""

import contextlib
import math
import ssl
from collections.abc import Callable

import trio

from gpucache.errors import Fault
from gpucache.server.bell import Bell
from gpucache.server.dispatch import Dispatcher, Peer, Waiting
from gpucache.store.tier import UNMAP_PATIENCE_S
from gpucache.transport import frames, messages
from gpucache.transport.tls import TlsSession

STALL_S = 10.0  # the longest that a half-sent frame, or an unread reply, may hold a connection
_RECEIVE_BYTES = 256 << 10


class ControlConnection:
    def __init__(
        self,
        stream: trio.SocketStream,
        context: ssl.SSLContext,
        dispatcher: Dispatcher,
        segments: Bell,
    ) -> None:
        self.peer = Peer("")
        self._stream = stream
        self._dispatcher = dispatcher
        self._segments = segments
        self._tls = TlsSession(context)
        self._frames = frames.FrameReader(messages.Request)
        self._sending = trio.StrictFIFOLock()

    async def serve(self, on_welcome: Callable[[], None]) -> None:
        """Returns or raises when the connection is over."""
        try:
            async with trio.open_nursery() as waits:
                while frame := await self._next_frame():
                    greeted = self.peer.holder is not None
                    self.peer.identity = self.peer.identity or self._tls.peer_identity()
                    reply = self._dispatcher.handle(self.peer, frame.message, trio.current_time())
                    if isinstance(reply, Waiting):
                        waits.start_soon(self._wait_for_room, frame.request_id, reply)
                        continue
                    await self._send(frame.request_id, reply)
                    if self.peer.holder is None:
                        break
                    if not greeted:
                        on_welcome()
                waits.cancel_scope.cancel()
        finally:
            self._dispatcher.hang_up(self.peer)

    async def _next_frame(self) -> frames.Frame | None:
        try:
            stalled_at = None
            while (frame := self._frames.next_frame()) is None:
                if self._frames.mid_frame:
                    stalled_at = stalled_at or trio.current_time() + STALL_S
                with trio.fail_at(stalled_at or math.inf):
                    data = await self._stream.receive_some(_RECEIVE_BYTES)
                if not data:
                    return None
                self._frames.feed(self._tls.receive(data))
                await self._flush()
        except ssl.SSLError:
            await self._flush()  # the alert tells the client what is wrong with its certificate
            await self._let_client_read()
            raise
        except Fault as fault:
            await self._send(0, messages.Refused(fault.cause, str(fault)))
            await self._let_client_read()
            raise
        return frame

    async def _wait_for_room(self, request_id: int, waiting: Waiting) -> None:
        try:
            while True:
                ring = self._segments.next_ring
                reply = self._dispatcher.resume(waiting, trio.current_time())
                if not isinstance(reply, Waiting):
                    break
                with trio.move_on_at(
                    min(waiting.until, trio.current_time() + UNMAP_PATIENCE_S / 4)
                ):
                    await ring.wait()
        except trio.Cancelled:  # the client never learnt its places, so it cannot be touching them
            self._dispatcher.store.release(waiting.lease.holder, waiting.lease.number)
            raise
        await self._send(request_id, reply)

    async def _send(self, request_id: int, reply: messages.Reply) -> None:
        self._tls.send(frames.pack(request_id, reply))
        await self._flush()

    async def _flush(self) -> None:
        if not self._tls.has_output:
            return
        with trio.fail_after(STALL_S):
            async with self._sending:
                if data := self._tls.for_socket():
                    await self._stream.send_all(data)

    async def _let_client_read(self) -> None:
        """Closing with unread input would reset the connection, and lose our last words."""
        with (
            trio.move_on_after(1),
            contextlib.suppress(trio.BrokenResourceError, trio.BusyResourceError),
        ):
            await self._stream.send_eof()
            while await self._stream.receive_some(_RECEIVE_BYTES):
                pass
