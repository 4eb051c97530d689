"""The server's end of the lanes. Trio thread.

A lane waits in trio while it is idle, and while its client is slow. A request is admitted there
too. Its payload moves in turns on worker threads, so that trio never touches one.
"""

import contextlib
import math
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio

from gpucache.errors import Cause, Fault
from gpucache.memory.budget import MemoryBudget
from gpucache.memory.spans import Spans
from gpucache.security.acl import Permission
from gpucache.server.connections.acceptor import OnAuthenticated
from gpucache.server.connections.lane_workers import TURN_S, LaneWorkers, Turn
from gpucache.server.requests.dispatch import Dispatcher, Peer
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.server.segments.unpacking import Unpacker
from gpucache.store.types import Lease
from gpucache.transport.tcp.lane_io import Lane
from gpucache.transport.tcp.payload import Receiver, Sender
from gpucache.transport.wire import records
from gpucache.transport.wire.frames import WIRE_VERSION
from gpucache.transport.wire.records import Answer, Op

MAX_LANES_PER_CONNECTION = 16
_REQUEST_BYTES = records.REQUEST.size + records.TAG_BYTES
_LOOKS = 4  # A lane's progress is looked at this often in the time for which it may have none.


@dataclass(slots=True)
class _Progress:
    """What the trio thread last saw of one lane."""

    crossed_bytes: int = 0
    crossed_at: float = 0.0
    turn: Turn = Turn.KEPT_UP


class LaneServer:
    """Serves all lanes, with a bounded number of workers. Only the trio thread calls it.

    Any error closes its lane. Blocks of a turn that failed do not count as copied, and they stay
    held until the worker has stopped touching them. Bytes that cross a lane extend their lease.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        segment_memory: SegmentMemory,
        budget: MemoryBudget,
        stall_s: float,
    ) -> None:
        self._stall_s = stall_s
        self._dispatcher = dispatcher
        self._memory = segment_memory
        self._look_s = min(stall_s, dispatcher.store.limits.ttl_s) / _LOOKS
        self._workers = LaneWorkers(dispatcher.security, budget, min(TURN_S, self._look_s))
        self._sockets: dict[Peer, set[socket.socket]] = {}

    def close_for(self, peer: Peer) -> None:
        """Lanes end with their control connection. Copies under way on them fail at once."""
        for sock in self._sockets.pop(peer, ()):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    async def serve(self, sock: socket.socket, on_authenticated: OnAuthenticated) -> None:
        opening = await _receive(sock, records.OPENING.size, self._stall_s)
        magic, version, ticket = records.OPENING.unpack(opening)
        if (magic, version) != (records.LANE_MAGIC, WIRE_VERSION):
            raise Fault(Cause.CORRUPT, "neither TLS nor a lane of this version")
        grant = self._dispatcher.lane_tickets.redeem(ticket, trio.current_time())
        peer = grant.peer
        if peer.holder is None or len(self._sockets.get(peer, ())) >= MAX_LANES_PER_CONNECTION:
            raise Fault(Cause.BUSY, "the lane's connection has closed, or has too many lanes")
        on_authenticated(peer.holder.tenant)
        siblings = self._sockets.setdefault(peer, set())
        siblings.add(sock)
        try:
            lane, progress = Lane(sock, grant.to_client_key, grant.to_server_key), _Progress()
            while True:
                record = await _receive(sock, _REQUEST_BYTES, self._stall_s)
                await self._serve_request(peer, lane, progress, lane.incoming.open_small(record))
        finally:
            siblings.discard(sock)

    async def _serve_request(
        self, peer: Peer, lane: Lane, progress: _Progress, request: bytes
    ) -> None:
        op, number, first, count, record_bytes = records.REQUEST.unpack(request)
        store, is_fill = self._dispatcher.store, op == Op.WRITE
        try:
            if peer.holder is None:
                raise Fault(Cause.UNREACHABLE, "a lane's control connection has closed")
            sized = records.MIN_RECORD_BYTES <= record_bytes <= records.MAX_RECORD_BYTES
            if op not in (Op.READ, Op.WRITE) or not sized:
                raise Fault(Cause.INVALID, "a lane request is malformed")
            permission = Permission.WRITE if is_fill else Permission.READ
            self._dispatcher.security.admit(peer.identity, permission, trio.current_time())
            lease = store.begin_copy(peer.holder, number, first, count, is_fill=is_fill)
        except Fault as fault:
            answer = Answer.LEASE_LOST if fault.cause is Cause.LEASE_LOST else Answer.REFUSED
            with contextlib.suppress(OSError):
                lane.socket.send(lane.outgoing.close_small(bytes([answer])), socket.MSG_DONTWAIT)
                await _let_client_read(lane.socket)
            raise
        moved = 0
        try:
            await self._copy(lane, progress, lease, first, count, record_bytes)
            moved = count
        finally:
            store.end_copy(lease, first, moved)
        if is_fill:  # The answer goes after `end_copy`, so that no Commit can come before it.
            await trio.lowlevel.wait_writable(lane.socket)
            record = lane.outgoing.close_small(bytes([Answer.OK]))
            if lane.socket.send(record, socket.MSG_DONTWAIT) < len(record):
                raise Fault(Cause.TIMEOUT, "a lane's answers are not being read")
        else:  # The socket holds megabytes, which a slow link takes seconds to carry.
            while lease.active and progress.crossed_bytes < lane.pumped_bytes:
                if await self._is_ready(trio.lowlevel.wait_readable, lane):
                    break
                self._note_progress(lane, progress, lease)

    async def _copy(
        self,
        lane: Lane,
        progress: _Progress,
        lease: Lease,
        first: int,
        count: int,
        record_bytes: int,
    ) -> None:
        memory, on_gpu = self._memory.spans(self._dispatcher.store.placement(lease, first, count))
        payload: Sender | Receiver
        if lease.is_fill:
            payload = Receiver(memory, record_bytes, lane.incoming)
        else:
            gather: Callable[[Spans, Spans], None] | None
            gather = self._memory.copy_by_gpu if on_gpu else None
            if lease.is_unpacked:
                is_packed = self._dispatcher.store.forms.is_packed(lease)[first : first + count]
                unpacker = Unpacker(memory, is_packed, lease.block_bytes, gather or Spans.copy_to)
                memory, gather = unpacker.raw, unpacker.gather
            answer = lane.outgoing.close_small(bytes([Answer.OK]))
            payload = Sender(memory, record_bytes, lane.outgoing, gather, before=answer)
        wait = trio.lowlevel.wait_readable if lease.is_fill else trio.lowlevel.wait_writable
        tenant, is_ready = lease.keyspace.tenant, True
        progress.crossed_at = trio.current_time()
        while True:
            if is_ready:
                progress.turn = await self._workers.take_turn(
                    tenant, lease.holder, lane, payload, progress.turn
                )
            self._note_progress(lane, progress, lease)
            if payload.is_done:
                return
            if isinstance(payload, Receiver):  # A client that runs out of time can commit these.
                moved = payload.checked_bytes // lease.filled_bytes
                self._dispatcher.store.note_moved(lease, first, moved)
            if lease.expired or lease.expires_at <= trio.current_time():
                raise Fault(Cause.TIMEOUT, "a lease expired while its blocks were on a lane")
            if progress.crossed_at + self._stall_s <= trio.current_time():
                raise Fault(Cause.TIMEOUT, f"a lane moved nothing for {self._stall_s:g} s")
            is_ready = progress.turn is Turn.KEPT_UP or await self._is_ready(wait, lane)

    async def _is_ready(self, wait: Callable[[socket.socket], Awaitable[None]], lane: Lane) -> bool:
        with trio.move_on_after(self._look_s) as scope:
            await wait(lane.socket)
        return not scope.cancelled_caught

    def _note_progress(self, lane: Lane, progress: _Progress, lease: Lease) -> None:
        queued_bytes = 0 if lease.is_fill else lane.queued_bytes()
        crossed_bytes, now = lane.pumped_bytes - queued_bytes, trio.current_time()
        if crossed_bytes > progress.crossed_bytes:
            self._dispatcher.store.extend(lease, crossed_bytes - progress.crossed_bytes, now)
            progress.crossed_bytes, progress.crossed_at = crossed_bytes, now


async def _let_client_read(sock: socket.socket) -> None:
    """A writer reads its answer only once it has sent all. An early close would lose the answer."""
    sock.shutdown(socket.SHUT_WR)
    unused = bytearray(256 << 10)  # with MSG_TRUNC the kernel drops the bytes and copies none
    with trio.move_on_after(1):
        while True:
            await trio.lowlevel.wait_readable(sock)
            with contextlib.suppress(BlockingIOError):
                if not sock.recv_into(unused, 0, socket.MSG_DONTWAIT | socket.MSG_TRUNC):
                    return


async def _receive(sock: socket.socket, size_bytes: int, stall_s: float) -> bytes:
    """A lane may be idle for ever, but not in the middle of a record."""
    data = b""
    with trio.fail_at(math.inf) as scope:
        while len(data) < size_bytes:
            await trio.lowlevel.wait_readable(sock)
            with contextlib.suppress(BlockingIOError):
                if not (piece := sock.recv(size_bytes - len(data), socket.MSG_DONTWAIT)):
                    raise Fault(Cause.UNREACHABLE, "a lane was closed")
                data += piece
                scope.deadline = min(scope.deadline, trio.current_time() + stall_s)
    return data
