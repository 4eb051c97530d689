"""Performs an admitted Invalidate or Erase, in every tier and member. No I/O. Trio thread."""

from collections.abc import Callable

from gpucache.contract import KEY_BYTES, EngineBlockContract, prefix_length
from gpucache.errors import Cause
from gpucache.server.requests.interfaces import ColdBlocks, Peers
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.pending import PendingReply, when_durable
from gpucache.store.memory_store import MemoryStore
from gpucache.transport.wire import messages as m


class Invalidations:
    """Removes blocks, and confirms that. Only the dispatcher calls it, and it keeps nothing.

    The blocks leave this server's memory at once. Only their owner confirms, once the tombstone is
    durable and the other members have answered, or are down or silent.
    """

    def __init__(
        self, store: MemoryStore, ownership: Ownership, cold: ColdBlocks | None, peers: Peers | None
    ) -> None:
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
        self._store.invalidate(tenant, contract, keys)
        if not keys or not (self._cold or self._peers):
            return remember(confirmed)
        tombstone = self._cold.invalidate(tenant, contract, keys) if self._cold else None
        forwarded = None
        if self._peers is not None:
            name = tombstone.name if tombstone else ""
            forwarded = self._peers.invalidate(tenant, contract, keys, name, request.wait_ms, now)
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
