"""What must hold after every event."""

import contextlib

from gpucache.store.types import Credit
from tests.store.machine.world import SIZES, TENANTS, World
from tests.store.rig import HOST


class Checks(World):
    def check(self):
        self.holds = [hold for hold in self.holds if hold.may_be_touched]
        assert {hold.lease for hold in self.holds} == set(self.store.leases())
        located = self.locate()
        for name in self.stored.keys() - located.keys():
            self.evicted[name[0]] += 1
        self.stored = {name: self.stored[name] for name in located}
        flushed = sum(
            each.blocks for each in self.store._blocks.keyspaces.by_id.values() if each.flushed
        )
        assert len(self.store.contents) == len(self.stored) + flushed, "one was never committed"
        assert sum(keyspace.blocks for keyspace in self.store._blocks.keyspaces) == len(self.stored)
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
        self.check_accounts({*located.values(), *self.flushed_places()})
        self.check_tenants()

    def check_tenants(self):
        for name in set(TENANTS):
            tenant = self.store._blocks.tenants[name]
            assert tenant.evicted_blocks == self.evicted[name], "a block was lost, but not evicted"
            assert tenant.read_bytes == self.read_bytes[name]
            assert tenant.quarantined_bytes == self.quarantined_bytes(name)
            for tier in self.tiers:
                most_bytes = self.part(tier, self.quota(name).most_bytes or SIZES[HOST].room_bytes)
                before, now = self.taken.get((tier, name), 0), self.slot_bytes(tier, name)
                assert now == tier.taken_bytes(name)
                assert now <= max(before, most_bytes), "a tenant grew past its quota"
                self.taken[tier, name] = now

    @contextlib.contextmanager
    def guarantees_kept(self, but):
        """What happens inside leaves the other tenants their guarantees, or all that they had."""
        host, others = self.tiers[0], set(TENANTS) - {but}

        def held_bytes(tenant):
            own = (each for each in host.ready.values() if each.tenant == tenant and each.pool)
            return sum(each.slots_bytes for each in own if each.used)

        # A guarantee counts in whole blocks.
        slack = max((pool.slot_bytes - 1 for pool in host.pools()), default=0)
        least = {e: min(held_bytes(e), self.quota(e).guaranteed_bytes - slack) for e in others}
        yield
        assert all(held_bytes(each) >= least[each] for each in others)

    def part(self, tier, host_bytes):
        return host_bytes * tier.size.room_bytes // SIZES[HOST].room_bytes

    def slot_bytes(self, tier, tenant):
        slots = self.store._blocks.slots
        own = (each for each in tier.ready.values() if each.tenant == tenant and each.pool)
        taken = (slots.holds > 0) | (slots.keyspace > 0)
        return sum(int(taken[each.rows].sum()) * each.pool.slot_bytes for each in own)

    def flushed_places(self):
        blocks = self.store._blocks
        for keyspace in blocks.keyspaces.by_id.values():
            if keyspace.flushed:
                rows = (blocks.slots.keyspace == keyspace.id).nonzero()[0]
                yield from self.places(rows, keyspace.contract.block_bytes)

    def check_accounts(self, committed):
        filling, overdue, read = set(), set(), set()
        for hold in self.holds:
            (overdue if not hold.active else filling if hold.is_fill else read).update(hold.places)
        read.update(self.moving(0))
        filling.update(self.moving(1))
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
