import pytest

from gpucache.errors import Cause, ConfigError
from gpucache.store import cleanup
from gpucache.store.types import Miss, Quota
from tests.store.rig import GPU, KIB, MIB, TTL_S, Rig, contract, keys

ROOM = 4 * MIB  # 1024 blocks, in 32 segments


def rig_with(gpu=0, room=ROOM, **quotas):
    rig = Rig(room, gpu)
    rig.store.set_quotas(quotas)
    return rig


def flood(rig, size=4 * KIB, chains=40):
    for name in range(chains):
        count = 256 * KIB // size
        assert rig.put(keys(("flood", name), count), size, "noisy") == count
        rig.settle()


def test_a_tenant_at_its_quota_evicts_its_own_oldest_though_the_store_has_room():
    rig = rig_with(t=Quota(64 * 4 * KIB))
    for name in "abc":
        assert rig.put(keys(name, 30)) == 30
    assert [sum(rig.stored(keys(name, 30))) for name in "abc"] == [4, 30, 30]
    assert rig.put(keys("long", 100)) == 64


def test_a_quota_counts_blocks_of_every_size():
    rig = rig_with(t=Quota(MIB))
    rig.put(keys("small", 256))
    assert rig.put(keys("large", 12), 64 * KIB) == 12
    assert sum(rig.stored(keys("small", 256))) == 64
    assert rig.put(keys("too large", 1), 2 * MIB) == 0
    assert rig.host.taken_bytes("t") == MIB


def test_a_tenant_whose_quota_is_all_pinned_is_told_that_it_is_full():
    rig = rig_with(t=Quota(8 * 4 * KIB))
    rig.put(keys("a", 8))
    rig.pin(keys("a", 6))
    fill = rig.open(is_fill=True)
    assert rig.store.reserve(fill, keys("b", 4), rig.now, may_wait=True) == (2, Cause.FULL)


@pytest.mark.parametrize("size", [4 * KIB, 256 * KIB])
@pytest.mark.parametrize(
    ("quotas", "kept"),
    [({}, 0), ({"t": Quota(guaranteed_bytes=MIB)}, 256), ({"noisy": Quota(2 * MIB)}, 400)],
)
def test_a_flood_takes_only_what_neither_a_guarantee_nor_a_quota_keeps_from_it(quotas, kept, size):
    rig = rig_with(**quotas)
    rig.put(keys("a", 400))
    flood(rig, size)
    # The last segment that it keeps may be its part-filled one.
    assert kept - 16 <= rig.get(keys("a", 400)) <= kept


def test_a_guarantee_is_lent_out_while_unused_and_taken_back_from_newer_blocks():
    rig = rig_with(t=Quota(guaranteed_bytes=MIB))
    rig.put(keys("first", 32))
    flood(rig)
    assert rig.host.taken_bytes("noisy") == ROOM - 32 * 4 * KIB
    assert rig.put(keys("a", 224)) == 224
    assert all(rig.stored(keys("first", 32))), "the oldest of all, but within the guarantee"
    rig.put(keys("b", 32))
    assert not any(rig.stored(keys("first", 32))), "past the guarantee, age decides"


def test_room_that_was_cleared_for_a_guarantee_does_not_go_back_to_the_flood():
    rig = rig_with(t=Quota(guaranteed_bytes=MIB))
    flood(rig)
    fill = rig.open(is_fill=True)
    assert rig.store.reserve(fill, keys("a", 64), rig.now, may_wait=True) is None
    rig.settle()
    rig.put(keys("quick", 64), tenant="noisy")
    assert rig.host.taken_bytes("noisy") == ROOM - 64 * 4 * KIB
    assert rig.commit(rig.wait_for_room(fill, keys("a", 64))) == 64


def test_the_gpu_tier_is_shared_out_like_the_host_tier():
    rig = rig_with(16 * MIB, 64 * MIB, t=Quota(32 * MIB, 16 * MIB))
    gpu = rig.store._blocks.tiers[GPU]

    def read(tenant):
        rig.put(keys("a", 20), MIB, tenant)
        rig.get(keys("a", 20), MIB, tenant)
        rig.move_all()
        return gpu.taken_bytes("t") // MIB, gpu.taken_bytes("noisy") // MIB

    assert read("t") == (8, 0)
    assert read("noisy") == (4, 12)


def test_a_lowered_quota_is_met_in_small_steps_and_not_by_the_next_put(monkeypatch):
    monkeypatch.setattr(cleanup, "BLOCKS_PER_STEP", 100)
    rig = rig_with()
    rig.put(keys("a", 1000))
    rig.store.set_quotas({"t": Quota(MIB)})
    assert rig.put(keys("b", 6)) == rig.store.evicted_blocks == 6
    assert sum(1 for _ in iter(rig.store.clean_up, False)) == 8
    assert rig.stored(keys("a", 1000)) == [True] * 250 + [False] * 750


def test_guarantees_that_do_not_fit_are_refused_and_the_old_ones_stand():
    rig = rig_with(t=Quota(MIB))
    with pytest.raises(ConfigError, match="adds up to 6 MiB, but host memory is 4 MiB"):
        rig.store.set_quotas(dict.fromkeys("tu", Quota(guaranteed_bytes=3 * MIB)))
    assert rig.put(keys("a", 300)) == 256


def test_a_tenant_pins_no_more_than_its_own_limit_over_all_its_clients():
    rig = rig_with(t=Quota(leased_bytes=10 * 4 * KIB))
    for tenant in "tu":
        rig.put(keys("a", 8), tenant=tenant)
    pins = [rig.pin(keys("a", 8), tenant=name[0], name=name) for name in ("t1", "t2", "u1", "u2")]
    assert [len(each.rows) for each in pins] == [8, 2, 8, 8]


def test_a_tenant_whose_quarantine_is_full_gets_no_shared_leases_until_it_empties():
    rig = rig_with(t=Quota(quarantined_bytes=4 * 4 * KIB))
    rig.holder().attached = rig.holder("u").attached = True
    stuck = rig.reserve(keys("a", 4), shared=True)
    rig.store.expire(TTL_S)
    assert not rig.reserve(keys("b", 4), shared=True).shared
    assert rig.reserve(keys("b", 4), tenant="u", shared=True).shared
    rig.release(stuck)
    assert rig.reserve(keys("c", 4), shared=True).shared


@pytest.mark.parametrize(("lookups", "gets"), [(0, 10), (1, 6), (1, 10), (3, 10)])
def test_a_block_is_one_hit_or_one_miss_however_the_engine_asks(lookups, gets):
    rig = rig_with()
    rig.put(keys("a", 6))
    for _ in range(lookups):
        rig.stored(keys("a", 10))
    rig.get(keys("a", gets))
    rig.get(keys("a", 3), 8 * KIB)
    tenant = rig.store._blocks.tenants["t"]
    assert +tenant.hit_blocks == {"host": 6}
    assert tenant.missed_blocks == {Miss.KEY: 4, Miss.CONTRACT: 3}
    assert tenant.read_bytes == tenant.written_bytes == 6 * 4 * KIB


def test_requests_of_32k_tokens_that_are_looked_up_together_and_then_alone_miss_once():
    rig, own = Rig(64 * MIB), [keys(number, 1536) for number in range(4)]
    rig.put(system := keys("system", 512))
    rig.stored(b"".join(system + each for each in own))
    for each in own:
        rig.stored(system + each)
        rig.get(system + each)
    assert 1 <= rig.store._blocks.tenants["t"].missed_blocks.total() / (4 * 1536) < 1.04


def test_a_block_misses_again_after_a_while_or_once_it_was_stored():
    rig, chain = rig_with(), keys("a", 5)
    missed = rig.store._blocks.tenants["t"].missed_blocks.total
    rig.stored(chain)
    rig.stored(chain, 8 * KIB)
    rig.now = 29
    rig.stored(chain)
    assert missed() == 10
    rig.now = 31
    rig.stored(chain)
    assert missed() == 15
    rig.put(chain)
    rig.store.invalidate("t", contract(4 * KIB), chain)
    rig.stored(chain)
    assert missed() == 20
