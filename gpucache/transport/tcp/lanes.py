"""The client's lanes to one shard, which are the data path over TCP.

A transfer runs on the caller's thread and on threads of the client's pool.
"""

import contextlib
import math
import socket
import threading
import time
from collections.abc import Iterator

from gpucache.base.deadline import CANCEL_POLL_S, Deadline
from gpucache.base.threads import ThreadPool
from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Spans
from gpucache.transport.control.connection import dial
from gpucache.transport.control.requests import Requests
from gpucache.transport.data_path import Copy, Grant, Memory
from gpucache.transport.parts import lanes_per_shard, move_in_parts
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.tcp.lane_io import Lane
from gpucache.transport.tcp.payload import Receiver, Sender
from gpucache.transport.tcp.steps import Scratch, StepSizer
from gpucache.transport.wire import messages, records
from gpucache.transport.wire.frames import WIRE_VERSION
from gpucache.transport.wire.records import TAG_BYTES, Answer, Op

MAX_IDLE_LANES = 128  # This counts the lanes to all shards together.
_LEASE_BYTES = 1 << 30  # This much can cross a slow network before the lease expires.
# A lane moves one part of a lease at a time and idles for a round trip between parts, so large
# parts are faster. But a part that times out is lost whole, so it is at most what a lane has
# lately moved in `_PART_S`.
_LEAST_PART_BYTES, _MOST_PART_BYTES = 1 << 20, 128 << 20
_FIRST_BYTES_PER_S = 40 << 20
_PART_S = 0.4
_PARTS_IN_A_TIMEOUT = 8  # A part must take far less than the half that counts as a hang.
_ADMISSION_BYTES = 2 << 20  # A lane could move this much in the time that a request takes.
LEAST_STEP_BYTES = 1 << 20  # This stays in a core's cache between the cipher and the socket.
MOST_STEP_BYTES = 32 << 20


class LanePool:
    """The threads, buffers and idle lanes that a client's `Lanes` to all shards share.

    Sharing them keeps a client's footprint the same in a fleet of any size. Any thread uses it, and
    holds `lock` to change `idle`, to take a scratch, or to shut a socket down. The lock thus keeps
    a socket from being shut down while its FD is closed and reused.
    """

    def __init__(self, threads: ThreadPool) -> None:
        self.per_shard = lanes_per_shard()
        self.threads = threads
        self.lock = threading.Lock()
        self.idle: dict[Lane, Lanes] = {}  # the least recently used first
        self.sizer = StepSizer(LEAST_STEP_BYTES, MOST_STEP_BYTES)
        self.scratch: list[Scratch] = []


class Lanes:
    """The `DataPath` of one control connection's lanes, which are reused. Any thread may call.

    A lane that fails is closed. `move` then counts the fault and returns the blocks that were good
    before it. A part that times out after half the timeout also ends the control connection.
    """

    def __init__(
        self, control: Requests, pool: LanePool, timeout_s: float, recorder: StatsRecorder
    ) -> None:
        self._control = control
        self._pool = pool
        self._timeout_s = timeout_s
        self._recorder = recorder
        self._count = pool.per_shard
        self._permits = threading.Semaphore(self._count)
        self._lock = pool.lock
        self._idle: list[Lane] = []
        self._sockets: set[socket.socket] = set()
        self._max_record_bytes = records.MAX_RECORD_BYTES
        self._lane_bytes_per_s: float = _FIRST_BYTES_PER_S
        self._part_s = min(_PART_S, timeout_s / _PARTS_IN_A_TIMEOUT)

    @property
    def closing(self) -> bool:
        return self._control.lost is not None

    def lease_bytes(self, *, is_fill: bool) -> int:
        return _LEASE_BYTES

    def start(self, grant: Grant, memory: Memory, deadline: Deadline) -> Copy:
        """The blocks have moved when this returns."""

        def move(first: int, spans: Spans) -> int:
            return self.move(grant, first, spans, deadline)

        return Copy(memory.stream(grant, move, deadline))

    def move(self, grant: Grant, first: int, memory: Spans, deadline: Deadline) -> int:
        """Do what a `Stream` does."""
        size = grant.block_bytes
        most_bytes = min(int(self._lane_bytes_per_s * self._part_s), _MOST_PART_BYTES)
        share_bytes = -(-len(grant.positions) // self._count) * size
        # Parts move at the same time, but the server admits them one by one. This size
        # minimises the time to admit all of them plus the time to move one.
        worthwhile_bytes = math.isqrt(len(grant.positions) * size * _ADMISSION_BYTES)
        part_bytes = max(min(max(share_bytes, worthwhile_bytes), most_bytes), _LEAST_PART_BYTES)

        def move_part(start: int, count: int) -> int:
            part = memory.window(start * size, (start + count) * size)
            self._move_part(grant, first + start, part, deadline)
            return count

        parts = range(0, memory.size_bytes // size, max(1, part_bytes // size))
        good, fault = move_in_parts(parts, move_part, self._pool.threads, self._count)
        if fault:
            self._recorder.fault(fault)
        return good

    def close(self) -> None:
        """Close the idle lanes, and make the transfers under way fail at once."""
        with self._lock:
            for sock in self._sockets:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
            while self._idle:
                self._close_idle(self._idle[-1])

    def join(self, timeout_s: float) -> None:
        """A lane in use is closed by its own transfer, so there is nothing to wait for."""

    def abandon(self) -> None:
        for sock in self._sockets:
            sock.close()

    def _move_part(self, grant: Grant, first: int, part: Spans, deadline: Deadline) -> None:
        with self._borrowed(deadline) as (lane, scratch):
            record_bytes = self._max_record_bytes
            op, count = Op.WRITE if grant.is_fill else Op.READ, part.size_bytes // grant.block_bytes
            request = records.REQUEST.pack(op, grant.number, first, count, record_bytes)
            began, queued_s = time.monotonic(), 0.0
            lane.send_small(request, deadline.left_s)
            if grant.is_fill:
                lane.carry(Sender(part, record_bytes, lane.outgoing), scratch, deadline.left_s)
            if lane.receive_small(1, deadline.left_s)[0] != Answer.OK:
                raise Fault(Cause.LEASE_LOST, "the lease ended before its blocks had moved")
            if not grant.is_fill:
                queued_s = time.monotonic() - began
                lane.carry(Receiver(part, record_bytes, lane.incoming), scratch, deadline.left_s)
        if part.size_bytes >= _LEAST_PART_BYTES:
            self._update_rate(part.size_bytes, time.monotonic() - began, queued_s)
        tags = -(-part.size_bytes // record_bytes) * TAG_BYTES
        direction = "sent" if grant.is_fill else "received"
        amounts = {
            "envelope_bytes_sent": len(request) + TAG_BYTES,
            "envelope_bytes_received": 1 + TAG_BYTES,
            f"payload_bytes_{direction}": part.size_bytes,
        }
        amounts[f"envelope_bytes_{direction}"] += tags
        self._recorder.add(**amounts)

    def _update_rate(self, size_bytes: int, took_s: float, queued_s: float) -> None:
        """Estimate a lane's rate, leaving out the time that the request was queued at the server.

        Smaller parts would only lengthen that queue. However, bytes that were already in the socket
        make the rest look too fast, so leaving the wait out never raises the estimate above the
        initial rate.
        """
        moving_s = max(took_s - queued_s, size_bytes / _FIRST_BYTES_PER_S)
        self._lane_bytes_per_s = size_bytes / min(took_s, moving_s)

    @contextlib.contextmanager
    def _borrowed(self, deadline: Deadline) -> Iterator[tuple[Lane, Scratch]]:
        deadline.acquire(self._permits)
        began, pool = time.monotonic(), self._pool
        with self._lock:
            scratch = pool.scratch.pop() if pool.scratch else None
            if lane := self._idle.pop() if self._idle else None:
                del pool.idle[lane]
        try:
            scratch, lane = scratch or Scratch(pool.sizer), lane or self._open(deadline)
            yield lane, scratch
            with self._lock:
                if self._control.lost is None:
                    self._keep(lane)
                    lane = None
        except Fault as fault:
            # A part this slow means that the shard hangs, so later calls should fail at once.
            if fault.cause is Cause.TIMEOUT and time.monotonic() - began > self._timeout_s / 2:
                self._control.end(fault.without_traceback())
            # Lanes close with their control connection, whose cause is then the one to report.
            if fault.cause is Cause.UNREACHABLE and isinstance(why := self._control.lost, Fault):
                raise why.without_traceback() from None
            raise
        finally:
            if lane is not None:
                self._discard(lane.socket)
            if scratch is not None:
                pool.scratch.append(scratch)
            self._permits.release()

    def _keep(self, lane: Lane) -> None:
        idle = self._pool.idle
        if len(idle) >= MAX_IDLE_LANES:
            oldest, owner = next(iter(idle.items()))
            owner._close_idle(oldest)
        self._idle.append(lane)
        idle[lane] = self

    def _close_idle(self, lane: Lane) -> None:
        self._idle.remove(lane)
        del self._pool.idle[lane]
        self._sockets.discard(lane.socket)
        lane.socket.close()

    def _open(self, deadline: Deadline) -> Lane:
        ticket = deadline.wait(self._control.ask(messages.OpenLane(), messages.LaneTicket))
        self._max_record_bytes = min(records.MAX_RECORD_BYTES, ticket.max_record_bytes)
        # The name is not resolved again: that has no deadline, and could give another machine.
        sock = dial(self._control.peer, deadline)
        with self._lock:
            self._sockets.add(sock)
        try:
            sock.sendall(records.OPENING.pack(records.LANE_MAGIC, WIRE_VERSION, ticket.ticket))
            return Lane(sock, ticket.to_server_key, ticket.to_client_key, CANCEL_POLL_S)
        except OSError as error:
            self._discard(sock)
            raise Fault(Cause.UNREACHABLE, f"a lane could not be opened: {error}") from None

    def _discard(self, sock: socket.socket) -> None:
        with self._lock:
            self._sockets.discard(sock)
        sock.close()
