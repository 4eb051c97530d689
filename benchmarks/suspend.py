"""Suspend and resume under a live client, beside a plain pinned copy and the driver's checkpoint.

    python benchmarks/suspend.py [--no-checkpoint] [SIZE:CYCLES ...]  # default: 578MiB:20 8GiB:3

It prints a JSON line for each size, and fails if a block comes back wrong. It needs a GPU that
nothing else is using.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpucache import vmm
from gpucache.base.sizes import parse_size
from gpucache.client.connecting import open_shards
from gpucache.cuda import checkpoint
from gpucache.cuda.device import open_device
from gpucache.measuring.replay import replay_contract
from gpucache.measuring.rows import seconds
from gpucache.memory.spans import view_at
from gpucache.testing import EmbeddedServer
from gpucache.transport.wire import messages

BLOCK_BYTES = 2 << 20
CHUNK_BYTES = 256 << 20
CONTRACT = replay_contract(BLOCK_BYTES, block_tokens=1)


class Pages:
    """The engine's GPU memory. Every block in it is different, and can be computed again.

    The main thread calls it with the device current. A failure ends the benchmark.
    """

    def __init__(self, size_bytes: int) -> None:
        self.device = open_device(0)
        self.buffer = vmm.allocate(size_bytes, handle_types=vmm.HandleType.NONE)
        most = min(CHUNK_BYTES, size_bytes)
        self._pinned = self.device.allocate_pinned(most)
        self._words = np.frombuffer(view_at(self._pinned, most), np.uint64)
        self._noise = np.random.default_rng(0).integers(0, 1 << 63, most // 8, np.uint64)
        self._chunks = [(at, min(most, size_bytes - at)) for at in range(0, size_bytes, most)]

    def tensor(self) -> object:
        shape = (self.buffer.size_bytes // BLOCK_BYTES, BLOCK_BYTES)
        shaped = self.buffer.__cuda_array_interface__ | {"shape": shape}
        return SimpleNamespace(__cuda_array_interface__=shaped)

    def fill(self) -> None:
        for at, size in self._chunks:
            np.bitwise_xor(self._noise, at, out=self._words)
            self._copy([(at, size)], to_gpu=True)

    def is_intact(self) -> bool:
        for at, size in self._chunks:
            self._copy([(at, size)], to_gpu=False)
            self._words ^= np.uint64(at)
            if not np.array_equal(self._words[: size // 8], self._noise[: size // 8]):
                return False
        return True

    def plain_copy_s(self, *, to_gpu: bool) -> float:
        return min(seconds(lambda: self._copy(self._chunks, to_gpu=to_gpu)) for _ in range(3))

    def close(self) -> None:
        self.buffer.close()
        self.device.free_pinned(self._pinned)

    def _copy(self, chunks: list[tuple[int, int]], *, to_gpu: bool) -> None:
        for at, size in chunks:
            ends = (self.buffer.address + at, self._pinned)
            self.device.copy(*(ends if to_gpu else ends[::-1]), size, 0)
        self.device.synchronize(0)


def time_driver_checkpoint(size_bytes: int) -> dict[str, float]:
    """Times the driver's checkpoint of as much memory. It needs a process of its own."""
    vmm.allocate(size_bytes, handle_types=vmm.HandleType.NONE)
    return {
        "driver_checkpoint_s": seconds(lambda: checkpoint.take(60)),
        "driver_restore_s": seconds(checkpoint.restore),
    }


def footprint(server: EmbeddedServer, report: dict[str, Any], pages: Pages) -> dict[str, int]:
    process = Path(f"/proc/{server.pid}")
    io = dict(line.split(": ") for line in (process / "io").read_text().splitlines())
    return {
        "server_fds": len(os.listdir(process / "fd")),
        "client_fds": len(os.listdir("/proc/self/fd")),
        "server_resident_bytes": report["resident_bytes"],
        "gpu_used_bytes": -pages.device.free_bytes(),
        "file_bytes": int(io["write_bytes"]),
    }


def measure(size_bytes: int, cycles: int, with_checkpoint: bool) -> dict[str, Any]:
    pages, count = Pages(size_bytes), size_bytes // BLOCK_BYTES
    out_s, back_s = pages.plain_copy_s(to_gpu=False), pages.plain_copy_s(to_gpu=True)
    pages.fill()
    room_bytes, keys = size_bytes + min(size_bytes, 256 << 20), CONTRACT.keys(range(count))
    with EmbeddedServer(room_bytes, size_bytes) as server, server.connect(timeout=120) as client:
        operator = open_shards(server.address, server.credentials, 120)

        def status_once(ready: Callable[[Any], bool]) -> Any:
            give_up_at = time.monotonic() + 30
            while time.monotonic() < give_up_at:
                report = json.loads(operator.operate(messages.Status(), messages.Report).json)
                if ready(report):
                    return report
                time.sleep(0.02)
            raise SystemExit(f"the server did not settle: {report['tiers']}")

        def settled() -> Any:
            return status_once(lambda r: r["budget"]["host_bytes"] == room_bytes)

        def load() -> None:
            if paged.load(keys, range(count)).result() != count:
                raise SystemExit("blocks were lost")

        paged = client.cache(CONTRACT).register([pages.tensor()])
        settled()
        paged.save(keys, range(count)).result()
        load()
        status_once(lambda r: r["tiers"]["gpu"]["blocks"] == count)
        rows, footprints = [], []
        for _ in range(cycles):
            free_before = pages.device.free_bytes()
            row = {"suspend_s": seconds(lambda: client.suspend_server(checkpoint=with_checkpoint))}
            row["freed_bytes"] = pages.device.free_bytes() - free_before
            row["resume_s"] = seconds(client.resume_server)
            pages.device.zero(pages.buffer.address, size_bytes)
            load()
            if not pages.is_intact():
                raise SystemExit("a block came back wrong")
            report = settled()
            rows.append(row | report["suspension"]["step_seconds"])
            print(f"cycle {len(rows)}: {rows[-1]}", file=sys.stderr)
            footprints.append(footprint(server, report, pages))
        operator.close()
        by_lane = client.stats.payload_bytes_received
    pages.close()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        peer = child.submit(time_driver_checkpoint, size_bytes).result()
    medians = {name: statistics.median(row[name] for row in rows) for name in rows[0]}
    return {
        "gpu": pages.device.name,
        "size_bytes": size_bytes,
        "cycles": cycles,
        **medians,
        **peer,
        "plain_out_gb_s": size_bytes / out_s / 1e9,
        "plain_back_gb_s": size_bytes / back_s / 1e9,
        "copy_out_share": out_s / medians["copy_out"],
        "copy_back_share": back_s / medians["copy_back"],
        "bytes_by_lane": by_lane,
        "growth_since_first_cycle": {
            name: [each[name] - first for each in footprints[1:]]
            for name, first in footprints[0].items()
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["578MiB:20", "8GiB:3"], metavar="SIZE:CYCLES")
    parser.add_argument("--no-checkpoint", action="store_true")
    options = parser.parse_args()
    with open_device(0).current():
        for case in options.cases:
            size, _, cycles = case.partition(":")
            row = measure(parse_size(size), int(cycles or 1), not options.no_checkpoint)
            print(json.dumps(row), flush=True)
