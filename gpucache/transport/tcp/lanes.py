"""The client's lanes to one shard, which are the data path over TCP.

A transfer runs on the caller's thread and on threads of the client's pool.
"""

import contextlib
import dataclasses
import math
import socket
import struct
import threading
from collections.abc import Iterator

from gpucache.base.deadline import CANCEL_POLL_S, Deadline
from gpucache.base.threads import SYSTEM, ThreadPool
from gpucache.base.turns import Turns
from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Spans
from gpucache.transport.control.connection import dial
from gpucache.transport.control.requests import Requests
from gpucache.transport.data_path import Copy, Grant, Memory
from gpucache.transport.parts import lanes_per_shard, move_in_parts
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.tcp.lane_io import Lane
from gpucache.transport.tcp.pace import Pace, Part
from gpucache.transport.tcp.payload import Receiver, Sender
from gpucache.transport.tcp.steps import Scratch, StepSizer
from gpucache.transport.wire import messages, records
from gpucache.transport.wire.frames import WIRE_VERSION
from gpucache.transport.wire.records import TAG_BYTES, Answer, Op

MAX_IDLE_LANES = 128  # This counts the lanes to all shards together.
# These hold until the link has been measured. A cancel loses a fill, while a pin loses nothing.
_FIRST_FILL_BYTES, _FIRST_PIN_BYTES = 4 << 20, 32 << 20
_COMMIT_S, _COMMIT_SHARE = 0.25, 0.1  # A fill leaves the lesser of these to its commit.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_ADMISSION_BYTES = 2 << 20  # A lane could move this much in the time that a request takes.
LEAST_STEP_BYTES = 1 << 20  # This stays in a core's cache between the cipher and the socket.
MOST_STEP_BYTES = 32 << 20


class LanePool:
    """The threads, buffers and idle lanes that a client's `Lanes` to all shards share.

    Sharing them keeps a client's footprint the same in a fleet of any size. Any thread uses it, and
    holds `lock` to change `idle`, to take a scratch, or to shut a socket down. The lock thus keeps
    a socket from being shut down while its FD is closed and reused.
    """

    def __init__(self, threads: ThreadPool, step_bytes: int | None = None) -> None:
        """With `step_bytes`, steps have that size, and do not grow when the GIL is busy."""
        self.per_shard = lanes_per_shard()
        self.threads = threads
        self.lock = threading.Lock()
        self.idle: dict[Lane, Lanes] = {}  # the least recently used first
        self.sizer = StepSizer(step_bytes or LEAST_STEP_BYTES, step_bytes or MOST_STEP_BYTES)
        self.scratch: list[Scratch] = []


class Lanes:
    """The `DataPath` of one control connection's lanes, which are reused. Any thread may call.

    Calls take turns at the lanes, a part at a time, and each call's earliest blocks go first.

    A lane that fails is closed. `move` then counts the fault and returns the blocks that were good
    before it. If no lane has moved a byte for half the timeout, the control connection ends too.
    """

    def __init__(
        self, control: Requests, pool: LanePool, timeout_s: float, recorder: StatsRecorder
    ) -> None:
        self._control = control
        self._pool = pool
        self._timeout_s = timeout_s
        self._recorder = recorder
        self._count = pool.per_shard
        self._turns = Turns(self._count)
        self._lock = pool.lock
        self._idle: list[Lane] = []
        self._sockets: set[socket.socket] = set()
        self._max_record_bytes = records.MAX_RECORD_BYTES
        self._writing = Pace(timeout_s, _FIRST_FILL_BYTES)
        self._reading = Pace(timeout_s, _FIRST_PIN_BYTES)
        self._busy: set[Lane] = set()
        self._moved_at = 0.0  # when a lane that is no longer busy last moved a byte

    @property
    def closing(self) -> bool:
        return self._control.lost is not None

    def lease_bytes(self, *, is_fill: bool) -> int:
        return (self._writing if is_fill else self._reading).lease_bytes

    def start(self, grant: Grant, memory: Memory, deadline: Deadline) -> Copy:
        """The blocks have moved when this returns."""
        own = grant
        if memory.device:
            own = dataclasses.replace(grant, checks=grant.checks.without_crcs())

        def move(first: int, spans: Spans) -> int:
            return self.move(own, first, spans, deadline, memory.is_background)

        return Copy(memory.stream(grant, move, deadline))

    def move(
        self,
        grant: Grant,
        first: int,
        memory: Spans,
        deadline: Deadline,
        is_background: bool = False,
    ) -> int:
        """Do what a `Stream` does."""
        size, count = grant.block_bytes, memory.size_bytes // grant.block_bytes
        pace = self._writing if grant.is_fill else self._reading
        due = self._before_commit(deadline) if grant.is_fill else deadline
        faults: list[Fault] = []

        def move_part(start: int, count: int) -> int:
            spans = memory.window(start * size, (start + count) * size)
            part = Part(pace, spans.size_bytes, due.at)
            with self._turns.taken(deadline, int(grant.positions[first + start]), part):
                if faults:  # It was waiting when another part failed.
                    return 0
                good, fault = self._move_part(grant, first + start, spans, part, due, is_background)
                if fault:
                    faults.append(fault)
            if good:
                # A thread that gave the GIL up for each block would wait for a busy engine.
                keeps_gil = is_background or self._pool.sizer.is_waiting
                moved = spans.window(0, good * size)
                grant.checks.note_bytes(first + start, moved, size, keeps_gil=keeps_gil)
            return good

        def part_size() -> int:
            return _part_blocks(grant, pace.part_bytes, self._count)

        # With one thread more than lanes, a lane that falls free goes on with these blocks, and not
        # with later ones of the same grant.
        threads = self._count + (count < len(grant.positions))
        good, fault = move_in_parts(count, part_size, move_part, self._pool.threads, threads)
        if fault := faults[0] if faults else fault:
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

    def _before_commit(self, deadline: Deadline) -> Deadline:
        left_s = max(deadline.at - SYSTEM.now(), 0)
        commit_s = min(_COMMIT_S, _COMMIT_SHARE * self._timeout_s, left_s / 2)
        return dataclasses.replace(deadline, at=deadline.at - commit_s)

    def _move_part(
        self,
        grant: Grant,
        first: int,
        spans: Spans,
        part: Part,
        deadline: Deadline,
        is_background: bool,
    ) -> tuple[int, Fault | None]:
        """Return how many blocks are good, and the fault if that is not all."""
        size, count = grant.block_bytes, spans.size_bytes // grant.block_bytes
        payload: Sender | Receiver | None = None
        try:
            with self._borrowed(part, deadline) as (lane, scratch):
                scratch.takes_longest_steps = is_background
                # Records end where blocks do, unless a block is too large for one.
                record_bytes = max(1, part.pace.record_bytes // size) * size
                record_bytes = min(record_bytes, self._max_record_bytes)
                op = Op.WRITE if grant.is_fill else Op.READ
                request = records.REQUEST.pack(
                    op, grant.number, grant.first + first, count, record_bytes
                )
                lane.send_small(request, deadline.left_s)
                if grant.is_fill:
                    payload = Sender(spans, record_bytes, lane.outgoing)
                    lane.carry(payload, scratch, deadline.left_s)
                if lane.receive_small(1, deadline.left_s)[0] != Answer.OK:
                    raise Fault(Cause.LEASE_LOST, "the lease ended before its blocks had moved")
                if not grant.is_fill:
                    payload = Receiver(spans, record_bytes, lane.incoming)
                    lane.carry(payload, scratch, deadline.left_s)
        except Fault as fault:
            good = payload.checked_bytes // size if isinstance(payload, Receiver) else 0
            # The server commits only the blocks that it has checked, so this may claim too many.
            # But if it has seen no request for a shared lease, it takes the client's word.
            if grant.is_fill and fault.cause is Cause.TIMEOUT and not len(grant.segments):
                good = min((part.crossed_bytes or 0) // size, count - 1)
            return good, fault.without_traceback()
        tags = -(-spans.size_bytes // record_bytes) * TAG_BYTES
        direction = "sent" if grant.is_fill else "received"
        amounts = {
            "envelope_bytes_sent": len(request) + TAG_BYTES,
            "envelope_bytes_received": 1 + TAG_BYTES,
            f"payload_bytes_{direction}": spans.size_bytes,
        }
        amounts[f"envelope_bytes_{direction}"] += tags
        self._recorder.add(**amounts)
        return count, None

    @contextlib.contextmanager
    def _borrowed(self, part: Part, deadline: Deadline) -> Iterator[tuple[Lane, Scratch]]:
        deadline.left_s()  # A lane is not worth losing to a part that has no time.
        pool, before_bytes = self._pool, 0
        with self._lock:
            scratch = pool.scratch.pop() if pool.scratch else None
            if lane := self._idle.pop() if self._idle else None:
                del pool.idle[lane]
        try:
            scratch, lane = scratch or Scratch(pool.sizer), lane or self._open(deadline)
            before_bytes = lane.pumped_bytes
            self._busy.add(lane)
            yield lane, scratch
            part.crossed_bytes, self._moved_at = part.size_bytes, lane.moved_at
            self._busy.discard(lane)
            with self._lock:
                if self._control.lost is None:
                    self._keep(lane)
                    lane = None
        except Fault as fault:
            if lane is not None:
                part.crossed_bytes = max(lane.pumped_bytes - lane.queued_bytes() - before_bytes, 0)
            # The shard hangs, so later calls should fail at once.
            if fault.cause is Cause.TIMEOUT and self._silent_s(part) > self._timeout_s / 2:
                self._control.end(fault.without_traceback())
            # Lanes close with their control connection, whose cause is then the one to report.
            if fault.cause is Cause.UNREACHABLE and isinstance(why := self._control.lost, Fault):
                raise why.without_traceback() from None
            raise
        finally:
            if lane is not None:
                self._moved_at = max(self._moved_at, lane.moved_at)
                self._busy.discard(lane)
                self._discard(lane.socket)
            if scratch is not None:
                pool.scratch.append(scratch)

    def _silent_s(self, part: Part) -> float:
        """For how much of this part's time no lane has moved a byte."""
        moments = [lane.moved_at for lane in self._busy.copy()]
        return SYSTEM.now() - max(part.began_at, self._moved_at, *moments)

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
        # Otherwise the kernel would go on sending what it holds, ahead of the next transfer.
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        sock.close()


def _part_blocks(grant: Grant, most_bytes: int, lanes: int) -> int:
    size, count = grant.block_bytes, len(grant.positions)
    most = max(1, most_bytes // size)
    # The lanes get equal shares, so that none is left to finish the lease alone.
    share = -(-count // (lanes * -(-count // (lanes * most))))
    # Parts move at the same time, but the server admits them one by one. This size minimises the
    # time to admit all of them plus the time to move one.
    worthwhile_bytes = max(math.isqrt(count * size * _ADMISSION_BYTES), LEAST_STEP_BYTES)
    return min(max(share, worthwhile_bytes // size), most)
