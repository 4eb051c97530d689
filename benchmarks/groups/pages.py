"""GPU pages to and from each tier, and over TCP."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from gpucache.cuda.device import open_device
from gpucache.measuring.buffers import HostBuffers
from gpucache.measuring.pages import EnginePages, GpuMemory, Start
from gpucache.measuring.rows import OURS, Row, in_turns
from gpucache.measuring.workload import TIMEOUT_S, await_memory
from gpucache.testing import EmbeddedServer
from groups import GIB, KIB, MIB, SWEEP_BLOCK_BYTES, Jobs, Scale, renamed, sized
from groups.lane_profile import lane_profile
from groups.timeline import timeline


class Rig(contextlib.ExitStack):
    """A server with only a host tier, one with a GPU tier too, and an engine's GPU memory.

    The group's jobs share it on the main thread. Each job uses new keys, so one that fails does not
    spoil the next.
    """

    def __init__(self, scale: Scale) -> None:
        super().__init__()
        self.scale, largest = scale, scale.workload(4 * GIB, 2 * MIB, 1)
        self.host_server = self.enter_context(EmbeddedServer(largest.room_bytes))
        self.gpu_server = self.enter_context(EmbeddedServer(largest.room_bytes, largest.room_bytes))
        self.memory = self.enter_context(GpuMemory(open_device(0), largest.size_bytes))
        servers = self.host_server, self.gpu_server
        self.host, self.gpu = (self.enter_context(s.connect(timeout=TIMEOUT_S)) for s in servers)
        self.host.prepare_gpu()
        for server in servers:
            await_memory(server)

    def on_host(self, size_bytes: int, block_bytes: int, rounds: int) -> EnginePages:
        workload = self.scale.workload(size_bytes, block_bytes, rounds)
        return EnginePages(self.host, workload, self.memory)

    @contextlib.contextmanager
    def on_gpu(self, size_bytes: int, block_bytes: int, rounds: int) -> Iterator[EnginePages]:
        workload = self.scale.workload(size_bytes, block_bytes, rounds)
        pages = EnginePages(self.gpu, workload, self.memory)
        try:
            pages.promote(self.gpu_server)
            yield pages
        finally:
            pages.forget()


def jobs(scale: Scale) -> Jobs:
    with Rig(scale) as rig:
        yield partial(host_tier, rig, 4 * GIB, 2 * MIB, 5)
        yield partial(host_tier, rig, GIB, 2 * MIB, 9)
        yield partial(holding_the_caller, rig)
        yield partial(over_tcp, rig)
        yield partial(host_tier, rig, 4 * GIB, 192 * KIB, 5)
        yield partial(gpu_tier, rig, 4 * GIB, 8 * MIB, 25)
        yield partial(gpu_tier, rig, GIB, 2 * MIB, 25)
        yield partial(gpu_tier_timeline, rig)
        for block_bytes in SWEEP_BLOCK_BYTES:
            yield partial(host_tier, rig, 512 * MIB, block_bytes, 3)
            yield partial(gpu_tier, rig, 512 * MIB, block_bytes, 5)


def host_tier(rig: Rig, size_bytes: int, block_bytes: int, rounds: int) -> list[Row]:
    rows = rig.on_host(size_bytes, block_bytes, rounds).host_tier_rows()
    return sized(rows, size_bytes, block_bytes)


def gpu_tier(rig: Rig, size_bytes: int, block_bytes: int, rounds: int) -> list[Row]:
    with rig.on_gpu(size_bytes, block_bytes, rounds) as pages:
        return sized([pages.gpu_tier_row()], size_bytes, block_bytes)


def gpu_tier_timeline(rig: Rig) -> list[Row]:
    with rig.on_gpu(4 * GIB, 8 * MIB, 25) as pages:
        return [timeline("timeline of a load from the GPU tier", pages, pages.next_load)]


def holding_the_caller(rig: Rig) -> list[Row]:
    pages = rig.on_host(GIB, 2 * MIB, 15)

    def held_us(start: Start) -> float:
        began = time.perf_counter()
        transfer = start()
        held_s = time.perf_counter() - began
        pages.finish(transfer)
        return 1e6 * held_s

    rounds = pages.workload.rounds
    rows = [
        in_turns("save holds its caller", rounds, {OURS: lambda: held_us(pages.next_save())}, "µs"),
        in_turns("load holds its caller", rounds, {OURS: lambda: held_us(pages.next_load())}, "µs"),
    ]
    return [
        *renamed(rows, "512 blocks"),
        timeline("timeline of a save to the host tier", pages, pages.next_save),
        timeline("timeline of a load from the host tier", pages, pages.next_load),
    ]


def over_tcp(rig: Rig) -> list[Row]:
    workload = rig.scale.workload(GIB, 2 * MIB, 5)
    with rig.host_server.connect(timeout=TIMEOUT_S, data_path="tcp") as client:
        pages = EnginePages(client, workload, rig.memory)
        found = np.ones(workload.size_bytes, np.uint8)
        buffers = HostBuffers(client, workload, rig.memory.host, found)
        buffers.put()
        pages.save()
        row = in_turns("TCP to pages", workload.rounds, {"TCP get": buffers.get, OURS: pages.load})
        profile = lane_profile(row.work, workload, pages.load)
        pages.check(row.work)
    return [row, profile]
