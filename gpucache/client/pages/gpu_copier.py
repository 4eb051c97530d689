"""Copies between blocks and GPU pages, on the threads that run a transfer.

Blocks in host memory cross PCIe by DMA, which leaves the GPU's processors to the engine. The DMA
ends in a fixed staging ring, from which the kernel scatters the bytes into pages; a save goes the
other way. The kernel reaches two kinds of block directly: those on the GPU, and host blocks that
are too scattered for DMA to be quick.

A copy is divided three times:

- A round is as many blocks as one table of addresses and page ids holds.
- A band is a range of bytes within a block. A round copies one band of all its blocks before the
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
from dataclasses import dataclass, field

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.client.pages.bounce import BounceBuffers
from gpucache.client.pages.interface import PageCopy, stretches_of
from gpucache.cuda.device import KERNEL_THREADS, Device
from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Addresses, view_at

RING_SLOT_BYTES = 32 << 20
TABLE_ENTRIES = 1 << 17  # A round has at most this many block addresses and page ids together.
_RING_SLOTS = 2
_ROUNDS_QUEUED = 2
_LEAST_DMA_BYTES = 1 << 20
_THREAD_BLOCKS_OVER_PCIE = 32  # This many fill the link, and leave most of the GPU to the engine.
_THREAD_BLOCKS_PER_PROCESSOR = 4


@dataclass(frozen=True, slots=True)
class Band:
    """Neighbouring tiles, which cover a block from `start` to `stop` and fit in a ring slot."""

    tiles_address: int
    tile_count: int
    start: int
    stop: int
    layers_done: int | None  # If the band ends a group of layers, this many are then complete.


@dataclass(frozen=True, slots=True)
class _Slot:
    """A slot of the ring. Its own stream orders its DMA and its kernel, and lets slots overlap."""

    address: int
    stream: int


@dataclass(slots=True)
class _Table:
    """Room for one round's block addresses and page ids, which is reused once the round is done."""

    on_device: int
    on_host: int
    events: list[int]  # There is one for each stream.
    pending: list[int] = field(default_factory=list)  # These events end the round that uses it.
    is_on_ring: bool = False  # whether that round has work on a slot's stream


@dataclass(frozen=True, slots=True)
class _Round:
    """Blocks whose table is on the device: first those on the GPU, then those on the host."""

    addresses: Addresses
    on_gpu: int
    addresses_at: int
    page_ids_at: int
    pages_per_block: int
    to_pages: bool
    stream: int  # for the table, and for the blocks that the kernel reaches directly
    slots: Iterator[_Slot]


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

            device.load_kernel()
            self._main, *slot_streams = self._streams = [
                own(device.create_stream(), device.destroy_stream) for _ in range(1 + _RING_SLOTS)
            ]
            self._slots = [
                _Slot(own(device.allocate(RING_SLOT_BYTES), device.free), s) for s in slot_streams
            ]
            self._ring = itertools.cycle(self._slots)
            self._tables = [
                _Table(
                    own(device.allocate(8 * TABLE_ENTRIES), device.free),
                    own(device.allocate_pinned(8 * TABLE_ENTRIES), device.free_pinned),
                    [own(device.create_event(), device.destroy_event) for _ in self._streams],
                )
                for _ in range(_ROUNDS_QUEUED)
            ]
            self._next_tables = itertools.cycle(self._tables)
            self._owned = owned.pop_all()

    @contextlib.contextmanager
    def copying(self, job: PageCopy, bands: list[Band], block_bytes: int) -> Iterator[None]:
        """Entering queues the copy, and leaving waits for it.

        Another copy may be queued in between, which the GPU then starts without a gap.
        """
        count, per_block = job.page_ids.shape
        step = TABLE_ENTRIES // (1 + per_block)
        pending: list[int] = []
        try:
            with self._locked(job.deadline), self.device.current():
                if self._suspended:
                    raise Fault(Cause.CANCELLED, "the client is suspended; call its resume()")
                for start in range(0, count, step):
                    table = next(self._next_tables)
                    # Only the last round is waited for at the end, so earlier ones must be done.
                    self._finish(pending)
                    self._finish(table.pending)
                    chosen = slice(start, start + step)
                    table.pending = pending = self._queue_round(
                        job, chosen, table, bands, block_bytes
                    )
            yield
            with self.device.current():
                self._finish(pending)
        except BaseException:
            self._drain()
            raise

    def upload(self, address: int, table: Addresses) -> None:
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

    def _queue_round(
        self, job: PageCopy, chosen: slice, table: _Table, bands: list[Band], block_bytes: int
    ) -> list[int]:
        """Queue a round's copies, and return the events that happen once they are done."""
        device, on_gpu = self.device, job.places.on_gpu[chosen]
        fits = len(on_gpu) * block_bytes <= RING_SLOT_BYTES and not (job.on_layers or on_gpu.any())
        blocks = self._upload(job, chosen, table, next(self._ring) if fits else None)
        on_host = blocks.addresses[blocks.on_gpu :]
        stretches = list(stretches_of(on_host, block_bytes)) if len(on_host) else []
        # A layer's events stand for the load's earlier leases too, which may still be in the ring.
        table.is_on_ring = bool(stretches) or any(
            each.pending and each.is_on_ring for each in self._tables
        )
        streams = self._streams if table.is_on_ring and not fits else [blocks.stream]
        if stretches and not fits:
            device.record(table.events[0], self._main)
            for stream in streams[1:]:
                device.order_after(stream, table.events[0])
        for band in bands:
            job.deadline.left_s()  # This raises after a timeout or a cancellation.
            if blocks.on_gpu:
                self._launch(blocks, band, 0, blocks.on_gpu)
            if len(on_host) * (band.stop - band.start) > len(stretches) * _LEAST_DMA_BYTES:
                self._through_ring(blocks, band, stretches, block_bytes, job.deadline)
            elif stretches:
                self._launch(blocks, band, blocks.on_gpu, len(on_host), _THREAD_BLOCKS_OVER_PCIE)
            if job.on_layers and band.layers_done and chosen.stop >= len(job.page_ids):
                events = [device.create_event() for _ in streams]
                for event, stream in zip(events, streams, strict=True):
                    device.record(event, stream)
                job.on_layers(band.layers_done, events)
        for event, stream in zip(table.events, streams, strict=False):
            device.record(event, stream)
        return table.events[: len(streams)]

    def _finish(self, pending: list[int]) -> None:
        """Wait for a round's events.

        This needs no lock, because a table's events are recorded again only after they have
        happened.
        """
        for event in list(pending):
            self.device.wait_for(event)
        pending.clear()

    def _drain(self) -> None:
        with self.device.current():
            for stream in self._streams:
                self.device.synchronize(stream)

    def _upload(self, job: PageCopy, chosen: slice, table: _Table, only: _Slot | None) -> _Round:
        stream, slots = (only.stream, itertools.repeat(only)) if only else (self._main, self._ring)
        addresses, page_ids = job.places.addresses[chosen], job.page_ids[chosen]
        on_gpu = int(np.count_nonzero(job.places.on_gpu[chosen]))
        if on_gpu < len(addresses):
            # In address order, host blocks make the longest stretches.
            order = np.lexsort((addresses, ~job.places.on_gpu[chosen]))
            addresses, page_ids = addresses[order], page_ids[order]
        count, entries = len(addresses), len(addresses) + page_ids.size
        words = np.frombuffer(view_at(table.on_host, 8 * entries), np.int64)
        words[:count], words[count:] = addresses, page_ids.ravel()
        self.device.copy(table.on_device, table.on_host, 8 * entries, stream)
        tables = (table.on_device, table.on_device + 8 * count)
        return _Round(addresses, on_gpu, *tables, page_ids.shape[1], job.to_pages, stream, slots)

    def _through_ring(
        self,
        blocks: _Round,
        band: Band,
        stretches: list[tuple[int, int]],
        block_bytes: int,
        deadline: Deadline,
    ) -> None:
        width = band.stop - band.start
        pitch = -(-width // 16) * 16
        for chunk in _chunks(stretches, RING_SLOT_BYTES // pitch):
            deadline.left_s()
            slot, first, count = next(blocks.slots), chunk[0][0], chunk[-1][1] - chunk[0][0]
            if not blocks.to_pages:
                self._launch(blocks, band, blocks.on_gpu + first, count, staged=(slot, pitch))
            for start, stop in chunk:
                ring = (slot.address + (start - first) * pitch, pitch)
                host = (int(blocks.addresses[blocks.on_gpu + start]) + band.start, block_bytes)
                target, source = (ring, host) if blocks.to_pages else (host, ring)
                self.device.copy_rows(target, source, width, stop - start, slot.stream)
            if blocks.to_pages:
                self._launch(blocks, band, blocks.on_gpu + first, count, staged=(slot, pitch))

    def _launch(
        self,
        blocks: _Round,
        band: Band,
        first: int,
        count: int,
        thread_blocks: int | None = None,
        staged: tuple[_Slot, int] | None = None,
    ) -> None:
        """Queue the kernel for one band of `count` blocks. `staged` is their slot and pitch."""
        where, stream = (blocks.addresses_at + 8 * first, 0, 0), blocks.stream
        if staged is not None:
            slot, pitch = staged
            where, stream = (0, slot.address - band.start, pitch), slot.stream
        page_ids = blocks.page_ids_at + 8 * first * blocks.pages_per_block
        job = (
            band.tiles_address,
            band.tile_count,
            count,
            *where,
            page_ids,
            blocks.pages_per_block,
            blocks.to_pages,
        )
        most = thread_blocks or _THREAD_BLOCKS_PER_PROCESSOR * self.device.processors
        needed = -(-count * band.tile_count * 32 // KERNEL_THREADS)
        self.device.launch(job, min(most, needed), stream)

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
