"""Copies between blocks and GPU pages, on the threads that run a transfer.

Blocks in host memory cross PCIe by DMA, which leaves the GPU's processors to the engine. The DMA
ends in a fixed staging ring, from which the kernel scatters the bytes into pages; a save goes the
other way. The kernel reaches two kinds of block directly: those on the GPU, and host blocks that
are too scattered for DMA to be quick. Blocks stay in their stored form as far as the kernel.

A copy is divided three times:

- A round is as many blocks as one table of addresses and page ids holds.
- A band is a range of frames within a block. A round copies one band of all its blocks before the
  next band, so the first layers arrive first.
- A chunk is as many blocks as one ring slot holds a band of. It takes one launch of the kernel, and
  one DMA for each stretch of blocks that lie end to end.

Each driver call makes the engine wait for the GIL. So a copy that fits in one slot, as a lane's
does, runs wholly on that slot's stream, and needs no events between streams.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucache.base.deadline import Deadline
from gpucache.client.pages.bounce import BounceBuffers
from gpucache.client.pages.gpu_plan import RING_SLOT_BYTES, Band, Plan
from gpucache.client.pages.gpu_rounds import TABLE_WORDS, Completion, Round, Table, round_blocks
from gpucache.client.pages.interface import PageCopy, stretches_of
from gpucache.cuda.device import KERNEL_THREADS, KERNELS, Device
from gpucache.errors import Cause, Fault

_RING_SLOTS = 2
_ROUNDS_QUEUED = 2
_LEAST_DMA_BYTES = 1 << 20
_THREAD_BLOCKS_OVER_PCIE = 32  # This many fill the link, and leave most of the GPU to the engine.
_THREAD_BLOCKS_PER_PROCESSOR = 12  # Three run at once. Four waves of them end more evenly.


@dataclass(frozen=True, slots=True)
class _Slot:
    """A slot of the ring. Its own stream orders its DMA and its kernel, and lets slots overlap."""

    address: int
    stream: int


class GpuCopier:
    """The streams, staging ring and tables of one direction on one GPU. Any thread may call.

    A lock lets one thread at a time queue its copies, and each then waits for its own without the
    lock. After a failure or a timeout, `copying` waits for all the streams before it raises, so
    nothing touches the blocks or the pages afterwards.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._lock = threading.Lock()
        self._suspended = False
        self.bounce = BounceBuffers(device)
        with contextlib.ExitStack() as owned, device.current():

            def own(value: int, release: Callable[[int], None]) -> int:
                owned.callback(self.release, release, value)
                return value

            device.load_kernels()
            self._main, *slot_streams = self._streams = [
                own(device.create_stream(), device.destroy_stream) for _ in range(1 + _RING_SLOTS)
            ]
            self._slots = [
                _Slot(own(device.allocate(RING_SLOT_BYTES), device.free), s) for s in slot_streams
            ]
            self._ring = itertools.cycle(self._slots)
            self._tables = [
                Table(
                    own(device.allocate(8 * TABLE_WORDS), device.free),
                    own(device.allocate_pinned(8 * TABLE_WORDS), device.free_pinned),
                    [own(device.create_event(), device.destroy_event) for _ in self._streams],
                )
                for _ in range(_ROUNDS_QUEUED)
            ]
            self._next_tables = itertools.cycle(self._tables)
            self._owned = owned.pop_all()

    @contextlib.contextmanager
    def copying(self, job: PageCopy, plan: Plan) -> Iterator[None]:
        """Entering queues the copy, and leaving waits for it and fills in the job's checks.

        Another copy may be queued in between, which the GPU then starts without a gap.
        """
        device, step, rounds = self.device, round_blocks(job.page_ids.shape[1]), []
        # A failed round has no events, so it is drained before another thread can take its table.
        with self._locked(job.deadline), device.current(), self._drained_on_failure():
            if self._suspended:
                raise Fault(Cause.CANCELLED, "the client is suspended; call its resume()")
            for start in range(0, len(job.page_ids), step):
                table = next(self._next_tables)
                if table.latest:
                    table.latest.wait(device)
                blocks = Round(job, plan, slice(start, start + step), table)
                table.latest = self._queue_round(blocks, is_last=start + step >= len(job.page_ids))
                rounds.append((blocks, table.latest))
        with self._drained_on_failure():
            yield
            with device.current():
                for blocks, completion in rounds:
                    completion.wait(device)
                    blocks.note(completion)

    def upload(self, address: int, table: NDArray[np.uint32]) -> None:
        """Copy a table to the GPU, on a stream of ours so as not to wait for the engine's work."""
        self.device.copy(address, table.ctypes.data, table.nbytes, self._main)
        self.device.synchronize(self._main)

    def suspend(self, deadline: Deadline) -> None:
        """Wait for the copies under way and free the ring. Later copies fail until `resume`."""
        with self._locked(deadline), self.device.current():
            self._suspended = True
            self._drain()
            self.bounce.free_idle()
            for slot in self._slots:
                self.device.vacate(slot.address)

    def resume(self) -> None:
        with self._lock, self.device.current():
            for slot in self._slots:
                self.device.refill(slot.address)
            self._suspended = False

    def close(self) -> None:
        with self._lock:
            self.bounce.free_idle()
            self._owned.close()

    def _queue_round(self, blocks: Round, *, is_last: bool) -> Completion:
        device, job, table, size = self.device, blocks.job, blocks.table, blocks.plan.stored_bytes
        on_host = blocks.addresses[blocks.on_gpu :]
        only = None
        if len(on_host) * size <= RING_SLOT_BYTES and not (job.on_layers or blocks.on_gpu):
            only = next(self._ring)
        first, slots = (only.stream, itertools.repeat(only)) if only else (self._main, self._ring)
        device.copy(table.on_device, table.on_host, blocks.table_bytes, first)
        stretches = list(stretches_of(on_host, size)) if len(on_host) else []
        # A layer's events stand for the load's earlier leases too, which may still be in the ring.
        is_on_ring = bool(stretches) or any(
            each.latest and each.latest.is_on_ring for each in self._tables
        )
        streams = self._streams if is_on_ring and not only else [first]
        if stretches and not only:
            device.record(table.events[0], first)
            for stream in streams[1:]:
                device.order_after(stream, table.events[0])
        for band in blocks.plan.bands[job.on_layers is not None]:
            job.deadline.left_s()  # This raises after a timeout or a cancellation.
            if blocks.on_gpu:
                self._launch(blocks, band, 0, blocks.on_gpu, first)
            if len(on_host) * (band.stop - band.start) > len(stretches) * _LEAST_DMA_BYTES:
                self._through_ring(blocks, band, stretches, slots)
            elif stretches:
                self._launch(blocks, band, blocks.on_gpu, len(on_host), first, over_pcie=True)
            if job.on_layers and band.layers_done and is_last:
                events = [device.create_event() for _ in streams]
                for event, stream in zip(events, streams, strict=True):
                    device.record(event, stream)
                job.on_layers(band.layers_done, events)
        for event, stream in zip(table.events, streams, strict=False):
            device.record(event, stream)
        return Completion(table.events[: len(streams)], blocks.results, is_on_ring=is_on_ring)

    def _through_ring(
        self, blocks: Round, band: Band, stretches: list[tuple[int, int]], slots: Iterator[_Slot]
    ) -> None:
        width, to_pages = band.stop - band.start, blocks.job.to_pages
        pitch = -(-width // 16) * 16
        for chunk in _chunks(stretches, RING_SLOT_BYTES // pitch):
            blocks.job.deadline.left_s()
            slot, first, count = next(slots), chunk[0][0], chunk[-1][1] - chunk[0][0]
            staged = (slot.address - band.start, pitch)
            if not to_pages:
                self._launch(blocks, band, blocks.on_gpu + first, count, slot.stream, staged)
            for start, stop in chunk:
                ring = (slot.address + (start - first) * pitch, pitch)
                address = int(blocks.addresses[blocks.on_gpu + start]) + band.start
                host = (address, blocks.plan.stored_bytes)
                target, source = (ring, host) if to_pages else (host, ring)
                self.device.copy_rows(target, source, width, stop - start, slot.stream)
            if to_pages:
                self._launch(blocks, band, blocks.on_gpu + first, count, slot.stream, staged)

    def _launch(
        self,
        blocks: Round,
        band: Band,
        first: int,
        count: int,
        stream: int,
        staged: tuple[int, int] | None = None,
        *,
        over_pcie: bool = False,
    ) -> None:
        """Queue the kernel for one band of `count` blocks."""
        job = blocks.job_fields(band, first, count, staged)
        most = _THREAD_BLOCKS_PER_PROCESSOR * self.device.processors
        needed = -(-count * band.frame_count * 32 // KERNEL_THREADS)
        thread_blocks = min(needed, _THREAD_BLOCKS_OVER_PCIE if over_pcie else most)
        kernel = KERNELS[blocks.job.to_pages, blocks.job.is_packed]
        self.device.launch(kernel, job, thread_blocks, stream)

    def _drain(self) -> None:
        with self.device.current():
            for stream in self._streams:
                self.device.synchronize(stream)

    @contextlib.contextmanager
    def _drained_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._drain()
            raise

    @contextlib.contextmanager
    def _locked(self, deadline: Deadline) -> Iterator[None]:
        deadline.acquire(self._lock)
        try:
            yield
        finally:
            self._lock.release()

    def release(self, release: Callable[[int], None], value: int) -> None:
        """Free one of the driver's objects. If that fails, its context has died and freed it."""
        with contextlib.suppress(Fault), self.device.current():
            release(value)


def _chunks(stretches: list[tuple[int, int]], most: int) -> Iterator[list[tuple[int, int]]]:
    """Cut and group the stretches so that no group has more than `most` blocks."""
    chunk: list[tuple[int, int]] = []
    for start, stop in stretches:
        while start < stop:
            end = min(stop, (start // most + 1) * most)
            chunk.append((start, end))
            start = end
            if end % most == 0:
                yield chunk
                chunk = []
    if chunk:
        yield chunk
