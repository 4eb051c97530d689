"""MemoryStore against a model, under any order of events.

The model does not say which blocks are evicted, only that each loss is counted as an eviction.
GPUCACHE_TEST_EXAMPLES=2000 makes a long run with fresh random choices.
"""

import itertools
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from gpucache.errors import Cause, Fault
from gpucache.store.leases import Credit, LeaseLimits
from gpucache.store.memory_store import MemoryStore
from gpucache.store.segments import TierSize
from tests.store.model import Client, Hold, Memory, overlap
from tests.store.rig import GPU, HOST, KIB, contract, keys

SIZES = {HOST: TierSize(256 * KIB, 32, 4 * KIB), GPU: TierSize(128 * KIB, 16, 32 * KIB)}
LIMITS = LeaseLimits(10.0, 160 * KIB, Credit(4, 14, 200 * KIB), Credit(6, 20, 240 * KIB))
# Two that share a pool of least slots, two of one size, an odd one, one larger than a segment.
CONTRACTS = [
    contract(16 * KIB),
    contract(16 * KIB, revision="r2"),
    contract(100),
    contract(5000),
    contract(20 * KIB + 1),
    contract(70 * KIB),
]
TENANTS = ["a", "a", "b"]  # of each client
LONG_RUN = int(os.environ.get("GPUCACHE_TEST_EXAMPLES", "0"))


def refused(cause, call, *args, **terms):
    with pytest.raises(Fault) as raised:
        call(*args, **terms)
    assert raised.value.cause is cause


class StoreMachine(RuleBasedStateMachine):
    """Hypothesis seeds bursts of events: deep states need more steps than it would draw."""

    @initialize(gpu=st.booleans(), contracts=st.sets(st.sampled_from(CONTRACTS), min_size=1))
    def start(self, gpu, contracts):
        self.store = MemoryStore(SIZES if gpu else {HOST: SIZES[HOST]}, LIMITS)
        self.tiers = list(self.store.blocks.tiers.values())
        self.contracts = [each for each in CONTRACTS if each in contracts]
        self.memory, self.now, self.fresh = Memory(), 0.0, itertools.count(1)
        self.clients = [self.new_client(tenant) for tenant in TENANTS]
        self.holds, self.stored, self.evicted = [], {}, 0
        self.move, self.draining = None, False

    @rule(seed=st.integers(0, 1 << 32), count=st.integers(1, 25))
    def events(self, seed, count):
        self.random = np.random.default_rng([seed, next(self.fresh)])
        weights = {
            self.reserve: 6, self.pin: 5, self.resume: 4, self.finish_fill: 6, self.commit: 1,
            self.begin_copy: 2, self.end_copy: 2, self.release: 4, self.release_any_number: 1,
            self.cancel_storm: 0.3, self.invalidate: 1, self.pass_time: 1.5, self.drain: 0.3,
            self.tend_segments: 8, self.attach_and_map: 2, self.unmap: 2, self.disconnect: 0.4,
            self.die: 0.4, self.cut_off: 0.3, self.move_blocks: 6,
        }  # fmt: skip
        odds = np.array(list(weights.values()))
        for event in self.random.choice(list(weights), count, p=odds / odds.sum()):
            event()
            self.check()

    @invariant()
    def evictions_are_all_accounted_for(self):
        assert self.store.blocks.evicted == self.evicted

    def teardown(self):
        """Once everybody has gone, nothing is left held."""
        if not hasattr(self, "random"):
            return
        for hold in self.holds:
            self.end_copy(hold)
        for client in list(self.clients):
            self.die(client)
        if self.move:
            self.move_blocks()
        for tier in self.tiers:
            for segment in tier.disposable():
                tier.destroyed(segment)
        for each in self.store.accounts().values():
            assert each.filling_bytes == each.quarantined_bytes == 0
        assert {*self.store.holders} == {client.holder for client in self.clients}

    # Choices

    def one_of(self, items):
        return items[self.random.integers(len(items))] if items else None

    def chance(self, odds):
        return self.random.random() < odds

    def some_names(self, tenant):
        kind = self.one_of(self.contracts)
        chain = keys(self.random.integers(4), self.random.integers(1, 9), self.one_of([0, 0, 0, 2]))
        names = [(tenant, kind, chain[at : at + 32]) for at in range(0, len(chain), 32)]
        return names + names[:2] if self.chance(0.1) else names

    def new_client(self, tenant):
        return Client(self.store.holders.connect(f"c{next(self.fresh)}", tenant), tenant)

    # Leases

    def open(self, is_fill):
        client = self.one_of(self.clients)
        if client.cut_off:
            return None
        if not client.connected:
            client.holder = self.store.holders.connect(client.holder.name, client.tenant)
            client.connected = True
        names, shared = self.some_names(client.tenant), self.chance(0.6)
        follows = client.number if self.chance(0.3) else 0
        client.number += 1
        args = (client.holder, client.number, names[0][1], self.now)
        terms = {"is_fill": is_fill, "shared": shared, "follows": follows}
        if self.draining:
            return refused(Cause.DRAINING, self.store.open, *args, **terms)
        if any(len(holds) >= limit.leases for holds, limit in self.credits(client)):
            return refused(Cause.BUSY, self.store.open, *args, **terms)
        lease = self.store.open(*args, **terms)
        shared &= client.attached
        self.holds.append(Hold(client, lease, names, is_fill, shared, self.now + LIMITS.ttl_s))
        return self.holds[-1]

    def credits(self, client):
        own = [each for each in self.holds if each.client is client]
        tenants = [each for each in self.holds if each.client.tenant == client.tenant]
        return [(own, LIMITS.holder), (tenants, LIMITS.tenant)]

    def allowed(self, hold):
        size = hold.names[0][1].block_bytes
        left = [LIMITS.lease_bytes // size - len(hold.places)]
        for holds, limit in self.credits(hold.client):
            sizes = [stop - start for each in holds for _, start, stop in each.places]
            left += [limit.blocks - len(sizes), (limit.size_bytes - sum(sizes)) // size]
        return min(left)

    def pin(self):
        if hold := self.open(is_fill=False):
            prefix = self.prefix(hold.names)
            count = min(prefix, self.allowed(hold))
            cause = self.store.pin(hold.lease, packed(hold.names))
            assert (len(hold.lease.rows), cause) == (count, Cause.BUSY if count < prefix else None)
            hold.places = self.places(hold.lease.rows, hold.lease.block_bytes)
            hold.values = [self.stored[name] for name in hold.names[:count]]

    def reserve(self):
        if hold := self.open(is_fill=True):
            hold.blocks = [name for name in hold.names if name not in self.stored]
            self.ask_for_room(hold, patient=True)

    def resume(self):
        if hold := self.one_of([each for each in self.holds if each.waiting]):
            if hold.active:
                return self.ask_for_room(hold, patient=self.chance(0.8))
            refused(Cause.LEASE_LOST, self.store.reserve, hold.lease, b"", self.now, patient=True)
        return None

    def ask_for_room(self, hold, patient):
        allowed, had = self.allowed(hold), len(hold.places)
        answer = self.store.reserve(hold.lease, packed(hold.names), self.now, patient=patient)
        new = self.places(hold.lease.rows[had:], hold.lease.block_bytes)
        assert len(new) <= allowed
        self.claim(new, hold.client.tenant)
        hold.places += new
        hold.values += [next(self.fresh) for _ in new]
        hold.waiting = answer is None
        assert patient or answer
        if answer:
            assert (answer[1] is None) == (len(hold.places) == len(hold.blocks))
            hold.names, hold.blocks = hold.names[: answer[0]], hold.blocks[: len(hold.places)]
            assert hold.blocks == [hold.names[at] for at in hold.lease.positions]

    def claim(self, places, tenant):
        """Memory is handed out for writing: nobody else may be touching it."""
        busy = [place for hold in self.holds for place in hold.places]
        busy += self.move[1] + self.move[2] if self.move else []
        for place in places:
            assert place[0] not in self.memory.condemned
            assert not any(overlap(place, other) for other in busy)
            busy.append(place)
            self.memory.show(place[0], tenant)
            self.memory.write(place, "scribbled")

    def begin_copy(self, hold=None, whole=False):
        hold = hold or self.one_of(self.holds)
        if not hold or hold.waiting or hold.copy is not None or hold.begun == len(hold.places):
            return
        stop = len(hold.places) if whole else self.random.integers(hold.begun, len(hold.places)) + 1
        args = (hold.client.holder, hold.lease.number, hold.begun, stop - hold.begun)
        if not hold.active:
            refused(Cause.LEASE_LOST, self.store.begin_copy, *args, is_fill=hold.is_fill)
            return
        refused(Cause.INVALID, self.store.begin_copy, *args, is_fill=not hold.is_fill)
        self.store.begin_copy(*args, is_fill=hold.is_fill)
        refused(Cause.INVALID, self.store.begin_copy, *args, is_fill=hold.is_fill)
        hold.copy, hold.begun = range(hold.begun, stop), stop

    def end_copy(self, hold=None):
        hold = hold or self.one_of([each for each in self.holds if each.copy is not None])
        if hold and hold.copy is not None:
            moved = hold.copy if self.chance(0.9) else hold.copy[: len(hold.copy) // 2]
            for at in moved if hold.is_fill else ():
                self.memory.write(hold.places[at], hold.values[at])
            self.store.end_copy(hold.lease, hold.copy.start, len(moved))
            hold.moved.update(moved)
            hold.copy = None

    def finish_fill(self):
        if hold := self.one_of([each for each in self.holds if each.is_fill and not each.waiting]):
            if not hold.shared:
                self.end_copy(hold)
                self.begin_copy(hold, whole=True)
                self.end_copy(hold)
            self.commit(hold, len(hold.places))

    def commit(self, hold=None, count=None):
        hold = hold or self.one_of([each for each in self.holds if not each.waiting])
        if hold is None:
            return
        count = int(self.random.integers(len(hold.places) + 2)) if count is None else count
        args = (self.store.commit, hold.client.holder, hold.lease.number, count)
        if not hold.is_fill or not hold.active:
            refused(Cause.LEASE_LOST, *args)
        elif count > len(hold.places):
            refused(Cause.INVALID, *args)
        else:
            for at in range(count):
                if hold.shared and not hold.begun:
                    self.memory.write(hold.places[at], hold.values[at])
                elif at not in hold.moved:
                    break
                name, segment = hold.blocks[at], hold.places[at][0]
                if name not in hold.voided and segment not in self.memory.condemned:
                    self.stored.setdefault(name, hold.values[at])
            assert self.store.commit(*args[1:]) == self.prefix(hold.names)
        hold.released |= hold.is_fill

    def release(self, hold=None):
        if hold := hold or self.one_of(self.holds):
            for _ in range(self.random.integers(1, 3)):
                self.store.release(hold.client.holder, hold.lease.number)
            hold.released = True

    def release_any_number(self):
        """One that is over, or one whose request is still on its way."""
        client = self.one_of(self.clients)
        if client.connected:
            number = int(self.random.integers(1, client.number + 3))
            self.store.release(client.holder, number)
            for hold in self.holds:
                hold.released |= hold.client is client and hold.lease.number == number
            args = (client.holder, number, CONTRACTS[0], self.now)
            refused(Cause.LEASE_LOST, self.store.open, *args, is_fill=False)
            client.number = max(client.number, number)

    def cancel_storm(self):
        for hold in self.holds:
            self.release(hold)

    def invalidate(self):
        names = self.some_names(self.one_of(TENANTS))
        self.store.invalidate(*names[0][:2], packed(names))
        for name in names:
            self.stored.pop(name, None)
        for hold in self.holds:
            hold.voided.update(names)

    def pass_time(self):
        self.now += self.one_of([0.5, 2.0, 6.0, 10.0])
        self.store.expire(self.now)
        for hold in self.holds:
            hold.expired |= hold.expires_at <= self.now

    def drain(self):
        self.store.draining = self.draining = self.chance(0.3)

    # Clients

    def attach_and_map(self):
        client = self.one_of(self.clients)
        if client.cut_off:
            assert not any(self.store.holders.mappable(client.holder, n) for n in self.memory.sizes)
        elif client.connected:
            client.holder.attached = client.attached = True
            for segment in self.store.holders.offers(client.holder, 2):
                self.memory.show(segment.id, client.tenant)
            for segment_id in self.memory.sizes:
                if segment := self.store.holders.mappable(client.holder, segment_id):
                    self.memory.show(segment_id, client.tenant)
                    if self.chance(0.7):
                        segment.importers.add(client.holder.name)
                        client.mapped.add(segment_id)

    def unmap(self):
        client = self.one_of(self.clients)
        for segment in self.store.holders.imported(client.holder):
            if segment.retired_at is not None:
                self.store.holders.unmapped(client.holder, segment)
                client.mapped.remove(segment.id)

    def disconnect(self, client=None):
        client = client or self.one_of(self.clients)
        if client.connected:
            self.store.disconnect(client.holder)
            client.connected = False
            for hold in self.holds:
                hold.released |= hold.client is client and not hold.shared

    def die(self, client=None):
        client = client or self.one_of(self.clients)
        self.disconnect(client)
        if client.attached:
            self.store.detach(client.holder)
        for hold in self.holds:
            hold.released |= hold.client is client
        self.clients[self.clients.index(client)] = self.new_client(client.tenant)

    def cut_off(self):
        client = self.one_of(self.clients)
        self.memory.condemned |= client.mapped
        lost = [name for name, at in self.locate().items() if at[0] in client.mapped]
        self.store.cut_off(client.holder, self.now)
        client.cut_off = True
        for name in lost:
            del self.stored[name]
        for hold in self.holds:
            hold.released |= hold.client is client

    # The server's background work

    def tend_segments(self):
        for tier in self.tiers:
            for segment in tier.disposable()[:2]:
                places = [place for hold in self.holds for place in hold.places]
                places += self.move[1] + self.move[2] if self.move else []
                assert all(place[0] != segment.id for place in places)
                assert all(segment.id not in client.mapped for client in self.clients)
                self.memory.destroy(segment.id)
                tier.destroyed(segment)
            if order := tier.next_order():
                if self.chance(0.03):
                    tier.not_made(order, self.now)
                else:
                    self.memory.make(order)
                    tier.made(order)

    def move_blocks(self):
        if self.move:
            move, sources, targets = self.move
            copied = self.chance(0.9)
            for source, target in zip(sources, targets, strict=True):
                self.memory.write(target, self.memory.read(source) if copied else "half copied")
            self.store.moves.finish(move, copied=copied)
            self.move = None
        elif move := self.store.moves.plan(self.now):
            sources = self.places(move.sources, move.block_bytes)
            targets = self.places(move.targets, move.block_bytes)
            assert {self.memory.tiers[place[0]] for place in targets} == {move.to}
            self.claim(targets, self.memory.tenants[sources[0][0]])
            self.move = (move, sources, targets)

    # What must hold after every event

    def check(self):
        self.holds = [hold for hold in self.holds if hold.may_be_touched]
        assert {hold.lease for hold in self.holds} == set(self.store.leases())
        located = self.locate()
        self.evicted += len(self.stored) - len(located)
        self.stored = {name: self.stored[name] for name in located}
        assert self.store.blocks.evicted == self.evicted, "a block was lost, but not evicted"
        assert len(self.store.blocks.index) == len(self.stored), "a block was never committed"
        assert sum(shelf.blocks for shelf in self.store.blocks.shelves) == len(self.stored)
        for name, place in located.items():
            assert self.memory.read(place) == self.stored[name]
            assert place[0] not in self.memory.condemned
        for hold in self.holds:
            if not hold.is_fill:
                assert [self.memory.read(place) for place in hold.places] == hold.values
        for client in self.clients:
            own = self.credits(client)[0][0]
            sizes = [stop - start for hold in own for _, start, stop in hold.places]
            assert client.holder.credit == Credit(len(own), len(sizes), sum(sizes))
        self.check_accounts(set(located.values()))

    def check_accounts(self, committed):
        filling, overdue, read = set(), set(), set()
        for hold in self.holds:
            (overdue if not hold.active else filling if hold.is_fill else read).update(hold.places)
        if self.move:
            read.update(self.move[1])
            filling.update(self.move[2])
        quarantined = overdue | (read - committed)
        for tier, counted in zip(self.tiers, self.store.accounts().values(), strict=True):
            live, fills, stuck = (
                sum(max(b - a, tier.size.least_slot_bytes) for n, a, b in each if n in tier.ready)
                for each in (committed - quarantined, filling, quarantined)
            )
            stuck += sum(self.memory.sizes[each] for each in tier.retired)
            allocated = self.memory.allocated(tier.name)
            assert counted.allocated_bytes == allocated <= tier.size.room_bytes
            assert (counted.live_bytes, counted.filling_bytes) == (live, fills)
            assert counted.quarantined_bytes == stuck
            assert counted.free_bytes == allocated - live - fills - stuck

    def prefix(self, names):
        return len(list(itertools.takewhile(self.stored.__contains__, names)))

    def places(self, rows, size):
        slots = self.store.blocks.slots
        starts = zip(slots.segment[rows].tolist(), slots.offset[rows].tolist(), strict=True)
        return [(segment, start, start + size) for segment, start in starts]

    def locate(self):
        """Where the model's blocks lie, seen without using them."""
        blocks, located = self.store.blocks, {}
        for shelf in blocks.shelves:
            names = [name for name in self.stored if name[:2] == (shelf.tenant, shelf.contract)]
            rows = blocks.index.find(shelf.names(packed(names)))
            places = self.places(rows[rows >= 0], shelf.contract.block_bytes)
            located.update(zip(itertools.compress(names, rows >= 0), places, strict=True))
        return located


def packed(names):
    return b"".join(key for _, _, key in names)


TestTheStoreAgreesWithItsModel = StoreMachine.TestCase
TestTheStoreAgreesWithItsModel.settings = settings(
    max_examples=LONG_RUN or 60,
    stateful_step_count=40,
    derandomize=not LONG_RUN,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
