"""Eight engine processes that load from the host tier at once, over one GPU's link."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gpucache
from gpucache.cuda.device import open_device
from gpucache.measuring.pages import EnginePages, GpuMemory
from gpucache.measuring.workload import TIMEOUT_S, Workload, await_memory
from gpucache.testing import EmbeddedServer
from groups import KIB, MIB, Jobs, Scale
from groups.crowd import Crowd, Transfer

RANKS = 8


def jobs(scale: Scale) -> Jobs:
    workload = scale.workload(256 * MIB, 256 * KIB, 3)
    with EmbeddedServer(max((RANKS + 1) * workload.size_bytes, 64 * MIB)) as server:
        setup = partial(rank, server.address, server.credentials, workload)
        with Crowd(setup, 2 if scale.tiny else RANKS) as crowd:
            await_memory(server)
            yield partial(
                crowd.rows, "8 ranks", [1, 2], 0.1 if scale.tiny else 0.6, workload.rounds
            )


@contextlib.contextmanager
def rank(address: str, credentials: Path, workload: Workload) -> Iterator[Transfer]:
    with (
        GpuMemory(open_device(0), workload.size_bytes) as memory,
        gpucache.connect(address, credentials, timeout=TIMEOUT_S) as client,
    ):
        pages = EnginePages(client, workload, memory)
        pages.save()
        yield lambda: pages.load() and workload.size_bytes
        pages.check("a rank among many")
