"""Copies between blocks and GPU pages, through a fixed staging ring. One worker thread at a time.

Blocks in host memory cross PCIe by DMA, which leaves the engine its processors; a kernel then
scatters them from the ring. Blocks on the GPU, and host blocks too scattered for DMA to be quick,
are reached by the kernel alone.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gpucache.client.pages import PageCopy, runs
from gpucache.cuda.device import KERNEL_THREADS, Device
from gpucache.errors import Fault
from gpucache.memory.spans import Addresses, view_at
from gpucache.transport.deadline import Deadline, timed_out

RING_SLOT_BYTES = 32 << 20
TABLE_ENTRIES = 1 << 17  # block addresses and page ids of one round
_RING_SLOTS = 2
_LEAST_DMA_BYTES = 1 << 20
_THREAD_BLOCKS_OVER_PCIE = 32  # enough to fill the link
_THREAD_BLOCKS_A_PROCESSOR = 4


@dataclass(frozen=True, slots=True)
class Band:
    """Neighbouring tiles of a block, no more than a ring slot holds."""

    tiles_address: int
    tile_count: int
    start: int
    stop: int
    layers_done: int | None  # if it ends a group of layers


@dataclass(frozen=True, slots=True)
class _Slot:
    address: int
    filled: int
    emptied: int


@dataclass(frozen=True, slots=True)
class _Round:
    """Blocks whose tables are on the device: first those on the GPU, then those on the host."""

    addresses: Addresses
    on_gpu: int
    addresses_at: int
    page_ids_at: int
    pages_per_block: int
    to_pages: bool


class GpuCopier:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._lock = threading.RLock()
        self._bounce = (0, 0)
        with contextlib.ExitStack() as owned, device.current():

            def own(value: int, release: Callable[[int], None]) -> int:
                owned.callback(self._release, release, value)
                return value

            device.load_kernel()
            self._dma, self._kernels = (
                own(device.create_stream(), device.destroy_stream) for _ in "ab"
            )
            self._table_at = own(device.allocate(8 * TABLE_ENTRIES), device.free)
            self._table_from = own(device.allocate_pinned(8 * TABLE_ENTRIES), device.free_pinned)
            self._table = np.frombuffer(view_at(self._table_from, 8 * TABLE_ENTRIES), np.int64)
            self._ring = itertools.cycle(
                [
                    _Slot(
                        own(device.allocate(RING_SLOT_BYTES), device.free),
                        own(device.create_event(), device.destroy_event),
                        own(device.create_event(), device.destroy_event),
                    )
                    for _ in range(_RING_SLOTS)
                ]
            )
            self._owned = owned.pop_all()

    def copy(self, job: PageCopy, bands: list[Band], block_bytes: int) -> None:
        count, per_block = job.page_ids.shape
        step = TABLE_ENTRIES // (1 + per_block)
        with self._turn(job.deadline), self.device.current():
            for start in range(0, count, step):
                try:
                    self._queue_round(job, slice(start, start + step), bands, block_bytes)
                finally:
                    self.device.synchronize(self._kernels)
                    self.device.synchronize(self._dma)

    @contextlib.contextmanager
    def bounce(self, size_bytes: int, deadline: Deadline) -> Iterator[int]:
        with self._turn(deadline):
            if size_bytes > self._bounce[1]:
                self._free_bounce()
                with self.device.current():
                    self._bounce = (self.device.allocate_pinned(size_bytes), size_bytes)
            yield self._bounce[0]

    def close(self) -> None:
        with self._lock:
            self._free_bounce()
            self._owned.close()

    def _queue_round(
        self, job: PageCopy, chosen: slice, bands: list[Band], block_bytes: int
    ) -> None:
        blocks = self._upload(job, chosen)
        on_host = blocks.addresses[blocks.on_gpu :]
        stretches = list(runs(on_host, block_bytes)) if len(on_host) else []
        for band in bands:
            job.deadline.left_s()
            if blocks.on_gpu:
                self._launch(blocks, band, 0, blocks.on_gpu)
            if len(on_host) * (band.stop - band.start) >= len(stretches) * _LEAST_DMA_BYTES:
                self._through_ring(blocks, band, stretches, block_bytes, job.deadline)
            else:
                self._launch(blocks, band, blocks.on_gpu, len(on_host), _THREAD_BLOCKS_OVER_PCIE)
            if job.on_layers and band.layers_done and chosen.stop >= len(job.page_ids):
                event = self.device.create_event()
                self.device.record(event, self._kernels)
                job.on_layers(band.layers_done, event)

    def _upload(self, job: PageCopy, chosen: slice) -> _Round:
        on_gpu = job.places.on_gpu[chosen]
        # In address order, host blocks make the longest stretches.
        order = np.lexsort((job.places.addresses[chosen], ~on_gpu))
        addresses, page_ids = job.places.addresses[chosen][order], job.page_ids[chosen][order]
        count, entries = len(addresses), len(addresses) + page_ids.size
        self._table[:count], self._table[count:entries] = addresses, page_ids.ravel()
        self.device.copy(self._table_at, self._table_from, 8 * entries, self._kernels)
        tables = (self._table_at, self._table_at + 8 * count)
        return _Round(addresses, int(on_gpu.sum()), *tables, page_ids.shape[1], job.to_pages)

    def _through_ring(
        self,
        blocks: _Round,
        band: Band,
        stretches: list[tuple[int, int]],
        block_bytes: int,
        deadline: Deadline,
    ) -> None:
        device, width = self.device, band.stop - band.start
        pitch = -(-width // 16) * 16
        first_stream, second_stream = (self._dma, self._kernels)[:: 1 if blocks.to_pages else -1]
        for chunk in _chunks(stretches, RING_SLOT_BYTES // pitch):
            deadline.left_s()
            slot, first, count = next(self._ring), chunk[0][0], chunk[-1][1] - chunk[0][0]
            staged = (slot.address - band.start, pitch)
            device.order_after(first_stream, slot.emptied)
            if not blocks.to_pages:
                self._launch(blocks, band, blocks.on_gpu + first, count, staged=staged)
                device.record(slot.filled, first_stream)
                device.order_after(second_stream, slot.filled)
            for start, stop in chunk:
                ring = (slot.address + (start - first) * pitch, pitch)
                host = (int(blocks.addresses[blocks.on_gpu + start]) + band.start, block_bytes)
                target, source = (ring, host) if blocks.to_pages else (host, ring)
                device.copy_rows(target, source, width, stop - start, self._dma)
            if blocks.to_pages:
                device.record(slot.filled, first_stream)
                device.order_after(second_stream, slot.filled)
                self._launch(blocks, band, blocks.on_gpu + first, count, staged=staged)
            device.record(slot.emptied, second_stream)

    def _launch(
        self,
        blocks: _Round,
        band: Band,
        first: int,
        count: int,
        thread_blocks: int | None = None,
        staged: tuple[int, int] | None = None,
    ) -> None:
        where = (0, *staged) if staged else (blocks.addresses_at + 8 * first, 0, 0)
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
        most = thread_blocks or _THREAD_BLOCKS_A_PROCESSOR * self.device.processors
        needed = -(-count * band.tile_count * 32 // KERNEL_THREADS)
        self.device.launch(job, min(most, needed), self._kernels)

    @contextlib.contextmanager
    def _turn(self, deadline: Deadline) -> Iterator[None]:
        if not self._lock.acquire(timeout=deadline.left_s()):
            raise timed_out()
        try:
            yield
        finally:
            self._lock.release()

    def _free_bounce(self) -> None:
        (address, _), self._bounce = self._bounce, (0, 0)
        if address:
            self._release(self.device.free_pinned, address)

    def _release(self, release: Callable[[int], None], value: int) -> None:
        with contextlib.suppress(Fault), self.device.current():  # a dead context has freed it
            release(value)


def _chunks(stretches: list[tuple[int, int]], most: int) -> Iterator[list[tuple[int, int]]]:
    """The stretches again, cut and grouped so that no group has more than `most` blocks."""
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
