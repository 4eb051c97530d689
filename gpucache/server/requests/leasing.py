"""Grants the lease for an admitted Get or ReservePut. No I/O. Trio thread.

The tenant's rate was charged for every key, so the bytes that will not move are refunded here.
"""

import functools

import msgspec

from gpucache.contract import KEY_BYTES, EngineBlockContract
from gpucache.errors import Cause, Fault
from gpucache.security.hot_security import HotSecurity
from gpucache.server.requests.interfaces import ColdBlocks, Peers, WaitingGet
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.pending import PendingReply
from gpucache.store.leases import Holder, Lease
from gpucache.store.memory_store import MemoryStore
from gpucache.transport.wire import messages as m


class Leasing:
    """Opens pins and fills in the store. Only the dispatcher calls it, on the trio thread.

    After a Fault, or when a pending reply is given up, the lease is released and its charge is
    refunded.
    """

    def __init__(
        self,
        store: MemoryStore,
        security: HotSecurity,
        ownership: Ownership,
        cold: ColdBlocks | None,
        peers: Peers | None,
    ) -> None:
        self._store = store
        self._security = security
        self._ownership = ownership
        self._cold = cold
        self._peers = peers

    def grant(
        self,
        holder: Holder,
        request: m.Get | m.ReservePut,
        contract: EngineBlockContract,
        keys: bytes,
        limited: Cause | None,
        now: float,
    ) -> m.Reply | PendingReply:
        """`keys` are those that were admitted, and `limited` is why not all were."""
        is_fill = isinstance(request, m.ReservePut)
        for_tenant = request.tenant if isinstance(request, m.Fetch) else ""
        try:
            self._ownership.check_epoch(request.epoch)
            lease = self._store.open(
                holder,
                request.lease,
                contract,
                now,
                is_fill=is_fill,
                shared=request.shared,
                follows=request.follows,
                for_tenant=for_tenant,
            )
        except Fault:
            self._security.refund(holder.tenant, len(keys) // KEY_BYTES * contract.block_bytes)
            raise
        served, not_served = self._ownership.served_prefix(keys)
        if not_served is not None:
            refused = (len(keys) - len(served)) // KEY_BYTES
            self._security.refund(holder.tenant, refused * contract.block_bytes)
            keys, limited = served, not_served
        until = now + request.wait_ms / 1000
        undo = functools.partial(self._take_back, lease, keys)
        if isinstance(request, m.ReservePut):
            reserve = functools.partial(self._reserve, lease, keys, limited)
            return PendingReply(until, reserve, undo).advance(now, may_wait=True)
        if for_tenant:
            short = self._store.pin_for_peer(lease, keys)
        else:
            short = self._store.pin(lease, keys, counts_misses=not request.provisional)
        if (get := self._continued(lease, keys, request, short, now)) is None:
            return self._pinned(lease, keys, limited, short)

        def arrived(now: float, may_wait: bool) -> m.Granted | None:
            if not get.advance(now, may_wait=may_wait):
                return None
            reply = self._pinned(lease, keys, limited, get.short)
            return msgspec.structs.replace(reply, more=True) if get.more else reply

        return PendingReply(until, arrived, undo).advance(now, may_wait=now < until)

    def _continued(
        self, lease: Lease, keys: bytes, request: m.Get, short: Cause | None, now: float
    ) -> WaitingGet | None:
        """A search of the fleet also finds what is in the cold tier, so it comes first."""
        get = None
        if self._peers and not request.held and short is None:
            get = self._peers.continue_get(lease, keys, request, now)
        if self._cold is None:
            return get
        # The cold tier learns which blocks were used, even if it is to bring no more.
        wanted = keys[: len(lease.rows) * KEY_BYTES] if request.provisional or get else keys
        return self._cold.continue_get(lease, wanted, short, request.wait_ms, now) or get

    def _take_back(self, lease: Lease, keys: bytes) -> None:
        """The client never learnt where this lease's blocks are, so they need no quarantine."""
        self._security.refund(lease.holder.tenant, len(keys) // KEY_BYTES * lease.block_bytes)
        self._store.release(lease.holder, lease.number)

    def _reserve(
        self, lease: Lease, keys: bytes, limited: Cause | None, now: float, may_wait: bool
    ) -> m.Granted | None:
        if (reserved := self._store.reserve(lease, keys, now, may_wait=may_wait)) is None:
            return None
        covered, short = reserved
        return self._granted(lease, keys, covered, short or limited)

    def _pinned(
        self, lease: Lease, keys: bytes, limited: Cause | None, short: Cause | None
    ) -> m.Granted:
        all_hit = len(lease.rows) * KEY_BYTES == len(keys)
        return self._granted(lease, keys, len(lease.rows), limited if all_hit else short)

    def _granted(self, lease: Lease, keys: bytes, count: int, cause: Cause | None) -> m.Granted:
        rows, slots = lease.rows, self._store.blocks.slots
        self._security.refund(
            lease.holder.tenant, (len(keys) // KEY_BYTES - len(rows)) * lease.block_bytes
        )
        if not len(rows):
            self._store.release(lease.holder, lease.number)
        placed = rows if lease.shared else rows[:0]
        arrays = (lease.positions, slots.segment[placed], slots.offset[placed])
        positions, segments, offsets = map(m.pack_numbers, arrays)
        return m.Granted(count, positions, segments, offsets, cause)
