"""The memory behind the store's segments, and the tasks that make, move and destroy it.

The trio thread decides; worker threads make the slow calls.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import trio

from gpucache.cuda.device import THREAD_STREAM, Device
from gpucache.errors import Cause, Fault
from gpucache.memory import mappings
from gpucache.memory.budget import Account, MemoryBudget
from gpucache.memory.exports import ExportCache
from gpucache.memory.mappings import GpuMapping, HostMapping, Mapping
from gpucache.memory.spans import Spans
from gpucache.server.error_counts import ErrorCounts
from gpucache.server.signal import Signal
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import (
    FIRST_GPU,
    HOST,
    UNMAP_WAIT_S,
    Move,
    Placement,
    Segment,
    SegmentId,
    TierId,
)

T = TypeVar("T")


class SegmentMemory:
    """The mapping and the FD of every segment. The trio thread calls it, except where stated.

    A segment that cannot be made is counted as an error, and its tier orders it again later. A move
    that fails leaves its blocks where they were.
    """

    def __init__(
        self,
        store: MemoryStore,
        budget: MemoryBudget,
        devices: dict[TierId, Device],
        errors: ErrorCounts,
    ) -> None:
        self.devices = devices
        self.mappings: dict[SegmentId, Mapping] = {}
        self.exports = ExportCache()
        self.driver_is_off = False  # While suspended, a CUDA call might block until the resume.
        self.driver_calls = 0  # those under way that began while the driver was on
        self._memfds: dict[SegmentId, int] = {}
        self._store = store
        self._budget = budget
        self._errors = errors

    def spans(self, placement: Placement) -> tuple[Spans, bool]:
        """Where these blocks lie in this process, and whether any is on a GPU."""
        ids, inverse = np.unique(placement.segments, return_inverse=True)
        mapped = [self.mappings[each] for each in ids.tolist()]
        bases = np.array([each.address for each in mapped], np.int64)
        on_gpu = any(isinstance(each, GpuMapping) for each in mapped)
        return Spans.of(bases[inverse] + placement.offsets, placement.block_bytes), on_gpu

    def descriptor(self, segment: SegmentId) -> contextlib.AbstractContextManager[int]:
        """The FD to send to an importer."""
        if segment in self._memfds:
            return contextlib.nullcontext(self._memfds[segment])
        return self.exports.pinned(segment)

    def copy_by_gpu(self, source: Spans, target: Spans) -> None:
        """Call it on a worker thread, with the blocks held. It leaves no copy running."""
        if self.driver_is_off:
            raise Fault(Cause.DRAINING, "the GPU tier is suspended")
        for device, pieces in self._pieces_by_device(source, target).items():
            with device.current():
                try:
                    for piece in pieces:
                        device.copy(*piece, THREAD_STREAM)
                finally:
                    device.synchronize(THREAD_STREAM)

    def kernel_bytes(self) -> int:
        """What the kernel says the host segments take."""
        return sum(os.fstat(fd).st_blocks * 512 for fd in self._memfds.values())

    async def call_driver(self, work: Callable[[], T]) -> T:
        """Runs `work` on a worker thread. A suspend waits until that has returned."""
        counts = not self.driver_is_off
        self.driver_calls += counts
        try:
            return await trio.to_thread.run_sync(work)
        finally:
            self.driver_calls -= counts

    async def keep_segments(self, tier: TierId, changed: Signal) -> None:
        """The task that frees the segments that a tier is done with, and makes its orders."""
        on_host, room = tier == HOST, self._store.room
        while True:
            notified = changed.next
            if (on_host or not self.driver_is_off) and (disposable := room.disposable(tier)):
                await self._destroy(disposable)
            elif (on_host or not room.gpu_suspended) and (order := room.next_order(tier)):
                await self._make(order)
            else:
                await notified.wait()

    async def move_blocks(self, requested: Signal) -> None:
        """The task that copies blocks to other slots, as the store plans."""
        store = self._store
        while True:
            notified = requested.next
            paused = store.draining or store.room.gpu_suspended
            move = store.moves.plan(trio.current_time(), may_promote=not paused)
            if move is None:
                # A tier stops waiting for an unmap after a time, and no signal tells of that.
                with trio.move_on_after(UNMAP_WAIT_S):
                    await notified.wait()
                continue
            try:
                await self._move(move)
            except Fault as fault:
                self._errors.note("move", fault)
                store.moves.finish(move, trio.current_time(), copied=False)
            else:
                store.moves.finish(move, trio.current_time(), copied=True)

    def close(self) -> None:
        if not self.driver_is_off:  # Otherwise the process's exit frees it all.
            while self.mappings:
                segment, mapping = self.mappings.popitem()
                self._release(segment, mapping, self._memfds.pop(segment, None))

    def _pieces_by_device(
        self, source: Spans, target: Spans
    ) -> dict[Device, list[tuple[int, int, int]]]:
        """Each GPU copies what lies on it, since it cannot reach another's."""
        by_ordinal = {each.ordinal: each for each in self.devices.values()}
        first, *others = by_ordinal.values()
        pieces: dict[Device, list[tuple[int, int, int]]] = {}

        def assign(to: int, start: int, size_bytes: int) -> None:
            device, range_at = first, first.tracker.range_at
            if others and (mapped := range_at(to) or range_at(start)):
                device = by_ordinal[mapped.allocation.ordinal]
            pieces.setdefault(device, []).append((to, start, size_bytes))

        source.copy_to(target, assign)
        return pieces

    async def _move(self, move: Move) -> None:
        (source, from_gpu), (target, to_gpu) = map(self.spans, (move.source, move.target))
        if not (from_gpu or to_gpu):
            await trio.to_thread.run_sync(source.copy_to, target)
            return
        ids = np.union1d(move.source.segments, move.target.segments)
        mapped, device = [self.mappings[each] for each in ids.tolist()], self.devices[FIRST_GPU]

        def copy() -> None:
            for each in mapped:
                if isinstance(each, HostMapping):
                    each.pin_for(device)  # A checkpoint may have unpinned it.
            self.copy_by_gpu(source, target)

        await self.call_driver(copy)

    async def _make(self, segment: Segment) -> None:
        name = FIRST_GPU if segment.tier == HOST else segment.tier
        device = None if self.driver_is_off else self.devices.get(name)
        try:
            fd, mapping = await self.call_driver(functools.partial(self._create, segment, device))
        except (OSError, Fault) as error:
            self._errors.note(f"{_account(segment)}_segment", error)
            self._store.room.not_made(segment, trio.current_time())
        else:
            self.mappings[segment.id] = mapping
            if fd is not None:
                self._memfds[segment.id] = fd
            self._budget.charge(_account(segment), segment.size_bytes)
            self._store.room.made(segment)

    def _create(self, segment: Segment, device: Device | None) -> tuple[int | None, Mapping]:
        if segment.tier == HOST:
            return mappings.create_host(segment.size_bytes, device)
        assert device is not None
        mapping = mappings.create_gpu(segment.size_bytes, device)
        self.exports.offer(segment.id, mapping.export)
        self.export_ahead(segment.id)
        return None, mapping

    def export_ahead(self, segment: SegmentId) -> None:
        """Makes a GPU segment's FD on a worker thread, so that the trio thread need not.

        If this fails, it is tried again when a client wants the FD.
        """
        with contextlib.suppress(Fault), self.exports.pinned(segment):
            pass

    async def _destroy(self, segment: Segment) -> None:
        parts = (segment.id, self.mappings.pop(segment.id), self._memfds.pop(segment.id, None))
        with trio.CancelScope(shield=True):
            await self.call_driver(functools.partial(self._release, *parts))
        self._budget.refund(_account(segment), segment.size_bytes)
        self._store.room.destroyed(segment)
        await trio.lowlevel.checkpoint()

    def _release(self, segment: SegmentId, mapping: Mapping, memfd: int | None) -> None:
        if memfd is None:
            self.exports.drop(segment)
        else:
            os.close(memfd)
        mapping.close()


def _account(segment: Segment) -> Account:
    return "host" if segment.tier == HOST else "gpu"
