"""One tenant's hit rate and lookup latency, alone and while another tenant floods the server.

    python benchmarks/tenants.py [--flooders 4] [--flood-keys 512] [--seconds 2] [--rounds 5]

It prints one JSON object. The server, the quiet tenant and each flooder are separate processes, so
give it a core for each. Quiet and flooded rounds alternate. A flooder puts new chains, looks them
up and gets them, without pause. The quiet tenant has a guarantee; no rate or quota is set.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import gpucache
from gpucache.measuring.replay import replay_contract
from gpucache.security.state_directory import State
from gpucache.testing import EmbeddedServer

CONTRACT = replay_contract(16 << 10)
LOOKUP_KEYS, CHAINS = 512, 4  # The quiet tenant stores 32 MiB.
PAUSE_S = 0.001
TIMEOUT_S = 60  # A long timeout keeps a busy machine from turning hits into misses.
ACL = '[[acl]]\nidentity = "{0}"\ntenant = "{0}"\npermissions = ["read", "write", "map"]\n'
CONFIG = ACL.format("quiet") + ACL.format("noisy") + '[tenants.quiet]\nguaranteed_memory = "64MiB"'


def random_keys(count: int) -> list[bytes]:
    packed = os.urandom(32 * count)
    return [packed[at : at + 32] for at in range(0, len(packed), 32)]


def flood(address: str, pem: Path, options: argparse.Namespace, go: Any, stored: Any) -> None:
    blocks = np.ones((options.flood_keys, CONTRACT.block_bytes), np.uint8)
    with gpucache.connect(address, pem, timeout=TIMEOUT_S, data_path=options.data_path) as client:
        cache = client.cache(CONTRACT)
        while go.wait():
            count = cache.put(keys := random_keys(options.flood_keys), blocks)
            cache.lookup(keys)
            cache.get_into(keys, blocks)
            with stored.get_lock():
                stored.value += count


def look_up(cache: Any, chains: list[list[bytes]], seconds: float) -> dict[str, float]:
    times_ms, found, end = [], 0, time.perf_counter() + seconds
    for keys in itertools.cycle(chains):
        began = time.perf_counter()
        found += cache.lookup(keys)
        times_ms.append(1000 * (time.perf_counter() - began))
        if began > end:
            break
        time.sleep(PAUSE_S)
    p50_ms, p99_ms = np.percentile(times_ms, [50, 99]).tolist()
    return {"hit_rate": found / len(times_ms) / LOOKUP_KEYS, "p50_ms": p50_ms, "p99_ms": p99_ms}


def summary(rounds: list[dict[str, float]]) -> dict[str, Any]:
    tails_ms = [round(each["p99_ms"], 3) for each in rounds]
    return {
        "hit_rate": min(each["hit_rate"] for each in rounds),
        "p50_ms": round(statistics.median(each["p50_ms"] for each in rounds), 3),
        "p99_ms": statistics.median(tails_ms),
        "p99_ms_range": [min(tails_ms), max(tails_ms)],
    }


def measure(server: EmbeddedServer, options: argparse.Namespace) -> dict[str, Any]:
    state, spawn = State(server.state_dir), multiprocessing.get_context("spawn")
    go, stored = spawn.Event(), spawn.Value("q")
    terms = (server.address, state.issue("noisy"), options, go, stored)
    flooders = [
        spawn.Process(target=flood, args=terms, daemon=True) for _ in range(options.flooders)
    ]
    quiet, flooded = [], []

    def await_flood() -> None:
        """Waits until the flooders have stored as much as the server holds."""
        enough = stored.value + (256 << 20) // CONTRACT.block_bytes
        while stored.value < enough:
            assert all(each.is_alive() for each in flooders), "a flooder failed"
            time.sleep(0.01)

    with gpucache.connect(server.address, state.issue("quiet"), timeout=TIMEOUT_S) as client:
        cache, chains = client.cache(CONTRACT), [random_keys(LOOKUP_KEYS) for _ in range(CHAINS)]
        for keys in chains:
            cache.put(keys, np.ones((LOOKUP_KEYS, CONTRACT.block_bytes), np.uint8))
        for each in flooders:
            each.start()
        for _ in range(options.rounds):
            go.set()
            await_flood()
            flooded.append(look_up(cache, chains, options.seconds))
            go.clear()
            time.sleep(0.5)  # The flooders finish their last calls meanwhile.
            quiet.append(look_up(cache, chains, options.seconds))
    for each in flooders:
        each.kill()
    report = {"quiet": summary(quiet), "flooded": summary(flooded)}
    ratio = round(report["flooded"]["p99_ms"] / report["quiet"]["p99_ms"], 2)
    return {**vars(options), **report, "p99_ratio": ratio, "flood_blocks": stored.value}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--flooders", type=int, default=4)
    parser.add_argument("--flood-keys", type=int, default=512, help="in each of a flooder's calls")
    parser.add_argument("--data-path", choices=["shared", "tcp"], default="shared")
    parser.add_argument("--seconds", type=float, default=2, help="of each half of a round")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with EmbeddedServer("256MiB", config=CONFIG) as embedded:
        print(json.dumps(measure(embedded, given)))
