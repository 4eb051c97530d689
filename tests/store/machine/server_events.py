"""Clients that come and go, the server's background work, and what its operator does."""

from gpucache.store.types import Quota, Selection
from tests.store.machine.lease_events import LeaseEvents
from tests.store.machine.world import TENANTS
from tests.store.rig import KIB


class ServerEvents(LeaseEvents):
    # Clients

    def attach_and_map(self):
        client = self.one_of(self.clients)
        if client.cut_off:
            assert not any(self.store.holders.mappable(client.holder, n) for n in self.memory.sizes)
        elif client.connected:
            self.store.holders.attach(client.holder)
            client.attached = True
            for segment in self.store.holders.offers(client.holder, 2):
                self.memory.show(segment.id, client.tenant)
            for segment_id in self.memory.sizes:
                if segment := self.store.holders.mappable(client.holder, segment_id):
                    self.memory.show(segment_id, client.tenant)
                    if self.chance(0.7):
                        self.store.holders.mapped(client.holder, segment)
                        client.mapped.add(segment_id)

    def unmap(self):
        client = self.one_of(self.clients)
        for segment in self.store.holders.imported(client.holder):
            if segment.retired_at is not None:
                self.store.holders.unmapped(client.holder, segment.id)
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
                places += self.moving(0) + self.moving(1)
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
        if move := self.store.moves.under_way:
            copied = self.chance(0.9)
            for source, target in zip(*self.ends(move), strict=True):
                self.memory.write(target, self.memory.read(source) if copied else "half copied")
            self.store.moves.finish(move, self.now, copied=copied)
        elif move := self.store.moves.plan(self.now):
            sources, targets = self.ends(move)
            assert {self.memory.tiers[place[0]] for place in targets} == {move.to}
            self.claim(targets, self.memory.tenants[sources[0][0]], but=move)

    def clean_up(self):
        self.store.clean_up()

    # The operator

    def drain(self):
        self.draining = self.chance(0.3)
        self.store.set_draining(self.draining)

    def flush(self):
        kind = self.one_of(self.contracts)
        names = (self.one_of(TENANTS), kind.namespace, kind.model)
        asked = [name if self.chance(0.6) else None for name in names]

        def covers(name):
            own = (name[0], name[1].namespace, name[1].model)
            return all(wanted in (None, each) for wanted, each in zip(asked, own, strict=True))

        kept = {name: value for name, value in self.stored.items() if not covers(name)}
        assert self.store.flush(Selection(*asked)) == len(self.stored) - len(kept)
        self.stored = kept
        for hold in self.holds:
            hold.flushed |= covers((hold.client.tenant, hold.lease.keyspace.contract))

    def change_quotas(self):
        self.quotas = {
            tenant: Quota(
                most_bytes=self.one_of([None, 40 * KIB, 150 * KIB]),
                guaranteed_bytes=self.one_of([0, 40 * KIB, 128 * KIB]),
                leased_bytes=self.one_of([None, None, 80 * KIB]),
                quarantined_bytes=self.one_of([None, 16 * KIB]),
            )
            for tenant in "ab"
            if self.chance(0.8)
        }
        self.store.set_quotas(self.quotas)
