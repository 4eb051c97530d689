"""Grants the lease for an admitted Get or ReservePut. No I/O. Trio thread.

The tenant's rate was charged for every key, so the bytes that will not move are refunded here.
"""

import functools
from collections.abc import Callable

import msgspec
import numpy as np

from gpucache.base import packing
from gpucache.base.attributes import MAX_TTL_S, PUT_TERMS, PutTerms
from gpucache.contract import KEY_BYTES, EngineBlockContract
from gpucache.errors import Cause, Fault
from gpucache.security.hot_security import HotSecurity
from gpucache.server.requests.interfaces import ColdBlocks, MemoryKeys, Peers, WaitingGet
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.pending import PendingReply
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Holder, Lease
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
        rdma: MemoryKeys | None,
    ) -> None:
        self._store = store
        self._security = security
        self._ownership = ownership
        self._cold = cold
        self._peers = peers
        self._rdma = rdma

    def grant_pin(
        self,
        holder: Holder,
        request: m.Get,
        contract: EngineBlockContract,
        keys: bytes,
        limited: Cause | None,
        now: float,
    ) -> m.Reply | PendingReply:
        """`keys` are those that were admitted, and `limited` is why not all were."""
        lease = self._open(holder, request, contract, keys, now)
        keys, limited = self._served(lease, keys, limited)
        if isinstance(request, m.Fetch):
            short = self._store.pin_for_peer(lease, keys, only_plain=not request.is_copy)
        else:
            short = self._store.pin(lease, keys, counts_misses=not request.provisional)
        if (get := self._continued(lease, keys, request, short, now)) is None:
            return self._pinned(lease, keys, request, limited, short)

        def arrived(now: float, may_wait: bool) -> m.Granted | None:
            if not get.advance(now, may_wait=may_wait):
                return None
            reply = self._pinned(lease, keys, request, limited, get.short)
            return msgspec.structs.replace(reply, more=True) if get.more else reply

        until, undo = now + request.wait_ms / 1000, functools.partial(self._take_back, lease, keys)
        return PendingReply(until, arrived, undo).advance(now, may_wait=now < until)

    def grant_fill(
        self,
        holder: Holder,
        request: m.ReservePut,
        contract: EngineBlockContract,
        admit_keys: Callable[[float], tuple[bytes, Cause | None]],
        now: float,
    ) -> m.Reply | PendingReply:
        """A fill first waits for others that are writing its keys, for half of its time at most.

        Which keys it then covers depends on which are stored, so they are admitted again.
        """
        terms = _terms_of(request)
        keys, limited = admit_keys(now)
        lease = self._open(holder, request, contract, keys, now)
        keys, limited = self._served(lease, keys, limited)
        patient_until, has_waited = now + request.wait_ms / 2000, False

        def attempt(now: float, may_wait: bool) -> m.Granted | None:
            nonlocal keys, limited, patient_until, has_waited
            while True:
                if now < patient_until and self._store.is_being_written(lease, keys, now):
                    has_waited = True
                    return None
                if not has_waited:
                    break
                self._refund(lease, len(keys) // KEY_BYTES)
                keys, has_waited = b"", False
                keys, limited = self._served(lease, *admit_keys(now))
            patient_until = now
            reserved = self._store.reserve(
                lease, keys, now, may_wait=may_wait, terms=terms, is_copy=request.is_copy
            )
            return reserved and self._reserved(lease, keys, reserved[0], reserved[1] or limited)

        until = now + request.wait_ms / 1000
        pending = PendingReply(until, attempt, lambda: self._take_back(lease, keys))
        return pending.advance(now, may_wait=True)

    def _open(
        self,
        holder: Holder,
        request: m.Get | m.ReservePut,
        contract: EngineBlockContract,
        keys: bytes,
        now: float,
    ) -> Lease:
        try:
            self._ownership.check_epoch(request.epoch)
            is_packed = isinstance(request, m.ReservePut) and _is_packed(request, contract)
            return self._store.open(
                holder,
                request.lease,
                contract,
                now,
                is_fill=isinstance(request, m.ReservePut),
                shared=request.shared,
                follows=request.follows,
                for_tenant=request.tenant if isinstance(request, m.Fetch) else "",
                is_packed=is_packed,
            )
        except Fault:
            self._security.refund(holder.tenant, len(keys) // KEY_BYTES * contract.block_bytes)
            raise

    def _served(
        self, lease: Lease, keys: bytes, limited: Cause | None
    ) -> tuple[bytes, Cause | None]:
        served, not_served = self._ownership.served_prefix(keys)
        if not_served is not None:
            self._refund(lease, (len(keys) - len(served)) // KEY_BYTES)
        return served, not_served or limited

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
        wanted = keys[: lease.held * KEY_BYTES] if request.provisional or get else keys
        return self._cold.continue_get(lease, wanted, short, request.wait_ms, now) or get

    def _refund(self, lease: Lease, blocks: int) -> None:
        self._security.refund(lease.holder.tenant, blocks * lease.block_bytes)

    def _take_back(self, lease: Lease, keys: bytes) -> None:
        """The client never learnt where this lease's blocks are, so they need no quarantine."""
        self._refund(lease, len(keys) // KEY_BYTES)
        self._store.release(lease.holder, lease.number)

    def _reserved(self, fill: Lease, keys: bytes, count: int, cause: Cause | None) -> m.Granted:
        # No commit follows if all is stored, and the cold tier must learn of the longer lives.
        if self._cold is not None and fill.terms is not None and not fill.held:
            self._cold.note_stored(fill, count)
        return self._granted(fill, keys, count, cause)

    def _pinned(
        self, lease: Lease, keys: bytes, request: m.Get, limited: Cause | None, short: Cause | None
    ) -> m.Granted:
        all_hit = lease.held * KEY_BYTES == len(keys)
        forms = self._store.forms
        if request.packing < packing.VERSION:
            forms.serve_raw(lease)
        reply = self._granted(lease, keys, lease.held, limited if all_hit else short)
        if not lease.is_unpacked:
            is_packed, checksums = forms.is_packed(lease), forms.checksums(lease)
            reply = msgspec.structs.replace(
                reply,
                checksums=checksums.tobytes() if checksums.any() else b"",
                packed=m.pack_bits(is_packed) if is_packed.any() else b"",
            )
        if request.is_copy and (attributes := self._store.attributes(lease)) is not None:
            return msgspec.structs.replace(reply, attributes=attributes.tobytes())
        return reply

    def _granted(self, lease: Lease, keys: bytes, count: int, cause: Cause | None) -> m.Granted:
        self._refund(lease, len(keys) // KEY_BYTES - lease.held)
        if not lease.held:
            self._store.release(lease.holder, lease.number)
        is_direct = lease.is_peers and not lease.is_unpacked
        agent = self._rdma.agent if self._rdma and is_direct else ""
        placed = self._store.placement(lease, 0, None if lease.shared or agent else 0)
        arrays = (lease.positions, placed.segments, placed.offsets)
        positions, segments, offsets = map(m.pack_numbers, arrays)
        return m.Granted(
            count, positions, segments, offsets, cause, unkept=lease.unkept, agent=agent
        )


def _is_packed(request: m.ReservePut, contract: EngineBlockContract) -> bool:
    if request.packing and not (
        request.packing == packing.VERSION and packing.shrinks(contract.block_bytes)
    ):
        why = f"blocks of {contract.block_bytes} bytes have no packed form {request.packing}"
        raise Fault(Cause.INVALID, why)
    return bool(request.packing)


def _terms_of(request: m.ReservePut) -> PutTerms | None:
    terms = m.unpack_records(request.terms, PUT_TERMS, len(request.keys) // KEY_BYTES)
    if terms is not None and (terms["ttl_ms"].astype(np.uint64) > MAX_TTL_S * 1000).any():
        raise Fault(Cause.INVALID, f"a time to live must be from 0 to {MAX_TTL_S} s")
    return terms
