"""The rules of a lease's life, one example each."""

import pytest

from gpucache.errors import Cause, Fault
from gpucache.store.leases import holders
from gpucache.store.types import Credit
from tests.store.rig import KIB, MIB, TTL_S, Rig, contract, keys

BLOCK = 4 * KIB
A = keys("a", 4)


def cause_of(call, *args, **terms):
    with pytest.raises(Fault) as raised:
        call(*args, **terms)
    return raised.value.cause


@pytest.fixture
def rig():
    rig = Rig(16 * BLOCK)
    rig.holder().attached = True
    return rig


def test_a_tenant_cannot_see_or_invalidate_anothers_blocks(rig):
    rig.put(A)
    assert rig.get(A, tenant="u") == 0
    rig.store.invalidate("u", contract(BLOCK), A)
    assert (rig.stored(A), rig.stored(A, tenant="u")) == ([True] * 4, [False] * 4)


def test_a_hit_is_a_prefix_under_an_equal_contract(rig):
    rig.put(A)
    rig.store.invalidate("t", contract(BLOCK), keys("a", 1, 2))
    assert rig.get(A) == 2
    assert not rig.store.contents.contains(
        "t", [contract(BLOCK), contract(BLOCK, revision="r2")], A
    ).any()


def test_only_blocks_that_crossed_their_lane_are_committed(rig):
    lease = rig.reserve(A)
    rig.store.begin_copy(lease.holder, lease.number, 0, 4, is_fill=True)
    rig.store.end_copy(lease, 0, 3)
    assert rig.get(A) == 0
    assert rig.store.commit(lease.holder, lease.number, 4) == 3


def test_an_invalidation_voids_a_fill_under_way(rig):
    lease = rig.reserve(A)
    rig.store.invalidate("t", contract(BLOCK), keys("a", 1, 1))
    assert rig.commit(lease) == 1


def test_an_expired_shared_fill_is_in_quarantine_and_does_not_block_its_keys(rig):
    lease = rig.reserve(A, shared=True)
    rig.store.expire(TTL_S)
    rig.store.disconnect(lease.holder)
    assert rig.accounts().quarantined_bytes == lease.holder.credit.size_bytes == 4 * BLOCK
    assert rig.put(keys("a", 16), name="second") == 12
    rig.store.detach(lease.holder)
    assert rig.accounts().free_bytes == 4 * BLOCK


def test_a_released_lease_keeps_its_memory_until_the_servers_copy_returns(rig):
    lease = rig.reserve(A)
    rig.store.begin_copy(lease.holder, lease.number, 0, 4, is_fill=True)
    rig.release(lease)
    assert rig.accounts().quarantined_bytes == 4 * BLOCK
    rig.store.end_copy(lease, 0, 4)
    assert rig.accounts().free_bytes == 16 * BLOCK


def test_a_release_that_overtakes_its_request_refuses_it(rig):
    rig.store.release(rig.holder(), 1)
    args = (rig.holder(), 1, contract(BLOCK), rig.now)
    assert cause_of(rig.store.open, *args, is_fill=False) is Cause.LEASE_LOST


def test_a_drain_refuses_new_leases_and_lets_old_ones_finish(rig):
    lease = rig.reserve(A)
    rig.store.set_draining(True)
    assert cause_of(rig.pin, A) is Cause.DRAINING
    assert rig.commit(lease) == 4


@pytest.mark.parametrize("credit", [Credit(9, 3, MIB), Credit(9, 9, 3 * BLOCK)])
@pytest.mark.parametrize(("bound", "left_for_another"), [("holder", 3), ("tenant", 0)])
def test_pins_and_fills_are_bounded_by_client_and_by_tenant(credit, bound, left_for_another):
    rig = Rig(MIB, **{bound: credit})
    assert rig.put(A) == 3
    assert len(rig.pin(A).rows) == 3
    assert rig.get(A) == rig.put(keys("b", 4)) == 0
    assert rig.get(A, name="another") == left_for_another
    assert rig.put(A, tenant="u") == 3


def test_one_lease_and_the_number_of_leases_are_bounded():
    rig = Rig(MIB, lease_bytes=2 * BLOCK, holder=Credit(1, 9, MIB))
    assert [rig.put(A), rig.put(A), len(rig.pin(A).rows)] == [2, 4, 2]
    assert cause_of(rig.pin, A) is Cause.BUSY


def test_a_tenants_clients_are_bounded(rig, monkeypatch):
    monkeypatch.setattr(holders, "MAX_HOLDERS_PER_TENANT", 2)
    second = rig.holder(name="second")
    assert cause_of(rig.holder, name="third") is Cause.BUSY
    rig.store.disconnect(second)
    assert rig.holder(name="third").connections == 1
