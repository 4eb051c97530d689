"""Gets and puts over sealed loopback TCP, at 1, 2 and 4 shards. It prints one JSON object.

    python benchmarks/fleet_throughput.py

Each shard stands in for a machine, so it is pinned to an eighth of the cores. The clients, one
process each, share the other half. For comparison, they also connect to the first shard by its
address, with no routing.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np
from fleet_processes import Fleet

import gpucache
from gpucache.base import argtypes
from gpucache.measuring.replay import replay_contract

FLEETS = (1, 2, 4)
CHAIN_BLOCKS = 16
TIMEOUT_S = 30
_barrier: Barrier


def join(barrier: Barrier, cores: list[int]) -> None:
    global _barrier
    _barrier = barrier
    os.sched_setaffinity(0, cores)


def work(address: str, credentials: Path, number: int, options: argparse.Namespace) -> list[float]:
    """Returns one client's bytes a second, for puts and for gets."""
    contract = replay_contract(options.block_bytes)
    ids = np.arange(options.chains * CHAIN_BLOCKS) + (number << 32)
    chains = [contract.keys_from_hashes(each) for each in ids.reshape(-1, CHAIN_BLOCKS).tolist()]
    blocks = np.random.default_rng(number).integers(
        256, size=(CHAIN_BLOCKS, contract.block_bytes), dtype=np.uint8
    )
    found = ~blocks

    def stamp(keys: list[bytes]) -> None:
        blocks[:, :32] = np.frombuffer(b"".join(keys), np.uint8).reshape(-1, 32)

    def put(keys: list[bytes]) -> bool:
        stamp(keys)
        return cache.invalidate(keys) == cache.put(keys, blocks) == CHAIN_BLOCKS

    def get(keys: list[bytes]) -> bool:
        is_whole = cache.get_into(keys, found) == CHAIN_BLOCKS
        return is_whole and found[:, :32].tobytes() == b"".join(keys)

    def rate(call: Callable[[list[bytes]], bool]) -> float:
        _barrier.wait(TIMEOUT_S)
        began = time.perf_counter()
        for done, keys in enumerate(itertools.cycle(chains), 1):
            if not call(keys):
                raise RuntimeError(f"a {call.__name__} fell short: {client.stats.faults}")
            if (elapsed_s := time.perf_counter() - began) > options.seconds:
                return done * blocks.nbytes / elapsed_s
        raise AssertionError

    with gpucache.connect(address, credentials, timeout=TIMEOUT_S, data_path="tcp") as client:
        cache = client.cache(contract)
        for keys in chains:
            stamp(keys)
            cache.put(keys, blocks)
        rates = [rate(put), rate(get)]
    if not np.array_equal(found[:, 32:], blocks[:, 32:]):
        raise RuntimeError("a block came back with a wrong byte")
    return rates


def measure(options: argparse.Namespace) -> dict[str, object]:
    cores, most = sorted(os.sched_getaffinity(0)), max(FLEETS)
    each = len(cores) // (2 * most)
    stored_bytes = options.clients * options.chains * CHAIN_BLOCKS * options.block_bytes
    spawn = multiprocessing.get_context("spawn")
    joining = (spawn.Barrier(options.clients), cores[most * each :])
    with (
        Fleet(most, max(16 << 20, stored_bytes * 5 // 4)) as fleet,
        ProcessPoolExecutor(options.clients, spawn, join, joining) as clients,
    ):
        fleet.await_memory()
        for place, member in enumerate(fleet.members if each else ()):
            for thread in os.listdir(f"/proc/{fleet.pids[member.name]}/task"):
                os.sched_setaffinity(int(thread), cores[place * each : (place + 1) * each])

        def run(shards: int, address: str) -> dict[str, float]:
            fleet.plane.apply_membership(fleet.members[:shards])
            jobs = [
                clients.submit(work, address, fleet.credentials, number, options)
                for number in range(options.clients)
            ]
            put, get = np.sum([job.result() for job in jobs], axis=0) / 1e9
            return {"put_gb_per_s": round(put, 3), "get_gb_per_s": round(get, 3)}

        fleets = {shards: run(shards, fleet.snapshot) for shards in FLEETS[::-1]}
        peer = run(1, fleet.members[0].address)
    for figures in fleets.values():
        for way in ("put", "get"):
            ratio = figures[f"{way}_gb_per_s"] / peer[f"{way}_gb_per_s"]
            figures[f"{way}_over_one_server"] = round(ratio, 2)
    method = vars(options) | {"cores": len(cores), "cores_a_shard": each or "not held"}
    return method | {"one_server": peer, "shards": dict(sorted(fleets.items()))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--block-bytes", type=argtypes.size, default=2 << 20, metavar="SIZE")
    add("--clients", type=argtypes.count(1, 64), default=4)
    add("--chains", type=argtypes.count(1, 4096), default=12, help="of 16 blocks, for each client")
    add("--seconds", type=float, default=1.0, help="for each figure")
    print(json.dumps(measure(parser.parse_args())))


if __name__ == "__main__":
    main()
