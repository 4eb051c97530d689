"""Which blocks stay when ranks, block sizes and many tenants compete for one tier."""

import random

import pytest

from gpucache.store.tenants import Quota
from gpucache.store.types import UNMAP_WAIT_S
from tests.store.rig import GIB, HOST, KIB, MIB, Rig, contract, keys
from tests.store.test_tier import bytes_in_blocks, flood


def hit_by_all(rig, kinds, chain):
    found = rig.store.contents.contains("t", kinds, chain).tolist()
    return found.index(False) if False in found else len(found)


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_a_prompt_loses_its_tail_first_across_ranks(ranks):
    rig = Rig(1024 * MIB)
    kinds = [contract(2 * MIB // ranks, tp_rank=n, tp_size=ranks) for n in range(ranks)]
    for name in "ab":
        for kind in kinds:
            assert rig.put(keys(name, 320), kind=kind) == 320
            rig.now += 0.2
    assert hit_by_all(rig, kinds, keys("a", 320)) == 192


def test_ranks_or_groups_of_two_sizes_share_the_room_in_proportion():
    rig, kinds = Rig(3 * GIB), [contract(MIB), contract(2 * MIB)]
    for name in range(24):
        for kind in kinds:
            assert rig.put(keys(name, 150), kind=kind) == 150
        rig.now += 60
    assert sum(hit_by_all(rig, kinds, keys(name, 150)) for name in range(24)) >= 0.9 * 1024


def test_a_use_by_another_contract_long_after_saves_no_block():
    rig, old, new = Rig(64 * 4 * KIB), contract(4 * KIB, tp_size=2), contract(4 * KIB)
    rig.put(keys("a", 16), kind=old)
    rig.now += 60
    for name, count in (("b", 32), ("a", 16), ("c", 16)):
        rig.put(keys(name, count), kind=new)
    assert hit_by_all(rig, [old], keys("a", 16)) == 0
    assert hit_by_all(rig, [new], keys("b", 32)) == 32


@pytest.mark.parametrize("tenant", "tu")
def test_room_for_another_block_size_costs_only_the_oldest_blocks_wherever_they_lie(tenant):
    rig = Rig(GIB)
    for name in range(512):
        rig.put(keys(name, 1), 2 * MIB)
    for name in range(0, 512, 2):  # Every segment now has blocks in use.
        rig.get(keys(name, 1), 2 * MIB)
    assert rig.put(keys("large", 64), 5 * MIB, tenant) == 64
    assert all(rig.stored(keys(name, 1), 2 * MIB) == [True] for name in range(0, 512, 2))
    assert rig.accounts().live_bytes > 0.95 * GIB


def test_no_block_is_copied_to_a_segment_that_was_retired_while_its_move_waited():
    rig = Rig(GIB)
    for name in range(512):
        rig.put(keys(name, 1), 2 * MIB)
    for name in random.Random(0).sample(range(512), 256):
        rig.get(keys(name, 1), 2 * MIB)
    fill, moves = rig.open(5 * MIB, is_fill=True), rig.store.moves
    assert rig.store.reserve(fill, keys("large", 64), rig.now, may_wait=True) is None
    targets = [move.target.segments for move in moves.unfinished()]
    stuck, mapped = rig.holder(name="stuck"), next(to[0] for to in targets if len(set(to)) > 1)
    rig.store.holders.mapped(stuck, rig.host.ready[mapped])
    rig.store.cut_off(stuck, rig.now)
    while move := moves.plan(rig.now):
        assert mapped not in move.target.segments
        moves.finish(move, rig.now, copied=True)
    assert moves.compacted_blocks == sum((to != mapped).sum() for to in targets)
    rig.now += 2 * UNMAP_WAIT_S  # The put waits this long for the stuck client's segment.
    assert rig.commit(rig.wait_for_room(fill, keys("large", 64))) == 64
    assert rig.accounts().filling_bytes == 0


@pytest.mark.parametrize("is_known_at_the_start", [True, False])
def test_a_thousand_tenants_use_nine_tenths_of_64_gib(is_known_at_the_start):
    tenants, choose = [f"t{n}" for n in range(1000)], random.Random(0)
    rig = Rig(64 * GIB, tenants=tenants if is_known_at_the_start else ())
    rig.store.set_quotas({}, set(tenants))
    sizes = {name: choose.randint(10, 50) for name in tenants}
    for name, count in sizes.items():
        assert rig.put(keys("a", count), 2 * MIB, name) == count
        rig.settle()
    hits = sum(sum(rig.stored(keys("a", count), 2 * MIB, name)) for name, count in sizes.items())
    assert hits == sum(sizes.values())
    assert rig.accounts().live_bytes > 0.9 * 64 * GIB
    assert rig.accounts().segments <= 8192


@pytest.mark.parametrize(("count", "size"), [(3, 2 * MIB), (40, 192 * KIB), (200, 1536 * KIB)])
def test_guarantees_that_add_up_to_all_the_room_are_each_kept(count, size):
    tenants, share = [f"t{n}" for n in range(count)], GIB // count
    rig, blocks = Rig(GIB, tenants=tenants), share // size
    rig.store.set_quotas(dict.fromkeys(tenants, Quota(guaranteed_bytes=share)), set(tenants))
    for name in tenants:
        rig.put(keys("too much", 3 * blocks), size, name)
        assert rig.put(keys("a", blocks), size, name) == blocks
        rig.now += 0.1
    for name in tenants:
        assert bytes_in_blocks(rig, tenant=name) >= blocks * size
        assert sum(rig.stored(keys("a", blocks), size, name)) >= 0.95 * blocks


def test_a_frozen_engine_is_named_and_another_model_uses_its_segments_as_they_are():
    rig = Rig(64 * MIB)
    flood(rig, 64 * MIB, 512 * KIB)
    frozen = rig.holder(name="frozen")
    for segment in rig.host.ready.values():
        rig.store.holders.mapped(frozen, segment)
    fill = rig.open(1280 * KIB, is_fill=True)
    assert rig.store.reserve(fill, keys("a", 4), rig.now, may_wait=True) is None
    rig.now += 2 * UNMAP_WAIT_S
    assert rig.commit(rig.wait_for_room(fill, keys("a", 4))) == 4
    assert rig.get(keys("a", 4), 1280 * KIB) == 4
    assert rig.put(keys("b", 16), 1280 * KIB) == 16
    overdue = [rig.store.holders.overdue_bytes(each, rig.now) for each in (frozen, rig.holder())]
    assert overdue == [rig.accounts(HOST).quarantined_bytes, 0] == [6 * MIB, 0]
    assert bytes_in_blocks(rig, 1280 * KIB) == 20 * 1280 * KIB
