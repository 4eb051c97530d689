"""MemoryStore, which runs each lease from its opening to the reuse of its memory. Trio thread.

A slot is reused only when every transfer that touches it is known to be over.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Set

import numpy as np

from gpucache.base.attributes import Attributes, PutTerms, are_set
from gpucache.base.index import Rows
from gpucache.base.sizes import format_size
from gpucache.contract import KEY_BYTES, EngineBlockContract, prefix_length
from gpucache.errors import Cause, ConfigError, Fault
from gpucache.store.accounts import TenantAccounts, TierAccounts, count_tiers
from gpucache.store.allocator import Allocator
from gpucache.store.blocks import Blocks
from gpucache.store.cleanup import Cleanup, KeySweep, KeyTest
from gpucache.store.contents import Contents
from gpucache.store.forms import Forms, placement_of
from gpucache.store.keyspaces import Keyspace, Selection, keys_of
from gpucache.store.leases.credits import Credits
from gpucache.store.leases.holders import Holders
from gpucache.store.leases.lease import (
    LONGEST_LEASE_S,
    SLOWEST_BYTES_PER_S,
    CopyState,
    Holder,
    Lease,
    LeaseEvent,
    LeaseLimits,
)
from gpucache.store.leases.writers import PATIENCE_S, Writers
from gpucache.store.lifetimes import Lifetimes
from gpucache.store.moves import Moves
from gpucache.store.reuse import Use
from gpucache.store.room import Room
from gpucache.store.slots import Placement
from gpucache.store.tenants import Quota
from gpucache.store.tiers.inventory import OnChange
from gpucache.store.tiers.segments import HOST, TierId, TierSize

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

    `on_segments` is called when a segment has changed or may be due to, `on_moves` when `moves` may
    have a copy to plan, and `on_writer_end` when `is_being_written` may have a new answer.
    """

    def __init__(
        self,
        sizes: Mapping[TierId, TierSize],
        limits: LeaseLimits,
        on_segments: OnChange = lambda tenant: None,
        on_moves: Callable[[], None] = lambda: None,
        on_writer_end: Callable[[], None] = lambda: None,
        unix_time: Callable[[], float] = time.time,
    ) -> None:
        self.limits = limits
        self.served_blocks = self.served_bytes = 0  # to other members; the bytes are by lane
        self.read_by_peers_bytes = 0
        self._blocks = blocks = Blocks(sizes, on_segments, unix_time)
        self._allocator = Allocator(blocks, on_moves)
        self._sweep = KeySweep(blocks)
        self._cleanup = Cleanup(blocks, self._allocator)
        self._lifetimes = Lifetimes(blocks)
        self._credits = Credits(limits, blocks.tenants)
        self._writers = Writers(min(PATIENCE_S, limits.ttl_s / 2), on_writer_end)
        self._on_moves = on_moves
        self._is_draining = False
        self._active: dict[Lease, None] = {}  # oldest first
        self.events = blocks.events
        self.reuse = blocks.reuse
        self.contents = Contents(blocks, self._sweep)
        self.holders = Holders(blocks, on_segments)
        self.room = Room(blocks)
        self.forms = Forms(blocks.slots)
        self.moves = Moves(blocks, self._allocator, self._sweep)

    # The whole store

    @property
    def draining(self) -> bool:
        return self._is_draining

    @property
    def is_sweeping(self) -> bool:
        """Whether some blocks that were disowned are yet to be dropped."""
        return self._sweep.pending

    @property
    def swept_blocks(self) -> int:
        return self._sweep.dropped

    @property
    def evicted_blocks(self) -> int:
        return self._blocks.evicted

    def leases(self) -> Iterator[Lease]:
        for holder in self.holders:
            yield from holder.leases.values()

    def accounts(self) -> dict[TierId, TierAccounts]:
        return count_tiers(self._blocks, self.leases(), self.moves.unfinished())

    def tenants(self) -> Set[str]:
        """Those that have a quota, or have made a request."""
        return self._blocks.tenants.keys()

    def tenant_accounts(self, name: str) -> TenantAccounts:
        host, *gpus = (each.taken_bytes(name) for each in self._blocks.tiers.values())
        limits = (self._credits.by_tenant[name].size_bytes, self._lifetimes.most_kept_bytes(name))
        return TenantAccounts(host, sum(gpus), *limits, self._blocks.tenants[name])

    def lease_bytes(self, tenant: str) -> int:
        """The most that one of this tenant's leases may hold."""
        return self._credits.lease_bytes(tenant)

    def set_draining(self, is_draining: bool) -> None:
        self._is_draining = is_draining

    def set_quotas(self, quotas: Mapping[str, Quota], writers: Set[str] = frozenset()) -> None:
        """Replace the quotas, and name the tenants that may write. A refusal changes nothing."""
        room_bytes = self.room.host_bytes
        if (promised := sum(each.promised_bytes for each in quotas.values())) > room_bytes:
            kept = " and kept_memory" if any(each.kept_bytes for each in quotas.values()) else ""
            raise ConfigError(
                f"the tenants' guaranteed_memory{kept} adds up to {format_size(promised)}, but "
                f"host memory is {format_size(room_bytes)}; lower them, or raise --host-memory"
            )
        for name in {*self._blocks.tenants, *quotas}:
            self._blocks.tenants[name].quota = quotas.get(name, Quota())
        limited = {
            n: e for n, e in quotas.items() if e.guaranteed_bytes or e.most_bytes is not None
        }
        for tier in self._blocks.tiers.values():
            shares = {n: e.share(tier.size.room_bytes, room_bytes) for n, e in limited.items()}
            tier.share_out(shares, max(1, len(writers)))
        self._lifetimes.share_out(quotas, writers)
        self._on_moves()

    def clean_up(self) -> bool:
        """Free some slots whose blocks cannot be found any more. Returns whether there are more."""
        self._sweep.step()
        return self._cleanup.step() or self._sweep.pending

    # Removing blocks

    def invalidate(self, tenant: str, contract: EngineBlockContract, keys: bytes) -> None:
        """Drop the blocks, and void fills of them that are under way."""
        keyspace = self._blocks.keyspaces.use(tenant, contract)
        if keyspace is None:
            return
        names = keyspace.names(keys)
        rows = self._blocks.index.find(names)
        self._blocks.drop(np.unique(rows[rows >= 0]))
        gone = set(names.tolist())
        for lease in self._active:
            if lease.is_fill and lease.keyspace is keyspace:
                # A fill that waits for another writer has no names yet.
                own = lease.names[lease.positions].tolist() if len(lease.names) else gone
                lease.voided.update(gone.intersection(own))

    def erase(self, tenant: str, label: int) -> int:
        """Drop the tenant's blocks with this label, and void fills of it. Returns how many."""
        self._blocks.drop(rows := self._lifetimes.labelled(tenant, label))
        self._blocks.tenants[tenant].erased_blocks += len(rows)
        for lease in self._active:
            if lease.is_fill and lease.keyspace.tenant == tenant:
                lease.erased.add(label)
        return len(rows)

    def flush(self, selection: Selection) -> int:
        """Make these blocks miss, and their fills store nothing. Returns how many blocks they are.

        The time does not depend on that number, because `clean_up` frees their slots afterwards.
        """
        keyspaces = self._blocks.keyspaces
        covered = [each for each in keyspaces if selection.covers(each.tenant, each.contract)]
        for keyspace in covered:
            keyspaces.flush(keyspace)
            self._blocks.tenants[keyspace.tenant].flushed_blocks += keyspace.blocks
        return sum(each.blocks for each in covered)

    def disown(self, should_drop: KeyTest) -> None:
        """Void every tenant's fills of these keys, and begin the sweep that drops their blocks."""
        for lease in [each for each in self._active if each.is_fill]:
            if not len(lease.names):  # It waits for another writer, and may get any keys.
                self.release(lease.holder, lease.number)
            else:
                names = lease.names[lease.positions]
                lease.voided.update(names[should_drop(keys_of(names))].tolist())
        self._sweep.begin(should_drop)
        self._sweep.step()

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
        stamp: int | None = None,
        is_packed: bool = False,
    ) -> Lease:
        """Begin an empty lease. `follows` is the lease whose chain this one's keys continue.

        A holder that is another member has no tenant, and takes its pins `for_tenant`. The server's
        own fills give the `stamp` that the request which they serve has for their first key.
        """
        tenant = for_tenant or holder.tenant
        if number <= holder.newest_number:
            raise Fault(Cause.LEASE_LOST, f"lease {number} was used or released already")
        if self.draining:
            raise Fault(Cause.DRAINING, "the server is draining")
        if not self._credits.allows_another_lease(holder, tenant):
            raise Fault(Cause.BUSY, "this client or its tenant holds too many leases")
        keyspace = self._keyspace(tenant, contract, may_evict=is_fill)
        self._blocks.note_time(now)
        new = self._blocks.next_stamp()
        transfer, stamp = holder.chain_ends.pop(follows, (new, new if stamp is None else stamp))
        # A lease that is not shared is copied by the server, so a stuck client cannot keep it.
        shared &= holder.attached and not self._blocks.tenants[tenant].quarantine_is_full
        times = (now, now + self.limits.ttl_s)
        lease = Lease(holder, number, keyspace, is_fill, shared, transfer, stamp, *times)
        lease.is_packed = is_packed
        if earlier := holder.leases.get(follows):
            lease.follows, earlier.followed_by = follows, number
        holder.newest_number = number
        holder.leases[number] = lease
        self._active[lease] = None
        self._credits.charge(lease, leases=1)
        return lease

    def pin(self, lease: Lease, keys: bytes, *, counts_misses: bool = True) -> Cause | None:
        """Hold the stored prefix of `keys`. If only a part of it can be held, returns the cause."""
        keyspace, tenant = lease.keyspace, self._blocks.tenants[lease.keyspace.tenant]
        rows = self._blocks.stored_prefix(keyspace.names(keys))
        rest = keys[len(rows) * KEY_BYTES :] if counts_misses else b""
        counted = self._blocks.recent_misses
        if rest and not counted.has(keyspace, rest[:KEY_BYTES], self._blocks.now_ms()):
            lease.missed = len(rest) // KEY_BYTES
            self.reuse.note(Use.MISSED, keyspace, rest)
        tenant.hit_blocks.update(self._blocks.count_by_tier(self._hold(lease, rows)))
        self.reuse.note(Use.HIT, keyspace, keys[: lease.held * KEY_BYTES])
        return Cause.BUSY if lease.held < len(rows) else None

    def pin_for_peer(self, lease: Lease, keys: bytes, *, only_plain: bool) -> Cause | None:
        """Like `pin`, for a member that copies the blocks. It counts as no hit, and as no use.

        A member that would lose a block's label and expiry gets `only_plain` blocks, with neither.
        """
        lease.is_peers, lease.only_plain = True, only_plain
        found = self._stored_prefix(lease, keys)
        return Cause.BUSY if len(self._hold(lease, found)) < len(found) else None

    def extend_pin(self, lease: Lease, keys: bytes, source: str = "cold") -> Cause | None:
        """Like `pin` with the same keys, for the blocks that have come from `source` since."""
        rows = self._stored_prefix(lease, keys[lease.held * KEY_BYTES :])
        held = len(self._hold(lease, rows))
        lease.missed = max(0, lease.missed - held)
        if not lease.is_peers:
            self._blocks.tenants[lease.keyspace.tenant].hit_blocks[source] += held
        return Cause.BUSY if held < len(rows) else None

    def is_being_written(self, fill: Lease, keys: bytes, now: float) -> bool:
        """Whether to put off `reserve`, since another writer is about to store some of the keys."""
        return fill.active and self._writers.write_any(fill, keys, now)

    def reserve(
        self,
        lease: Lease,
        keys: bytes,
        now: float,
        *,
        may_wait: bool,
        terms: PutTerms | None = None,
        is_copy: bool = False,
    ) -> Reserved | None:
        """Hold slots for the keys that are not stored, as far along the chain as there is room.

        With `may_wait`, it returns None while room is on its way, and the caller calls again with
        the same arguments. A copy's blocks get their attributes at the commit, and have no terms.
        """
        blocks, keyspace = self._blocks, lease.keyspace
        if not lease.active:
            raise Fault(Cause.LEASE_LOST, f"lease {lease.number} ended while it waited for room")
        if not len(lease.names):
            lease.names = keyspace.names(keys)
            rows = blocks.find_anywhere(lease.names)
            blocks.touch_chain(lease.stamp, rows)
            self.reuse.note(Use.STORED, keyspace, keys)
            # The lease that follows this one may be opened while this one waits for room.
            self._note_chain_end(lease, len(rows))
            lease.positions = np.flatnonzero(rows < 0)
            if not is_copy:
                lease.terms = self._lifetimes.with_default(keyspace.tenant, terms, len(rows))
            if lease.terms is not None:
                lease.unkept = self._lifetimes.renew(keyspace, rows, lease.terms)
        missing = len(lease.positions) - lease.held
        wanted = min(missing, self._credits.blocks_allowed(lease))
        # A chain never evicts its own head, whose stamps are greater.
        before = lease.stamp - len(lease.names)
        rows, coming = self._allocator.allocate(
            HOST, keyspace.tenant, lease.filled_bytes, wanted, before, now, may_wait=may_wait
        )
        self.forms.begin_fill(rows, lease.is_packed)
        self._add_rows(lease, rows)
        self._writers.note_progress(lease, now)
        if coming and len(rows) < wanted:
            return None
        covered = int(lease.positions[lease.held]) if len(rows) < missing else len(lease.names)
        lease.names, lease.positions = lease.names[:covered], lease.positions[: lease.held]
        blocks.slots.stamp[lease.rows] = lease.stamp - lease.positions
        self._granted(lease, covered)
        short = Cause.FULL if len(rows) < wanted else Cause.BUSY if wanted < missing else None
        return covered, short

    # What a lease holds

    def blocks_allowed(self, lease: Lease) -> int:
        """How many more blocks it may hold."""
        return self._credits.blocks_allowed(lease)

    def placement(self, lease: Lease, first: int = 0, count: int | None = None) -> Placement:
        return placement_of(self._blocks.slots, lease, lease.rows[first:][:count])

    def attributes(self, pin: Lease) -> Attributes | None:
        """Those of its blocks, or None if no block has any."""
        slots = self._blocks.slots
        if slots.has_attributes and are_set(found := slots.attributes[pin.rows]).any():
            return found
        return None

    def forget_misses(self, pin: Lease) -> None:
        """Its holder will ask again for the blocks after it, so they do not count as missed."""
        pin.missed = 0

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
                self._writers.note_progress(each, now)

    def end_copy(self, lease: Lease, first: int, moved: int) -> None:
        """The server's copy has returned, after moving `moved` whole blocks from `first` on."""
        self.note_moved(lease, first, moved)
        lease.copies -= 1
        self._settle(lease)

    def confirm_read(self, holder: Holder, number: int, first: int, count: int, now: float) -> None:
        """A member has read these blocks itself. Unless this raises, they were held throughout."""
        pin = self.begin_copy(holder, number, first, count, is_fill=False)
        self.end_copy(pin, first, 0)
        pin.progress[first : first + count] = CopyState.READ
        size_bytes = sum(self.placement(pin, first, count).sizes)
        self.read_by_peers_bytes += size_bytes
        self.extend(pin, size_bytes, now)

    # Ending a lease

    def commit(
        self,
        holder: Holder,
        number: int,
        count: int,
        attributes: Attributes | None = None,
        voided: Set[bytes] = frozenset(),
    ) -> int:
        """Publish a fill's first `count` blocks and end it. Returns its keys' stored prefix.

        A copy gives those blocks' `attributes`, and the names that were `voided` before it opened.
        A block that the fill has skipped counts as stored, since its writer will send it again.
        """
        lease = holder.leases.get(number)
        if lease is None or not lease.is_fill:
            raise Fault(Cause.LEASE_LOST, f"there is no fill {number}")
        try:
            if lease.active and lease.keyspace.flushed:
                return 0
            if not lease.active or lease.keyspace not in self._blocks.keyspaces:
                raise Fault(Cause.LEASE_LOST, f"fill {number} expired before its commit")
            if count > len(lease.progress) or (attributes is not None and len(attributes) < count):
                raise Fault(Cause.INVALID, f"fill {number} does not hold {count} blocks")
            if not lease.shared or lease.progress.any():
                count = min(count, prefix_length(lease.progress == CopyState.MOVED))
            lease.voided |= voided
            self._publish(lease, count, attributes)
            stored = self._blocks.find_anywhere(lease.names)
            if self._sweep.pending:
                stored[self._sweep.covers(lease.names)] = -1
            # Another writer may have committed the head first. It must outlive this fill's tail.
            self._blocks.touch_chain(lease.stamp, stored)
            if lease.terms is not None:
                terms = lease.terms[: len(stored)]
                lease.unkept = self._lifetimes.renew(lease.keyspace, stored, terms)
            is_stored = stored >= 0
            is_stored[lease.skipped] = True
            return prefix_length(is_stored)
        finally:
            self.release(holder, number)

    def release(self, holder: Holder, number: int) -> None:
        """End a lease. It may have ended already, or its request may be yet to arrive."""
        holder.newest_number = max(holder.newest_number, number)
        if (lease := holder.leases.get(number)) is None:
            return
        # Promotion starts after the read, because the two would compete for the link to the GPU.
        was_read = lease.active and not (lease.is_fill or lease.is_peers)
        if was_read and self.moves.request(lease.keyspace, lease.rows, holder.gpu_tier):
            self._on_moves()
        if lease.undergo(LeaseEvent.RELEASE):
            self._settle(lease)

    def expire(self, now: float) -> None:
        ttl_s = self.limits.ttl_s
        old = itertools.takewhile(lambda each: each.opened_at + ttl_s <= now, self._active)
        for lease in [each for each in old if each.expires_at <= now]:
            lease.undergo(LeaseEvent.EXPIRY)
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
            self.holders.unmapped(holder, segment.id)
        holder.attached = False
        self._release_all(holder, shared=True)

    def cut_off(self, holder: Holder, now: float) -> None:
        """End a stuck holder's leases, and retire every segment that it could still touch."""
        holder.cut_off = True
        for segment in self.holders.imported(holder):
            if segment.retired_at is None:
                self._blocks.retire(segment, now)
        self._release_all(holder, shared=True)
        self._release_all(holder, shared=False)

    def _publish(self, fill: Lease, count: int, attributes: Attributes | None) -> None:
        rows, positions = fill.rows[:count], fill.positions[:count]
        names, good = fill.names[positions], self._blocks.ready_in(HOST, rows)
        if len(fill.skipped):
            good &= ~np.isin(positions, fill.skipped)
        if fill.voided:
            good &= np.array([name not in fill.voided for name in names.tolist()], np.bool_)
        if fill.terms is not None:
            attributes = self._lifetimes.attributes(fill.terms[positions])
        if attributes is not None:
            good &= ~np.isin(attributes["label"][:count], np.array([*fill.erased], np.uint64))
            attributes = attributes[:count][good]
        self._blocks.publish(fill.keyspace, names[good], rows[good], attributes)

    def _release_all(self, holder: Holder, *, shared: bool) -> None:
        for lease in [each for each in holder.leases.values() if each.shared == shared]:
            self.release(holder, lease.number)
        self.holders.forget_if_idle(holder)

    def _settle(self, lease: Lease) -> None:
        """Give an ended lease's memory back, if nobody can be touching it."""
        if lease.active:
            return
        self._active.pop(lease, None)
        self._writers.note_end(lease)
        if lease.may_be_touched:
            return
        if lease.is_peers:
            self._note_copied(lease)
        self._blocks.unhold(lease.rows)
        self._credits.charge(lease, leases=-1, blocks=-lease.held)
        if lease.expired:
            self._note_quarantine(lease, -1)
        if lease.missed:
            self._blocks.tenants[lease.keyspace.tenant].count_misses(lease.keyspace, lease.missed)
        del lease.holder.leases[lease.number]
        self.holders.forget_if_idle(lease.holder)

    def _note_copied(self, pin: Lease) -> None:
        """Another member has these blocks now, so they go next, unless they were in use lately."""
        rows = pin.rows[pin.progress >= CopyState.MOVED]
        by_lane = pin.rows[pin.progress == CopyState.MOVED]
        self.served_blocks += len(rows)
        self.served_bytes += sum(placement_of(self._blocks.slots, pin, by_lane).sizes)
        oldest, latest = self._blocks.evicted_stamp, self._blocks.latest_stamp
        lately = latest - (latest - oldest) // _LATELY_DIVISOR
        self._blocks.age(rows[self._blocks.slots.stamp[rows] < lately], oldest)

    def _keyspace(self, tenant: str, contract: EngineBlockContract, *, may_evict: bool) -> Keyspace:
        keyspaces = self._blocks.keyspaces
        while (keyspace := keyspaces.use(tenant, contract)) is None:
            if not may_evict:
                return Keyspace(0, tenant, contract)  # No block has the id 0, so all will miss.
            if (stale := keyspaces.least_recent(tenant)) is None:
                raise Fault(
                    Cause.FULL, "the tenant keeps blocks of as many contracts as it may have"
                )
            self._blocks.evict(np.flatnonzero(self._blocks.slots.keyspace == stale.id))
        return keyspace

    def _note_quarantine(self, lease: Lease, sign: int) -> None:
        tenant = self._blocks.tenants[lease.keyspace.tenant]
        tenant.quarantined_bytes += sign * lease.held * lease.block_bytes

    def _add_rows(self, lease: Lease, rows: Rows) -> None:
        lease.rows = np.concatenate([lease.rows, rows])
        self._credits.charge(lease, blocks=len(rows))

    def _stored_prefix(self, pin: Lease, keys: bytes) -> Rows:
        rows = self._blocks.stored_prefix(pin.keyspace.names(keys))
        if pin.only_plain:
            return rows[: prefix_length(~are_set(self._blocks.slots.attributes[rows]))]
        return rows

    def _hold(self, pin: Lease, found: Rows) -> Rows:
        """Add to a pin as many of the blocks that continue it as its credit allows."""
        rows = found[: self._credits.blocks_allowed(pin)]
        self._blocks.hold(rows)
        if not pin.is_peers:
            pin.keyspace.hit_blocks += len(rows)
            self._blocks.tenants[pin.keyspace.tenant].read_bytes += len(rows) * pin.block_bytes
            self._blocks.touch_chain(pin.stamp - pin.held, rows)
        self._add_rows(pin, rows)
        self._granted(pin, pin.held)
        return rows

    def _granted(self, lease: Lease, covered: int) -> None:
        new = np.zeros(lease.held - len(lease.progress), np.int64)
        lease.progress = np.concatenate([lease.progress, new])
        self._note_chain_end(lease, covered)

    def _note_chain_end(self, lease: Lease, covered: int) -> None:
        ends = lease.holder.chain_ends
        ends[lease.number] = lease.transfer, lease.stamp - covered
        if len(ends) > _CHAINS_REMEMBERED:
            del ends[next(iter(ends))]
