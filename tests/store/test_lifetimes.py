"""Keeping, expiry and erasure in one store, and the feed of its changes."""

import pytest

from gpucache.errors import ConfigError
from gpucache.store.types import Change, Quota
from tests.store.rig import GPU, KIB, MIB, Rig, keys
from tests.store.test_tier import flood

A = keys("a", 8)


def kept_bytes(rig):
    return rig.store.tenant_accounts("t").tenant.kept_bytes


@pytest.mark.parametrize(("size", "tenant"), [(MIB, "t"), (3 * MIB, "t"), (MIB, "u")])
def test_kept_blocks_outlast_any_flood_until_their_time_ends(size, tenant):
    rig = Rig(64 * MIB, tenants="tu")
    rig.put(A[:96], MIB)
    rig.put(A, MIB, keep=True)
    rig.put(keys("b", 3), MIB, keep=True, ttl_s=10)
    flood(rig, 256 * MIB, size, tenant, 8 * MIB)
    assert (rig.get(A, MIB), rig.get(keys("b", 3), MIB)) == (8, 3)
    rig.now += 10
    assert (rig.get(A, MIB), rig.get(keys("b", 3), MIB), kept_bytes(rig)) == (8, 0, 8 * MIB)


@pytest.mark.parametrize(
    ("quota", "blocks"),
    [
        (Quota(), 16),
        (Quota(20 * MIB), 10),
        (Quota(guaranteed_bytes=32 * MIB), 24),
        (Quota(kept_bytes=3 * MIB), 3),
    ],
)
def test_a_tenant_keeps_heads_up_to_its_share_and_is_told_of_the_rest(quota, blocks):
    rig = Rig(64 * MIB)
    rig.store.set_quotas({"t": quota}, set("tu"))
    rig.put(keys("a", 18), MIB, keep=True)
    fill = rig.reserve(keys("a", 30 if blocks > 16 else 20), MIB, keep=True)
    stored = rig.commit(fill)
    assert (kept_bytes(rig), fill.unkept) == (blocks * MIB, stored - blocks)
    flood(rig, 128 * MIB, MIB, chain_bytes=4 * MIB)
    assert rig.get(keys("a", 30), MIB) == blocks


def test_a_lowered_share_frees_tails_and_shares_that_do_not_fit_are_refused():
    rig = Rig(64 * MIB)
    rig.put(A, MIB, keep=True)
    rig.store.set_quotas({"t": Quota(kept_bytes=5 * MIB)})
    flood(rig, 128 * MIB, MIB)
    assert rig.get(A, MIB) == 5
    with pytest.raises(ConfigError, match="and kept_memory adds up to 80 MiB"):
        rig.store.set_quotas({"t": Quota(kept_bytes=40 * MIB), "u": Quota(None, 40 * MIB)})


def test_a_kept_block_moves_between_tiers_with_its_label_and_is_never_lost():
    rig = Rig(64 * MIB, 8 * MIB)
    rig.put(A, MIB, keep=True, label=7)
    rig.get(A, MIB)
    rig.move_all()
    assert rig.accounts(GPU).blocks == 8
    flood(rig, 128 * MIB, MIB)
    rig.put(keys("hot", 8), MIB)
    rig.get(keys("hot", 8), MIB)
    rig.move_all()
    flood(rig, 128 * MIB, MIB)
    assert all(rig.stored(A, MIB) + rig.stored(keys("hot", 8), MIB))
    assert (rig.store.erase("t", 7), kept_bytes(rig)) == (8, 0)


@pytest.mark.parametrize(
    ("first_s", "second_s", "default_s", "life_s"),
    [(10, 30, 0, 35), (30, 10, 0, 30), (10, 0, 0, 10), (0, 0, 20, 25), (0, 10, 0, None)],
)
def test_a_second_put_can_only_lengthen_a_life(first_s, second_s, default_s, life_s):
    rig = Rig(MIB)
    rig.store.set_quotas({"t": Quota(ttl_ms=1000 * default_s)})
    rig.put(A, ttl_s=first_s)
    rig.now = 5
    rig.put(A, ttl_s=second_s)
    rig.now = (life_s or 1e6) - 0.01
    assert rig.get(A) == 8
    rig.now += 0.02
    assert rig.get(A) == (0 if life_s else 8)


def test_expired_blocks_are_freed_unasked_and_their_slots_pass_on_nothing():
    rig = Rig(2000 * 4 * KIB)
    rig.put(keys("later", 500), ttl_s=20)
    rig.put(keys("soon", 1500), ttl_s=10, label=7)
    for rig.now, left in ((9, 2000), (11, 500), (21, 0)):
        while rig.store.clean_up():
            pass
        assert len(rig.store.contents) == left
    rig.put(keys("plain", 2000))
    assert (rig.store.erase("t", 7), rig.get(keys("plain", 2000))) == (0, 2000)


def test_an_erasure_takes_one_tenant_s_label_and_voids_its_fills_and_the_first_label_stands():
    rig = Rig(MIB)
    rig.put(A[:64], label=1)
    for tenant in "tu":
        rig.put(A, tenant=tenant, label=2)
    fills = [rig.reserve(keys(label, 4), label=label) for label in (1, 2)]
    assert rig.store.erase("t", 2) == 6
    assert [rig.commit(each) for each in fills] == [4, 0]
    assert (rig.get(A), rig.get(A, tenant="u")) == (2, 8)


def test_the_feed_tells_of_each_change_once():
    rig, events = Rig(64 * MIB, 8 * MIB), []
    rig.store.events.listen(lambda each: events.append((each.change, each.keys)))
    a, b, c, many = keys("a", 2), keys("b", 1), keys("c", 1), keys("many", 64)
    rig.put(a, MIB, ttl_s=1)
    rig.get(a, MIB)
    rig.move_all()
    rig.put(b + c, MIB)
    rig.store.invalidate("t", rig.open(MIB, is_fill=False).keyspace.contract, b)
    rig.put(many, MIB)
    rig.now += 1
    rig.get(a[:32], MIB)
    assert events == [
        (Change.STORED, a),
        (Change.MOVED, a),
        (Change.STORED, b + c),
        (Change.REMOVED, b),
        (Change.EVICTED, c),
        (Change.STORED, many),
        (Change.EXPIRED, a[:32]),
    ]
