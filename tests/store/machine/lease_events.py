"""What clients do with leases."""

import math

from gpucache.errors import Cause
from tests.store.machine.checks import Checks
from tests.store.machine.model import Hold, overlap
from tests.store.machine.world import CONTRACTS, LIMITS, TENANTS, packed, refused


class LeaseEvents(Checks):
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
        most_bytes = self.quota(client.tenant).quarantined_bytes or math.inf
        shared &= client.attached and self.quarantined_bytes(client.tenant) < most_bytes
        assert lease.shared == shared
        self.holds.append(Hold(client, lease, names, is_fill, shared, self.now + LIMITS.ttl_s))
        return self.holds[-1]

    def allowed(self, hold):
        size = hold.names[0][1].block_bytes
        left = [LIMITS.lease_bytes // size - len(hold.places)]
        for holds, limit in self.credits(hold.client):
            sizes = [stop - start for each in holds for _, start, stop in each.places]
            left += [limit.blocks - len(sizes), (limit.size_bytes - sum(sizes)) // size]
        return max(0, min(left))

    def pin(self):
        if hold := self.open(is_fill=False):
            prefix = self.prefix(hold.names)
            count = min(prefix, self.allowed(hold))
            cause = self.store.pin(hold.lease, packed(hold.names))
            assert (len(hold.lease.rows), cause) == (count, Cause.BUSY if count < prefix else None)
            hold.places = self.places(hold.lease.rows, hold.lease.block_bytes)
            hold.values = [self.stored[name] for name in hold.names[:count]]
            self.read_bytes[hold.client.tenant] += count * hold.lease.block_bytes

    def reserve(self):
        if hold := self.open(is_fill=True):
            hold.blocks = [name for name in hold.names if name not in self.stored]
            self.ask_for_room(hold, may_wait=True)

    def resume(self):
        if hold := self.one_of([each for each in self.holds if each.waiting]):
            if hold.active:
                return self.ask_for_room(hold, may_wait=self.chance(0.8))
            refused(Cause.LEASE_LOST, self.store.reserve, hold.lease, b"", self.now, may_wait=True)
        return None

    def ask_for_room(self, hold, may_wait):
        allowed, had = self.allowed(hold), len(hold.places)
        with self.guarantees_kept(but=hold.client.tenant):
            answer = self.store.reserve(hold.lease, packed(hold.names), self.now, may_wait=may_wait)
        new = self.places(hold.lease.rows[had:], hold.lease.block_bytes)
        assert len(new) <= allowed
        self.claim(new, hold.client.tenant)
        hold.places += new
        hold.values += [next(self.fresh) for _ in new]
        hold.waiting = answer is None
        assert may_wait or answer
        if answer:
            assert (answer[1] is None) == (len(hold.places) == len(hold.blocks))
            hold.names, hold.blocks = hold.names[: answer[0]], hold.blocks[: len(hold.places)]
            assert hold.blocks == [hold.names[at] for at in hold.lease.positions]

    def claim(self, places, tenant, but=None):
        """Memory is handed out for writing: nobody else may be touching it."""
        busy = [place for hold in self.holds for place in hold.places]
        busy += self.moving(0) + self.moving(1, but)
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
        elif hold.flushed:
            assert self.store.commit(*args[1:]) == 0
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
        """Release a lease that may have ended, or whose request may still be on its way."""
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
            hold.expired |= hold.active and hold.expires_at <= self.now
