import random

import pytest

from tests.store.rig import GPU, HOST, KIB, MIB, Rig, contract, keys


def on_gpu(rig, chain, size=MIB, tenant="t"):
    blocks = rig.store._blocks
    rows = blocks.index.find(blocks.keyspaces.use(tenant, contract(size)).names(chain))
    return ((rows >= 0) & blocks.ready_in(GPU, rows)).tolist()


def read(rig, chain, size=MIB, tenant="t"):
    count = rig.get(chain, size, tenant)
    rig.move_all()
    return count


def test_a_block_is_promoted_when_it_is_read_and_not_when_it_is_written():
    rig = Rig(64 * MIB, 16 * MIB)
    rig.put(keys("a", 8), MIB)
    rig.move_all()
    assert not any(on_gpu(rig, keys("a", 8)))
    read(rig, keys("a", 5))
    assert on_gpu(rig, keys("a", 8)) == [True] * 5 + [False] * 3
    assert (rig.accounts(GPU).live_bytes, rig.accounts(HOST).live_bytes) == (5 * MIB, 3 * MIB)


def test_a_chain_longer_than_the_gpu_tier_has_its_head_promoted_once():
    rig = Rig(64 * MIB, 16 * MIB)
    rig.put(keys("a", 40), MIB)
    for _ in range(3):
        assert read(rig, keys("a", 40)) == 40
    assert on_gpu(rig, keys("a", 40)) == [True] * 16 + [False] * 24
    assert (rig.store.moves.promoted_blocks, rig.store.moves.demoted_blocks) == (16, 0)


def test_two_full_tiers_swap_blocks_and_evict_at_most_one_batch():
    rig = Rig(64 * MIB, 16 * MIB)
    rig.put(keys(0, 16), MIB)
    read(rig, keys(0, 16))
    for name in range(1, 5):
        rig.put(keys(name, 16), MIB)
    for name in [4, 3, 2, 1, 0] * 3:
        count = read(rig, keys(name, 16))
        assert sum(on_gpu(rig, keys(name, 16))) == count
    assert rig.store.evicted_blocks <= 4


@pytest.mark.parametrize("seed", range(4))
def test_moves_end_and_lose_nothing_while_the_host_has_room(seed):
    rig, choose = Rig(512 * MIB, 16 * MIB), random.Random(seed)
    sizes = [100, 200, 64 * KIB, MIB, 3 * MIB + 1, 20 * MIB]
    chains = [(keys(n, 3), size, tenant) for n in range(2) for size in sizes for tenant in "tu"]
    for chain in chains:
        assert rig.put(*chain) == 3
    for _ in range(100):
        for chain in choose.sample(chains, 3):
            assert rig.get(*chain) == 3
        rig.move_all()
    assert rig.store.evicted_blocks == 0
    assert min(rig.store.moves.promoted_blocks, rig.store.moves.demoted_blocks) > 50


def test_a_block_that_is_invalidated_during_its_promotion_stays_gone():
    rig = Rig(64 * MIB, 16 * MIB)
    rig.put(keys("a", 2), MIB)
    rig.get(keys("a", 2), MIB)
    move = rig.store.moves.plan(rig.now)
    rig.store.invalidate("t", contract(MIB), keys("a", 1))
    rig.store.moves.finish(move, 0, copied=True)
    assert rig.stored(keys("a", 2), MIB) == [False, True]
    assert rig.accounts(HOST).free_bytes == 64 * MIB


def test_a_failed_copy_leaves_the_block_where_it_was():
    rig = Rig(64 * MIB, 16 * MIB)
    rig.put(keys("a", 2), MIB)
    rig.get(keys("a", 2), MIB)
    rig.store.moves.finish(rig.store.moves.plan(rig.now), 0, copied=False)
    assert rig.store.moves.plan(rig.now) is None
    assert (rig.accounts(HOST).blocks, rig.accounts(GPU).free_bytes) == (2, 16 * MIB)


def test_a_block_is_not_promoted_into_a_segment_that_was_retired_meanwhile():
    rig = Rig(64 * MIB, 16 * MIB)
    rig.put(keys("a", 2), MIB)
    rig.get(keys("a", 2), MIB)
    move, stuck = rig.store.moves.plan(rig.now), rig.holder(name="stuck")
    for segment in rig.store._blocks.tiers[GPU].ready.values():
        rig.store.holders.mapped(stuck, segment)
    rig.store.cut_off(stuck, rig.now)
    rig.store.moves.finish(move, 0, copied=True)
    assert rig.accounts(HOST).blocks == 2
