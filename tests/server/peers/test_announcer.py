"""What a member tells another, when its messages fail, pile up or are forgotten."""

import pytest

from gpucache.errors import Cause
from gpucache.server.peers import announcer, outbox
from gpucache.server.peers.announcer import Announcer
from gpucache.transport.wire import messages as m
from tests.store.rig import KIB, MIB, Rig, contract, keys
from tests.support.members import key_owned, snapshot_of


class Holder(Rig):
    """The member a of a fleet of two, and what b has been told."""

    def __init__(self):
        super().__init__(64 * MIB)
        self.announcer, self.told, self.record = Announcer("a", bytes(16), self.store), {}, b"1"
        self.store.events.listen(self.announcer.note_change)
        self.announcer.adopt(snapshot_of(1, "ab"), self.now)
        self.outbox = self.announcer.outboxes["b"]
        self.deliver()

    def deliver(self, seconds=0.5):
        """Lets b answer for this long, and returns the messages."""
        sent = []
        for _ in range(50):
            self.now += seconds / 50
            for _, message in self.announcer.due(self.now):
                sent.append(message)
                if isinstance(message, m.Announce):
                    each = [message.keys[at : at + 32] for at in range(0, len(message.keys), 32)]
                    held = m.unpack_bits(message.held, len(each)).tolist()
                    self.told |= zip(each, held, strict=True)
                self.announcer.heard(self.outbox, m.Heard(self.record, 1), self.now)
        return sent

    def fail(self):
        self.now += 1
        ((_, message),) = self.announcer.due(self.now)
        self.announcer.failed(self.outbox, Cause.UNREACHABLE, self.now)
        return message


@pytest.fixture
def holder():
    return Holder()


def test_a_lost_message_is_sent_again_and_a_later_change_follows_it(holder):
    holder.put(chain := keys("a", 2))
    holder.announcer.hurry(chain, holder.now)
    lost = holder.fail()
    holder.store.invalidate("t", contract(4 * KIB), chain[32:])
    assert holder.deliver()[0] == lost
    assert holder.told == {chain[:32]: 1, chain[32:]: 0}


def test_a_queue_that_overflows_is_replaced_by_telling_everything(holder, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_QUEUED_KEYS", 10)
    holder.put(keys("a", 11))
    holder.announcer.hurry(b"", holder.now)
    assert holder.outbox.backlog == 0
    monkeypatch.undo()
    assert holder.deliver()[-1].completes == holder.record
    assert sum(holder.told.values()) == 11


@pytest.mark.parametrize("why", ["restart", "time"])
def test_a_keeper_that_has_lost_its_locations_is_told_them_again(holder, why):
    holder.put(keys("a", 9000))
    holder.deliver()
    holder.told.clear()
    if why == "restart":
        holder.record = b"2"
    else:
        holder.now += announcer.RETELL_S
    holder.deliver(2 * announcer.HEARTBEAT_S)
    assert sum(holder.told.values()) == 9000


@pytest.mark.parametrize("has_restarted", [False, True])
def test_an_invalidation_waits_for_a_member_that_is_down_unless_it_restarts(holder, has_restarted):
    forwardings = [
        holder.announcer.forward("t", b"c", keys(n, 1), 500, b"", holder.now) for n in "xy"
    ]
    for is_awaited in (True, False):
        holder.fail()
        assert [bool(each.waiting) for each in forwardings] == [is_awaited] * 2
    holder.announcer.greeted_by("b", holder.now, has_restarted=has_restarted)
    forgets = [each for each in holder.deliver() if isinstance(each, m.Forget)]
    assert len(forgets) == (0 if has_restarted else 2)


def test_a_member_of_a_large_fleet_greets_a_few_others_at_a_time_but_holds_no_commit_back():
    rig, names = Rig(64 * MIB), "abcdefghijklmnop"
    member = Announcer("h", bytes(16), rig.store)
    rig.store.events.listen(member.note_change)
    member.adopt(snapshot_of(1, names), rig.now)
    assert [each.name for each, _ in member.due(rig.now)] == list("ijk")
    rig.put(key := key_owned(**{names: "a"}))
    member.hurry(key, rig.now)
    keepers = [each.name for each, _ in member.due(rig.now)]
    assert "a" in keepers
    later = rig.now + 10 * announcer.SILENT_S
    assert list(member.due(later)) == []
    for name in ("i", *keepers):
        member.heard(member.outboxes[name], m.Heard(b"1", 1), later)
    member.failed(member.outboxes["j"], Cause.TIMEOUT, later)
    assert [each.name for each, _ in member.due(later + 1) if not each.record] == ["j", "l"]
