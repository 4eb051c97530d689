"""The server's end of the lanes.

An idle lane waits in trio. A request is admitted there too, and then a worker thread moves its
payload, so that trio never touches one.
"""

import contextlib
import math
import os
import socket
import time
from collections.abc import Iterator

import trio

from gpucache.base.deadline import Deadline
from gpucache.errors import Cause, Fault
from gpucache.memory.budget import MemoryBudget
from gpucache.security.acl import Permission
from gpucache.server.connections.acceptor import OnAuthenticated
from gpucache.server.requests.dispatch import Dispatcher, Peer
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.store.leases import Lease
from gpucache.transport.tcp.lane_io import Lane, Scratch, StepSizer
from gpucache.transport.wire import records
from gpucache.transport.wire.frames import WIRE_VERSION
from gpucache.transport.wire.records import Answer, Op

MAX_LANES_PER_CONNECTION = 16
WORKERS = min(64, max(16, 4 * len(os.sched_getaffinity(0))))
# A step is longer than a client's, since the lanes of all clients share one GIL here: steps of
# 1 MiB made a crowded server 17 to 36% slower. Workers keep their priority, or a busy engine on the
# same machine would starve them.
STEP_BYTES = 2 << 20
_REQUEST_BYTES = records.REQUEST.size + records.TAG_BYTES
_SCRATCH_BYTES = 2 * STEP_BYTES
STAGING_BYTES = WORKERS * _SCRATCH_BYTES


class LaneServer:
    """Serves all lanes, with a bounded number of workers. Only the trio thread calls it.

    Any error closes its lane. Blocks of a copy that failed do not count as copied, and they stay
    held until the worker has stopped touching them.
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
        self._budget = budget
        self._workers = trio.Semaphore(WORKERS)
        self._threads = trio.CapacityLimiter(WORKERS)  # Segments are made on other threads.
        self._shares: dict[tuple[str, int], trio.Semaphore] = {}
        self._idle_scratch: list[Scratch] = []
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
            lane = Lane(sock, grant.to_client_key, grant.to_server_key)
            while True:
                record = await _receive(sock, _REQUEST_BYTES, self._stall_s)
                await self._serve_request(peer, lane, lane.incoming.open_small(record))
        finally:
            siblings.discard(sock)

    async def _serve_request(self, peer: Peer, lane: Lane, request: bytes) -> None:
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
            await self._copy(lane, lease, first, count, record_bytes)
            moved = count
        finally:
            store.end_copy(lease, first, moved)
        if is_fill:  # The answer goes after `end_copy`, so that no Commit can come before it.
            await trio.lowlevel.wait_writable(lane.socket)
            record = lane.outgoing.close_small(bytes([Answer.OK]))
            if lane.socket.send(record, socket.MSG_DONTWAIT) < len(record):
                raise Fault(Cause.TIMEOUT, "a lane's answers are not being read")

    async def _copy(
        self, lane: Lane, lease: Lease, first: int, count: int, record_bytes: int
    ) -> None:
        memory, on_gpu = self._memory.spans(lease.rows[first : first + count], lease.block_bytes)
        expiry = Deadline(time.monotonic() + lease.expires_at - trio.current_time())

        def left_s() -> float:
            return min(self._stall_s, expiry.left_s())

        def move(scratch: Scratch) -> None:
            if lease.is_fill:
                lane.receive(memory, record_bytes, scratch, left_s)
            else:
                lane.send_small(bytes([Answer.OK]), left_s)
                gather = self._memory.copy_by_gpu if on_gpu else None
                lane.send(memory, record_bytes, scratch, left_s, gather)

        async with self._share(lease.holder.tenant), self._workers:
            with self._scratch() as scratch:
                # A cancel waits for the thread, since the blocks must stay held until it ends.
                await trio.to_thread.run_sync(move, scratch, limiter=self._threads)

    def _share(self, tenant: str) -> trio.Semaphore:
        """Limits a tenant to half of the workers if there are others, in case its clients stall.

        A reload can add tenants, so the limit is part of the key.
        """
        share = WORKERS if self._dispatcher.security.tenant_count == 1 else WORKERS // 2
        if (tenant, share) not in self._shares:
            self._shares[tenant, share] = trio.Semaphore(share)
        return self._shares[tenant, share]

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Scratch]:
        if not self._idle_scratch:
            self._budget.charge("staging", _SCRATCH_BYTES)
            self._idle_scratch.append(Scratch(StepSizer(STEP_BYTES, STEP_BYTES)))
        scratch = self._idle_scratch.pop()
        try:
            yield scratch
        finally:
            self._idle_scratch.append(scratch)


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
