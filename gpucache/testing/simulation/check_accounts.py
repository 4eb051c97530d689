"""Checks one shard's accounts: its limits, its leases, and the reuse of its memory."""

from collections import Counter

import numpy as np

from gpucache.base.index import NO_ROWS
from gpucache.store.types import HOST, Holder
from gpucache.testing.simulation.shard import SimulatedShard
from gpucache.testing.simulation.world import BLOCK_BYTES
from gpucache.transport.wire import messages

_COUNT_EVERY = 12  # Counting every slot costs more than a request does.
_JUST_S = 0.1


class AccountChecker:
    """A `Checker` of leases and memory. It remembers which leases each holder has released."""

    def __init__(self, shard: SimulatedShard) -> None:
        self._shard = shard
        self._store = shard.store
        self._require = shard.world.require
        self._released: set[tuple[Holder, int]] = set()
        self._turns = 0

    def asked(self, holder: Holder, request: messages.Request) -> None:
        pass

    def begun(self, holder: Holder, request: messages.Request) -> None:
        """A fill that may wait must take no room for a key that another has just begun to write."""
        if not isinstance(request, messages.ReservePut) or not request.wait_ms:
            return
        now, fill = self._shard.world.clock.time_s, holder.leases.get(request.lease)
        if fill is None or fill.opened_at != now:
            return
        own = set(fill.names[fill.positions].tolist())
        for each in self._store.leases():
            if each.active and each.transfer != fill.transfer and now < each.opened_at + _JUST_S:
                is_apart = own.isdisjoint(each.names[each.positions].tolist())
                self._require(is_apart, "two writers took room for one block")

    def answered(self, holder: Holder, request: messages.Request, reply: messages.Reply) -> None:
        if isinstance(reply, messages.Refused):
            return
        if isinstance(request, messages.Commit | messages.ReleaseCancel):
            is_current = request.generation == self._shard.dispatcher.generation
            self._require(is_current, "a lease from before a restart was accepted")
        if isinstance(request, messages.ReleaseCancel):
            numbers = messages.unpack_numbers(request.leases).tolist()
            self._released.update((holder, number) for number in numbers)
        if isinstance(request, messages.Get | messages.ReservePut):
            was_released = (holder, request.lease) in self._released
            self._require(not was_released, "a lease was granted after its release")
            lease = holder.leases.get(request.lease)
            if lease and lease.is_fill and self._shard.touched:
                touched = {address for each in self._shard.touched.values() for address in each}
                is_free = touched.isdisjoint(self._shard.addresses(lease.rows).tolist())
                self._require(is_free, "a slot was reused under a copy")
            self._check_bounds()

    def settled(self) -> None:
        if self._shard.touched:
            self._check_copies()
        self._turns += 1
        if not self._turns % _COUNT_EVERY:
            self._count()

    def at_rest(self) -> None:
        """Check that nothing is held, once every call has returned and every message arrived."""
        self._count()
        self._require(not any(self._store.leases()), "a lease was never given back")
        tier = self._store.accounts()[HOST]
        held_bytes = tier.filling_bytes + tier.quarantined_bytes
        self._require(not held_bytes, "memory is still filling or in quarantine")

    def _check_copies(self) -> None:
        """What is being copied must still be held, unless its segment is retired."""
        shard = self._shard
        rows = [lease.rows for lease in self._store.leases()]
        rows += [move.source_rows for move in self._store.moves.unfinished()]
        rows += [segment.rows for segment in shard.tier.retired.values()]
        kept = set(shard.addresses(np.concatenate([NO_ROWS, *rows])).tolist())
        is_kept = all(kept.issuperset(each) for each in shard.touched.values())
        self._require(is_kept, "memory was given back under a copy")

    def _check_bounds(self) -> None:
        limits = self._shard.limits
        by_tenant: Counter[str] = Counter()
        for holder in self._store.holders:
            blocks = [len(lease.rows) for lease in holder.leases.values()]
            for lease in holder.leases.values():
                by_tenant[lease.keyspace.tenant] += len(lease.rows)
            self._require(
                max(blocks, default=0) * BLOCK_BYTES <= limits.lease_bytes
                and len(blocks) <= limits.holder.leases
                and sum(blocks) <= limits.holder.blocks
                and max(by_tenant.values(), default=0) <= limits.tenant.blocks,
                "a client or its tenant holds more than its bound",
            )

    def _count(self) -> None:
        store, slots = self._store, self._store.blocks.slots
        tier = store.accounts()[HOST]
        parts = tier.live_bytes + tier.filling_bytes + tier.quarantined_bytes + tier.free_bytes
        made_bytes = sum(each.size for each in self._shard.memory.values())
        self._require(
            parts == tier.allocated_bytes == made_bytes <= tier.room_bytes,
            f"the accounts do not add up to the {made_bytes} bytes that exist: {tier}",
        )
        holds = Counter(row for lease in store.leases() for row in set(lease.rows.tolist()))
        for move in store.moves.unfinished():
            holds.update([*move.source_rows.tolist(), *move.target_rows.tolist()])
        in_store = {row: count for row, count in enumerate(slots.holds.tolist()) if count}
        self._require(holds == in_store, "the holds on slots are not those of the leases and moves")
        if tier.quarantined_bytes:
            self._shard.world.note("quarantine")
