"""The server's end of a control connection: TLS, frames, and requests in order. Trio thread."""

import contextlib
import os
import ssl
from collections.abc import Callable

import trio

from gpucache.errors import Fault
from gpucache.security.authority import peer_key_id
from gpucache.server.access.audit import Audit
from gpucache.server.connections.acceptor import OnAuthenticated
from gpucache.server.connections.fairness import TenantFairness
from gpucache.server.connections.request_memory import RequestMemory
from gpucache.server.requests.dispatch import Dispatcher, Peer
from gpucache.server.requests.pending import PendingReply
from gpucache.server.signal import Signal
from gpucache.store.types import UNMAP_WAIT_S
from gpucache.transport.addresses import Address
from gpucache.transport.control.tls import TlsSession
from gpucache.transport.wire import frames, messages

MAX_HELLO_BYTES = 4 << 10  # so that an unauthenticated peer cannot claim a large buffer
# A read is short unless the frame that it continues has its memory in the budget.
_RECEIVE_BYTES, _SHORT_RECEIVE_BYTES = 256 << 10, 24 << 10
# A handshake takes a few reads. After those, an unauthenticated peer is read only slowly, so that
# peers that send a byte at a time cannot keep the loop busy.
_HANDSHAKE_READS, _SLOW_READ_PAUSE_S = 8, 0.5


class ControlConnection:
    """One client's control connection, from the TLS handshake until it closes. Trio thread.

    Requests are handled in order, but a reply that must wait holds up no later one. However the
    connection ends, its pending replies are undone and the dispatcher is told. `end` closes it from
    outside.
    """

    def __init__(
        self,
        stream: trio.SocketStream,
        context: ssl.SSLContext,
        dispatcher: Dispatcher,
        fairness: TenantFairness,
        memory: RequestMemory,
        progress: Signal,
        audit: Audit,
        stall_s: float,
        end: Callable[[], None],
    ) -> None:
        self.peer = Peer("", end=end)
        self._stall_s = stall_s
        self._stream = stream
        self._fd = stream.socket.fileno()
        self._dispatcher = dispatcher
        self._fairness = fairness
        self._memory = memory
        self._tenant: str | None = None  # until it is authenticated
        self._frame_bytes = 0  # what the frame that is being read or handled has taken
        self._progress = progress
        self._audit = audit
        self._address = str(Address(*stream.socket.getpeername()[:2]))
        self._tls = TlsSession(context)
        self._frames = frames.FrameReader(messages.Request, MAX_HELLO_BYTES)
        self._unsent = bytearray()
        self._sending = trio.StrictFIFOLock()

    async def serve(self, on_authenticated: OnAuthenticated) -> None:
        """Returns or raises when the connection is over."""
        try:
            try:
                async with trio.open_nursery() as waits:
                    if await self._greet(on_authenticated):
                        await self._answer_requests(waits)
                    waits.cancel_scope.cancel()
            finally:
                self._give_back(self._frame_bytes)
                self._dispatcher.hang_up(self.peer)
        except* (ssl.SSLError, Fault):
            await self._let_client_read()
            raise
        await self._let_client_read()

    async def _greet(self, on_authenticated: OnAuthenticated) -> bool:
        if (frame := await self._next_frame()) is None:
            return False
        self.peer.identity = self._tls.peer_identity()
        self.peer.key = peer_key_id(self._tls.peer_certificate())
        reply = self._dispatcher.handle(self.peer, frame.message, trio.current_time())
        assert not isinstance(reply, PendingReply)
        self._audit.request(self.peer.identity, self._address, frame.message, reply)
        if isinstance(reply, messages.Welcome):
            try:
                on_authenticated(reply.tenant, is_client=True)
            except Fault as fault:
                await self._send(frame.request_id, messages.Refused(fault.cause, str(fault)))
                raise
        await self._send(frame.request_id, reply)
        return isinstance(reply, messages.Welcome)

    async def _answer_requests(self, waits: trio.Nursery) -> None:
        self._frames.max_body_bytes = frames.MAX_BODY_BYTES
        tenant = self._tenant = self.peer.holder.tenant if self.peer.holder else ""
        while frame := await self._next_frame():
            arrived_at = trio.current_time()
            await self._take_memory(frame.size_bytes)
            await self._fairness.wait(tenant)
            began_at = trio.current_time()
            reply = self._dispatcher.handle(self.peer, frame.message, began_at)
            self._fairness.charge(tenant, began_at, trio.current_time())
            if isinstance(reply, PendingReply):
                waits.start_soon(self._answer_later, frame, arrived_at, reply, self._frame_bytes)
            else:
                await self._reply(frame, arrived_at, reply)
                self._give_back(self._frame_bytes)
            self._frame_bytes = 0
            del frame, reply  # An idle connection would keep them.
            if self._frames.mid_frame:  # Otherwise the next read yields to other connections.
                await trio.lowlevel.checkpoint()

    async def _next_frame(self) -> frames.Frame | None:
        try:
            stalled_at, reads, is_unauthenticated = None, 0, self.peer.holder is None
            while (frame := self._frames.next_frame()) is None:
                if self._tls.closed_by_peer:
                    return None
                if is_unauthenticated and (reads := reads + 1) > _HANDSHAKE_READS:
                    await trio.sleep(_SLOW_READ_PAUSE_S)
                most_bytes = _SHORT_RECEIVE_BYTES
                if (lacking_bytes := self._frames.lacking_bytes) > most_bytes:
                    await self._take_memory(self._frames.frame_bytes)
                    most_bytes = min(lacking_bytes, _RECEIVE_BYTES)
                if self._frames.mid_frame:
                    stalled_at = stalled_at or trio.current_time() + self._stall_s
                with trio.fail_at(stalled_at) if stalled_at else contextlib.nullcontext():
                    data = await self._receive(most_bytes)
                if not data:
                    return None
                self._frames.feed(self._tls.receive(data))
                await self._flush()
        except ssl.SSLError:
            await self._flush()  # The alert tells the client what is wrong with its certificate.
            raise
        except Fault as fault:
            await self._send(0, messages.Refused(fault.cause, str(fault)))
            raise
        return frame

    async def _take_memory(self, frame_bytes: int) -> None:
        if self._tenant is not None and not self._frame_bytes:
            self._frame_bytes = await self._memory.take(self._tenant, frame_bytes)

    def _give_back(self, size_bytes: int) -> None:
        if self._tenant is not None:
            self._memory.give_back(self._tenant, size_bytes)

    async def _receive(self, most_bytes: int) -> bytes:
        """Unlike the stream's `receive_some`, this never tries a read before data has arrived."""
        while True:
            await trio.lowlevel.wait_readable(self._fd)
            try:
                return os.read(self._fd, most_bytes)
            except BlockingIOError:
                pass

    async def _answer_later(
        self, frame: frames.Frame, arrived_at: float, pending: PendingReply, size_bytes: int
    ) -> None:
        try:
            while True:
                notified = self._progress.next
                reply = self._dispatcher.resume(pending, trio.current_time())
                if not isinstance(reply, PendingReply):
                    break
                with trio.move_on_at(min(pending.until, trio.current_time() + UNMAP_WAIT_S / 4)):
                    await notified.wait()
        except trio.Cancelled:  # The connection has ended.
            self._dispatcher.give_up(pending)
            raise
        else:
            await self._reply(frame, arrived_at, reply)
        finally:
            self._give_back(size_bytes)

    async def _reply(self, frame: frames.Frame, arrived_at: float, reply: messages.Reply) -> None:
        self._audit.request(self.peer.identity, self._address, frame.message, reply)
        self._dispatcher.latencies.observe(frame.message, trio.current_time() - arrived_at)
        await self._send(frame.request_id, reply)

    async def _send(self, request_id: int, reply: messages.Reply) -> None:
        self._tls.send(frames.pack(request_id, reply))
        await self._flush()

    async def _flush(self) -> None:
        # Almost every reply fits the socket at once, and need not wait for a turn of the loop.
        if not self._tls.has_output or self._send_what_fits():
            return
        with trio.fail_after(self._stall_s):
            async with self._sending:
                while not self._send_what_fits():
                    await self._stream.socket.wait_writable()

    def _send_what_fits(self) -> bool:
        self._unsent += self._tls.for_socket()
        with contextlib.suppress(BlockingIOError):
            del self._unsent[: os.write(self._fd, self._unsent)]
        return not self._unsent

    async def _let_client_read(self) -> None:
        """Closing with unread input would reset the connection, and lose the last reply."""
        with trio.move_on_after(1), contextlib.suppress(trio.BrokenResourceError):
            await self._stream.send_eof()
            while await self._stream.receive_some(_RECEIVE_BYTES):
                pass
