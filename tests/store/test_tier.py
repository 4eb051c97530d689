"""How a tier's room moves between block sizes and tenants, and what happens when it cannot."""

import itertools

import pytest

from gpucache.errors import Cause
from gpucache.store.types import HOST, UNMAP_WAIT_S
from tests.store.rig import GIB, KIB, MIB, Rig, keys

_names = itertools.count()


def flood(rig, total_bytes, size, tenant="t", chain_bytes=32 * MIB):
    count = max(1, chain_bytes // size)
    for _ in range(-(-total_bytes // (count * size))):
        assert rig.put(keys(next(_names), count), size, tenant) == count


def bytes_in_blocks(rig, size=None, tenant=None):
    return sum(
        keyspace.blocks * keyspace.contract.block_bytes
        for keyspace in rig.store._blocks.keyspaces
        if size in (None, keyspace.contract.block_bytes) and tenant in (None, keyspace.tenant)
    )


@pytest.mark.parametrize("room", [4 * KIB, 100_001, 3 * MIB + 5, 1000 * MIB + 1, 37 * GIB])
def test_a_tier_allocates_exactly_its_room(room):
    counted = Rig(room).accounts()
    assert counted.allocated_bytes == counted.free_bytes == room


@pytest.mark.parametrize("room", [512 * MIB, 1000 * MIB + 1, 4 * GIB])
@pytest.mark.parametrize("tenants", ["t", "tu"])
def test_room_moves_between_block_sizes_and_tenants(room, tenants):
    rig = Rig(room)
    sizes = [256 * KIB, 3 * MIB, 5 * MIB + 1, 40 * MIB + 3, 2 * MIB, 2 * MIB, 300_000]
    for size, tenant in zip(sizes, itertools.cycle(tenants)):
        for _ in range(4):
            flood(rig, room // 3, size, tenant)
            assert rig.accounts().allocated_bytes <= room
        assert bytes_in_blocks(rig, size, tenant) >= 0.9 * room


@pytest.mark.parametrize(
    "pools", [[(MIB, n) for n in range(50)], [(MIB + 9999 * n, 0) for n in range(50)]]
)
def test_fifty_pools_share_the_room_without_thrashing(pools):
    rig, hits, turns = Rig(8 * GIB), 0, 40
    for turn in range(turns + 1):
        if turn == 25:  # Memory is full, and its segments have become smaller.
            made = rig.segments_made
        for size, tenant in pools:
            assert rig.put(keys(turn, 8), size, f"t{tenant}") == 8
        hits += sum(sum(rig.stored(keys(turn - 1, 8), size, f"t{n}")) for size, n in pools)
    assert hits >= 0.97 * 8 * len(pools) * turns
    assert rig.segments_made - made < len(pools) * (turns - 25) // 10
    assert bytes_in_blocks(rig) >= 0.9 * 8 * GIB


@pytest.mark.parametrize("order", [list, reversed])
def test_fifty_fills_that_wait_at_once_all_get_room(order):
    rig = Rig(8 * GIB, tenants=[f"t{n}" for n in range(50)])
    flood(rig, 8 * GIB, 8 * MIB)
    made = rig.segments_made
    waiting = [rig.open(MIB, f"t{n}", is_fill=True) for n in range(50)]
    for _ in range(200):
        for lease in list(order(waiting)):
            if answer := rig.store.reserve(lease, keys("a", 4), rig.now, may_wait=True):
                assert answer == (4, None)
                waiting.remove(lease)
        rig.step()
    assert not waiting
    assert rig.segments_made - made == 50


def test_a_new_segment_is_kept_for_the_fill_that_ordered_it():
    rig = Rig(64 * MIB)
    flood(rig, 64 * MIB, MIB)
    first, second = (rig.open(MIB, tenant, is_fill=True) for tenant in "uv")
    for _ in range(2):
        assert rig.store.reserve(first, keys("a", 1), rig.now, may_wait=True) is None
        rig.settle()
    assert rig.store.reserve(second, keys("a", 1), rig.now, may_wait=True) is None
    assert rig.store.reserve(first, keys("a", 1), rig.now, may_wait=True) == (1, None)


def test_nothing_is_evicted_for_a_segment_that_cannot_be_made():
    rig = Rig(64 * MIB)
    flood(rig, 64 * MIB, MIB)
    lease = rig.open(MIB, "u", is_fill=True)
    assert rig.store.reserve(lease, keys("a", 1), rig.now, may_wait=True) is None
    rig.settle()
    assert rig.store.reserve(lease, keys("a", 1), rig.now, may_wait=True) is None
    rig.host.not_made(rig.host.next_order(), rig.now)
    assert rig.store.reserve(lease, keys("a", 1), rig.now, may_wait=True) == (0, Cause.FULL)
    assert bytes_in_blocks(rig) == 62 * MIB
    rig.now += 60
    assert rig.put(keys("a", 1), MIB, "u") == 1


@pytest.mark.parametrize("size", [40 * MIB, 65 * MIB])
def test_nothing_is_evicted_for_a_block_that_cannot_fit(size):
    rig = Rig(64 * MIB)
    rig.put(keys("a", 64), MIB)
    rig.pin(keys("a", 32), MIB)
    assert rig.put(keys("b", 1), size) == 0
    assert rig.get(keys("a", 64), MIB) == 64


def test_a_retired_segment_counts_until_its_importer_unmaps_and_a_late_one_costs_only_one():
    rig = Rig(64 * MIB)
    flood(rig, 64 * MIB, MIB)
    for segment in rig.host.ready.values():
        rig.store.holders.mapped(rig.holder(), segment)
    lease = rig.open(MIB, "u", is_fill=True)
    assert rig.store.reserve(lease, keys("a", 1), rig.now, may_wait=True) is None
    rig.settle()
    rig.now += 2 * UNMAP_WAIT_S
    assert rig.store.reserve(lease, keys("a", 1), rig.now, may_wait=True) == (0, Cause.FULL)
    counted = rig.accounts()
    assert (counted.live_bytes, counted.quarantined_bytes) == (62 * MIB, 2 * MIB)
    rig.store.detach(rig.holder())
    assert rig.put(keys("a", 1), MIB, "u") == 1
    assert bytes_in_blocks(rig, tenant="t") == 62 * MIB


@pytest.mark.parametrize("lent", [1, 578 * MIB, 834 * MIB])
def test_all_the_room_is_made_again_once_what_was_lent_is_back(lent):
    rig = Rig(834 * MIB)
    blocks = rig.store._blocks
    tier = blocks.tiers[HOST]
    tier.lend(lent)
    while tier.overdrawn_bytes:
        blocks.retire(next(iter(tier.ready.values())), 0)
        rig.settle()
    tier.lend(-lent)
    rig.settle()
    assert sum(each.size_bytes for each in tier.ready.values()) == 834 * MIB
