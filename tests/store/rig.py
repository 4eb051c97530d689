"""A MemoryStore, and the little that a server does around it, with no memory behind it."""

import functools
import hashlib

import numpy as np

from gpucache.base.attributes import PUT_TERMS
from gpucache.memory.budget import max_blocks
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Credit, LeaseLimits, TierId, TierSize
from tests.support.blocks import contract_of

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
HOST, GPU = TierId("host"), TierId("gpu")
TTL_S = 30.0
AMPLE = Credit(1 << 20, 1 << 30, 1 << 50)

contract = functools.cache(contract_of)


def keys(name, count, first=0):
    """Part of the chain called `name`, packed."""
    return hashlib.shake_128(str(name).encode()).digest(32 * (first + count))[32 * first :]


class Rig:
    def __init__(self, room, gpu=0, *, tenants=(), lease_bytes=1 << 50, holder=AMPLE, tenant=AMPLE):
        sizes = {HOST: TierSize(room, max_blocks(room))}
        if gpu:
            sizes[GPU] = TierSize(gpu, max_blocks(gpu), 2 * MIB)
        limits = LeaseLimits(TTL_S, lease_bytes, holder, tenant)
        self.store = MemoryStore(sizes, limits, unix_time=lambda: 1.8e9 + self.now)
        self.store.set_quotas({}, set(tenants))
        self.host = self.store._blocks.tiers[HOST]
        self.now = 0.0
        self.segments_made = 0
        self.settle()

    def holder(self, tenant="t", name=None):
        holders, name = self.store.holders, name or tenant
        return holders.find(name) or holders.connect(name, tenant)

    def step(self):
        """Empty, make or destroy one segment. Returns whether there was one."""
        if move := self.store.moves.plan(self.now, may_promote=False):
            self.store.moves.finish(move, self.now, copied=True)
            return True
        for tier in self.store._blocks.tiers.values():
            if disposable := tier.disposable():
                tier.destroyed(disposable[0])
                return True
            if order := tier.next_order():
                tier.made(order)
                self.segments_made += 1
                return True
        return False

    def settle(self):
        while self.step():
            pass

    def move_all(self):
        """Promote and demote until there is nothing left to do."""
        for _ in range(10_000):
            if move := self.store.moves.plan(self.now):
                self.store.moves.finish(move, self.now, copied=True)
            elif not self.step():
                return
        raise AssertionError("blocks move for ever")

    def open(self, size=4 * KIB, tenant="t", name=None, kind=None, **terms):
        holder, kind = self.holder(tenant, name), kind or contract(size)
        return self.store.open(holder, holder.newest_number + 1, kind, self.now, **terms)

    def reserve(self, chain, *args, label=0, ttl_s=0, keep=False, **options):
        terms = np.full(len(chain) // 32, np.array((label, 1000 * ttl_s, keep), PUT_TERMS))
        lease = self.open(*args, is_fill=True, **options)
        return self.wait_for_room(lease, chain, terms if label or ttl_s or keep else None)

    def wait_for_room(self, lease, chain, terms=None):
        while self.store.reserve(lease, chain, self.now, may_wait=True, terms=terms) is None:
            assert self.step(), "it waits for room that is not on its way"
        return lease

    def commit(self, lease):
        store, count = self.store, len(lease.rows)
        if count:
            store.begin_copy(lease.holder, lease.number, 0, count, is_fill=True)
            store.end_copy(lease, 0, count)
        return store.commit(lease.holder, lease.number, count)

    def put(self, chain, *args, **terms):
        return self.commit(self.reserve(chain, *args, **terms))

    def pin(self, chain, *args, **terms):
        lease = self.open(*args, is_fill=False, **terms)
        self.store.pin(lease, chain)
        return lease

    def release(self, lease):
        self.store.release(lease.holder, lease.number)

    def get(self, chain, *args, **terms):
        lease = self.pin(chain, *args, **terms)
        self.release(lease)
        return len(lease.rows)

    def stored(self, chain, size=4 * KIB, tenant="t"):
        return self.store.contents.contains(tenant, [contract(size)], chain).tolist()

    def accounts(self, tier=HOST):
        return self.store.accounts()[tier]
