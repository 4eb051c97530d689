"""Both tiers to and from shuffled GPU pages, beside plain copies of as many bytes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.cli.measuring.workload import (
    BURST,
    LAYERS,
    TIMEOUT_S,
    WARM_UP_ROUNDS,
    Row,
    Workload,
    await_status,
    expect_equal,
)
from gpucache.client.paged_kv import PagedKV
from gpucache.cuda.device import Device
from gpucache.errors import Fault, Unavailable
from gpucache.memory.spans import view_at
from gpucache.testing import EmbeddedServer


@dataclass(frozen=True, slots=True)
class _Layer:
    __cuda_array_interface__: dict[str, Any]


def measure(workload: Workload, device: Device) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(device.current())
        try:
            engine = _Engine(workload, device, stack)
        except Fault as fault:
            raise Unavailable(
                f"{device.name} has no room for this ({fault}); lower --size"
            ) from None
        rows = [*_host_tier(workload, engine), _gpu_tier(workload, engine)]
    yield from rows


def _host_tier(workload: Workload, engine: "_Engine") -> list[Row]:
    saves = Row("pages to host tier", "pinned copy", workload)
    loads = Row("host tier to pages", "pinned copy", workload)
    with workload.server() as server, engine.registered(server) as pages:

        def one_round() -> None:
            chains, saved_from = workload.fresh_chains(), engine.fill()
            saves.time(engine.copy_out, lambda keys: pages.save(keys, saved_from).result(), chains)
            _time_loads(loads, engine.copy_in, engine, pages, chains[-1], saved_from)

        for _ in range(WARM_UP_ROUNDS + workload.rounds):
            one_round()
    return [loads, saves]


def _gpu_tier(workload: Workload, engine: "_Engine") -> Row:
    loads = Row("GPU tier to pages", "device copy", workload)
    with workload.server(gpu_tier=True) as server, engine.registered(server) as pages:
        keys, saved_from = workload.fresh_chains()[0], engine.fill()
        pages.save(keys, saved_from).result()
        pages.load(keys, saved_from).result()
        await_status(server, "promote", lambda now: now["tiers"]["gpu"]["blocks"] == len(keys))
        for _ in range(WARM_UP_ROUNDS + workload.rounds):
            _time_loads(loads, engine.copy_across, engine, pages, keys, saved_from)
    return loads


def _time_loads(
    row: Row,
    floor: Callable[[], None],
    engine: "_Engine",
    pages: PagedKV,
    keys: list[bytes],
    saved_from: list[int],
) -> None:
    """Each load has pages of its own order, so the check shows that the last one moved all."""
    orders = [engine.shuffled() for _ in range(BURST)]
    row.time(floor, lambda into: pages.load(keys, into).result(), orders)
    engine.check(saved_from, orders[-1], row.work)


class _Engine:
    """Paged KV with K and V outermost, and buffers of the same size for the floors."""

    def __init__(self, workload: Workload, device: Device, stack: contextlib.ExitStack) -> None:
        self._workload, self._device, size = workload, device, workload.size_bytes
        self._kv = device.allocate(3 * size)
        stack.callback(device.free, self._kv)
        self._plain, self._plain_too = self._kv + size, self._kv + 2 * size
        self._pinned = device.allocate_pinned(size)
        stack.callback(device.free_pinned, self._pinned)
        self._shape = (LAYERS, 2, workload.blocks, workload.block_bytes // (2 * LAYERS))
        self._content = workload.random_bytes().reshape(self._shape)
        self._seen = np.frombuffer(view_at(self._pinned, size), np.uint8).reshape(self._shape)
        self._random = np.random.default_rng()

    @contextlib.contextmanager
    def registered(self, server: EmbeddedServer) -> Iterator[PagedKV]:
        step = self._workload.size_bytes // LAYERS
        interface = {"shape": self._shape[1:], "typestr": "|u1", "version": 3}
        layers = [
            _Layer({**interface, "data": (self._kv + n * step, False)}) for n in range(LAYERS)
        ]
        with server.connect(timeout=TIMEOUT_S) as client:
            yield client.cache(self._workload.contract).register(layers, page_axis=1)

    def fill(self) -> list[int]:
        """Put the content in the pages, and return them in a new order."""
        self._seen[:] = self._content
        self._copy(self._kv, self._pinned)
        return self.shuffled()

    def check(self, saved_from: list[int], into: list[int], work: str) -> None:
        self._copy(self._pinned, self._kv)
        for seen, content in zip(self._seen, self._content, strict=True):
            expect_equal(seen.take(into, axis=1), content.take(saved_from, axis=1), work)

    def copy_in(self) -> None:
        self._copy(self._plain, self._pinned)

    def copy_out(self) -> None:
        self._copy(self._pinned, self._plain)

    def copy_across(self) -> None:
        self._copy(self._plain_too, self._plain)

    def _copy(self, target: int, source: int) -> None:
        self._device.copy(target, source, self._workload.size_bytes, 0)
        self._device.synchronize(0)

    def shuffled(self) -> list[int]:
        return list(self._random.permutation(self._workload.blocks).tolist())
