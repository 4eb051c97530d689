"""Epochs and retried mutations, through the dispatcher, with no I/O."""

import pytest

from gpucache import Member, Snapshot
from gpucache.contract import encode
from gpucache.errors import Cause
from gpucache.membership.snapshot_text import to_text
from gpucache.security.acl import AclEntry, Permission, TenantLimits
from gpucache.security.hot_security import HotSecurity
from gpucache.server.access.sessions import Sessions
from gpucache.server.requests import replies
from gpucache.server.requests.dispatch import Dispatcher, Peer
from gpucache.server.requests.ownership import Ownership
from gpucache.store import cleanup
from gpucache.testing.simulation.controls import NoControls
from gpucache.transport.wire import messages as m
from tests.store.rig import KIB, MIB, Rig, contract, keys
from tests.support.members import key_owned, snapshot_of
from tests.support.wire import refusal

CONTRACT = encode(contract(4 * KIB))
LEAVES, STAYS = key_owned(ab="b"), key_owned(ab="a")
ACL = [
    AclEntry("operator", "t", frozenset(Permission)),
    AclEntry("engine", "other", frozenset(Permission) - {Permission.OPERATE}),
]


class Shard(Rig):
    """Shard a, which has the fleet to itself in epoch 1."""

    def __init__(self, name="a", *, epoch=1, gpu=0, rates=None):
        super().__init__(64 * MIB, gpu)
        self.times_behind = []
        self.ownership = Ownership(name, self.store, on_behind=lambda: self.times_behind.append(1))
        security = HotSecurity(ACL, rates or {})
        self.dispatcher = Dispatcher(
            self.store,
            security,
            Sessions(self.store, security),
            NoControls(),
            b"",
            seal_lanes=True,
            ownership=self.ownership,
        )
        self.peer = self.hello("operator")
        if name and epoch:
            self.adopt(epoch, "a")

    def hello(self, identity):
        peer = Peer(identity)
        self.dispatcher.handle(peer, m.Hello(bytes(16)), self.now)
        return peer

    def adopt(self, epoch, names):
        self.ownership.adopt(snapshot_of(epoch, names))

    def ask(self, request, peer=None):
        return self.dispatcher.handle(peer or self.peer, request, self.now)

    def lease(self, kind, chain, epoch=0):
        return self.ask(kind(self.peer.holder.newest_number + 1, CONTRACT, chain, epoch=epoch))

    def finish_sweep(self):
        steps = 0
        while self.store.is_sweeping:
            before, steps = len(self.store.contents), steps + 1
            self.store.clean_up()
            assert before - len(self.store.contents) <= cleanup.ROWS_PER_STEP
        return steps


@pytest.fixture
def shard():
    shard = Shard()
    shard.put(STAYS + LEAVES)
    return shard


def test_a_lease_and_an_invalidation_stop_at_the_first_key_of_another_shard(shard):
    shard.adopt(2, "ab")
    for kind in (m.Get, m.ReservePut):
        reply = shard.lease(kind, STAYS + LEAVES + STAYS, 2)
        assert (reply.count, reply.cause) == (1, Cause.NOT_OWNER)
    assert shard.ask(m.Lookup([CONTRACT], LEAVES + STAYS)) == m.Found(b"\2", Cause.NOT_OWNER)
    assert shard.ask(m.Invalidate(CONTRACT, STAYS + LEAVES, 2)) == m.Counted(1, Cause.NOT_OWNER)


def test_a_chain_grows_past_a_second_of_the_byte_rate_since_stored_blocks_are_free():
    shard = Shard("", rates={"t": TenantLimits(bytes_per_second=3 * 4 * KIB)})
    whole, holder = b"".join(bytes([number]) * 32 for number in range(12)), shard.peer.holder
    for stored in range(0, 12, 3):
        granted = shard.lease(m.ReservePut, whole)
        assert m.unpack_numbers(granted.positions).tolist() == [stored, stored + 1, stored + 2]
        shard.store.begin_copy(holder, holder.newest_number, 0, 3, is_fill=True)
        shard.store.end_copy(holder.leases[holder.newest_number], 0, 3)
        assert shard.store.commit(holder, holder.newest_number, 3) == stored + 3
        # This second's bytes are spent, so the stored head passes and no new block does.
        spent = shard.lease(m.ReservePut, whole)
        assert (spent.count, spent.positions) == (stored + 3, b"")
        assert spent.cause is (Cause.RATE_LIMITED if stored < 9 else None)
        shard.now += 1


def test_a_shard_answers_one_epoch_ahead_and_no_further(shard):
    assert shard.lease(m.Get, STAYS, 2).count == 1
    assert refusal(shard.lease(m.Get, STAYS, 3)) is Cause.SHARD_BEHIND
    assert (len(shard.times_behind), shard.ownership.epoch) == (2, 1)


def test_a_shard_with_no_snapshot_serves_nothing_and_a_server_in_no_fleet_everything():
    for epoch in (0, 1, 9):
        assert refusal(Shard(epoch=0).lease(m.ReservePut, STAYS, epoch)) is Cause.SHARD_BEHIND
        assert Shard("").lease(m.ReservePut, STAYS + LEAVES, epoch).count == 2


@pytest.mark.parametrize(
    ("snapshot", "kept"),
    [
        (snapshot_of(2, "ab"), [True, False]),
        (snapshot_of(2, "b"), [False, False]),
        (snapshot_of(3, "a"), [False, False]),
        (Snapshot(2, [Member("a", "elsewhere:1")]), [False, False]),
        (snapshot_of(1, "b"), [True, True]),
    ],
    ids=["joined", "removed", "missed", "readdressed", "not newer"],
)
def test_blocks_and_fills_last_only_in_slots_that_were_never_away(snapshot, kept):
    stocked, filling = Shard(), Shard()
    stocked.put(STAYS + LEAVES)
    fill = filling.reserve(STAYS + LEAVES)
    for shard in (stocked, filling):
        shard.ownership.adopt(snapshot)
        shard.finish_sweep()
    filling.commit(fill)
    assert stocked.stored(STAYS + LEAVES) == filling.stored(STAYS + LEAVES) == kept


def test_a_pin_outlasts_its_slot_and_its_memory_is_not_reused_meanwhile(shard):
    pin = shard.pin(LEAVES)
    shard.adopt(2, "b")
    shard.finish_sweep()
    assert shard.store.begin_copy(pin.holder, pin.number, 0, 1, is_fill=False) is pin
    assert shard.accounts().quarantined_bytes == 4 * KIB


def test_a_slot_that_comes_back_before_it_is_empty_is_not_served_until_it_is():
    shard, chain = Shard(), keys("many", 12_000)
    shard.put(chain + STAYS + LEAVES)
    shard.adopt(2, "ab")
    shard.adopt(3, "a")
    shard.adopt(4, "ac")
    shard.adopt(5, "a")
    back = key_owned(ab="b", ac="a")
    each = (chain[at : at + 32] for at in range(0, len(chain), 32))
    left = [key for key in each if not shard.ownership.serves(key)[0] and shard.stored(key)[0]]
    assert left
    assert shard.lease(m.Get, left[0], 5).count == 0
    assert shard.ask(m.Lookup([CONTRACT], left[0], 5)) == m.Found(b"\0", Cause.BUSY)
    assert shard.lease(m.ReservePut, back, 5).cause is Cause.BUSY
    assert shard.finish_sweep() > 1
    assert not any(shard.stored(b"".join(left) + LEAVES))
    assert len(shard.store.contents) == pytest.approx(12_000 / 3, rel=0.1)
    assert shard.lease(m.ReservePut, back, 5).count == 1


def test_a_block_that_changes_tiers_cannot_slip_behind_the_sweep(monkeypatch):
    monkeypatch.setattr(cleanup, "ROWS_PER_STEP", 1)
    shard, chain = Shard(gpu=16 * MIB), keys("a", 8)
    shard.put(chain, MIB)
    shard.get(chain, MIB)
    while (move := shard.store.moves.plan(shard.now)) is None:
        assert shard.step()
    shard.adopt(2, "b")
    shard.store.moves.finish(move, 0, copied=True)
    assert shard.store.moves.promoted_blocks == 0
    shard.finish_sweep()
    assert not any(shard.stored(chain, MIB))


def test_a_fence_catches_a_shard_up_and_refuses_another_fleet_s_snapshot(shard):
    def fence(epoch, names):
        return shard.ask(m.Fence("a", to_text(snapshot_of(epoch, names))))

    assert isinstance(fence(2, "ab"), m.Report)
    assert (shard.ownership.epoch, shard.ownership.fenced) == (2, True)
    assert refusal(fence(1, "a")) is Cause.STALE_EPOCH
    assert refusal(fence(2, "ac")) is Cause.INVALID
    assert refusal(shard.ask(m.Publish(b"\xff"))) is Cause.INVALID
    assert "--membership" in Shard("").ask(m.Fence("a", b"")).detail


def test_only_an_operator_may_fence_or_publish(shard):
    engine, text = shard.hello("engine"), to_text(snapshot_of(2, "b"))
    for request in (m.Fence("a", text), m.Publish(text)):
        assert refusal(shard.ask(request, engine)) is Cause.DENIED
    assert shard.stored(STAYS) == [True]


def test_a_numbered_invalidation_applies_once_whatever_came_between():
    shard = Shard(rates={"t": TenantLimits(items_per_second=1)})
    request = m.Invalidate(CONTRACT, STAYS, epoch=1, mutation=7)
    assert shard.ask(request) == m.Counted(1)
    shard.put(STAYS)
    shard.adopt(2, "ab")
    shard.dispatcher.hang_up(shard.peer)
    shard.peer = shard.hello("operator")
    assert shard.ask(request) == m.Counted(1)
    assert shard.stored(STAYS) == [True]
    assert refusal(shard.ask(m.Invalidate(CONTRACT, LEAVES, mutation=7))) is Cause.INVALID


def test_a_numbered_commit_gets_its_first_reply_again(shard):
    assert shard.lease(m.ReservePut, keys("new", 2)).count == 2
    shard.store.end_copy(shard.store.begin_copy(shard.peer.holder, 1, 0, 2, is_fill=True), 0, 2)
    request = m.Commit(shard.dispatcher.generation, 1, 2, mutation=1)
    assert shard.ask(request) == shard.ask(request) == m.Counted(2)
    assert refusal(shard.ask(m.Commit(shard.dispatcher.generation, 1, 2))) is Cause.LEASE_LOST


def test_a_full_record_refuses_that_tenant_s_new_mutations_and_forgets_none(shard, monkeypatch):
    monkeypatch.setattr(replies, "MAX_PER_TENANT", 2)
    first, second, third = (m.Invalidate(CONTRACT, STAYS, mutation=n) for n in (1, 2, 3))
    assert shard.ask(first) == shard.ask(second) == m.Counted(1)
    shard.put(STAYS)
    shard.now += replies.DEFAULT_RETENTION_S
    assert refusal(shard.ask(third)) is Cause.BUSY
    assert shard.ask(first) == shard.ask(third, shard.hello("engine")) == m.Counted(1)
    assert shard.stored(STAYS) == [True]
    shard.now += 1
    assert shard.ask(third) == m.Counted(1)
    assert shard.stored(STAYS) == [False]
