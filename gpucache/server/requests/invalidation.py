"""Performs an admitted Invalidate, Erase or Recheck, everywhere. No I/O. Trio thread."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpucache.cold.catalog import TombstoneRecord
from gpucache.contract import KEY_BYTES, EngineBlockContract, prefix_length
from gpucache.errors import Cause
from gpucache.server.requests.interfaces import ColdBlocks, Peers, ServerControls
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.pending import PendingReply, when_durable
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Holder
from gpucache.transport.wire import messages as m

_DAMAGE_BAR_MS = 2000  # For this long, no member fetches a block that was found damaged.


class Invalidations:
    """Removes blocks, and confirms that. Only the dispatcher calls it, and it keeps nothing.

    The blocks leave this server's memory at once. Only their owner confirms, once the tombstone is
    durable and the other members have answered, or are down or silent.
    """

    def __init__(
        self,
        store: MemoryStore,
        ownership: Ownership,
        cold: ColdBlocks | None,
        peers: Peers | None,
        controls: ServerControls,
    ) -> None:
        self._controls = controls
        self._store = store
        self._ownership = ownership
        self._cold = cold
        self._peers = peers

    def perform(
        self,
        tenant: str,
        contract: EngineBlockContract,
        keys: bytes,
        request: m.Invalidate,
        limited: Cause | None,
        remember: Callable[[m.Counted], m.Counted],
        now: float,
    ) -> m.Reply | PendingReply:
        """`remember` keeps a reply for a repeat of the request, and returns it."""
        owned = prefix_length(self._ownership.owns(keys))
        confirmed = m.Counted(owned, Cause.NOT_OWNER if owned * KEY_BYTES < len(keys) else limited)
        keys = keys[: prefix_length(self._ownership.holds(keys)) * KEY_BYTES]
        tombstone, forwarded = self._remove(tenant, contract, keys, request.wait_ms, now)
        if not keys or not (self._cold or self._peers):
            return remember(confirmed)
        # This is for a repeat that comes early.
        remember(m.Counted(0, Cause.COLD if self._cold else Cause.TIMEOUT))

        def attempt(now: float, may_wait: bool) -> m.Counted | None:
            if (outcome := forwarded(now) if forwarded else confirmed) is None:
                return None
            cause = outcome.cause if forwarded else None
            if self._cold and not cause and (tombstone is None or tombstone.written_at is None):
                if tombstone and may_wait:
                    return None
                cause = Cause.COLD
            return remember(m.Counted(0, cause) if cause else confirmed)

        return PendingReply(now + request.wait_ms / 1000, attempt).advance(now, may_wait=True)

    def erase(self, tenant: str, request: m.Erase, now: float) -> m.Reply | PendingReply:
        """No server passes an erasure on, since its client must hear from each one."""
        count = self._store.erase(tenant, request.label)
        if self._peers is not None:
            self._peers.erase(tenant, request.label, now + request.bar_ms / 1000)
        if self._cold is None:
            return m.Counted(count)
        tombstone, unconfirmed = self._cold.erase(tenant, request), m.Counted(count, Cause.COLD)
        return when_durable(tombstone, request.wait_ms, now, lambda: m.Counted(count), unconfirmed)

    def recheck(self, holder: Holder, request: m.Recheck, now: float) -> m.Reply | PendingReply:
        """Invalidates the blocks that this server finds damaged too, so it trusts no reader.

        Their copies go as well, since the cold tier or a member may have the same damage.
        """
        blocks = m.unpack_numbers(request.blocks)
        suspects = self._store.forms.begin_recheck(holder, request.lease, blocks)
        keyspace, reply = suspects.pin.keyspace, None

        def conclude(is_damaged: NDArray[np.bool_], now: float) -> None:
            nonlocal reply
            keys = self._store.forms.note_damage(suspects, is_damaged)
            self._remove(keyspace.tenant, keyspace.contract, keys, _DAMAGE_BAR_MS, now)
            self._store.end_copy(suspects.pin, 0, 0)
            reply = m.Counted(len(keys) // KEY_BYTES)

        def attempt(now: float, may_wait: bool) -> m.Counted | None:
            return reply or (None if may_wait else m.Counted(0, Cause.TIMEOUT))

        self._controls.find_damage(suspects, conclude)
        return PendingReply(now + request.wait_ms / 1000, attempt)

    def _remove(
        self, tenant: str, contract: EngineBlockContract, keys: bytes, wait_ms: int, now: float
    ) -> tuple[TombstoneRecord | None, Callable[[float], m.Counted | None] | None]:
        """Returns the tombstone, and the outcome of telling the other members."""
        self._store.invalidate(tenant, contract, keys)
        tombstone = self._cold.invalidate(tenant, contract, keys) if keys and self._cold else None
        if not keys or self._peers is None:
            return tombstone, None
        name = tombstone.name if tombstone else ""
        return tombstone, self._peers.invalidate(tenant, contract, keys, name, wait_ms, now)
