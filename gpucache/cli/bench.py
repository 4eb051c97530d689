"""`gpucache bench` measures gpucache's rates and the hardware's own, in turns in one run."""

import argparse
import json
import os
import platform
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rich.console import Console
from rich.table import Table

from gpucache.base import argtypes
from gpucache.base.sizes import format_size
from gpucache.cli import arguments
from gpucache.cuda.device import Device, open_device
from gpucache.errors import ConfigError, Unavailable
from gpucache.measuring import buffers, fetch, pages
from gpucache.measuring.rows import OURS, Row
from gpucache.measuring.workload import BLOCK_UNIT_BYTES, Workload
from gpucache.memory.headroom import headroom
from gpucache.version import VERSION

T = TypeVar("T")
_COPIES_IN_MEMORY = 5
_MAX_BLOCKS = 1 << 17


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--size", type=argtypes.size, default=1 << 30, help="bytes a transfer; default: 1GiB")
    add("--block-bytes", type=argtypes.size, default=2 << 20, metavar="SIZE", help="default: 2MiB")
    add("--rounds", type=argtypes.count(1, 1000), default=9, metavar="N", help="default: 9")
    add("--only", choices=["gpu", "cpu", "rdma"], help="default: all that this machine has")
    arguments.add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    workload = _workload(options)
    device, no_gpu = _find("gpu", options.only, lambda: open_device(0))
    rows, packed, with_cpu = [], [], options.only in (None, "cpu")
    with Console(stderr=True).status("measuring", refresh_per_second=0.2) as progress:
        for row in _measure(workload, device, with_cpu=with_cpu):
            rows.append(row.summary())
            progress.update(f"measured {row.work}")
        if device is not None:
            packed.append(pages.measure_packed(workload, device))
        if with_cpu:
            packed.append(buffers.measure_packed(workload))
        fetched, no_rdma = _find("rdma", options.only, lambda: fetch.measure(workload))
    rows += [fetched[0].summary()] if fetched else []
    rows += [row.summary() for own, _ in packed for row in own]
    report = {
        "version": VERSION,
        "gpu": device and device.name,
        "gpu_rows_skipped": no_gpu,
        "cpus": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "size_bytes": workload.size_bytes,
        "block_bytes": workload.block_bytes,
        "rounds": workload.rounds,
        "rows": rows,
        "packing_ratio": min((ratio for _, ratio in packed), default=None),
        "rdma_transport": fetched and fetched[1],
        "rdma_row_skipped": no_rdma,
    }
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)


def _find(part: str, only: str | None, find: Callable[[], T]) -> tuple[T | None, str | None]:
    """The result of `find`, or what this machine lacks for it. A lack in `only` raises."""
    try:
        return find() if only in (None, part) else None, None
    except Unavailable as why:
        if only == part:
            raise
        return None, str(why)


def _workload(options: argparse.Namespace) -> Workload:
    if not options.block_bytes or options.block_bytes % BLOCK_UNIT_BYTES:
        raise ConfigError(f"--block-bytes must be a multiple of {format_size(BLOCK_UNIT_BYTES)}")
    blocks = options.size // options.block_bytes
    if not 0 < blocks <= _MAX_BLOCKS:
        raise ConfigError(f"--size must hold from 1 to {_MAX_BLOCKS} blocks, not {blocks}")
    if (needed := _COPIES_IN_MEMORY * options.size) > (room := headroom()).size_bytes:
        raise ConfigError(
            f"this needs {format_size(needed)} of memory, and {room.source} leaves "
            f"{format_size(room.size_bytes)}; lower --size"
        )
    return Workload(blocks, options.block_bytes, options.rounds)


def _measure(workload: Workload, device: Device | None, *, with_cpu: bool) -> Iterator[Row]:
    if device is not None:
        yield from pages.measure(workload, device)
    if with_cpu:
        yield from buffers.measure(workload)


def _show(report: dict[str, Any]) -> None:
    size, block = format_size(report["size_bytes"]), format_size(report["block_bytes"])
    print(f"{size} in blocks of {block}, median of {report['rounds']} rounds")
    print(f"{report['cpus']} CPUs, {report['gpu'] or report['gpu_rows_skipped'] or 'GPU not used'}")
    table = Table("work", "GB/s", "spread", "floor", "GB/s", "ratio", box=None, pad_edge=False)
    for row in report["rows"]:
        (name, floor), ours = next(iter(row["figures"].items())), row["figures"][OURS]
        table.add_row(
            row["work"],
            f"{ours['median']:.1f}",
            f"{ours['min']:.1f}-{ours['max']:.1f}",
            name,
            f"{floor['median']:.1f}",
            f"{ours['median'] / floor['median']:.0%}",
        )
    Console().print(table)
    if why := report["rdma_row_skipped"]:
        print(f"RDMA was not measured: {why}")
    if ratio := report["packing_ratio"]:
        print(f"Packed, memory holds {ratio:.2f} times as many blocks of random bfloat16")
    for figures in (row["figures"] for row in report["rows"] if fetch.BY_CPU in row["figures"]):
        print(
            f"UCX chose {report['rdma_transport']}. The two servers' CPU time for a fetch would "
            f"allow {figures[fetch.BY_CPU]['median']:.0f} GB/s, and the fetching one's "
            f"{figures[fetch.BY_FETCHER_CPU]['median']:.0f}"
        )
