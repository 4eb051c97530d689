"""Both ends of a lane, over loopback TCP: its opening, its requests, and payload records."""

import contextlib
import functools
import math
import random
import socket
import struct
from collections.abc import Iterator

import numpy as np
import trio

from fuzzing.parser import Parser
from fuzzing.wire import CONTRACT
from gpucache.contract import encode
from gpucache.errors import Cause, Fault
from gpucache.memory.budget import MemoryBudget
from gpucache.memory.headroom import headroom
from gpucache.memory.spans import Spans
from gpucache.security.hot_security import HotSecurity
from gpucache.server.access.sessions import Sessions
from gpucache.server.connections.lane_workers import STAGING_BYTES, STEP_BYTES
from gpucache.server.connections.lanes import LaneServer
from gpucache.server.error_counts import ErrorCounts
from gpucache.server.requests.dispatch import Dispatcher, Peer
from gpucache.server.segments.gpus import tier_sizes
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.server.settings import Settings
from gpucache.server.signal import Signal
from gpucache.server.timings import DEFAULT_TIMINGS
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import HOST, Credit, LeaseLimits
from gpucache.testing.simulation.controls import NoControls
from gpucache.transport.tcp.lane_io import Lane
from gpucache.transport.tcp.payload import Receiver, Sender
from gpucache.transport.tcp.steps import Scratch, StepSizer
from gpucache.transport.wire import messages as m
from gpucache.transport.wire import records
from gpucache.transport.wire.frames import WIRE_VERSION
from gpucache.transport.wire.records import OPENING, REQUEST, Op

_BLOCKS = 2
_FILL, _PIN = 1, 2  # These two leases are open whenever a lane is served.
_RECORD_BYTES = records.MIN_RECORD_BYTES
_PAYLOAD = np.frombuffer(random.Random(0).randbytes(_BLOCKS * CONTRACT.block_bytes), np.uint8)


def parsers() -> list[Parser]:
    link = _Link()
    opening = OPENING.pack(records.LANE_MAGIC, WIRE_VERSION, bytes(16))
    write = REQUEST.pack(Op.WRITE, _FILL, 0, _BLOCKS, _RECORD_BYTES)
    reads = [REQUEST.pack(Op.READ, _PIN, first, 1, _RECORD_BYTES) for first in range(_BLOCKS)]
    serve = _Shard(link).serve
    return [
        Parser("lane-openings", serve, Fault, [opening], weight=2),
        Parser(
            "lane-requests",
            lambda data: serve(opening + data),
            Fault,
            [write, b"".join(reads)],
            weight=3,
        ),
        _of_records("sealed-records", link, bytes(range(32))),
        _of_records("plain-records", link, b""),
    ]


class _Link:
    """Makes a new loopback connection for each input, so that a failure affects no later one."""

    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.scratch = Scratch(StepSizer(STEP_BYTES, STEP_BYTES))

    @contextlib.contextmanager
    def ends(self) -> Iterator[tuple[socket.socket, socket.socket]]:
        """Yields both ends of a connection whose buffers hold a whole input unread.

        The connection ends with a reset, so that its port is not left in TIME_WAIT.
        """
        with socket.socket() as near:
            near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
            near.connect(self._listener.getsockname())
            with self._listener.accept()[0] as far:
                far.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                yield near, far

    def send(self, lane: Lane, size_bytes: int, record_bytes: int) -> None:
        source = Spans.at(_PAYLOAD.ctypes.data, size_bytes)
        lane.carry(Sender(source, record_bytes, lane.outgoing), self.scratch, _left_s)


def _left_s() -> float:
    return 3600  # A lane never times out, so the fuzzer sees any wait as a hang.


def _of_records(name: str, link: _Link, key: bytes) -> Parser:
    with link.ends() as (near, far):
        link.send(Lane(near, key, key), len(_PAYLOAD), _RECORD_BYTES)
        near.shutdown(socket.SHUT_WR)
        sent = b"".join(iter(functools.partial(far.recv, 1 << 16), b""))

    def receive(stream: bytes) -> None:
        target = np.zeros_like(_PAYLOAD)
        with link.ends() as (near, far):
            near.sendall(stream)
            near.shutdown(socket.SHUT_WR)
            room = Spans.at(target.ctypes.data, len(target))
            lane = Lane(far, key, key)
            lane.carry(Receiver(room, _RECORD_BYTES, lane.incoming), link.scratch, _left_s)
        assert np.array_equal(target, _PAYLOAD), "a wrong byte was accepted"

    def sometimes_whole(rng: random.Random, data: bytes) -> bytes:
        """Bytes after the last record belong to the next request, and must not be read."""
        return sent + data[:64] if rng.random() < 0.05 else data

    return Parser(name, receive, Fault, [sent], weight=8, wrap=sometimes_whole)


class _Shard:
    """The server's own store, dispatcher and lane server, with no control connection.

    Each input is served for a new client, whose leases are released afterwards even if it fails.
    """

    def __init__(self, link: _Link) -> None:
        self._link = link
        self._budget = MemoryBudget.plan(128 << 10, 0, STAGING_BYTES, headroom())
        credit = Credit(16, 1024, 1 << 20)
        limits = LeaseLimits(ttl_s=3600, lease_bytes=1 << 20, holder=credit, tenant=credit)
        self._store = store = MemoryStore(tier_sizes(self._budget, {}), limits)
        security = HotSecurity(Settings().acl, {})
        self._dispatcher = Dispatcher(
            store, security, Sessions(store, security), NoControls(), b"", seal_lanes=True
        )
        self._memory = SegmentMemory(store, self._budget, {}, ErrorCounts())
        self._lanes = LaneServer(
            self._dispatcher, self._memory, self._budget, DEFAULT_TIMINGS.stall_s
        )
        self._stored, self._new = (
            b"".join(CONTRACT.keys(range(16 * _BLOCKS), salt)) for salt in ("stored", "new")
        )
        trio.run(self._stock)

    def serve(self, data: bytes) -> None:
        """`data` is an opening whose ticket is XORed with the real one, then plain requests."""
        with self._link.ends() as (near, far), self._client() as peer:
            trio.run(self._serve, peer, near, far, data)

    async def _stock(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._memory.keep_segments, HOST, Signal())
            while self._store.room.next_order(HOST):  # noqa: ASYNC110
                await trio.sleep(0.001)
            nursery.cancel_scope.cancel()
        with self._client() as peer:
            self._ask(peer, m.ReservePut(_FILL, encode(CONTRACT), self._stored))
            assert peer.holder is not None
            lease = self._store.begin_copy(peer.holder, _FILL, 0, _BLOCKS, is_fill=True)
            self._store.end_copy(lease, 0, _BLOCKS)
            self._ask(peer, m.Commit(self._dispatcher.generation, _FILL, _BLOCKS))

    @contextlib.contextmanager
    def _client(self) -> Iterator[Peer]:
        peer = Peer("default")
        self._dispatcher.handle(peer, m.Hello(bytes(16)), 0)
        try:
            yield peer
        finally:
            self._dispatcher.lane_tickets.expire(math.inf)
            self._dispatcher.hang_up(peer)
            self._lanes.close_for(peer)

    def _ask(self, peer: Peer, request: m.Request) -> object:
        reply = self._dispatcher.handle(peer, request, trio.current_time())
        assert getattr(reply, "count", _BLOCKS) == _BLOCKS and not isinstance(reply, m.Refused)
        return reply

    async def _serve(
        self, peer: Peer, near: socket.socket, far: socket.socket, data: bytes
    ) -> None:
        self._ask(peer, m.ReservePut(_FILL, encode(CONTRACT), self._new))
        self._ask(peer, m.Get(_PIN, encode(CONTRACT), self._stored))
        ticket = self._ask(peer, m.OpenLane())
        assert isinstance(ticket, m.LaneTicket)
        is_whole = self._send(near, ticket, data)
        try:
            await self._lanes.serve(far, lambda *_, **__: None)
        except Fault as fault:
            # The end of the input is no refusal if it comes between two requests.
            if not (is_whole and fault.cause is Cause.UNREACHABLE):
                raise

    def _send(self, sock: socket.socket, ticket: m.LaneTicket, data: bytes) -> bool:
        """Returns whether the input ends between two requests."""
        mask = ticket.ticket.rjust(OPENING.size, b"\0")
        sock.sendall(bytes(a ^ b for a, b in zip(data, mask, strict=False)))
        lane = Lane(sock, ticket.to_server_key, ticket.to_client_key)
        for at in range(OPENING.size, len(data), REQUEST.size)[:8]:
            lane.send_small(request := data[at : at + REQUEST.size], _left_s)
            op, _, _, count, record_bytes = REQUEST.unpack(request.ljust(REQUEST.size, b"\0"))
            if op == Op.WRITE and 0 < count <= _BLOCKS and record_bytes >= _RECORD_BYTES:
                self._link.send(lane, count * CONTRACT.block_bytes, record_bytes)
        sock.shutdown(socket.SHUT_WR)
        return len(data) >= OPENING.size and not (len(data) - OPENING.size) % REQUEST.size
