"""`gpucache replay` sends a trace's requests one after another, and checks every hit's bytes."""

import argparse
import json
import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.progress import track

from gpucache.base import argtypes
from gpucache.base.sizes import format_size
from gpucache.cli import arguments, operating
from gpucache.cli.replay import sweep
from gpucache.client.client import Client
from gpucache.contract import MAX_BLOCK_BYTES, encode
from gpucache.errors import Cause, Error, InvalidArgument
from gpucache.measuring.hit_curve import hits_in_engines
from gpucache.measuring.replay import TRACE_BLOCK_TOKENS, Replay, replay_contract
from gpucache.measuring.trace import read_trace
from gpucache.transport.wire import messages

# These faults turn hits into misses, so a replay that met one understates the hit rate.
_OUTAGES = (Cause.UNREACHABLE, Cause.TIMEOUT, Cause.CORRUPT, Cause.DRAINING, Cause.CUT_OFF)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", type=argtypes.path, metavar="TRACE", help="Mooncake's JSON lines, or their gzip")
    add("--block-bytes", type=argtypes.size, metavar="N", help="such as 4096, 2MiB")
    add(
        "--block-tokens",
        type=argtypes.count(1, 1 << 20),
        default=TRACE_BLOCK_TOKENS,
        metavar="N",
        help="tokens for each of the trace's hash ids; default: %(default)s",
    )
    add("--sweep", action="store_true", help="draw hit rate against capacity, with no server")
    add(
        "--capacity",
        type=argtypes.size,
        action="append",
        default=[],
        metavar="SIZE",
        help="with --sweep, a memory size to try, as often as you like; default: doublings",
    )
    add(
        "--engine-cache",
        type=argtypes.size,
        metavar="SIZE",
        help="with --sweep, the KV memory of one engine, whose own hits are then left out",
    )
    add(
        "--engines",
        type=argtypes.count(1, 4096),
        metavar="N",
        help="with --engine-cache, how many engines take the requests in turn; default: 1",
    )
    add("--data-path", choices=["auto", "tcp", "shared"], default="auto", help="default: auto")
    arguments.add_server_flags(parser)
    arguments.add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    if options.capacity and not options.sweep:
        raise InvalidArgument("--capacity is for --sweep; a server's own is its --host-memory")
    if options.engine_cache is not None and not options.sweep:
        raise InvalidArgument("--engine-cache is for --sweep; a server gets every request")
    if options.engines and options.engine_cache is None:
        raise InvalidArgument("--engines needs --engine-cache, the KV memory of each")
    if options.block_bytes is not None:
        _check_block_bytes(options.block_bytes)
    elif options.capacity or options.engine_cache or not options.sweep:
        raise InvalidArgument("give --block-bytes: the size of one of the trace's blocks")
    (_sweep if options.sweep else _replay)(options)


def _sweep(options: argparse.Namespace) -> None:
    requests = read_trace(options.trace, options.block_tokens)
    capacities = [size_bytes // options.block_bytes for size_bytes in options.capacity]
    blocks = sum(map(len, requests))
    engine_hits = []
    if options.engine_cache:
        if not (engine_blocks := options.engine_cache // options.block_bytes):
            raise InvalidArgument("--engine-cache is less than a block; give a unit, as in 48GiB")
        engine_hits = hits_in_engines(requests, options.engines or 1, engine_blocks)
    found = sweep.sweep(_tracked(requests), blocks, options.block_bytes, capacities, engine_hits)
    report = {"requests": len(requests), **found}
    if options.json:
        print(json.dumps(report))
    else:
        sweep.draw(report)


def _tracked(requests: list[list[int]]) -> Iterable[list[int]]:
    stderr = Console(stderr=True)
    return track(requests, "replay", console=stderr, transient=True, disable=not stderr.is_terminal)


def _check_block_bytes(block_bytes: int) -> None:
    if not 0 < block_bytes <= MAX_BLOCK_BYTES:
        raise InvalidArgument(f"--block-bytes must be from 1 to {format_size(MAX_BLOCK_BYTES)}")


def _replay(options: argparse.Namespace) -> None:
    contract = replay_contract(options.block_bytes, options.block_tokens)
    requests = read_trace(options.trace, options.block_tokens)
    with operating.connected(options, options.data_path) as shards, Client(shards) as client:
        # Unlike `BlockCache.lookup`, this call raises if no server answers.
        shards.ask_each(messages.Lookup([encode(contract)], b""), messages.Found)
        replay = Replay(client.cache(contract))
        for ids in _tracked(requests):
            replay.send(ids)
        report = replay.report(client.stats)
    print(json.dumps(report) if options.json else _in_words(report), flush=True)
    if report["corrupt_blocks"]:
        raise Error(f"{report['corrupt_blocks']} blocks came back with wrong bytes")
    if causes := ", ".join(cause for cause in _OUTAGES if cause in report["faults"]):
        shortfall = f"did not serve the whole trace ({causes}), so the hit rate is too low"
        if operating.directory_named(options) is None:
            raise Error(f"the server {shortfall}; see gpucache status")
        # A lost shard is no error, since a replay is how to measure what the loss costs.
        print(f"Some shards {shortfall}; see gpucache status.", file=sys.stderr)


def _in_words(report: dict[str, Any]) -> str:
    lines = [
        "requests  {requests:,} in {elapsed_s:.1f} s ({requests_per_s:,.0f} a second)",
        "hits      {hit_blocks:,} of {blocks:,} blocks ({hit_rate:.1%})",
        "corrupt   {corrupt_blocks:,}",
    ]
    lines = [line.format_map(report) for line in lines]
    for name in ("get", "put"):
        timing = report[name]
        lines.append(
            f"{name:10}{format_size(timing['bytes'])} at {format_size(int(timing['bytes_per_s']))}"
            f"/s; median {timing['p50_ms']:.2f} ms, 99th percentile {timing['p99_ms']:.2f} ms"
        )
    shared, tcp = format_size(report["shared_bytes"]), format_size(report["tcp_bytes"])
    lines.append(f"path      {shared} shared, {tcp} over TCP")
    if faults := ", ".join(f"{cause} {count:,}" for cause, count in report["faults"].items()):
        lines.append(f"faults    {faults}")
    return "\n".join(lines)
