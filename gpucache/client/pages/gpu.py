"""Pages on a GPU: holds the kernels' tables, and orders copies with the engine's work."""

import contextlib
import sys
import time
import weakref
from contextlib import AbstractContextManager
from typing import Any

from gpucache.base.deadline import Deadline
from gpucache.client.pages.gpu_copier import GpuCopier
from gpucache.client.pages.gpu_plan import Tables
from gpucache.client.pages.interface import PageCopy
from gpucache.client.pages.layout import Layout
from gpucache.cuda.device import Device
from gpucache.errors import Fault, InvalidArgument

_LONGEST_PAUSE_S = 500e-6  # A short pause between looks at a mark doubles up to this.


class GpuPages:
    """`Pages` on one GPU. The engine's threads and the workers may all call at once.

    It owns only the kernels' tables, which `close` or the garbage collector frees. The copiers
    belong to the client. A driver call that fails raises a `Fault` and changes nothing here.
    """

    def __init__(self, layout: Layout, loader: GpuCopier, saver: GpuCopier) -> None:
        self._device = device = loader.device
        self._loader, self._saver = loader, saver
        tables = Tables(layout)
        with device.current():
            address = device.allocate(tables.words.nbytes)
            self._free = weakref.finalize(self, loader.release, device.free, address)
            self._free.atexit = False
            loader.upload(address, tables.words)
        self._plans = {is_packed: tables.plan(address, is_packed) for is_packed in (False, True)}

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
        return copier.copying(job, self._plans[job.is_packed])

    def bounce(
        self, size_bytes: int, deadline: Deadline, *, to_pages: bool
    ) -> AbstractContextManager[int]:
        return (self._loader if to_pages else self._saver).bounce.borrowed(size_bytes, deadline)

    def close(self) -> None:
        self._free()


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
