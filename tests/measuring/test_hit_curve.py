import random

import pytest

from gpucache.measuring.hit_curve import hit_curve, hits_in_engines
from tests.store.rig import KIB, Rig


def conversations(seed, count):
    """Chains that go on from a part of an earlier one, or begin anew."""
    choose, chains, fresh = random.Random(seed), [[]], iter(range(1 << 30))
    for _ in range(count):
        earlier = choose.choice(chains[-30:])
        head = earlier[: choose.choice([len(earlier), choose.randint(0, len(earlier))])]
        chains.append(head + [next(fresh) for _ in range(choose.choice([0, 2, 9, 30]))])
    return chains


@pytest.mark.parametrize("capacity", [1, 16, 64, 256])
def test_the_curve_is_what_the_store_itself_hits(capacity):
    chains, rig, hits = conversations(capacity, 200), Rig(capacity * 4 * KIB), 0
    for chain in chains:
        keys = b"".join(block.to_bytes(32) for block in chain)
        hits += rig.get(keys)
        rig.put(keys)
    blocks = sum(map(len, chains))
    assert blocks > 64 * 64, "or the counting tree has too few levels"
    assert 0 < hits == hit_curve(chains, blocks).hits(capacity)


def test_the_curve_leaves_out_what_stores_in_front_of_it_hit():
    engines, chains, shared = 3, conversations(3, 120), Rig(128 * 4 * KIB)
    own, own_hits, added = [Rig(32 * 4 * KIB) for _ in range(engines)], [], 0
    for number, chain in enumerate(chains):
        keys, engine = b"".join(block.to_bytes(32) for block in chain), own[number % engines]
        own_hits.append(engine.get(keys))
        added += max(0, shared.get(keys) - own_hits[-1])
        engine.put(keys)
        shared.put(keys)
    assert hits_in_engines(chains, engines, 32) == own_hits
    assert 0 < added == hit_curve(chains, sum(map(len, chains)), own_hits).hits(128)


def test_a_block_after_a_miss_is_no_hit_and_a_repeated_one_takes_room_once():
    curve = hit_curve([[1, 1, 2], [3, 2], [1, 2], []], 7)
    assert [curve.hits(capacity) for capacity in (2, 3, 1 << 70)] == [0, 2, 2]
    assert (curve.distinct_blocks, curve.capacity_for(2)) == (3, 3)
