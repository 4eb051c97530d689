"""Suspend and resume: the server gives its GPUs back, and later has its blocks again. Trio thread.

A request only begins the work. The operator follows it in status, so no reply has to wait. The GPU
blocks wait in carriers: host buffers whose room is borrowed from the host tier.
"""

import functools
import time
from collections.abc import Callable, Iterator
from enum import StrEnum

import trio

from gpucache.base.sizes import format_size
from gpucache.errors import Cause, Fault
from gpucache.memory.budget import MemoryBudget
from gpucache.memory.carriers import Carriers
from gpucache.memory.mappings import GpuMapping, HostMapping
from gpucache.server.error_counts import ErrorCounts, log
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import FIRST_GPU, Segment
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.status import SuspensionStatus

_POLL_S = 0.002
_ROLLBACK_S = 60.0
_MAX_NAMED = 8


class Phase(StrEnum):
    SERVING = "serving"
    SUSPENDING = "suspending"
    SUSPENDED = "suspended"
    RESUMING = "resuming"


class Suspension:
    """The phase of the GPU tier, and the task that changes it. Only the trio thread calls it.

    A suspend that fails is undone, so the tier serves again. If that or a resume fails, the tier
    stays suspended with its blocks in the carriers, and a resume can be tried again. `on_change`
    wakes the tasks that keep segments and notify their importers.
    """

    def __init__(
        self,
        store: MemoryStore,
        segment_memory: SegmentMemory,
        budget: MemoryBudget,
        errors: ErrorCounts,
        on_change: Callable[[], None],
    ) -> None:
        self._store = store
        self._room = store.room
        self._memory = segment_memory
        self._budget = budget
        self._errors = errors
        self._on_change = on_change
        self._send_request, self._requests = trio.open_memory_channel[m.Suspend | m.Resume](1)
        self._phase = Phase.SERVING
        self._failure: str | None = None
        self._carriers = Carriers([])
        self._lent_bytes = 0
        self._released_bytes = 0
        self._seconds: dict[str, float] = {}

    def begin(self, request: m.Suspend | m.Resume) -> None:
        """Does nothing if a change is under way, or if the tier is already as the request asks."""
        before, during = Phase.SERVING, Phase.SUSPENDING
        if isinstance(request, m.Resume):
            before, during = Phase.SUSPENDED, Phase.RESUMING
        if self._phase in (Phase.SERVING, Phase.SUSPENDED):
            self._failure = None
        if self._phase is before:
            self._phase = during
            self._send_request.send_nowait(request)

    def describe(self) -> SuspensionStatus:
        seconds = self._seconds | self._carriers.step_seconds
        return SuspensionStatus(
            phase=self._phase.value,
            failure=self._failure,
            checkpointed=self._carriers.checkpointed,
            released_bytes=self._released_bytes,
            step_seconds={step: round(each, 6) for step, each in seconds.items()},
        )

    async def run(self) -> None:
        async for request in self._requests:
            try:
                if isinstance(request, m.Suspend):
                    await self._suspend(request.timeout_ms / 1000, request.checkpoint)
                else:
                    await self._resume(request.timeout_ms / 1000)
            except Fault as fault:
                self._failure = str(fault)
                self._errors.note(type(request).__name__.lower(), fault)
            self._phase = Phase.SUSPENDED if self._room.gpu_suspended else Phase.SERVING
            log.info("the GPU tier is %s", self._phase)

    async def _suspend(self, timeout_s: float, checkpoint: bool) -> None:
        if blockers := list(self._preflight()):
            raise Fault(Cause.BUSY, _listed(blockers))
        give_up_at = trio.current_time() + timeout_s
        self._carriers, self._seconds = Carriers([]), {}
        self._room.set_gpu_suspended(True)
        self._on_change()
        try:
            await self._wait_until_clear("unmap", self._gpu_users, give_up_at)
            self._memory.driver_is_off = True
            await self._wait_until_clear("quiesce", self._driver_users, give_up_at)
            kept = self._gpu_mappings(lambda each: each.used > 0)
            blank = self._gpu_mappings(lambda each: not each.used)
            await self._borrow(sum(each.size_bytes for each in kept), give_up_at)
            self._carriers = Carriers(kept, blank)
            await self._stow(max(0.0, give_up_at - trio.current_time()), checkpoint)
        except Fault as fault:
            try:
                await self._resume(_ROLLBACK_S)
            except Fault as worse:
                self._note_released()
                raise Fault(fault.cause, f"{fault}; undoing it failed too: {worse}") from None
            raise
        self._note_released()

    async def _stow(self, timeout_s: float, checkpoint: bool) -> None:
        pinned = [each for each in self._memory.mappings.values() if isinstance(each, HostMapping)]
        await _in_thread(self._memory.exports.quiesce, timeout_s)
        await _in_thread(self._carriers.move_to_host, timeout_s)
        try:
            if checkpoint:
                await _in_thread(self._carriers.take_checkpoint, timeout_s, pinned)
        except Fault as fault:
            raise Fault(fault.cause, f"{fault}; try it without the driver's checkpoint") from None

    async def _resume(self, timeout_s: float) -> None:
        await _in_thread(self._carriers.move_to_gpu, timeout_s)
        self._budget.charge("gpu", self._released_bytes)
        self._released_bytes = 0
        self._memory.exports.resume()
        for segment in self._room.gpu_segments():
            await _in_thread(self._memory.export_ahead, segment.id)
        self._memory.driver_is_off = False
        self._room.set_gpu_suspended(False)
        self._on_change()
        await _in_thread(self._carriers.free)
        self._budget.refund("carrier", self._budget.allocated["carrier"])
        self._room.lend(-self._lent_bytes)
        self._lent_bytes = 0

    def _note_released(self) -> None:
        self._released_bytes = self._budget.allocated["gpu"]
        self._budget.refund("gpu", self._released_bytes)

    # What is in the way

    def _preflight(self) -> Iterator[str]:
        if not self._memory.devices:
            yield "this server has no GPU tier; only one started with --gpu-memory has"
            return
        yield from self._memory.devices[FIRST_GPU].tracker.blockers()
        needed = sum(each.size_bytes for each in self._room.gpu_segments() if each.used)
        if needed > self._room.host_bytes:
            yield (
                f"carriers of {format_size(needed)} do not fit in host memory of "
                f"{format_size(self._room.host_bytes)}; raise --host-memory"
            )
        on_gpu = {each.id for each in self._room.gpu_segments()}
        for holder in self._store.holders:
            overdue = (self._store.placement(e) for e in holder.leases.values() if e.expired)
            if any(on_gpu.intersection(each.segments.tolist()) for each in overdue):
                yield f"{holder.name} is stuck in an expired lease; end its process"

    def _gpu_users(self) -> Iterator[str]:
        segments = self._room.gpu_segments()
        yield from _importers(segments)
        if any(map(self._room.is_held, segments)):
            names = [each.name for each in self._store.holders if each.leases]
            yield f"GPU blocks are still being read (leases: {', '.join(names[:_MAX_NAMED])})"

    def _driver_users(self) -> Iterator[str]:
        if self._memory.driver_calls:
            yield "a call of the CUDA driver has not returned"

    async def _wait_until_clear(
        self, step: str, blockers: Callable[[], Iterator[str]], give_up_at: float
    ) -> None:
        began = time.perf_counter()
        while found := list(blockers()):
            if trio.current_time() > give_up_at:
                raise Fault(Cause.TIMEOUT, f"time ran out: {_listed(found)}")
            await trio.sleep(max(_POLL_S, (time.perf_counter() - began) / 20))
        self._seconds[step] = time.perf_counter() - began

    # Room for carriers

    async def _borrow(self, size_bytes: int, give_up_at: float) -> None:
        if size_bytes > self._room.host_bytes:  # A promotion ended since the preflight.
            raise Fault(Cause.FULL, _listed(list(self._preflight())))
        self._room.lend(size_bytes)
        self._lent_bytes = size_bytes
        await self._wait_until_clear("make_room", self._clear_host_room, give_up_at)
        self._budget.charge("carrier", size_bytes)

    def _clear_host_room(self) -> Iterator[str]:
        """Retires the least recently used host segments, and yields what still holds room."""
        if in_use_bytes := self._room.clear_lent(trio.current_time()):
            yield f"{format_size(in_use_bytes)} of host room for carriers is still in use"
            yield from _importers(list(self._room.retired_on_host()))

    def _gpu_mappings(self, chosen: Callable[[Segment], bool]) -> list[GpuMapping]:
        found = (
            self._memory.mappings[each.id] for each in self._room.gpu_segments() if chosen(each)
        )
        return [each for each in found if isinstance(each, GpuMapping)]


def _importers(segments: list[Segment]) -> Iterator[str]:
    for name in sorted({name for each in segments for name in each.importers}):
        yield f"{name} has not unmapped; let its process run, or end it"


def _listed(blockers: list[str]) -> str:
    more = len(blockers) - _MAX_NAMED
    return "; ".join(blockers[:_MAX_NAMED]) + (f"; and {more} more" if more > 0 else "")


# These threads are abandoned when the server stops, which must not wait for a driver that hangs.
_in_thread = functools.partial(trio.to_thread.run_sync, abandon_on_cancel=True)
