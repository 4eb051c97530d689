"""`gpucache replay`: a trace's requests one after another, with every byte that hits checked."""

import argparse
import json
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from gpucache.cli import arguments, operating, replay_sweep
from gpucache.cli.trace import read_trace
from gpucache.client.block_cache import BlockCache
from gpucache.client.client import Client
from gpucache.contract import MAX_BLOCK_BYTES, EngineBlockContract, encode
from gpucache.errors import Cause, Error, InvalidArgument
from gpucache.memory.sizes import format_size
from gpucache.transport import messages
from gpucache.transport.stats import ClientIoStats

TRACE_BLOCK_TOKENS = 512
_WINDOW_BYTES = 1 << 30  # a longer request goes in parts, to bound this process's memory
_SPOILERS = (Cause.UNREACHABLE, Cause.TIMEOUT, Cause.CORRUPT, Cause.DRAINING, Cause.CUT_OFF)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", type=arguments.path, metavar="TRACE", help="Mooncake's JSON lines, or their gzip")
    add("--block-bytes", type=arguments.size, metavar="N", help="such as 4096, 2MiB")
    add(
        "--block-tokens",
        type=arguments.count(1, 1 << 20),
        default=TRACE_BLOCK_TOKENS,
        metavar="N",
        help="tokens for each of the trace's hash ids; default: %(default)s",
    )
    add("--sweep", action="store_true", help="draw hit rate against capacity, with no server")
    add(
        "--capacity",
        type=arguments.size,
        action="append",
        default=[],
        metavar="SIZE",
        help="with --sweep, a memory size to try, as often as you like; default: doublings",
    )
    add("--data-path", choices=["auto", "tcp", "shared"], default="auto", help="default: auto")
    arguments.add_server_flags(parser)
    arguments.add_json_flag(parser)


def run(options: argparse.Namespace) -> None:
    if options.capacity and not options.sweep:
        raise InvalidArgument("--capacity is for --sweep; a server's own is its --host-memory")
    if options.block_bytes is not None:
        _check_block_bytes(options.block_bytes)
    elif options.capacity or not options.sweep:
        raise InvalidArgument("give --block-bytes: the size of one of the trace's blocks")
    (_sweep if options.sweep else _replay)(options)


def _sweep(options: argparse.Namespace) -> None:
    requests = read_trace(options.trace, options.block_tokens)
    capacities = [size_bytes // options.block_bytes for size_bytes in options.capacity]
    blocks = sum(map(len, requests))
    found = replay_sweep.sweep(_tracked(requests), blocks, options.block_bytes, capacities)
    report = {"requests": len(requests), **found}
    if options.json:
        print(json.dumps(report))
    else:
        replay_sweep.draw(report)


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
        # Unlike a lookup, this raises if nobody answers.
        shards.ask_each(messages.Lookup([encode(contract)], b""), messages.Found)
        replay = Replay(client.cache(contract))
        for ids in _tracked(requests):
            replay.send(ids)
        report = replay.report(client.stats)
    print(json.dumps(report) if options.json else _in_words(report), flush=True)
    if report["corrupt_blocks"]:
        raise Error(f"{report['corrupt_blocks']} blocks came back with wrong bytes")
    if causes := ", ".join(cause for cause in _SPOILERS if cause in report["faults"]):
        spoilt = f"did not serve the whole trace ({causes}), so the hit rate is too low"
        if operating.directory_named(options) is None:
            raise Error(f"the server {spoilt}; see gpucache status")
        # A fleet is meant to lose shards, and this is how to measure what that costs.
        print(f"Some shards {spoilt}; see gpucache status.", file=sys.stderr)


def replay_contract(
    block_bytes: int, block_tokens: int = TRACE_BLOCK_TOKENS
) -> EngineBlockContract:
    return EngineBlockContract(
        model="gpucache/replay",
        revision="1",  # names the bytes that `Replay` makes: change them together
        dtype="uint8",
        layers=1,
        kv_heads=1,
        head_dim=1,
        block_tokens=block_tokens,
        layer_bytes=[block_bytes],
    )


class Replay:
    def __init__(self, cache: BlockCache) -> None:
        self._cache = cache
        self._block_bytes = cache.contract.block_bytes
        self._pattern = np.random.PCG64(0).random_raw(-(-self._block_bytes // 8))
        self._requests = self._blocks = self.hit_blocks = self.corrupt_blocks = 0
        self._get_s: list[float] = []
        self._put_s: list[float] = []
        self._began = time.perf_counter()

    def send(self, ids: Sequence[int]) -> None:
        self._requests += 1
        self._blocks += len(ids)
        keys = self._cache.contract.keys_from_hashes(ids)
        step, unbroken = _WINDOW_BYTES // self._block_bytes, True
        for start in range(0, len(ids), step):
            part, blocks = keys[start : start + step], self.bytes_of(ids[start : start + step])
            unbroken = unbroken and self._get(part, blocks) == len(part)
            if not unbroken:
                # All the keys, as an engine gives them: only the missing blocks move, and the
                # server learns which end of the chain is its tail.
                began = time.perf_counter()
                self._cache.put(part, blocks)
                self._put_s.append(time.perf_counter() - began)

    def report(self, stats: ClientIoStats) -> dict[str, Any]:
        elapsed_s = time.perf_counter() - self._began
        return {
            "requests": self._requests,
            "blocks": self._blocks,
            "hit_blocks": self.hit_blocks,
            "corrupt_blocks": self.corrupt_blocks,
            "hit_rate": self.hit_blocks / max(1, self._blocks),
            "block_bytes": self._block_bytes,
            "elapsed_s": elapsed_s,
            "requests_per_s": self._requests / elapsed_s,
            "get": _timing(self._get_s, stats.payload_bytes_received + stats.shared_bytes_read),
            "put": _timing(self._put_s, stats.payload_bytes_sent + stats.shared_bytes_written),
            "tcp_bytes": stats.payload_bytes_received + stats.payload_bytes_sent,
            "shared_bytes": stats.shared_bytes_read + stats.shared_bytes_written,
            "faults": dict(stats.faults),
        }

    def _get(self, keys: list[bytes], expected: NDArray[np.uint8]) -> int:
        found = ~expected  # so that a byte left unwritten is a wrong one
        began = time.perf_counter()
        hits = self._cache.get_into(keys, found)
        self._get_s.append(time.perf_counter() - began)
        self.hit_blocks += hits
        self.corrupt_blocks += int((found[:hits] != expected[:hits]).any(axis=1).sum())
        return hits

    def bytes_of(self, ids: Sequence[int]) -> NDArray[np.uint8]:
        """Each word depends on its block's id and on its place, so a misplaced one shows."""
        seeds = np.array([xxhash.xxh3_64_intdigest(b"%d" % each) for each in ids], np.uint64)
        words = (seeds[:, None] ^ self._pattern).astype("<u8", copy=False)
        return np.ascontiguousarray(words.view(np.uint8)[:, : self._block_bytes])


def _timing(calls_s: list[float], size_bytes: int) -> dict[str, float]:
    median_s, tail_s = np.percentile(calls_s or [0.0], [50, 99]).tolist()
    return {
        "calls": len(calls_s),
        "bytes": size_bytes,
        "bytes_per_s": size_bytes / sum(calls_s) if calls_s else 0.0,
        "p50_ms": 1000 * median_s,
        "p99_ms": 1000 * tail_s,
    }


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
