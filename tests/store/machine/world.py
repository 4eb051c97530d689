"""The store under test, its model, and the ways to choose among them and look at them."""

import itertools

import pytest

from gpucache.errors import Fault
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Credit, LeaseLimits, Quota, TierSize
from tests.store.machine.model import Client, Memory
from tests.store.rig import GPU, HOST, KIB, contract, keys

SIZES = {HOST: TierSize(256 * KIB, 32, 4 * KIB), GPU: TierSize(128 * KIB, 16, 32 * KIB)}
LIMITS = LeaseLimits(10.0, 160 * KIB, Credit(4, 14, 200 * KIB), Credit(6, 20, 240 * KIB))
# Two contracts have one block size, two are below the smallest slot and so share a pool, one has
# an odd size, and one is larger than a segment.
CONTRACTS = [
    contract(16 * KIB),
    contract(16 * KIB, namespace="n2"),
    contract(100),
    contract(5000, model="m2"),
    contract(20 * KIB + 1),
    contract(70 * KIB),
]
TENANTS = ["a", "a", "b"]  # of each client


def refused(cause, call, *args, **terms):
    with pytest.raises(Fault) as raised:
        call(*args, **terms)
    assert raised.value.cause is cause


def packed(names):
    return b"".join(key for _, _, key in names)


class World:
    def begin(self, gpu, contracts):
        self.store = MemoryStore(SIZES if gpu else {HOST: SIZES[HOST]}, LIMITS)
        self.tiers = list(self.store._blocks.tiers.values())
        self.contracts = [each for each in CONTRACTS if each in contracts]
        self.memory, self.now, self.fresh = Memory(), 0.0, itertools.count(1)
        self.clients = [self.new_client(tenant) for tenant in TENANTS]
        self.holds, self.stored, self.quotas, self.taken, self.moved = [], {}, {}, {}, {}
        self.evicted, self.read_bytes = dict.fromkeys(TENANTS, 0), dict.fromkeys(TENANTS, 0)
        self.draining = False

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

    def quota(self, tenant):
        return self.quotas.get(tenant, Quota())

    def quarantined_bytes(self, tenant):
        late = (each for each in self.holds if each.expired and each.client.tenant == tenant)
        return sum(stop - start for each in late for _, start, stop in each.places)

    def credits(self, client):
        own = [each for each in self.holds if each.client is client]
        tenants = [each for each in self.holds if each.client.tenant == client.tenant]
        limit = LIMITS.tenant
        if leased_bytes := self.quota(client.tenant).leased_bytes:
            limit = Credit(limit.leases, limit.blocks, leased_bytes)
        return [(own, LIMITS.holder), (tenants, limit)]

    def prefix(self, names):
        return len(list(itertools.takewhile(self.stored.__contains__, names)))

    def places(self, rows, size):
        slots = self.store._blocks.slots
        starts = zip(slots.segment[rows].tolist(), slots.offset[rows].tolist(), strict=True)
        return [(segment, start, start + size) for segment, start in starts]

    def ends(self, move):
        """The places of a move's sources, and of its targets."""
        blocks, sources = self.store._blocks, move.source_rows.tolist()
        for row in sources:  # Tiny blocks of several sizes share a pool, and may go in mid-move.
            if keyspace := int(blocks.slots.keyspace[row]):
                self.moved[row] = blocks.keyspaces.by_id[keyspace].contract.block_bytes
        sizes = [self.moved[row] for row in sources]
        return [
            [self.places([row], size)[0] for row, size in zip(rows, sizes, strict=True)]
            for rows in (move.source_rows, move.target_rows)
        ]

    def moving(self, end, but=None):
        moves = (each for each in self.store.moves.unfinished() if each is not but)
        return [place for move in moves for place in self.ends(move)[end]]

    def locate(self):
        """Where the model's blocks lie, seen without using them."""
        blocks, located = self.store._blocks, {}
        for keyspace in blocks.keyspaces:
            names = [
                name for name in self.stored if name[:2] == (keyspace.tenant, keyspace.contract)
            ]
            rows = blocks.index.find(keyspace.names(packed(names)))
            places = self.places(rows[rows >= 0], keyspace.contract.block_bytes)
            located.update(zip(itertools.compress(names, rows >= 0), places, strict=True))
        return located
