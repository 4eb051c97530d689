"""A trace through real shard processes: hits, balance, a shard added, and each one killed in turn.

    python benchmarks/fleet_trace.py TRACE [--shards 8] [--after-kill REQUESTS] [--only PART]

It prints a JSON object for each of the four experiments. In the first three there is room for every
block, and the client has no local member. In the last, each shard is a node with room for
`--node-blocks`, and each request goes to an engine on a random node.
"""

import argparse
import itertools
import json
import logging
import random
import statistics
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fleet_processes import Fleet

import gpucache
from gpucache.measuring.replay import TRACE_BLOCK_TOKENS, Replay, replay_contract
from gpucache.measuring.trace import read_trace
from gpucache.memory.budget import max_blocks
from gpucache.testing import EmbeddedServer

CONTRACT = replay_contract(256)
NODE_CONTRACT = replay_contract(4096)  # A smaller block would take this much room all the same.
TIMEOUT_S = 60  # A long timeout keeps a busy machine from turning hits into misses.
BATCH_KEYS = 4096

Requests = list[list[int]]


def room_for(blocks: int) -> int:
    room_bytes = max(16 << 20, 2 * blocks * CONTRACT.block_bytes)
    while max_blocks(room_bytes) < 1.1 * blocks:
        room_bytes += room_bytes // 8
    return room_bytes


def blocks_of(requests: Requests) -> dict[bytes, int]:
    """Maps each distinct key to its id in the trace."""
    pairs = (zip(CONTRACT.keys_from_hashes(ids), ids, strict=True) for ids in requests)
    return dict(itertools.chain.from_iterable(pairs))


def hits_of(replay: Replay, requests: Requests) -> list[int]:
    totals = [replay.hit_blocks]
    for ids in requests:
        replay.send(ids)
        totals.append(replay.hit_blocks)
    return [after - before for before, after in itertools.pairwise(totals)]


def store(cache: gpucache.BlockCache, replay: Replay, blocks: dict[bytes, int]) -> None:
    """Puts blocks until all are stored, which also waits for the client to reconnect to a shard."""
    give_up_at = time.monotonic() + TIMEOUT_S
    while missing := list(absent(cache, blocks)):
        if time.monotonic() > give_up_at:
            raise SystemExit("a restarted shard was not used again")
        for start in range(0, len(missing), BATCH_KEYS):
            keys = missing[start : start + BATCH_KEYS]
            cache.put(keys, replay.bytes_of([blocks[key] for key in keys]))


def absent(cache: gpucache.BlockCache, keys: Iterable[bytes]) -> Iterator[bytes]:
    listed = list(keys)
    return (key for key, found in zip(listed, cache.contains(listed), strict=True) if not found)


def replay_and_grow(requests: Requests, shards: int) -> Iterator[dict[str, Any]]:
    everything = blocks_of(requests)
    with (
        EmbeddedServer(room_for(len(everything))) as server,
        server.connect(timeout=TIMEOUT_S) as client,
    ):
        alone = hits_of(Replay(client.cache(CONTRACT)), requests)
    with Fleet(shards + 1, room_for(2 * len(everything) // shards)) as fleet:
        fleet.plane.apply_membership(fleet.members[:-1])
        client = fleet.enter_context(gpucache.connect(fleet.snapshot, timeout=TIMEOUT_S))
        cache = client.cache(CONTRACT)
        replay = Replay(cache)
        together = hits_of(replay, requests)
        blocks = [status["blocks"] for status in fleet.statuses()]
        yield {
            "requests": len(requests),
            "blocks": sum(map(len, requests)),
            "hits_on_one_shard": sum(alone),
            "hits_on_the_fleet": sum(together),
            "requests_that_differ": sum(a != b for a, b in zip(alone, together, strict=True)),
            "largest_shard_over_mean": max(blocks) / statistics.mean(blocks),
            "corrupt_blocks": replay.corrupt_blocks,
        }
        change = fleet.plane.apply_membership(fleet.members)
        yield {
            "share_of_slots_moved": change.moved_share,
            "share_of_keys_lost": len(list(absent(cache, everything))) / len(everything),
        }


def kill_each(requests: Requests, shards: int, after_kill: int | None) -> dict[str, Any]:
    half = len(requests) // 2
    early, later = blocks_of(requests[:half]), requests[half:][:after_kill]
    late = [key for key in blocks_of(later) if key not in early]
    with Fleet(shards, room_for(2 * (len(early) + len(late)) // shards)) as fleet:
        client = fleet.enter_context(gpucache.connect(fleet.snapshot, timeout=TIMEOUT_S))
        cache = client.cache(CONTRACT)
        replay = Replay(cache)
        store(cache, replay, early)
        unharmed, kept = sum(hits_of(replay, later)), []
        for member in fleet.members:
            # Removing the later blocks restores the halfway state without a second replay.
            if cache.invalidate(late) != len(late):
                raise SystemExit("the second half's blocks could not be removed")
            fleet.kill(member.name)
            kept.append(sum(hits_of(replay, later)) / max(1, unharmed))
            fleet.restart(member.name)
            store(cache, replay, early)
    return {
        "requests_after_each_kill": len(later),
        "their_hits_with_no_kill": unharmed,
        "share_of_their_hits_kept": kept,
        "mean_share_kept": statistics.mean(kept),
        "corrupt_blocks": replay.corrupt_blocks,
    }


def on_nodes(requests: Requests, shards: int, node_blocks: int) -> dict[str, Any]:
    room_bytes, blocks = node_blocks * NODE_CONTRACT.block_bytes, sum(map(len, requests))
    with EmbeddedServer(shards * room_bytes) as server, server.connect(timeout=TIMEOUT_S) as client:
        alone = sum(hits_of(Replay(client.cache(NODE_CONTRACT)), requests))
    with Fleet(shards, room_bytes) as fleet:
        clients = [
            fleet.enter_context(
                gpucache.connect(fleet.snapshot, timeout=TIMEOUT_S, local=each.address)
            )
            for each in fleet.members
        ]
        engines, rng = [Replay(client.cache(NODE_CONTRACT)) for client in clients], random.Random(0)
        for ids in requests:
            rng.choice(engines).send(ids)
        peers = [status["peers"] for status in fleet.statuses()]
        by_tcp = [
            each.stats.payload_bytes_sent + each.stats.payload_bytes_received for each in clients
        ]
    crossed = (
        sum(each["fetched_blocks"] for each in peers) + sum(by_tcp) // NODE_CONTRACT.block_bytes
    )
    return {
        "hit_rate_of_one_cache": alone / blocks,
        "hit_rate_of_the_nodes": sum(each.hit_blocks for each in engines) / blocks,
        "share_of_blocks_that_crossed": crossed / blocks,
        "stale_locations": sum(each["stale_locations"] for each in peers),
        "corrupt_blocks": sum(each.corrupt_blocks for each in engines),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--shards", type=int, choices=range(2, 64), default=8, metavar="N")
    parser.add_argument("--after-kill", type=int, metavar="REQUESTS", help="default: all the rest")
    parser.add_argument("--only", choices=("replay", "kills", "nodes"))
    parser.add_argument("--node-blocks", type=int, default=2048, metavar="N")
    options = parser.parse_args()
    logging.getLogger("gpucache").addHandler(logging.NullHandler())
    requests = read_trace(options.trace, TRACE_BLOCK_TOKENS)
    if options.only in (None, "replay"):
        for figures in replay_and_grow(requests, options.shards):
            print(json.dumps(figures), flush=True)
    if options.only in (None, "kills"):
        print(json.dumps(kill_each(requests, options.shards, options.after_kill)))
    if options.only in (None, "nodes"):
        print(json.dumps(on_nodes(requests, options.shards, options.node_blocks)))


if __name__ == "__main__":
    main()
