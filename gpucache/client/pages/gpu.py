"""Pages on a GPU: cuts them into tiles for the kernel, and orders copies with the engine's work.

A tile is a piece of a block that is contiguous in its page too, and one warp copies it. The table
of tiles is the same for every block, so it is uploaded once, at `register`.
"""

import contextlib
import sys
import time
import weakref
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.client.pages.gpu_copier import RING_SLOT_BYTES, Band, GpuCopier
from gpucache.client.pages.interface import PageCopy, layer_groups
from gpucache.client.pages.layout import Layout, Part
from gpucache.cuda.device import Device
from gpucache.errors import Fault, InvalidArgument
from gpucache.memory.spans import Addresses

_TILE_BYTES = 8 << 10
_LONGEST_PAUSE_S = 500e-6  # A short pause between looks at a mark doubles up to this.


class GpuPages:
    """`Pages` on one GPU. The engine's threads and the workers may all call at once.

    It owns only the table of tiles, which `close` or the garbage collector frees. The copiers
    belong to the client. A driver call that fails raises a `Fault` and changes nothing here.
    """

    def __init__(self, layout: Layout, loader: GpuCopier, saver: GpuCopier) -> None:
        self._device = device = loader.device
        self._layout = layout
        self._loader, self._saver = loader, saver
        by_part = [_tiles(part, layout.pages_per_block) for part in layout.parts]
        tiles = np.concatenate(by_part)
        tiles = np.ascontiguousarray(tiles[np.argsort(tiles[:, 0])])
        with device.current():
            self._tiles_at = device.allocate(tiles.nbytes)
            self._free = weakref.finalize(self, loader.release, device.free, self._tiles_at)
            self._free.atexit = False
            loader.upload(self._tiles_at, tiles)
        self._bands = {
            by_layer: self._bands_of(tiles, layer_groups(layout.layers, by_layer=by_layer))
            for by_layer in (False, True)
        }

    @property
    def device(self) -> Device:
        return self._device

    def mark(self, stream: Any) -> tuple[int, int]:
        handle = _stream_handle(stream, self._device.ordinal)
        with self._device.current():
            event = self._device.create_event()
            self._device.record(event, handle)
        return handle, event

    def wait_for_mark(self, event: int, deadline: Deadline, pause_s: float) -> None:
        # Work that is queued on a stream cannot be taken back. So this thread waits before it
        # queues anything, which lets a transfer behind a stuck engine time out.
        with self._device.current():
            while not self._device.has_happened(event):
                time.sleep(min(pause_s, deadline.left_s()))
                pause_s = max(pause_s, min(2 * pause_s, _LONGEST_PAUSE_S))

    def order(self, stream: Any, events: list[int]) -> None:
        handle = _stream_handle(stream, self._device.ordinal)
        with self._device.current():
            for event in events:
                self._device.order_after(handle, event)

    def discard(self, events: list[int]) -> None:
        with contextlib.suppress(Fault), self._device.current():
            for event in events:
                self._device.destroy_event(event)

    def copying(self, job: PageCopy) -> AbstractContextManager[None]:
        copier = self._loader if job.to_pages else self._saver
        return copier.copying(job, self._bands[job.on_layers is not None], self._layout.block_bytes)

    def bounce(
        self, size_bytes: int, deadline: Deadline, *, to_pages: bool
    ) -> AbstractContextManager[int]:
        return (self._loader if to_pages else self._saver).bounce.borrowed(size_bytes, deadline)

    def close(self) -> None:
        self._free()

    def _bands_of(self, tiles: Addresses, group_ends: list[int]) -> list[Band]:
        """Cut the tiles into bands, so that none crosses the end of a group of layers."""
        layout = self._layout
        layer_starts = {part.layer: part.block_offset for part in reversed(layout.parts)}
        bounds = np.append(tiles[:, 0], layout.block_bytes)
        bands, first = [], 0
        for layers in group_ends:
            group_stop = layer_starts.get(layers, layout.block_bytes)
            while (start := int(bounds[first])) < group_stop:
                end = (
                    int(bounds.searchsorted(min(group_stop, start + RING_SLOT_BYTES), "right")) - 1
                )
                stop = int(bounds[end])
                address = self._tiles_at + first * tiles.strides[0]
                bands.append(
                    Band(address, end - first, start, stop, layers if stop == group_stop else None)
                )
                first = end
        return bands


def _tiles(part: Part, pages_per_block: int) -> Addresses:
    """Return a row for each of the part's tiles, with the fields of the kernel's `Tile`."""
    run_offsets = np.zeros(1, np.int64)
    for count, stride in zip(part.shape, part.strides, strict=True):
        run_offsets = (run_offsets[:, None] + np.arange(count) * stride).ravel()
    page, run, inner = np.meshgrid(
        np.arange(pages_per_block),
        np.arange(len(run_offsets)),
        np.arange(0, part.run_bytes, _TILE_BYTES),
    )
    columns = (
        part.block_offset + page * part.block_stride + run * part.run_bytes + inner,
        np.minimum(_TILE_BYTES, part.run_bytes - inner),
        part.address + run_offsets[run] + inner,
        np.full_like(page, part.page_stride),
        page,
    )
    return np.stack([column.ravel() for column in columns], axis=1)


def _stream_handle(stream: Any, ordinal: int) -> int:
    """None means torch's current stream if torch uses the GPU, and otherwise the default one."""
    if stream is None:
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return 0
        stream = torch.cuda.current_stream(ordinal)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or handle < 0:
        raise InvalidArgument(f"stream must be a CUDA stream or its handle, not {stream!r:.60}")
    return handle
