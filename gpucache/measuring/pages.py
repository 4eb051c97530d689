"""Measures both tiers with shuffled GPU pages, beside plain copies of as many bytes.

The caller's thread runs it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.client.client import Client
from gpucache.client.transfer import Transfer
from gpucache.cuda.device import Device
from gpucache.errors import Fault, Unavailable
from gpucache.measuring.rows import OURS, Row, expect_count, gb_per_s, in_turns
from gpucache.measuring.workload import (
    LAYERS,
    TIMEOUT_S,
    Bytes,
    Chain,
    Workload,
    await_memory,
    await_promotion,
    expect_equal,
    fill_with_bfloat16,
    read_status,
)
from gpucache.memory.spans import array_at
from gpucache.testing import EmbeddedServer

Start = Callable[[], Transfer]
_SAMPLE_BYTES = 2053 << 13  # With a prime number of frames, few pages are alike.


@dataclass(frozen=True, slots=True)
class _Layer:
    """One layer's pages, in the form that `register` accepts from any CUDA library."""

    __cuda_array_interface__: dict[str, Any]


class GpuMemory(contextlib.ExitStack):
    """GPU memory for pages, and the same content in pinned memory and on the GPU.

    The content is `sample` again and again, or else random bfloat16. It makes the device current
    on the thread that creates it, and that thread must close it. If an allocation fails, the
    earlier ones are freed and `Unavailable` is raised.
    """

    def __init__(self, device: Device, size_bytes: int, sample: Bytes | None = None) -> None:
        super().__init__()
        self.device = device
        with contextlib.ExitStack() as undo:
            undo.enter_context(device.current())
            try:
                self.pages = device.allocate(3 * size_bytes)
                undo.callback(device.free, self.pages)
                self.pinned = device.allocate_pinned(size_bytes)
                undo.callback(device.free_pinned, self.pinned)
            except Fault as fault:
                raise Unavailable(f"{device.name} has no room ({fault}); lower --size") from None
            self.content, self.spare = self.pages + size_bytes, self.pages + 2 * size_bytes
            self.host = array_at(self.pinned, size_bytes)
            if sample is None:
                sample = fill_with_bfloat16(np.empty(min(size_bytes, _SAMPLE_BYTES), np.uint8))
            for start in range(0, size_bytes, len(sample)):
                self.host[start:][: len(sample)] = sample[: size_bytes - start]
            self.copy(self.content, self.pinned, size_bytes)
            self.push(undo.pop_all())

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        self.device.copy(target, source, size_bytes, 0)
        self.device.synchronize(0)


class EnginePages:
    """Paged KV with K and V outermost. It saves under new keys, and loads the latest of those.

    The thread that owns the `GpuMemory` calls it. `save` and `load` return a rate in GB/s. If a
    block does not move they raise `Error`, and a new `save` must succeed before the next `load`.
    """

    def __init__(
        self, client: Client, workload: Workload, memory: GpuMemory, *, packed: bool = False
    ) -> None:
        self.workload, self._memory = workload, memory
        self._shape = (2, workload.blocks, workload.block_bytes // (2 * LAYERS))
        step = workload.size_bytes // LAYERS
        interface = {"shape": self._shape, "typestr": "|u1", "version": 3}
        layers = [
            _Layer({**interface, "data": (memory.pages + n * step, False)}) for n in range(LAYERS)
        ]
        self._cache = client.cache(workload.contract, packed=packed)
        self._pages = self._cache.register(layers, page_axis=1)
        self._random = np.random.default_rng()
        self._chain = Chain(workload)
        self._saved_from = self._loaded_to = np.arange(workload.blocks)

    def next_save(self) -> Start:
        """Fills the pages, and returns the call that starts the save. Only that call is timed."""
        self._memory.copy(self._memory.pages, self._memory.content, self.workload.size_bytes)
        self._chain = Chain(self.workload)
        self._saved_from = self._random.permutation(self.workload.blocks)
        return functools.partial(self._pages.save, self._chain.keys, self._saved_from.tolist())

    def next_load(self) -> Start:
        self._loaded_to = self._random.permutation(self.workload.blocks)
        return functools.partial(self._pages.load, self._chain.rotated(), self._loaded_to.tolist())

    def finish(self, transfer: Transfer) -> None:
        expect_count(transfer.result(), self.workload.blocks)

    def rate(self, start: Start) -> float:
        return gb_per_s(self.workload.size_bytes, lambda: self.finish(start()))

    def save(self) -> float:
        return self.rate(self.next_save())

    def load(self) -> float:
        return self.rate(self.next_load())

    def check(self, work: str) -> None:
        """Checks the last load. Each has its own order, so bytes of an earlier one cannot pass."""
        memory, size = self._memory, self.workload.size_bytes // LAYERS
        sources = np.empty_like(self._loaded_to)
        sources[self._loaded_to] = np.roll(self._saved_from, -self._chain.first)

        def layer(index: int) -> tuple[Bytes, Bytes]:
            found = np.empty(self._shape, np.uint8)
            with memory.device.current():
                memory.copy(found.ctypes.data, memory.pages + index * size, size)
            content = memory.host[index * size : (index + 1) * size].reshape(self._shape)
            return found, content.take(sources, axis=1)

        expect_equal(LAYERS, layer, work)

    def host_tier_rows(self) -> list[Row]:
        memory = self._memory
        copy_in = self.copy_rate(memory.spare, memory.pinned)
        copy_out = self.copy_rate(memory.pinned, memory.content)
        rounds = self.workload.rounds
        saves = in_turns("pages to host tier", rounds, {"pinned copy": copy_out, OURS: self.save})
        loads = in_turns("host tier to pages", rounds, {"pinned copy": copy_in, OURS: self.load})
        self.check(loads.work)
        return [loads, saves]

    def promote(self, server: EmbeddedServer) -> None:
        """Saves and loads new blocks, and waits until the server has moved them to its GPU tier."""
        self.save()
        self.load()
        await_promotion(server)

    def forget(self) -> None:
        self._cache.invalidate(self._chain.keys)

    def gpu_tier_row(self) -> Row:
        """Measures loads from the GPU tier, so `promote` must come first."""
        copy = self.copy_rate(self._memory.spare, self._memory.content)
        contenders = {"device copy": copy, OURS: self.load}
        loads = in_turns("GPU tier to pages", self.workload.rounds, contenders)
        self.check(loads.work)
        return loads

    def copy_rate(self, target: int, source: int) -> Callable[[], float]:
        size = self.workload.size_bytes
        return lambda: gb_per_s(size, functools.partial(self._memory.copy, target, source, size))


def measure(workload: Workload, device: Device) -> Iterator[Row]:
    room = workload.room_bytes
    with GpuMemory(device, workload.size_bytes) as memory:
        with EmbeddedServer(room) as server, server.connect(timeout=TIMEOUT_S) as client:
            await_memory(server)
            yield from EnginePages(client, workload, memory).host_tier_rows()
        with EmbeddedServer(room, room) as server, server.connect(timeout=TIMEOUT_S) as client:
            await_memory(server)
            pages = EnginePages(client, workload, memory)
            pages.promote(server)
            yield pages.gpu_tier_row()


def measure_packed(workload: Workload, device: Device) -> tuple[list[Row], float]:
    """The host tier's rates in raw bytes a second, and the ratio that the server reports."""
    with (
        GpuMemory(device, workload.size_bytes) as memory,
        EmbeddedServer(workload.room_bytes) as server,
        server.connect(timeout=TIMEOUT_S) as client,
    ):
        await_memory(server)
        rows = EnginePages(client, workload, memory, packed=True).host_tier_rows()
        named = [dataclasses.replace(row, work=f"{row.work}, packed") for row in rows]
        return named, read_status(server).packing_ratio
