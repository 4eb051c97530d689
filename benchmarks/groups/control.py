"""The calls that move no blocks: making keys, lookups, and the server's start."""

import contextlib
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import gpucache
from gpucache.measuring.rows import OURS, Row, expect_count, in_turns, seconds
from gpucache.measuring.workload import BLOCK_UNIT_BYTES, TIMEOUT_S, Chain, Workload
from gpucache.memory.headroom import headroom
from gpucache.testing import EmbeddedServer
from groups import GIB, Jobs, Scale
from groups.valkey_peer import Valkey

LOOKUP = Workload(blocks=512, block_bytes=BLOCK_UNIT_BYTES, rounds=9)
CHAINS = 64  # These are looked up in turn, and are far more than the server caches lookups for.


def jobs(scale: Scale) -> Jobs:
    yield partial(keys, scale)
    yield partial(lookups, scale)
    if headroom().size_bytes > scale.of(72 * GIB):
        yield partial(start, scale)


def keys(scale: Scale) -> list[Row]:
    tokens, contract = np.random.default_rng().integers(0, 128_000, 128 << 10), LOOKUP.contract
    inputs = {"from an array": tokens, OURS: tokens.tolist()}
    contenders = {
        name: lambda given=given: 1e3 * seconds(partial(contract.keys, given))
        for name, given in inputs.items()
    }
    return [in_turns("keys for 128K tokens", scale.rounds(15), contenders, "ms")]


def stored_chains(
    client: gpucache.Client, scale: Scale
) -> tuple[gpucache.BlockCache, list[list[bytes]]]:
    cache = client.cache(LOOKUP.contract)
    chains = [Chain(LOOKUP).keys for _ in range(scale.of(CHAINS))]
    for chain in chains:
        expect_count(cache.put(chain, [bytes(LOOKUP.block_bytes)] * len(chain)), len(chain))
    return cache, chains


def lookups(scale: Scale) -> list[Row]:
    def median_us(lookup: Callable[[list[bytes]], int], count: int = LOOKUP.blocks) -> float:
        asked = [chain[:count] for chain in chains]
        times = (seconds(lambda c=c: expect_count(lookup(c), count)) for c in asked)
        return 1e6 * statistics.median(times)

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(EmbeddedServer())
        cache, chains = stored_chains(stack.enter_context(server.connect(timeout=TIMEOUT_S)), scale)
        contenders = {OURS: partial(median_us, cache.lookup)}
        contenders["one key"] = partial(median_us, cache.lookup, 1)
        if shutil.which("valkey-server"):
            valkey = stack.enter_context(Valkey()).connect()
            for chain in chains:
                valkey.mset(dict.fromkeys(chain, bytes(LOOKUP.block_bytes)))
            contenders["Valkey"] = partial(median_us, lambda chain: valkey.exists(*chain))
        return [in_turns("lookup of 512 keys", scale.rounds(LOOKUP.rounds), contenders, "µs")]


def start(scale: Scale) -> list[Row]:
    """Times a new server with no state until it has stored a block and returned it."""
    key, block, ready_s = Chain(LOOKUP).keys[:1], bytes(LOOKUP.block_bytes), []

    def serving_s() -> float:
        began = time.perf_counter()
        with EmbeddedServer(scale.of(64 * GIB)) as server:
            ready_s.append(time.perf_counter() - began)
            with server.connect(timeout=TIMEOUT_S) as client:
                cache = client.cache(LOOKUP.contract)
                expect_count(cache.put(key, [block]), 1)
                expect_count(cache.get(key).count(block), 1)
                return time.perf_counter() - began

    row = in_turns("start with 64 GiB", scale.rounds(3), {OURS: serving_s}, "s")
    return [Row(row.work, row.unit, {"ready": ready_s[1:], **row.samples})]
