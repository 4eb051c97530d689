"""The simulated lanes and shared path. They copy real bytes, and take simulated time to do it."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from gpucache.base.deadline import Deadline
from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Spans
from gpucache.server.segments.unpacking import Unpacker
from gpucache.store.types import Holder, Lease, SegmentId
from gpucache.testing.simulation.connection import Connection
from gpucache.testing.simulation.shard import SimulatedShard
from gpucache.testing.simulation.world import TIMEOUT_S
from gpucache.transport.data_path import Copy, Grant, Memory, Places, Unmappable
from gpucache.transport.stats import StatsRecorder


class SimulatedLanes:
    """One connection's lanes. The client's tasks call `start`, and events act for the server.

    A copy can stall or be cut halfway. The copy then reports no blocks, and a read's buffer may
    hold part of the bytes.
    """

    def __init__(self, connection: Connection, recorder: StatsRecorder) -> None:
        self._connection = connection
        self._shard = connection.shard
        self._world = connection.shard.world
        self._recorder = recorder
        self._under_way: list[Future[None]] = []

    @property
    def closing(self) -> bool:
        return self._connection.lost is not None

    def lease_bytes(self, *, is_fill: bool) -> int:
        return sys.maxsize

    def start(self, grant: Grant, memory: Memory, deadline: Deadline) -> Copy:
        def move(first: int, spans: Spans) -> int:
            return self._move(grant, first, spans, deadline)

        return Copy(memory.stream(grant, move, deadline))

    def _move(self, grant: Grant, first: int, memory: Spans, deadline: Deadline) -> int:
        """The server's copy goes on when the client gives up, as a real worker thread's does."""
        wire = np.zeros(memory.size_bytes, np.uint8)
        arrived: Future[None] = Future()
        try:
            deadline.left_s()
            if self.closing:
                raise Fault(Cause.UNREACHABLE, "the lanes are closed")
            if grant.is_fill:
                memory.copy_to(Spans.of_array(wire))
            self._under_way.append(arrived)
            self._later(lambda: self._begin(grant, grant.first + first, wire, arrived))
            deadline.wait(arrived)
        except Fault as fault:
            self._recorder.fault(fault)
            return 0
        finally:
            # A real lane also writes to the buffer before it finds that a read has failed.
            if not grant.is_fill:
                Spans.of_array(wire).copy_to(memory)
        grant.checks.note_bytes(first, memory, grant.block_bytes)
        return memory.size_bytes // grant.block_bytes

    def close(self) -> None:
        for arrived in self._under_way:
            _conclude(arrived, Cause.UNREACHABLE)

    def join(self, timeout_s: float) -> None:
        pass

    def abandon(self) -> None:
        pass

    def _later(self, event: Callable[[], None]) -> None:
        self._world.clock.after(self._world.latency_s(), event)

    def _begin(
        self, grant: Grant, first: int, wire: NDArray[np.uint8], arrived: Future[None]
    ) -> None:
        shard, holder = self._shard, self._connection.at_server.holder
        if not shard.up or holder is None or self._connection.is_cut:
            _conclude(arrived, Cause.UNREACHABLE)
            return
        count = wire.size // grant.block_bytes
        try:
            lease = shard.store.begin_copy(
                holder, grant.number, first, count, is_fill=grant.is_fill
            )
        except Fault:
            _conclude(arrived, Cause.LEASE_LOST)
            return
        shard.touched[arrived] = shard.addresses(lease.rows[first : first + count]).tolist()
        world = self._world
        stall_s = world.rng.uniform(0, 2 * TIMEOUT_S) if world.happens("lane_stall") else 0
        world.clock.after(
            world.latency_s() + stall_s, lambda: self._end(lease, first, count, wire, arrived)
        )

    def _end(
        self, lease: Lease, first: int, count: int, wire: NDArray[np.uint8], arrived: Future[None]
    ) -> None:
        shard = self._shard
        is_cut = not shard.up or self._world.happens("lane_cut")
        size = wire.size // 2 + 1 if is_cut else wire.size
        slots, carried = (
            shard.spans(shard.store.placement(lease, first, count)),
            Spans.of_array(wire[:size]),
        )
        if lease.is_fill:
            carried.copy_to(slots.window(0, size))
        elif lease.is_unpacked:
            is_packed = shard.store.forms.is_packed(lease)[first : first + count]
            unpacker = Unpacker(slots, is_packed, lease.block_bytes, Spans.copy_to)
            unpacker.gather(unpacker.raw.window(0, size), carried)
        else:
            slots.window(0, size).copy_to(carried)
        del shard.touched[arrived]
        shard.store.end_copy(lease, first, 0 if is_cut else count)
        self._later(lambda: _conclude(arrived, Cause.UNREACHABLE if is_cut else None))


def _conclude(arrived: Future[None], cause: Cause | None) -> None:
    if arrived.done():
        return
    if cause is None:
        arrived.set_result(None)
    else:
        arrived.set_exception(Fault(cause, "a lane failed"))


class SimulatedAttachment:
    """One client's mappings of one shard's segments. The client's tasks call `start`.

    A retired segment is unmapped only when no copy uses it, and a closed attachment detaches only
    after its last copy. If the shard crashes, `on_lost` is called.
    """

    def __init__(
        self,
        shard: SimulatedShard,
        holder: Holder,
        pause: Callable[[], None],
        on_lost: Callable[[], None],
    ) -> None:
        self.closing = False
        self._shard = shard
        self._holder = holder
        self._pause = pause
        self._on_lost = on_lost
        self._users: Counter[int] = Counter()
        shard.store.holders.attach(holder)
        shard.on_crash.append(lambda: shard.world.clock.after(0.001, self._lost))
        shard.on_segments.append(self._unmap)

    def lease_bytes(self, *, is_fill: bool) -> int:
        return sys.maxsize

    def start(self, grant: Grant, memory: Memory, deadline: Deadline) -> Copy:
        """The copy can begin late, even after its lease has expired."""
        with contextlib.ExitStack() as ending:
            places = ending.enter_context(self._places(grant))
            deadline.left_s()
            paused_at = deadline.scheduler.now()
            self._pause()  # A process can be stopped just after it has checked its deadline.
            late = Deadline(deadline.at + deadline.scheduler.now() - paused_at, deadline.scheduler)
            count = ending.enter_context(memory.copying(grant, places, late))
            return Copy(count, ending.pop_all())

    @contextlib.contextmanager
    def _places(self, grant: Grant) -> Iterator[Places]:
        shard, ids = self._shard, sorted(set(grant.segments.tolist()))
        segments = [shard.store.holders.mappable(self._holder, SegmentId(each)) for each in ids]
        if self.closing or not all(segments):
            raise Unmappable("the segment is being unmapped")
        for segment in filter(None, segments):
            shard.store.holders.mapped(self._holder, segment)
        addresses, copy = shard.locate(grant.segments, grant.offsets), object()
        self._users.update(ids)
        shard.touched[copy] = addresses.tolist()
        try:
            yield Places(addresses, np.zeros(len(addresses), np.bool_))
        finally:
            del shard.touched[copy]
            self._users.subtract(ids)
            self._unmap()

    def close(self) -> None:
        if not self.closing:
            self.closing = True
            self._shard.world.clock.after(0.001, self._unmap)

    def join(self, timeout_s: float) -> None:
        pass

    def abandon(self) -> None:
        pass

    def _lost(self) -> None:
        if not self.closing:
            self.closing = True
            self._on_lost()

    def _unmap(self) -> None:
        store, holder = self._shard.store, self._holder
        if not self._shard.up or self._unmap not in self._shard.on_segments:
            return
        for segment in store.holders.imported(holder):
            if segment.retired_at is not None and not self._users[segment.id]:
                store.holders.unmapped(holder, segment.id)
        if self.closing and not self._users.total():
            self._shard.on_segments = [e for e in self._shard.on_segments if e != self._unmap]
            store.detach(holder)
