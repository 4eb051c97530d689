from gpucache import Member, Snapshot
from gpucache.controller.policy import MembershipPolicy

A, B, C = (Member(name, f"{name}:1") for name in "abc")
FLEET = Snapshot(1, [A, B])


def running(*members):
    return {each.name: each.address for each in members}


def test_the_first_servers_make_a_fleet_and_none_make_none():
    policy = MembershipPolicy(grace_s=100)
    assert policy.next_members(None, {}, 0) is None
    assert policy.next_members(None, running(A, B), 1) == [A, B]


def test_a_rolling_restart_longer_than_the_grace_changes_nothing():
    policy = MembershipPolicy(grace_s=100)
    for now, present in enumerate([[B], [B], [A, B], [A], [A], [B], [B], [A, B]]):
        assert policy.next_members(FLEET, running(*present), now * 99) is None


def test_a_member_is_removed_when_its_grace_ends_unless_it_is_the_last():
    policy = MembershipPolicy(grace_s=100)
    assert [policy.next_members(FLEET, running(A), now) for now in (5, 104, 105)] == [
        None,
        None,
        [A],
    ]
    assert policy.next_members(FLEET, {}, 1000) is None


def test_a_new_member_does_not_wait_for_an_absent_one():
    assert MembershipPolicy(grace_s=100).next_members(FLEET, running(A, C), 0) == [A, C]


def test_a_new_address_is_published_and_a_weight_is_kept():
    policy, weighted = MembershipPolicy(grace_s=100), Snapshot(2, [Member("a", "a:1", 3)])
    assert policy.next_members(weighted, running(A), 0) is None
    assert policy.next_members(weighted, {"a": "a:2"}, 0) == [Member("a", "a:2", 3)]
