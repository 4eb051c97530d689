"""What members make of conversations behind one system prompt, and what their tables cost.

    python -m benchmarks.fleet_members [--shards 4] [--only PART]

It prints a JSON object for each experiment, through real shard processes and a client with no local
member. The figures are counts, except for the table's, so they do not depend on the machine.
"""

import argparse
import contextlib
import json
import logging
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpucache
from benchmarks.cold_start import Unsynced
from gpucache.memory.headroom import resident_bytes
from gpucache.server.peers.locations import Locations
from gpucache.transport.wire.messages import MAX_KEYS
from tests.cold.rig import Place, draft_of, hits
from tests.support.blocks import blocks_for, contract_of
from tests.support.members import Members
from tests.support.servers import eventually

CONTRACT = contract_of(1024)
CONVERSATIONS_A_SHARD, TURNS, TURN_BLOCKS = 16, 4, 32
SYSTEM_PROMPT_TOKENS = (0, 1088, 32768)

Chains = list[list[bytes]]
Figures = Iterator[dict[str, Any]]


@contextlib.contextmanager
def running(shards: int, spare: int = 0, *, cold: bool = False) -> Iterator[Members]:
    with tempfile.TemporaryDirectory() as home, Members(Path(home)) as fleet:
        more = Place(Path(home), Path(home, "cold")).table() if cold else ""
        for number in range(shards + spare):
            fleet.start(f"s{number}", more=more, room="32MiB")
        fleet.apply(names := list(fleet.servers)[:shards])
        fleet.await_tables(names)
        yield fleet


def converse(cache: gpucache.BlockCache, shards: int, system_tokens: int, seed: int) -> Chains:
    """Stores each conversation a turn at a time, with the turns of all in a random order."""
    rng, count = random.Random(seed), CONVERSATIONS_A_SHARD * shards
    system = rng.choices(range(50000), k=system_tokens)
    own_tokens = TURNS * TURN_BLOCKS * CONTRACT.block_tokens
    chains = [CONTRACT.keys(system + rng.choices(range(50000), k=own_tokens)) for _ in range(count)]
    ends = [system_tokens // CONTRACT.block_tokens] * count
    for number in rng.sample(list(range(count)) * TURNS, count * TURNS):
        ends[number] += TURN_BLOCKS
        serve(cache, [chains[number][: ends[number]]])
    return chains


def serve(cache: gpucache.BlockCache, chains: Chains) -> float:
    """Gets each chain and puts what is missing. Returns the share of the blocks that hit."""
    hits = 0
    for keys in chains:
        blocks = blocks_for(CONTRACT, keys)
        found = cache.get(keys)
        if found != blocks[: len(found)]:
            raise SystemExit("a block came back with a wrong byte")
        hits += len(found)
        if len(found) < len(keys):
            cache.put(keys, blocks)
    return hits / sum(map(len, chains))


def balance(shards: int) -> Figures:
    for tokens in SYSTEM_PROMPT_TOKENS:
        with running(shards) as fleet, fleet.connect() as client:
            converse(client.cache(CONTRACT), shards, tokens, 0)
            blocks = [fleet.status(name)["blocks"] for name in fleet.servers]
        fullest = round(max(blocks) / statistics.mean(blocks), 2)
        yield {"system_prompt_tokens": tokens, "fullest_shard_over_mean": fullest}


def losses(shards: int, *, cold: bool) -> Figures:
    """Kills each shard of a fleet of its own, and serves every conversation once."""
    for tokens in SYSTEM_PROMPT_TOKENS[:2]:
        lost = []
        for victim in range(shards):
            with running(shards, cold=cold) as fleet, fleet.connect() as client:
                chains = converse(cache := client.cache(CONTRACT), shards, tokens, 0)
                if cold:
                    await_writes(fleet)
                fleet.kill(f"s{victim}")
                lost.append(round(1 - serve(cache, chains), 3))
        yield {"system_prompt_tokens": tokens, "cold_tier": cold, "hits_lost_by_each_death": lost}


def await_writes(fleet: Members) -> None:
    eventually(
        lambda: not any(fleet.status(name)["cold"]["queued_blocks"] for name in fleet.servers)
    )
    time.sleep(0.5)  # for the keepers to read the last manifests


def growth(shards: int) -> Figures:
    with running(shards, spare=1) as fleet, fleet.connect() as client:
        chains = converse(cache := client.cache(CONTRACT), shards, SYSTEM_PROMPT_TOKENS[1], 0)
        change = fleet.apply(list(fleet.servers))
        lost = round(1 - serve(cache, chains), 3)
    yield {"share_of_slots_moved": round(change.moved_share, 3), "hits_lost_by_a_new_shard": lost}


def catalog(shards: int, blocks: int, pack_blocks: int = 512) -> Figures:
    """Fills a cold directory with tiny blocks, and has each member catalog its part."""
    contract, chains = contract_of(16), []
    with tempfile.TemporaryDirectory() as home, Members(Path(home)) as fleet:
        place = Place(Path(home), Path(home, "cold"))
        adapter = Unsynced(Path(place.location))
        for number in range(blocks // pack_blocks):
            keys = contract.keys(range(pack_blocks * contract.block_tokens), salt=str(number))
            draft = draft_of(place.keyring, keys, contract)
            draft.put_payload(adapter, 0)
            draft.put_manifest(adapter, 0)
            chains += [] if number % 500 else [keys]
        names = [f"s{number}" for number in range(shards)]
        began = time.perf_counter()
        for name in names:
            fleet.start(name, more=place.table(size="1TiB"), room="32MiB")
        fleet.apply(names)
        while any(fleet.status(name)["cold"]["state"] == "loading" for name in names):
            time.sleep(1)
        loaded_s, reports = time.perf_counter() - began, [fleet.status(name) for name in names]
        with fleet.connect() as client:
            found = sum(hits(client, keys, contract) for keys in chains)
    yield {
        "blocks": blocks // pack_blocks * pack_blocks,
        "shards": shards,
        "all_loaded_s": round(loaded_s, 1),
        "most_blocks_in_a_catalog": max(each["cold"]["blocks"] for each in reports),
        "largest_catalog_mib": max(each["cold"]["catalog_bytes"] for each in reports) >> 20,
        "most_resident_mib": max(each["resident_bytes"] for each in reports) >> 20,
        "share_of_sampled_blocks_that_hit": found / (len(chains) * pack_blocks),
    }


def requests(sizes: list[int]) -> Figures:
    for shards in sizes:
        with running(shards) as fleet, fleet.connect(data_path="tcp") as client:
            cache, rpcs, times_s = client.cache(CONTRACT), [], []
            for salt in range(20):
                keys = CONTRACT.keys(range(512 * CONTRACT.block_tokens), salt=str(salt))
                if cache.put(keys, blocks_for(CONTRACT, keys)) != 512:
                    raise SystemExit(f"a put fell short: {client.stats.faults}")
                before, began = client.stats.rpcs, time.perf_counter()
                if cache.lookup(keys) != 512:
                    raise SystemExit(f"a lookup fell short: {client.stats.faults}")
                times_s.append(time.perf_counter() - began)
                rpcs.append(client.stats.rpcs - before)
        yield {
            "shards": shards,
            "routes_and_holders": len({key[:8] for key in keys}) + 1,
            "most_rpcs_of_a_lookup": max(rpcs),
            "lookup_p50_ms": round(1000 * statistics.median(times_s), 2),
        }


def table(count: int = 1_000_000) -> Figures:
    before, locations, times_s = resident_bytes(), Locations(8 << 20), []
    for start in range(0, count, MAX_KEYS):
        keys, began = os.urandom(32 * min(MAX_KEYS, count - start)), time.perf_counter()
        locations.add(1, "tenant", b"contract", keys)
        times_s.append(time.perf_counter() - began)
    yield {
        "locations": len(locations),
        "resident_mb": round((resident_bytes() - before) / 1e6, 1),
        "longest_announcement_ms": round(1000 * max(times_s), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shards", type=int, choices=range(2, 65), default=4, metavar="N")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 16], help="for requests")
    parser.add_argument("--cold-blocks", type=int, default=10_000_384, help="for twice the shards")
    parts = {
        "table": lambda _: table(),
        "balance": lambda options: balance(options.shards),
        "deaths": lambda options: losses(options.shards, cold=False),
        "cold": lambda options: losses(options.shards, cold=True),
        "growth": lambda options: growth(options.shards),
        "catalog": lambda options: catalog(2 * options.shards, options.cold_blocks),
        "requests": lambda options: requests(options.sizes),
    }
    parser.add_argument("--only", choices=parts, action="append")
    options = parser.parse_args()
    logging.getLogger("gpucache").addHandler(logging.NullHandler())
    for name in options.only or parts:
        for figures in parts[name](options):
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
