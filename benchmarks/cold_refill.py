"""Refill beside plain reads of the same objects from MinIO, and hot gets while MinIO is stopped.

    python -m benchmarks.cold_refill [--blocks 512] [--block-bytes 2097152] [--rounds 5]

A refill is timed on a new server, from a Get until all its blocks are verified and pinned. The
plain reads are boto3's, ranged, and throw their bytes away; the best of three thread counts and
two sizes is the floor. Rounds alternate, and each figure is a median.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
from botocore.config import Config

from gpucache.measuring.workload import await_memory
from gpucache.transport.wire.messages import MAX_WAIT_MS
from tests.cold import s3_server
from tests.cold.rig import Place, put
from tests.support.blocks import chain, contract_of
from tests.support.members import stopped

RANGE_BYTES = (8 << 20, 32 << 20)
THREADS = (4, 8, 16)
HOT = contract_of(64 << 10)
HOT_KEYS = chain(HOT, 16, "hot")


def started(place: Place, room_bytes: int):
    server = place.start(room_bytes, timings=None, flush_seconds=600)
    await_memory(server)
    return server


def refill_s(place: Place, room_bytes: int, contract, keys: list[bytes]) -> float:
    with started(place, room_bytes) as server:
        wire, began = server.wire(), time.perf_counter()
        while wire.pin(contract, keys, wait_ms=MAX_WAIT_MS).count < len(keys):
            wire.release()
            assert not server.cold()["errors"]
        elapsed_s = time.perf_counter() - began
        assert server.cold()["refilled_blocks"] == len(keys)
        return elapsed_s


def plain_s(client, ranges: list[tuple[str, str]], threads: int) -> float:
    def read(each: tuple[str, str]) -> None:
        client.get_object(Bucket="cold", Key=each[0], Range=each[1])["Body"].read()

    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(read, ranges))
        return time.perf_counter() - began


def compare_refill(s3, place: Place, options: argparse.Namespace) -> dict:
    contract = contract_of(options.block_bytes)
    keys, size_bytes = chain(contract, options.blocks), options.blocks * options.block_bytes
    room_bytes = size_bytes + size_bytes // 4 + (16 << 20)
    writer = started(place, room_bytes)
    put(writer.connect(timeout=600), keys, contract)
    writer.until(lambda cold: cold["queued_blocks"] < len(keys))
    writer.stop()
    config = Config(max_pool_connections=max(THREADS))
    client = boto3.Session().client("s3", endpoint_url=s3.endpoint, config=config)
    prefix = f"{place.location.removeprefix('s3://cold/')}/payloads/"
    objects = place.adapter.list("payloads", time.monotonic() + 60).objects

    def ranges(piece_bytes: int) -> list[tuple[str, str]]:
        return [
            (prefix + name, f"bytes={at}-{at + step - 1}")
            for name, listed in objects.items()
            for step in [-(-listed.size_bytes // max(1, listed.size_bytes // piece_bytes))]
            for at in range(0, listed.size_bytes, step)
        ]

    refills, plains = [], {each: [] for each in itertools.product(RANGE_BYTES, THREADS)}
    for _ in range(options.rounds):
        for (piece_bytes, threads), times in plains.items():
            times.append(plain_s(client, ranges(piece_bytes), threads))
        refills.append(refill_s(place, room_bytes, contract, keys))
    refill, plain = statistics.median(refills), min(map(statistics.median, plains.values()))
    return {
        "refill_gb_s": size_bytes / refill / 1e9,
        "plain_gb_s": size_bytes / plain / 1e9,
        "refill_to_plain": plain / refill,
        "slowest_refill_gb_s": size_bytes / max(refills) / 1e9,
        "fastest_refill_gb_s": size_bytes / min(refills) / 1e9,
    }


def compare_hot_gets(s3, place: Place, options: argparse.Namespace) -> dict:
    """While the store is stopped, a pack waits to be written and another to be read."""
    for number in range(options.rounds):
        place.plant(chain(HOT, 64, f"cold {number}"), contract=HOT)
    server = started(place, 256 << 20)
    client, buffers = server.connect(), [bytearray(HOT.block_bytes) for _ in HOT_KEYS]
    put(client, HOT_KEYS, HOT)
    cache, normal, stalled = client.cache(HOT), [], []

    def measure(into: list[float]) -> None:
        for _ in range(options.gets):
            began = time.perf_counter()
            assert cache.get_into(HOT_KEYS, buffers) == len(HOT_KEYS)
            into.append(time.perf_counter() - began)

    for number in range(options.rounds):
        server.until(lambda cold: not cold["queued_blocks"] and not cold["refilling_bytes"])
        measure(normal)
        with stopped(s3):
            put(client, chain(HOT, 256, f"new {number}"), HOT)
            client.lookup_async([HOT], chain(HOT, 64, f"cold {number}")).result()
            measure(stalled)
            assert server.cold()["queued_blocks"]
            assert server.cold()["refilling_bytes"]
    figures = {}
    for name, at in (("p50", 49), ("p99", 98)):
        usual, now = (statistics.quantiles(each, n=100)[at] for each in (normal, stalled))
        figures |= {f"hot_{name}_us": usual * 1e6, f"stalled_to_normal_{name}": now / usual}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=512)
    parser.add_argument("--block-bytes", type=int, default=2 << 20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gets", type=int, default=3000)
    options = parser.parse_args()
    s3_server.use_own_credentials(os.environ)
    with tempfile.TemporaryDirectory() as scratch, s3_server.S3Server(Path(scratch)) as s3:
        for compare in (compare_refill, compare_hot_gets):
            (home := Path(scratch, compare.__name__)).mkdir()
            with Place(home, s3.new_location(), s3.endpoint) as place:
                figures = compare(s3, place, options)
            print(json.dumps({name: round(each, 3) for name, each in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
