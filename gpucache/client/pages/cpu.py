"""Pages in host memory, which NumPy copies on the threads that run a transfer."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucache.base import packing
from gpucache.base.deadline import Deadline
from gpucache.client.pages.interface import PageCopy, layer_groups, stretches_of
from gpucache.client.pages.layout import Layout, Part
from gpucache.cuda.device import Device
from gpucache.memory.spans import Addresses, Spans, array_at, view_at
from gpucache.transport.checks import Checks

_STEP_BYTES = 1 << 20  # A gather makes a temporary copy, which should fit in the CPU's cache.
_STAGED_BYTES = 8 << 20


class CpuPages:
    """`Pages` in host memory. Several threads may copy at once.

    A copy is complete once `copying` has been entered. One that times out or is cancelled stops
    between two steps, and leaves its target partly written.
    """

    device: Device | None = None

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._views = [_pages_view(part, layout.page_count) for part in layout.parts]

    @contextlib.contextmanager
    def copying(self, job: PageCopy) -> Iterator[None]:
        checks, size = job.checks, self._layout.block_bytes
        if checks and (job.is_packed or (checks.wants_crcs and not job.to_pages)):
            self._copy_staged(job, checks)
        else:
            self._copy_raw(job, job.places.addresses)
            if checks:
                checks.note_bytes(0, Spans.of(job.places.addresses, size), size)
        yield

    def _copy_staged(self, job: PageCopy, checks: Checks) -> None:
        """Pass the blocks through memory of our own, where nobody else can change them."""
        raw_bytes = self._layout.block_bytes
        size = packing.stored_bytes(raw_bytes, job.is_packed)
        step = min(max(1, _STAGED_BYTES // raw_bytes), len(job.page_ids))
        raw = np.empty((step, raw_bytes), np.uint8)
        stored = np.empty((step, size), np.uint8) if job.is_packed else raw
        for first in range(0, len(job.page_ids), step):
            part = dataclasses.replace(job, page_ids=job.page_ids[first:][:step], on_layers=None)
            count = len(part.page_ids)
            staged, addresses = (
                Spans.of_array(stored[:count]),
                raw.ctypes.data + raw_bytes * np.arange(count),
            )
            slots = Spans.of(job.places.addresses[first:][:count], size)
            if job.to_pages:
                slots.copy_to(staged)
                for index in range(count):
                    job.deadline.left_s()
                    packing.unpack(stored[index], raw[index])
                self._copy_raw(part, addresses)
            else:
                self._copy_raw(part, addresses)
                for index in range(count) if job.is_packed else ():
                    job.deadline.left_s()
                    checks.rejected[first + index] = not packing.pack(raw[index], stored[index])
                staged.copy_to(slots)
            checks.note_bytes(first, staged, size)
        if job.on_layers:
            job.on_layers(self._layout.layers, [])

    def _copy_raw(self, job: PageCopy, addresses: Addresses) -> None:
        layout = self._layout
        stretches = [
            (
                view_at(int(addresses[start]), (stop - start) * layout.block_bytes),
                job.page_ids[start:stop],
            )
            for start, stop in stretches_of(addresses, layout.block_bytes)
        ]
        first = 0
        for end in layer_groups(layout.layers, by_layer=job.on_layers is not None):
            for part, pages in zip(layout.parts, self._views, strict=True):
                if first <= part.layer < end:
                    for blocks, page_ids in stretches:
                        self._copy_part(job, part, pages, blocks, page_ids)
            if job.on_layers:
                job.on_layers(end, [])
            first = end

    def _copy_part(
        self,
        job: PageCopy,
        part: Part,
        pages: NDArray[Any],
        memory: memoryview,
        page_ids: NDArray[Any],
    ) -> None:
        inner = tuple(math.prod(pages.shape[axis + 1 :]) for axis in range(1, pages.ndim))
        strides = (self._layout.block_bytes, part.block_stride, *inner)
        shape = (*page_ids.shape, *pages.shape[1:])
        blocks = np.ndarray(shape, np.uint8, memory, part.block_offset, strides)
        step = max(1, _STEP_BYTES // blocks[0].size)
        for start in range(0, len(page_ids), step):
            job.deadline.left_s()  # This raises after a timeout or a cancellation.
            chosen = page_ids[start : start + step]
            if job.to_pages:
                pages[chosen] = blocks[start : start + step]
            else:
                blocks[start : start + step] = pages[chosen]

    @contextlib.contextmanager
    def bounce(self, size_bytes: int, deadline: Deadline, *, to_pages: bool) -> Iterator[int]:
        memory = np.empty(size_bytes, np.uint8)
        yield memory.ctypes.data

    def mark(self, stream: Any) -> None:
        """The CPU has no queued work to follow, so there are no events."""

    def wait_for_mark(self, event: int, deadline: Deadline, pause_s: float) -> None: ...

    def order(self, stream: Any, events: list[int]) -> None: ...

    def discard(self, events: list[int]) -> None: ...

    def close(self) -> None:
        self._views = []


def _pages_view(part: Part, page_count: int) -> NDArray[np.uint8]:
    first_byte = array_at(part.address, 1)
    shape, strides = (page_count, *part.shape, part.run_bytes), (part.page_stride, *part.strides, 1)
    return np.lib.stride_tricks.as_strided(first_byte, shape, strides)
