"""The cold tier's part in answering requests. No I/O. Trio thread.

It reads the catalog, and leaves work for the tier's tasks.
"""

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucache.cold import format as fmt
from gpucache.cold.catalog import Catalog, TombstoneRecord
from gpucache.contract import KEY_BYTES, EngineBlockContract
from gpucache.errors import Cause, Fault
from gpucache.membership.ownership_table import slots_of
from gpucache.server.cold_tier.calls import Calls
from gpucache.server.cold_tier.refill import Piece, Refiller
from gpucache.server.cold_tier.sync import CatalogSync
from gpucache.server.cold_tier.tombstones import Tombstones
from gpucache.server.cold_tier.writer import Writer
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Keyspace, Lease
from gpucache.transport.wire import messages as m

_EARLY_SHARE = 4  # Lookups may order at most a quarter of the host tier at once.
_STALL_S = 0.25  # A Get that waited this long while nothing was read counts as an outage.


@dataclass(slots=True)
class ColdRequests:
    """The dispatcher's `ColdBlocks`, and its counts of hits. Only the trio thread calls it.

    While the store is failing or its tombstones are unread, cold blocks are a miss.
    """

    latency_ms: int
    store: MemoryStore
    calls: Calls
    catalog: Catalog
    sync: CatalogSync
    refiller: Refiller
    writer: Writer
    tombstones: Tombstones
    hit_blocks: int = 0
    hit_bytes: int = 0
    late_gets: int = 0
    skipped_gets: int = 0

    def contains(
        self, tenant: str, contracts: Sequence[EngineBlockContract], keys: bytes, wait_ms: int
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Like the store's, but also finds cold blocks if a Get could have them in `wait_ms`.

        The second array flags the keys that some contract has only in the cold tier.
        """
        is_cold = np.zeros(len(keys) // KEY_BYTES, np.bool_)
        elsewhere = functools.partial(self._find, is_cold) if self._is_usable(wait_ms) else None
        return self.store.contents.contains(tenant, contracts, keys, elsewhere), is_cold

    @property
    def is_loading(self) -> bool:
        return self.sync.loading

    def holds(
        self, tenant: str, contract: EngineBlockContract, keys: bytes, wait_ms: int
    ) -> NDArray[np.bool_]:
        found = np.zeros(len(keys) // KEY_BYTES, np.bool_)
        if self._is_usable(wait_ms):
            self._find(found.copy(), Keyspace(0, tenant, contract), keys, found)
        return found

    def read_tombstones_again(self) -> None:
        self.sync.read_again()

    def learn_of(self, packs: bytes) -> None:
        self.sync.learn_of(fmt.names_in(packs[: len(packs) - len(packs) % fmt.ID_BYTES]))

    def follow_invalidation(
        self, tenant: str, contract: EngineBlockContract, keys: bytes, tombstone: str
    ) -> None:
        if not fmt.NAME.fullmatch(tombstone):
            self.invalidate(tenant, contract, keys)
            return
        body = self._invalidation(tenant, contract, keys)
        self.catalog.add_tombstone(
            TombstoneRecord(tombstone, body, self.sync.now(), is_hearsay=True)
        )

    def refill_early(
        self, tenant: str, contracts: Sequence[EngineBlockContract], keys: bytes
    ) -> None:
        """Starts to refill keys that `contains` has found, within a share of the host tier."""
        store, refiller = self.store, self.refiller
        room_bytes = store.room.host_bytes
        share_bytes = (room_bytes // _EARLY_SHARE - refiller.pending_bytes) // len(contracts)
        if share_bytes <= 0 or store.draining:
            return
        for keyspace in (self._keyspace(tenant, contract) for contract in contracts):
            if not store.contents.holds(tenant, keyspace.contract, keys).all():
                refiller.refill_matching(
                    keyspace, keys, store.contents.use(keyspace, keys), share_bytes
                )

    def continue_get(
        self, lease: Lease, keys: bytes, short: Cause | None, wait_ms: int, now: float
    ) -> "ColdGet | None":
        """Orders the blocks that follow the pinned ones. Returns None if there are none."""
        keyspace, held = lease.keyspace, lease.held
        self.writer.note_use(lease, keys[: held * KEY_BYTES], now)
        rest = keys[held * KEY_BYTES :]
        if short or not rest or not self.catalog.blocks:
            return None
        if self.catalog.locate(self.sync.fingerprints(keyspace, rest[:KEY_BYTES])) == [None]:
            return None
        if not self._is_usable(wait_ms):
            self.skipped_gets += 1
            return ColdGet(self, lease, keys, deque(), now, Cause.COLD)
        most_bytes = self.store.blocks_allowed(lease) * lease.block_bytes
        pieces = self.refiller.refill_matching(keyspace, rest, lease.stamp - held, most_bytes)
        return ColdGet(self, lease, keys, deque(pieces), now, None if pieces else Cause.BUSY)

    def note_stored(self, fill: Lease, stored: int) -> None:
        self.writer.note_put(fill, fill.stored_keys(stored))

    def erase(self, tenant: str, request: m.Erase) -> TombstoneRecord | None:
        """Other shards' packs go at their own erasure, so only an operator's has them listed."""
        scope = fmt.label_scope(self.sync.keyring, tenant, request.label)
        self.writer.note_erasure(scope)
        if request.tenant:
            self.sync.list_for_flush()
        name = fmt.erasure_name(self.sync.keyring, scope, request.token)
        return self.tombstones.add(fmt.Tombstone(scope=scope, is_erasure=True), name)

    def invalidate(
        self, tenant: str, contract: EngineBlockContract, keys: bytes
    ) -> TombstoneRecord | None:
        """The tombstone also names keys that the catalog lacks: their pack may be yet to come."""
        return self.tombstones.add(self._invalidation(tenant, contract, keys))

    def flush(
        self, tenant: str | None, namespace: str | None, model: str | None
    ) -> TombstoneRecord | None:
        """A name that is None matches any."""
        self.sync.list_for_flush()
        scope = fmt.scope(self.sync.keyring, tenant, namespace, model)
        return self.tombstones.add(fmt.Tombstone(scope=scope))

    def _invalidation(
        self, tenant: str, contract: EngineBlockContract, keys: bytes
    ) -> fmt.Tombstone:
        keyspace = self._keyspace(tenant, contract)
        self.writer.note_invalidation(keyspace, keys)
        slots = np.unique(slots_of(keys)).astype("<u2").tobytes()
        return fmt.Tombstone(self.sync.fingerprints(keyspace, keys).tobytes(), slots=slots)

    def _find(
        self, is_cold: NDArray[np.bool_], keyspace: Keyspace, keys: bytes, found: NDArray[np.bool_]
    ) -> None:
        if self.catalog.blocks and len(missing := np.flatnonzero(~found)):
            located = self.catalog.locate(self.sync.fingerprints(keyspace, keys)[missing])
            found[missing] = [pack is not None for pack in located]
            is_cold[missing] |= found[missing]

    def _keyspace(self, tenant: str, contract: EngineBlockContract) -> Keyspace:
        return self.store.contents.keyspace(tenant, contract)

    def _is_usable(self, wait_ms: int) -> bool:
        in_time = self.latency_ms <= wait_ms
        return in_time and self.sync.knows_tombstones and not self.calls.failing


@dataclass(slots=True)
class ColdGet:
    """A Get whose pin grows as its pieces arrive, so that none is evicted before the reply.

    Only the trio thread calls it. If a piece fails or is late, the pin keeps the blocks before it.
    """

    tier: ColdRequests
    lease: Lease
    keys: bytes
    pieces: deque[Piece]
    began_at: float
    short: Cause | None
    more: bool = False
    refilled: int = 0

    def advance(self, now: float, *, may_wait: bool) -> bool:
        """Returns whether the pin is final."""
        if not self.lease.active:
            raise Fault(Cause.LEASE_LOST, f"lease {self.lease.number} ended while it waited")
        if self.pieces and self.pieces[0].done:
            self._take_arrivals()
        if self.pieces and may_wait:
            return False
        if self.pieces:
            self.short = Cause.COLD
            self.tier.late_gets += 1
            if now - self.began_at >= _STALL_S:
                self.tier.calls.count_outage(now - self.began_at)
        self.tier.hit_blocks += self.refilled
        self.tier.hit_bytes += self.refilled * self.lease.block_bytes
        return True

    def _take_arrivals(self) -> None:
        while self.pieces and self.pieces[0].done and not self.short:
            self.short = self.pieces.popleft().short
        held = self.lease.held
        self.short = self.tier.store.extend_pin(self.lease, self.keys) or self.short
        self.refilled += self.lease.held - held
        if self.short or self.lease.held * KEY_BYTES == len(self.keys):
            self.pieces.clear()
