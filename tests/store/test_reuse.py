import functools
import hashlib
import os
import random
import tracemalloc
from pathlib import Path

import pytest

from gpucache.measuring.hit_curve import hit_curve
from gpucache.measuring.trace import read_trace
from gpucache.server.monitoring.sizing import describe_sizing
from gpucache.store import reuse
from tests.store.rig import GIB, KIB, MIB, Rig, contract, keys


@functools.cache
def key(block):
    return hashlib.sha256(b"%d" % block).digest()


def documents(count, requests, blocks):
    """One system prompt, and then one of some documents, of which a few are popular."""
    popularity = [rank**-0.8 for rank in range(1, count + 1)]
    chosen = random.Random(0).choices(range(count), popularity, k=requests)
    return [[-1, -2, *range(each * blocks, (each + 1) * blocks - each % 7)] for each in chosen]


def sizing(rig):
    while rig.store.reuse.step():
        pass
    return describe_sizing(rig.store)


def assert_near_a_replay(chains, capacity, size, *, looks_up):
    rig = Rig(capacity * size)
    for chain in filter(None, chains):
        packed = b"".join(map(key, chain))
        found = sum(rig.stored(packed, size)) if looks_up else len(chain)
        if not found or rig.get(packed[: 32 * found], size) < len(chain):
            rig.put(packed, size)
    found, blocks = sizing(rig), sum(map(len, chains))
    curve = hit_curve(chains, blocks)
    replayed = [curve.hits(int(factor * capacity)) / blocks for factor in (0.5, 2, 4)]
    assert found.asked_blocks == blocks
    assert [each.hit_rate for each in found.estimates] == pytest.approx(replayed, abs=0.02)
    return found


@pytest.mark.parametrize("looks_up", [pytest.param(False, marks=pytest.mark.release), True])
def test_the_estimates_are_within_two_points_of_a_replay(looks_up):
    found = assert_near_a_replay(documents(400, 500, 250), 16_384, 2 * MIB, looks_up=looks_up)
    half, twice, four_times = (each.hit_rate for each in found.estimates)
    assert half + 0.05 < found.hit_rate < twice - 0.05 < four_times - 0.07
    assert found.sampled_blocks < found.asked_blocks / 10


@pytest.mark.release
@pytest.mark.skipif(
    "MOONCAKE_TRACE" not in os.environ,
    reason="set MOONCAKE_TRACE to the path of Mooncake's conversation trace",
)
@pytest.mark.parametrize("capacity", [1024, 4096, 16_384, 65_536])
def test_the_estimates_for_real_traffic_are_within_two_points_of_a_replay(capacity):
    chains = read_trace(Path(os.environ["MOONCAKE_TRACE"]), 512)
    assert_near_a_replay(chains, capacity, 64 * MIB, looks_up=True)


def test_blocks_count_by_their_size_and_apart_by_their_tenant():
    rig, chain = Rig(64 * MIB), keys("shared", 256)
    rig.put(chain, 64 * KIB, "small")
    rig.put(chain[: 32 * 24], MIB, "large")  # With the first, that is over half of the memory.
    assert rig.get(chain, 64 * KIB, "small") == 256
    assert sizing(rig).estimates[0].hit_rate == 0.5


def test_more_memory_would_not_have_saved_an_invalidated_block():
    rig, chain = Rig(64 * 4 * KIB), keys("invalidated", 16)
    rig.put(chain)
    rig.put(keys("newer", 40))
    rig.store.invalidate("t", contract(4 * KIB), chain)
    assert rig.get(chain) == 0
    assert [each.hit_rate for each in sizing(rig).estimates] == [0, 0, 0]


@pytest.mark.release
def test_the_sample_and_its_queue_stay_within_their_budget_with_no_help():
    rig = Rig(GIB)
    keyspace = rig.store.contents.keyspace("t", contract(MIB))
    tracemalloc.start()
    try:
        for number, count in enumerate([4096] * 18 + [1] * 4096):
            rig.store.reuse.note(reuse.Use.STORED, keyspace, keys(number, count))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reuse.REUSE_SAMPLE_BYTES / 2 < peak_bytes < reuse.REUSE_SAMPLE_BYTES
