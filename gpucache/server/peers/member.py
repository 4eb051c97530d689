"""Answers the requests that make a shard a member of its fleet. No I/O. Trio thread."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from gpucache.contract import (
    KEY_BYTES,
    EngineBlockContract,
    decode,
    encode,
    prefix_length,
    select_keys,
)
from gpucache.errors import Cause, Fault, PermissionDenied
from gpucache.membership.ownership_table import SlotChange
from gpucache.memory.spans import Spans
from gpucache.routing.routes import NOBODY
from gpucache.routing.search import Query, Search
from gpucache.security.hot_security import HotSecurity
from gpucache.server.peers import listener
from gpucache.server.peers.announcer import SILENT_S, Announcer
from gpucache.server.peers.bars import Bars
from gpucache.server.peers.fetches import Fetch, Fetches, FetchingGet
from gpucache.server.peers.links import MAX_QUEUED_SEARCHES, Links
from gpucache.server.peers.outbox import Outbox
from gpucache.server.peers.prefetches import Prefetches
from gpucache.server.requests.interfaces import ColdBlocks, Elsewhere
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.pending import PendingReply
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Lease, Placement, Selection
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.status import PeerStatus

MAX_SEARCHED_KEYS = 1 << 18  # A key counts once for each contract, and one tenant may have half.
INDEX_BYTES = MAX_SEARCHED_KEYS * 96
_LEAST_SEARCHED_KEYS = MAX_SEARCHED_KEYS // MAX_QUEUED_SEARCHES  # A search counts as this many.
_SWEEP_PAUSE_S = 0.002
_MAX_NAMES_REPORTED = 64


class Member:
    """The dispatcher's `Peers`. Only the trio thread calls it, and no call waits.

    The server calls `step` when `wake` was called and at the time that `step` last returned.
    `on_progress` is called when a pending reply may be ready. Trouble with another member costs
    misses, and never ends a task.
    """

    def __init__(
        self,
        generation: bytes,
        store: MemoryStore,
        ownership: Ownership,
        cold: ColdBlocks | None,
        links: Links,
        security: HotSecurity,
        *,
        capacity: int,
        spans: Callable[[Placement], Spans],
        wake: Callable[[], None],
        on_progress: Callable[[], None],
    ) -> None:
        self._store = store
        self._ownership = ownership
        self._cold = cold
        self._links = links
        self._wake = wake
        self._on_progress = on_progress
        self._bars = Bars()
        self._listener = listener.Listener(capacity, generation)
        self._announcer = Announcer(ownership.name, generation, store)
        self._fetches: Fetches = Fetches(store, self._bars, self._start_fetch, spans, on_progress)
        self._prefetches = Prefetches(store, self._fetches, security)
        self._searched_keys: Counter[str] = Counter()  # by tenant
        self._stale_locations = 0
        store.events.listen(lambda event: wake() if self._announcer.note_change(event) else None)
        ownership.watch(self._follow_epoch)

    def step(self, now: float) -> float:
        """Send what is due, and return when to be called again."""
        for outbox, message in self._announcer.due(now):
            self._links.send(outbox.address, message, functools.partial(self._answered, outbox))
        self._bars.expire(now)
        self._prefetches.step(now)
        due_at = self._announcer.next_due_at
        return min(due_at, now + _SWEEP_PAUSE_S) if self._listener.sweep() else due_at

    def note_pack(self, name: str, keys: bytes) -> None:
        """This shard has published a pack, which the keys' keepers should catalog."""
        self._announcer.note_pack(bytes.fromhex(name), keys, self._links.loop.now())
        self._wake()

    def describe(self, now: float) -> PeerStatus:
        fetches, outboxes = self._fetches, self._announcer.outboxes.values()
        return PeerStatus(
            fetched_blocks=fetches.fetched_blocks,
            copied_blocks=fetches.copied_blocks,
            served_blocks=self._store.served_blocks,
            tcp_bytes_received=self._links.lane_bytes,
            tcp_bytes_sent=self._store.served_bytes,
            rdma_bytes_sent=self._store.read_by_peers_bytes,
            fetching_bytes=fetches.pending_bytes,
            locations=len(self._listener.locations),
            location_limit=self._listener.locations.capacity,
            stale_locations=self._stale_locations,
            unannounced_blocks=self._announcer.unannounced,
            filling=self._listener.is_filling(now),
            down=[each.name for each in outboxes if each.is_down][:_MAX_NAMES_REPORTED],
            not_members=[each.name for each in outboxes if not each.is_member][
                :_MAX_NAMES_REPORTED
            ],
        )

    # From other members

    def hear(self, name: str, request: m.Announce | m.Forget, now: float) -> m.Heard:
        if isinstance(request, m.Announce):
            listener.check(request)
            self._ownership.check_same_epoch(request.epoch)
        elif len(request.keys) % KEY_BYTES:
            raise Fault(Cause.INVALID, f"keys must be {KEY_BYTES} bytes each")
        known = self._listener.generation_of(name)
        if self._listener.is_new(name, request):
            if known != request.generation:
                self._announcer.greeted_by(name, now, has_restarted=known is not None)
                self._exclude_others()
                self._wake()
            if isinstance(request, m.Forget):
                self._forget(request, now)
            else:
                self._listener.hear(name, request, now)
                if self._cold is not None and request.packs:
                    self._cold.learn_of(request.packs)
        return m.Heard(self._listener.token(name), self._ownership.epoch)

    # From clients, and from members that search for theirs

    def locate(
        self,
        tenant: str,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
        request: m.Locate,
        limited: Cause | None,
        now: float,
    ) -> m.Located:
        store, purpose = self._store, request.purpose
        held = np.stack([store.contents.holds(tenant, contract, keys) for contract in contracts])
        served = self._ownership.serves(keys)
        here = (held & served & (not store.draining)).astype(np.uint8)
        if purpose is m.Purpose.CHECK:
            self._stale_locations += int(np.count_nonzero(~held.any(axis=0)))
            return m.Located(here.tobytes(), b"", b"", cause=limited)
        kept = self._ownership.keeps(keys)
        if self._cold is not None and purpose is not m.Purpose.PUT and not store.draining:
            if purpose is m.Purpose.REFILL:
                self._cold.refill_early(tenant, contracts, select_keys(keys, kept & served))
            for row, contract in zip(here, contracts, strict=True):
                asked = (row == m.Here.NOWHERE) & kept & served
                found = self._cold.holds(
                    tenant, contract, select_keys(keys, asked), request.wait_ms
                )
                row[asked] = found * m.Here.COLD
        holders, names = self._listener.holders(tenant, list(map(encode, contracts)), keys)
        is_owner = self._ownership.owns(keys).all()
        if is_owner and not request.tenant and purpose not in (m.Purpose.PUT, m.Purpose.REFILL):
            for contract, found in zip(contracts, (here != 0) | holders.any(axis=2), strict=True):
                store.contents.count_lookup(
                    tenant, contract, keys, found, is_get=purpose is m.Purpose.GET
                )
        listed = holders.astype("<u2").tobytes() if names else b""
        partial = self._is_filling(now) or not kept.all()
        return m.Located(here.tobytes(), listed, " ".join(names).encode(), partial, limited)

    def register(self, tenant: str, contract: EngineBlockContract) -> None:
        self._prefetches.register(tenant, contract)

    def look_elsewhere(
        self,
        tenant: str,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
        request: m.Lookup,
        answer: Callable[[Elsewhere], m.Found],
        now: float,
    ) -> PendingReply | None:
        held = np.stack(
            [self._store.contents.holds(tenant, contract, keys) for contract in contracts]
        )
        asked = ~held.all(axis=0) & self._ownership.serves(keys)
        if request.epoch:  # Such a client reads through this member alone.
            for contract in contracts:
                asked &= ~self._bars.cover(tenant, contract, keys, now)
        wanted = select_keys(keys, asked)
        if not request.wait_ms or not self._may_be_elsewhere(tenant, contracts, wanted, now):
            return None
        searches: list[Search | None] = []
        searched, size = self._searched_keys, max(held.size, _LEAST_SEARCHED_KEYS)
        is_busy = max(searched.total() + size, 2 * (searched[tenant] + size)) > MAX_SEARCHED_KEYS

        def on_end(search: Search | None) -> None:
            searched[tenant] -= size
            searches.append(search)
            self._on_progress()

        def attempt(now: float, may_wait: bool) -> m.Found | None:
            if may_wait and not (searches or is_busy):
                return None
            found, is_cold = np.zeros_like(held), np.zeros_like(asked)
            cause: Cause | None = Cause.BUSY if is_busy else Cause.TIMEOUT
            if searches and (search := searches[0]):
                found[:, asked], is_cold[asked] = (
                    search.holders != NOBODY,
                    search.is_cold.any(axis=0),
                )
                cause = search.fell_short
            reply = answer(Elsewhere(found, is_cold, cause))
            if request.refill:
                count = prefix_length(m.unpack_bits(reply.present, len(asked)) != 0)
                self._prefetches.request(tenant, contracts, keys[: count * KEY_BYTES], now)
            return reply

        query = Query(contracts, wanted, m.Purpose.LOOKUP, request.wait_ms, tenant)
        if is_busy:
            return PendingReply(now, attempt)
        self._links.search(query, on_end)
        searched[tenant] += size
        return PendingReply(now + request.wait_ms / 1000, attempt)

    def continue_get(
        self, lease: Lease, keys: bytes, request: m.Get, now: float
    ) -> FetchingGet | None:
        keyspace, rest = lease.keyspace, keys[lease.held * KEY_BYTES :]
        self.register(keyspace.tenant, keyspace.contract)
        if (
            request.provisional
            or not request.wait_ms
            or not self._store.contents.is_current(keyspace)
        ):
            return None
        missing = select_keys(
            rest, ~self._store.contents.holds(keyspace.tenant, keyspace.contract, rest)
        )
        if not self._may_be_elsewhere(keyspace.tenant, [keyspace.contract], missing, now):
            return None
        return FetchingGet(self._fetches, lease, keys, request.in_parts)

    def announce(
        self, keys: bytes, wait_ms: int, now: float
    ) -> Callable[[float], m.Counted | None]:
        marks, until = self._announcer.hurry(keys, now), now + min(wait_ms / 1000, SILENT_S)
        self._wake()

        def outcome(now: float) -> m.Counted | None:
            cause = None
            for owner, standby in marks:
                if owner.is_heard or (owner.outbox and not owner.outbox.is_member):
                    continue
                # Clients ask the standby only if the owner fails them too, so it comes second.
                if now < until and not owner.is_hopeless(now):
                    return None
                if not standby.is_heard:
                    if now < until and not standby.is_hopeless(now):
                        return None
                    cause = Cause.TIMEOUT if now >= until else Cause.UNREACHABLE
            served, why = self._ownership.served_prefix(keys)
            return m.Counted(len(served) // KEY_BYTES, why or cause)

        return outcome

    def invalidate(
        self,
        tenant: str,
        contract: EngineBlockContract,
        keys: bytes,
        tombstone: str,
        wait_ms: int,
        now: float,
    ) -> Callable[[float], m.Counted | None]:
        encoded, epoch, until = encode(contract), self._ownership.epoch, now + wait_ms / 1000
        bar = self._bars.add(tenant, contract, keys, until)
        self._fetches.void(self._store.contents.find_keyspace(tenant, contract), keys)
        self._listener.locations.remove(None, tenant, encoded, keys)
        terms = (tenant, encoded, keys, wait_ms, bytes.fromhex(tombstone))
        forwarding = self._announcer.forward(*terms, now)
        self._wake()

        def outcome(now: float) -> m.Counted | None:
            if self._ownership.epoch != epoch or forwarding.overtaken:
                return m.Counted(0, Cause.STALE_EPOCH)
            if forwarding.waiting and now < until:
                return None
            if not forwarding.waiting and not forwarding.failures:
                self._bars.lift(bar)  # No member has a copy from before.
            return m.Counted(0 if forwarding.cause else len(keys) // KEY_BYTES, forwarding.cause)

        return outcome

    def erase(self, tenant: str, label: int, until: float) -> None:
        self._fetches.bar_label(tenant, label, until, self._links.loop.now())

    def flush(self, selection: Selection, now: float) -> None:
        self._bars.add_selection(selection, now + m.FLUSH_BAR_S)

    def _forget(self, request: m.Forget, now: float) -> None:
        tenant, contract, keys = request.tenant, decode(request.contract), request.keys
        self._store.invalidate(tenant, contract, keys)
        self._fetches.void(self._store.contents.find_keyspace(tenant, contract), keys)
        self._bars.add(tenant, contract, keys, now + request.bar_ms / 1000)
        if self._cold is not None:
            self._cold.follow_invalidation(tenant, contract, keys, request.tombstone.hex())

    def _is_filling(self, now: float) -> bool:
        return self._listener.is_filling(now) or (self._cold is not None and self._cold.is_loading)

    def _may_be_elsewhere(
        self, tenant: str, contracts: Sequence[EngineBlockContract], keys: bytes, now: float
    ) -> bool:
        """An owner with a full table knows without asking that nobody else has a block."""
        if not keys:
            return False
        if self._is_filling(now) or not self._ownership.owns(keys).all():
            return True
        return bool(self._listener.holders(tenant, list(map(encode, contracts)), keys)[1])

    def _start_fetch(self, fetch: Fetch) -> None:
        self._links.fetch(self._fetches, fetch, self._wake)

    def _follow_epoch(self, change: SlotChange) -> None:
        now = self._links.loop.now()
        self._links.adopt(change.snapshot)
        self._announcer.adopt(change.snapshot, now)
        members = {name for name, each in self._announcer.outboxes.items() if each.is_member}
        self._listener.adopt(members, change.kept, now, continues=change.continues)
        self._exclude_others()
        if not change.continues:
            self._fetches.abandon_all()
        self._wake()
        self._on_progress()

    def _answered(self, outbox: Outbox, outcome: m.Heard | Exception) -> None:
        now, was_member = self._links.loop.now(), outbox.is_member
        if isinstance(outcome, m.Heard):
            self._announcer.heard(outbox, outcome, now)
        elif isinstance(outcome, PermissionDenied):
            self._announcer.refused(outbox, now)
            self._listener.expect_nothing_of(outbox.name)
        else:
            cause = outcome.cause if isinstance(outcome, Fault) else Cause.UNREACHABLE
            self._announcer.failed(outbox, cause, now)
            if cause is Cause.STALE_EPOCH:
                self._ownership.on_behind()
        if outbox.is_member != was_member:
            self._exclude_others()
        self._wake()
        self._on_progress()

    def _exclude_others(self) -> None:
        """A shard that is no member forwards no invalidation, so its keys must not be held here."""
        others = {name for name, each in self._announcer.outboxes.items() if not each.is_member}
        # Nor did it tell of its tombstones, so they must be read before its keys are refilled.
        if self._cold is not None and not self._ownership.excluded <= others:
            self._cold.read_tombstones_again()
        if self._ownership.exclude(others):
            self._fetches.abandon_all()
