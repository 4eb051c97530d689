"""Bytes that cross a lane put off a lease's expiry, within limits."""

import pytest

from gpucache.store.leases.lease import LONGEST_LEASE_S, SLOWEST_BYTES_PER_S
from tests.store.rig import GIB, KIB, MIB, TTL_S, Rig, keys


@pytest.fixture
def rig():
    return Rig(MIB)


def life_s(rig, lease, bytes_per_s, moves_for_s=1e9):
    while lease.active:
        rig.now += 1
        rig.store.extend(lease, bytes_per_s if rig.now <= moves_for_s else 0, rig.now)
        rig.store.expire(rig.now)
    return rig.now


@pytest.mark.parametrize(
    ("bytes_per_s", "expected_s"),
    [
        (0, TTL_S),
        (SLOWEST_BYTES_PER_S // 2, 2 * TTL_S),
        (SLOWEST_BYTES_PER_S, LONGEST_LEASE_S),
        (GIB, LONGEST_LEASE_S),
    ],
)
def test_a_lease_lasts_while_its_bytes_move_fast_enough(rig, bytes_per_s, expected_s):
    assert life_s(rig, rig.reserve(keys("a", 4)), bytes_per_s) == pytest.approx(expected_s, abs=1)


def test_earlier_speed_buys_no_time_to_stall(rig):
    assert life_s(rig, rig.reserve(keys("a", 4)), GIB, moves_for_s=100) == 100 + TTL_S


def test_only_a_lease_s_neighbours_in_its_transfer_gain_with_it(rig):
    chain = [rig.reserve(keys("a", 1, n), follows=n) for n in range(5)]
    others = [rig.reserve(keys("b", 1)), rig.reserve(keys("c", 1), name="other", follows=3)]
    rig.store.extend(chain[2], MIB, TTL_S - 1)
    rig.store.expire(TTL_S)
    assert [each.active for each in chain + others] == [False, *[True] * 3, *[False] * 3]


def test_an_expired_lease_is_not_revived_and_stays_held_until_its_copy_ends(rig):
    lease = rig.reserve(keys("a", 4))
    rig.store.begin_copy(lease.holder, lease.number, 0, 4, is_fill=True)
    rig.store.expire(TTL_S)
    rig.store.extend(lease, MIB, TTL_S)
    assert (lease.active, lease.expires_at) == (False, TTL_S)
    assert rig.accounts().quarantined_bytes == 16 * KIB
    rig.store.end_copy(lease, 0, 0)
    assert rig.accounts().quarantined_bytes == 0
