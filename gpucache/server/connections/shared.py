"""The server's end of the shared path, which lets a client map segments. Trio thread."""

import contextlib
import os
import socket
import struct
from collections.abc import Mapping
from typing import Any

import trio

from gpucache.errors import Cause, Fault
from gpucache.memory.mappings import GpuMapping
from gpucache.security.acl import Permission
from gpucache.server.access.sessions import Sessions
from gpucache.server.connections.acceptor import OnAuthenticated
from gpucache.server.error_counts import ErrorCounts
from gpucache.server.requests.dispatch import Dispatcher
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.server.signal import Signal
from gpucache.store.types import HOST, Holder, Segment, SegmentId
from gpucache.transport.shared import packets
from gpucache.transport.wire import messages as m

_PEER = struct.Struct("iII")  # a process, a user and a group


class AttachedClient:
    """One client's unix socket, from its ticket until it has detached or died. Trio thread.

    It offers segments, sends their FDs, and asks for them to be unmapped. A closed socket does not
    prove that the client has stopped writing, so what the client has mapped counts as mapped until
    it says otherwise or its pidfd shows that it has died.
    """

    def __init__(
        self,
        sock: socket.socket,
        dispatcher: Dispatcher,
        sessions: Sessions,
        segment_memory: SegmentMemory,
        segments: Mapping[str, Signal],
        errors: ErrorCounts,
    ) -> None:
        self._socket = sock
        self._dispatcher = dispatcher
        self._sessions = sessions
        self._store = dispatcher.store
        self._memory = segment_memory
        self._segments = segments
        self._errors = errors
        self._sending = trio.StrictFIFOLock()

    async def serve(self, on_authenticated: OnAuthenticated) -> None:
        request, pidfd = await self._receive(m.Redeem)
        try:
            try:
                holder, proof = self._redeem(request, pidfd)
                on_authenticated(holder.tenant)
            except Fault as fault:
                await self._send(m.Refused(fault.cause, str(fault)))
                raise
            assert pidfd is not None
            self._store.holders.attach(holder, self._peer_pid())
            await self._send(m.Attached(proof))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._send_notices, holder)
                nursery.start_soon(self._answer_requests, holder, nursery.cancel_scope)
                await trio.lowlevel.wait_readable(pidfd)
                nursery.cancel_scope.cancel()
            self._store.detach(holder)
        finally:
            if pidfd is not None:
                os.close(pidfd)

    def _redeem(self, request: m.Redeem, pidfd: int | None) -> tuple[Holder, bytes]:
        now = trio.current_time()
        grant = self._dispatcher.attach_tickets.redeem(request.ticket, now)
        self._dispatcher.security.admit(grant.peer.identity, Permission.MAP, now)
        holder = grant.peer.holder
        if holder is None or holder.attached or holder.cut_off:
            raise Fault(Cause.DENIED, "this client has gone, is attached already, or was cut off")
        if not packets.is_pidfd(pidfd):
            raise Fault(Cause.INVALID, "a ticket must come with the client's pidfd")
        return holder, grant.proof

    def _peer_pid(self) -> int | None:
        """It is for people to read, and is None if the client is in another PID namespace."""
        found = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
        return _PEER.unpack(found)[0] or None

    async def _answer_requests(self, holder: Holder, attached: trio.CancelScope) -> None:
        try:
            while True:
                request, fd = await self._receive(m.Want | m.Unmapped | m.Detach)
                if fd is not None:
                    os.close(fd)
                if isinstance(request, m.Detach):
                    break
                if isinstance(request, m.Want):
                    await self._hand_over(holder, request)
                else:
                    self._store.holders.unmapped(holder, SegmentId(request.segment))
        except (OSError, Fault):
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            # If the client still has a segment, `serve` goes on waiting for its death.
            if self._store.holders.imported(holder):
                return
        attached.cancel()

    async def _hand_over(self, holder: Holder, want: m.Want) -> None:
        segment = self._store.holders.mappable(holder, SegmentId(want.segment))
        on_own_gpu = (name for name, gpu in self._memory.devices.items() if gpu.uuid == want.gpu)
        own_tier = next(on_own_gpu, None)
        if want.gpu is not None:
            self._store.holders.prefer(holder, own_tier)
        if segment is None:
            await self._send(m.Withheld(want.segment, "the segment is retired or unknown"))
        elif self._is_withdrawn(segment):
            await self._send(m.Withheld(want.segment, "the GPU tier is being suspended"))
        elif segment.tier not in (HOST, own_tier):
            await self._send(
                m.Withheld(want.segment, "they are on a GPU that this client does not use")
            )
        else:
            await self._send_handle(holder, segment)

    async def _send_handle(self, holder: Holder, segment: Segment) -> None:
        # Counting the client as an importer first keeps the segment alive during the send.
        is_new = self._store.holders.mapped(holder, segment)
        self._sessions.handed_over(holder, segment.id)
        mapping = self._memory.mappings[segment.id]
        allocation = mapping.allocation.id if isinstance(mapping, GpuMapping) else None
        handle = m.Handle(segment.id, segment.size_bytes, allocation is not None, allocation)
        try:
            with self._memory.descriptor(segment.id) as fd:
                await self._deliver(handle, fd)
        except (OSError, Fault) as error:  # For example, too many FDs are in flight.
            if is_new:
                self._store.holders.unmapped(holder, segment.id)
            self._note(error)
            await self._send(m.Withheld(segment.id, f"no FD could be sent: {error}"))

    def _is_withdrawn(self, segment: Segment) -> bool:
        is_away = self._store.room.gpu_suspended and segment.tier != HOST
        return is_away or segment.retired_at is not None

    async def _send_notices(self, holder: Holder) -> None:
        holders, tenant_count = self._store.holders, self._dispatcher.security.tenant_count
        offered: set[SegmentId] = set()
        withdrawn: set[SegmentId] = set()
        while True:
            notified = self._segments[holder.tenant].next
            offers = holders.offers(holder, tenant_count)
            ready = {each.id for each in offers if not self._is_withdrawn(each)}
            retired = {each.id for each in holders.imported(holder) if self._is_withdrawn(each)}
            for segment in sorted(((offered - ready) | retired) - withdrawn):
                await self._send(m.Unmap(segment))
            for segment in sorted(ready - offered):
                await self._send(m.Offer(segment))
            offered, withdrawn = ready, retired
            await notified.wait()

    async def _receive(self, kinds: Any) -> tuple[Any, int | None]:
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            with contextlib.suppress(BlockingIOError):
                return packets.receive(self._socket, kinds)

    async def _send(self, notice: m.Notice) -> None:
        """Never raises, since a client that has stopped reading may still send a Detach."""
        try:
            await self._deliver(notice)
        except OSError as error:
            self._note(error)
            # The client would wait for this notice for ever. An end of file makes it unmap all.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    async def _deliver(self, notice: m.Notice, fd: int | None = None) -> None:
        async with self._sending:
            while True:
                await trio.lowlevel.wait_writable(self._socket)
                with contextlib.suppress(BlockingIOError):
                    packets.send(self._socket, notice, fd)
                    return

    def _note(self, error: Exception) -> None:
        if not isinstance(error, ConnectionError):
            self._errors.note("shared_path_send", error)
