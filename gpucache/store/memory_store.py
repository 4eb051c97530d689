"""MemoryStore, which runs each lease from its opening to the reuse of its memory. Trio thread.

Nothing here does I/O or reads a clock. A slot is reused only when every transfer that touches it is
known to be over.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from gpucache.base.sizes import format_size
from gpucache.contract import KEY_BYTES, EngineBlockContract, prefix_length
from gpucache.errors import Cause, ConfigError, Fault
from gpucache.store import accounts
from gpucache.store.blocks import Blocks
from gpucache.store.cleanup import Cleanup, KeySweep, KeyTest
from gpucache.store.credits import Credits
from gpucache.store.holders import Holders
from gpucache.store.keyspaces import Keyspace, Selection, keys_of
from gpucache.store.leases import (
    LONGEST_LEASE_S,
    SLOWEST_BYTES_PER_S,
    CopyState,
    Holder,
    Lease,
    LeaseLimits,
)
from gpucache.store.promotion import Promotions
from gpucache.store.segments import HOST, TierId, TierSize
from gpucache.store.slots import Names, Rows
from gpucache.store.tenants import Miss, Quota

_STAMPS_PER_CHAIN = 1 << 20  # This is small enough that 63 bits of stamps last for years.
_CHAINS_REMEMBERED = 256
_LATELY_DIVISOR = 64  # "Lately" is this fraction of the time for which an unused block lasts.

Reserved = tuple[int, Cause | None]  # how many keys are covered, and why not all


class MemoryStore:
    """The blocks that one server holds in memory, and the leases on them.

    The server calls it on the trio thread, and no call waits. A read is `open`, `pin`, then
    `release`. A write is `open`, `reserve`, then `commit`. Between those, the client copies the
    bytes itself, or the server does between `begin_copy` and `end_copy`.

    An `open` that raises holds nothing. A `commit` that raises publishes nothing and still ends its
    fill. A lease that expires keeps its slots until nobody can be touching them.

    `on_segments` is called when a tier may have a segment to make or destroy, and `on_promotions`
    when `promotions` may have a copy to plan.
    """

    def __init__(
        self,
        sizes: Mapping[TierId, TierSize],
        limits: LeaseLimits,
        on_segments: Callable[[], None] = lambda: None,
        on_promotions: Callable[[], None] = lambda: None,
    ) -> None:
        self.limits = limits
        self.blocks = Blocks(sizes, on_segments)
        self.holders = Holders(self.blocks, on_segments)
        self.sweep = KeySweep(self.blocks)
        self.promotions = Promotions(self.blocks, self.sweep)
        self.cleanup = Cleanup(self.blocks)
        self.credits = Credits(limits, self.blocks.tenants)
        self.draining = False
        self.served_blocks = self.served_bytes = 0  # to other members
        self._on_promotions = on_promotions
        self._clock = 0
        self._active: dict[Lease, None] = {}  # oldest first

    def leases(self) -> Iterator[Lease]:
        for holder in self.holders:
            yield from holder.leases.values()

    def accounts(self) -> dict[TierId, accounts.TierAccounts]:
        return accounts.count(self.blocks, self.leases(), self.promotions.under_way)

    def set_quotas(self, quotas: Mapping[str, Quota]) -> None:
        """Replace all the tenants' quotas. If the guarantees do not fit, nothing changes."""
        room_bytes = self.blocks.tiers[HOST].size.room_bytes
        if (promised := sum(each.guaranteed_bytes for each in quotas.values())) > room_bytes:
            raise ConfigError(
                f"the tenants' guaranteed_memory adds up to {format_size(promised)}, but host "
                f"memory is {format_size(room_bytes)}; lower them, or raise --host-memory"
            )
        for name in {*self.blocks.tenants, *quotas}:
            self.blocks.tenants[name].quota = quotas.get(name, Quota())
        for tier in self.blocks.tiers.values():
            tier.shares = {
                name: quota.share(tier.size.room_bytes, room_bytes)
                for name, quota in quotas.items()
                if quota.guaranteed_bytes or quota.most_bytes is not None
            }

    # Without a lease

    def contains(
        self,
        tenant: str,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
        elsewhere: Callable[[Keyspace, bytes, NDArray[np.bool_]], None] | None = None,
    ) -> NDArray[np.bool_]:
        """For each key, whether every contract has it. The order of eviction does not change.

        `elsewhere` sets the flags of the blocks that are stored outside memory.
        """
        present = np.ones(len(keys) // KEY_BYTES, np.bool_)
        for contract in contracts:
            keyspace = self.blocks.keyspaces.use(tenant, contract)
            if keyspace is None:
                return np.zeros_like(present)
            names = keyspace.names(keys)
            found = self.blocks.find(names) >= 0
            if elsewhere is not None:
                elsewhere(keyspace, keys, found)
            self._count_lookup(keyspace, names, found)
            present &= found
        return present

    def holds(
        self,
        tenant: str,
        contract: EngineBlockContract,
        keys: bytes,
        *,
        even_suspended: bool = False,
    ) -> NDArray[np.bool_]:
        """For each key, whether its block can be found in memory. Nothing is counted or changed."""
        if (keyspace := self.blocks.keyspaces.find(tenant, contract)) is None:
            return np.zeros(len(keys) // KEY_BYTES, np.bool_)
        find = self.blocks.index.find if even_suspended else self.blocks.find
        return find(keyspace.names(keys)) >= 0

    def count_lookup(
        self,
        tenant: str,
        contract: EngineBlockContract,
        keys: bytes,
        found: NDArray[np.bool_],
        *,
        is_get: bool,
    ) -> None:
        """Count a search of the fleet. A get does not count again what its lookup has missed."""
        if (keyspace := self.blocks.keyspaces.use(tenant, contract)) is not None:
            names = keyspace.names(keys)
            first = b"" if found.all() else names[found.argmin()].tobytes()
            if not (is_get and (not first or self.blocks.tenants[tenant].was_counted(first))):
                self._count_lookup(keyspace, names, found)

    def _count_lookup(self, keyspace: Keyspace, names: Names, found: NDArray[np.bool_]) -> None:
        keyspace.asked_blocks += len(found)
        keyspace.found_blocks += int(np.count_nonzero(found))
        if missed := len(found) - int(np.count_nonzero(found)):
            tenant, first = self.blocks.tenants[keyspace.tenant], names[found.argmin()].tobytes()
            tenant.note_lookup_misses(Miss.on(keyspace), missed, first)

    def missing(self, tenant: str, contract: EngineBlockContract, keys: bytes) -> Sequence[int]:
        """The positions of the keys that a fill would have to store. Nothing is changed."""
        if (keyspace := self.blocks.keyspaces.find(tenant, contract)) is None:
            return range(len(keys) // KEY_BYTES)
        positions: list[int] = np.flatnonzero(
            self.blocks.index.find(keyspace.names(keys)) < 0
        ).tolist()
        return positions

    def use(self, keyspace: Keyspace, keys: bytes) -> int:
        """Record a use of a chain that takes no lease. Returns the stamp of its first key."""
        self._clock += _STAMPS_PER_CHAIN
        self._touch(self._clock, self.blocks.index.find(keyspace.names(keys)))
        return self._clock

    def touch(self, tenant: str, contract: EngineBlockContract, keys: bytes) -> None:
        """Like `use`, for a contract that may have no blocks. It counts no hit or miss."""
        if (keyspace := self.blocks.keyspaces.find(tenant, contract)) is not None:
            self.use(keyspace, keys)

    def invalidate(self, tenant: str, contract: EngineBlockContract, keys: bytes) -> None:
        """Drop the blocks, and void fills of them that are under way."""
        keyspace = self.blocks.keyspaces.use(tenant, contract)
        if keyspace is None:
            return
        names = keyspace.names(keys)
        rows = self.blocks.index.find(names)
        self.blocks.drop(np.unique(rows[rows >= 0]))
        gone = set(names.tolist())
        for lease in self._active:
            if lease.is_fill and lease.keyspace is keyspace:
                lease.voided.update(gone.intersection(lease.names[lease.positions].tolist()))

    def flush(self, selection: Selection) -> int:
        """Make these blocks miss, and their fills store nothing. Returns how many blocks they are.

        The time does not depend on that number, because `cleanup` frees their slots afterwards.
        """
        keyspaces = self.blocks.keyspaces
        covered = [each for each in keyspaces if selection.covers(each.tenant, each.contract)]
        for keyspace in covered:
            keyspaces.flush(keyspace)
            self.blocks.tenants[keyspace.tenant].flushed_blocks += keyspace.blocks
        return sum(each.blocks for each in covered)

    def disown(self, should_drop: KeyTest) -> None:
        """Void every tenant's fills of these keys, and begin the sweep that drops their blocks."""
        for lease in self._active:
            if lease.is_fill:
                names = lease.names[lease.positions]
                lease.voided.update(names[should_drop(keys_of(names))].tolist())
        self.sweep.begin(should_drop)
        self.sweep.step()

    # Taking a lease: `open`, then `pin` or `reserve`

    def open(
        self,
        holder: Holder,
        number: int,
        contract: EngineBlockContract,
        now: float,
        *,
        is_fill: bool,
        shared: bool = False,
        follows: int = 0,
        for_tenant: str = "",
    ) -> Lease:
        """Begin an empty lease. `follows` is the lease whose chain this one's keys continue.

        A holder that is another member has no tenant, and takes its pins `for_tenant`.
        """
        tenant = for_tenant or holder.tenant
        if number <= holder.newest_number:
            raise Fault(Cause.LEASE_LOST, f"lease {number} was used or released already")
        if self.draining:
            raise Fault(Cause.DRAINING, "the server is draining")
        if not self.credits.allows_another_lease(holder, tenant):
            raise Fault(Cause.BUSY, "this client or its tenant holds too many leases")
        keyspace = self._keyspace(tenant, contract, may_evict=is_fill)
        self._clock += _STAMPS_PER_CHAIN
        stamp = holder.chain_ends.pop(follows, self._clock)
        # A lease that is not shared is copied by the server, so a stuck client cannot keep it.
        shared &= holder.attached and not self.blocks.tenants[tenant].quarantine_is_full
        lease = Lease(
            holder, number, keyspace, is_fill, shared, stamp, now, now + self.limits.ttl_s
        )
        if earlier := holder.leases.get(follows):
            lease.follows, earlier.followed_by = follows, number
        holder.newest_number = number
        holder.leases[number] = lease
        self._active[lease] = None
        self.credits.charge(lease, leases=1)
        return lease

    def pin(self, lease: Lease, keys: bytes, *, counts_misses: bool = True) -> Cause | None:
        """Hold the stored prefix of `keys`. If only a part of it can be held, returns the cause."""
        names, tenant = lease.keyspace.names(keys), self.blocks.tenants[lease.keyspace.tenant]
        rows = self.blocks.stored_prefix(names)
        stored = len(rows)
        if not counts_misses:
            names = names[:stored]
        if stored < len(names) and not tenant.was_counted(names[stored].tobytes()):
            lease.missed = len(names) - stored
        lease.keyspace.asked_blocks += len(names)
        tenant.hit_blocks.update(self.blocks.count_by_tier(self._hold(lease, rows)))
        return Cause.BUSY if len(lease.rows) < stored else None

    def pin_for_peer(self, lease: Lease, keys: bytes) -> Cause | None:
        """Like `pin`, for a member that copies the blocks. It counts as no hit, and as no use."""
        lease.is_peers = True
        found = self.blocks.stored_prefix(lease.keyspace.names(keys))
        return Cause.BUSY if len(self._hold(lease, found)) < len(found) else None

    def extend_pin(self, lease: Lease, keys: bytes, source: str = "cold") -> Cause | None:
        """Like `pin` with the same keys, for the blocks that have come from `source` since."""
        rows = self.blocks.stored_prefix(lease.keyspace.names(keys[len(lease.rows) * KEY_BYTES :]))
        held = len(self._hold(lease, rows))
        lease.missed = max(0, lease.missed - held)
        if not lease.is_peers:
            self.blocks.tenants[lease.keyspace.tenant].hit_blocks[source] += held
        return Cause.BUSY if held < len(rows) else None

    def reserve(self, lease: Lease, keys: bytes, now: float, *, may_wait: bool) -> Reserved | None:
        """Hold slots for the keys that are not stored, as far along the chain as there is room.

        With `may_wait`, it returns None while room is on its way, and the caller calls again with
        the same keys.
        """
        if not lease.active:
            raise Fault(Cause.LEASE_LOST, f"lease {lease.number} ended while it waited for room")
        if not len(lease.names):
            lease.names = lease.keyspace.names(keys)
            rows = self.blocks.index.find(lease.names)
            self._touch(lease.stamp, rows)
            # The lease that follows this one may be opened while this one waits for room.
            self._note_chain_end(lease, len(rows))
            lease.positions = np.flatnonzero(rows < 0)
        missing = len(lease.positions) - len(lease.rows)
        wanted = min(missing, self.credits.blocks_allowed(lease))
        # A chain never evicts its own head, whose stamps are greater.
        before = lease.stamp - len(lease.names)
        rows, coming = self.blocks.allocate(
            HOST, lease.keyspace, wanted, before, now, may_wait=may_wait
        )
        self._add_rows(lease, rows)
        if coming and len(rows) < wanted:
            return None
        held = len(lease.rows)
        covered = int(lease.positions[held]) if len(rows) < missing else len(lease.names)
        lease.names, lease.positions = lease.names[:covered], lease.positions[:held]
        self.blocks.slots.stamp[lease.rows] = lease.stamp - lease.positions
        self._granted(lease, covered)
        short = Cause.FULL if len(rows) < wanted else Cause.BUSY if wanted < missing else None
        return covered, short

    # The server's own copies

    def begin_copy(
        self, holder: Holder, number: int, first: int, count: int, *, is_fill: bool
    ) -> Lease:
        """The server is about to touch these blocks. Each crosses a lane at most once."""
        lease = holder.leases.get(number)
        if lease is None or not lease.active:
            raise Fault(Cause.LEASE_LOST, f"lease {number} has expired or was released")
        progress = lease.progress[first : first + count]
        if lease.is_fill != is_fill or not 0 < count == len(progress) or progress.any():
            raise Fault(Cause.INVALID, f"lease {number} has no such blocks left to move")
        progress[:] = CopyState.BEGUN
        lease.copies += 1
        return lease

    def note_moved(self, lease: Lease, first: int, moved: int) -> None:
        """A copy under way has moved these whole blocks, and will not touch them again."""
        lease.progress[first : first + moved] = CopyState.MOVED

    def extend(self, lease: Lease, size_bytes: int, now: float) -> None:
        """Put off a lease's expiry, because this many of its bytes have just crossed a lane.

        Its neighbours in the transfer gain too: one waits for its commit, and one for its turn.
        """
        leases = lease.holder.leases
        for each in (lease, leases.get(lease.follows), leases.get(lease.followed_by)):
            if each is not None and each.active:
                latest = min(now + self.limits.ttl_s, each.opened_at + LONGEST_LEASE_S)
                earned = each.expires_at + size_bytes / SLOWEST_BYTES_PER_S
                each.expires_at = max(each.expires_at, min(earned, latest))

    def end_copy(self, lease: Lease, first: int, moved: int) -> None:
        """The server's copy has returned, after moving `moved` whole blocks from `first` on."""
        self.note_moved(lease, first, moved)
        lease.copies -= 1
        self._settle(lease)

    # Ending a lease

    def commit(self, holder: Holder, number: int, count: int) -> int:
        """Publish a fill's first `count` blocks and end it. Returns its keys' stored prefix."""
        lease = holder.leases.get(number)
        if lease is None or not lease.is_fill:
            raise Fault(Cause.LEASE_LOST, f"there is no fill {number}")
        try:
            if lease.active and lease.keyspace.flushed:
                return 0
            if not lease.active or lease.keyspace not in self.blocks.keyspaces:
                raise Fault(Cause.LEASE_LOST, f"fill {number} expired before its commit")
            if count > len(lease.progress):
                raise Fault(Cause.INVALID, f"fill {number} does not hold {count} blocks")
            if not lease.shared or lease.progress.any():
                count = min(count, prefix_length(lease.progress == CopyState.MOVED))
            rows, names = lease.rows[:count], lease.names[lease.positions[:count]]
            good = self.blocks.ready_in(HOST, rows)
            if lease.voided:
                good &= np.array([name not in lease.voided for name in names.tolist()], np.bool_)
            self.blocks.publish(lease.keyspace, names[good], rows[good])
            stored = self.blocks.index.find(lease.names)
            if self.sweep.pending:
                stored[self.sweep.covers(lease.names)] = -1
            # Another writer may have committed the head first. It must outlive this fill's tail.
            self._touch(lease.stamp, stored)
            return prefix_length(stored >= 0)
        finally:
            self.release(holder, number)

    def release(self, holder: Holder, number: int) -> None:
        """End a lease. It may have ended already, or its request may be yet to arrive."""
        holder.newest_number = max(holder.newest_number, number)
        lease = holder.leases.get(number)
        if lease is None or lease.released:
            return
        # Promotion starts after the read, because the two would compete for the link to the GPU.
        if (
            not lease.is_peers
            and lease.active
            and not lease.is_fill
            and self.promotions.request(lease.keyspace, lease.rows, holder.gpu_tier)
        ):
            self._on_promotions()
        lease.released = True
        self._settle(lease)

    def expire(self, now: float) -> None:
        ttl_s = self.limits.ttl_s
        old = itertools.takewhile(lambda each: each.opened_at + ttl_s <= now, self._active)
        for lease in [each for each in old if each.expires_at <= now]:
            lease.expired = True
            self._note_quarantine(lease, 1)
            self._settle(lease)

    def disconnect(self, holder: Holder) -> None:
        """One of the holder's connections has closed. The last one ends its unshared leases.

        Shared leases stay, since a closed socket does not prove that the holder has stopped
        copying.
        """
        holder.connections -= 1
        if not holder.connections:
            self._release_all(holder, shared=False)

    def detach(self, holder: Holder) -> None:
        """The holder has unmapped everything, or is dead."""
        for segment in self.holders.imported(holder):
            self.holders.unmapped(holder, segment)
        holder.attached = False
        self._release_all(holder, shared=True)

    def cut_off(self, holder: Holder, now: float) -> None:
        """End a stuck holder's leases, and retire every segment that it could still touch."""
        holder.cut_off = True
        for segment in self.holders.imported(holder):
            if segment.retired_at is None:
                self.blocks.retire(segment, now)
        self._release_all(holder, shared=True)
        self._release_all(holder, shared=False)

    def _release_all(self, holder: Holder, *, shared: bool) -> None:
        for lease in [each for each in holder.leases.values() if each.shared == shared]:
            self.release(holder, lease.number)
        self.holders.forget_if_idle(holder)

    def _settle(self, lease: Lease) -> None:
        """Give an ended lease's memory back, if nobody can be touching it."""
        if lease.active:
            return
        self._active.pop(lease, None)
        if lease.copies or (lease.shared and not lease.released):
            return
        if lease.is_peers:
            self._note_copied(lease)
        self.blocks.unhold(lease.rows)
        self.credits.charge(lease, leases=-1, blocks=-len(lease.rows))
        if lease.expired:
            self._note_quarantine(lease, -1)
        if lease.missed:
            self.blocks.tenants[lease.keyspace.tenant].missed_blocks[Miss.on(lease.keyspace)] += (
                lease.missed
            )
        del lease.holder.leases[lease.number]
        self.holders.forget_if_idle(lease.holder)

    def _note_copied(self, pin: Lease) -> None:
        """Another member has these blocks now, so they go next, unless they were in use lately."""
        rows = pin.rows[pin.progress == CopyState.MOVED]
        self.served_blocks += len(rows)
        self.served_bytes += len(rows) * pin.block_bytes
        oldest = self.blocks.evicted_stamp
        lately = self._clock - (self._clock - oldest) // _LATELY_DIVISOR
        self.blocks.age(rows[self.blocks.slots.stamp[rows] < lately], oldest)

    def _keyspace(self, tenant: str, contract: EngineBlockContract, *, may_evict: bool) -> Keyspace:
        keyspaces = self.blocks.keyspaces
        while (keyspace := keyspaces.use(tenant, contract)) is None:
            if not may_evict:
                return Keyspace(0, tenant, contract)  # No block has the id 0, so all will miss.
            stale = keyspaces.least_recent(tenant)
            self.blocks.evict(np.flatnonzero(self.blocks.slots.keyspace == stale.id))
        return keyspace

    def _note_quarantine(self, lease: Lease, sign: int) -> None:
        tenant = self.blocks.tenants[lease.keyspace.tenant]
        tenant.quarantined_bytes += sign * len(lease.rows) * lease.block_bytes

    def _add_rows(self, lease: Lease, rows: Rows) -> None:
        lease.rows = np.concatenate([lease.rows, rows])
        self.credits.charge(lease, blocks=len(rows))

    def _hold(self, pin: Lease, found: Rows) -> Rows:
        """Add to a pin as many of the blocks that continue it as its credit allows."""
        rows = found[: self.credits.blocks_allowed(pin)]
        self.blocks.hold(rows)
        if not pin.is_peers:
            pin.keyspace.found_blocks += len(found)
            self.blocks.tenants[pin.keyspace.tenant].read_bytes += len(rows) * pin.block_bytes
            self._touch(pin.stamp - len(pin.rows), rows)
        self._add_rows(pin, rows)
        self._granted(pin, len(pin.rows))
        return rows

    def _touch(self, stamp: int, rows: Rows) -> None:
        """`rows` has the row of each of a chain's keys, or -1; `stamp` is for the first."""
        positions = np.flatnonzero(rows >= 0)
        self.blocks.touch(rows[positions], stamp - positions)

    def _granted(self, lease: Lease, covered: int) -> None:
        new = np.zeros(len(lease.rows) - len(lease.progress), np.int64)
        lease.progress = np.concatenate([lease.progress, new])
        self._note_chain_end(lease, covered)

    def _note_chain_end(self, lease: Lease, covered: int) -> None:
        ends = lease.holder.chain_ends
        ends[lease.number] = lease.stamp - covered
        if len(ends) > _CHAINS_REMEMBERED:
            del ends[next(iter(ends))]
