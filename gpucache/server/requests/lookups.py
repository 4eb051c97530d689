"""Answers an admitted Lookup, from memory, the cold tier and other members. No I/O. Trio thread."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES, EngineBlockContract, prefix_length
from gpucache.errors import Cause
from gpucache.server.requests.interfaces import ColdBlocks, Elsewhere, Peers
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.pending import PendingReply
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Keyspace
from gpucache.transport.wire import messages as m


class Lookups:
    """Says which keys a Get would find. Only the dispatcher calls it, and it keeps nothing."""

    def __init__(
        self, store: MemoryStore, ownership: Ownership, cold: ColdBlocks | None, peers: Peers | None
    ) -> None:
        self._store = store
        self._ownership = ownership
        self._cold = cold
        self._peers = peers

    def answer(
        self,
        tenant: str,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
        request: m.Lookup,
        limited: Cause | None,
        now: float,
    ) -> m.Found | PendingReply:
        """`keys` are those that were admitted, and `limited` is why not all were."""
        self._ownership.check_epoch(request.epoch)
        if request.touch:
            for contract in contracts:
                self._store.contents.touch(tenant, contract, keys)
            return m.Found(b"", limited)
        if self._peers is not None:
            answer = functools.partial(self._with, tenant, contracts, keys, request, limited)
            if search := self._peers.look_elsewhere(tenant, contracts, keys, request, answer, now):
                return search
        cold = b""
        if self._cold is None:
            found = self._store.contents.contains(tenant, contracts, keys)
        else:
            found, is_cold = self._cold.contains(tenant, contracts, keys, request.wait_ms)
            cold = m.pack_bits(is_cold) if is_cold.any() else b""
        limited = self._leave_out_unserved(found, keys) or limited
        if self._cold is not None and request.refill:
            self._cold.refill_early(tenant, contracts, keys[: prefix_length(found) * KEY_BYTES])
        return m.Found(_bits(found, request), limited, cold)

    def _with(
        self,
        tenant: str,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
        request: m.Lookup,
        limited: Cause | None,
        elsewhere: Elsewhere,
    ) -> m.Found:
        is_remote, rows = np.zeros(len(keys) // KEY_BYTES, np.bool_), iter(elsewhere.found)

        def add(keyspace: Keyspace, keys: bytes, found: NDArray[np.bool_]) -> None:
            row = next(rows)
            is_remote[row & ~found] = True
            found |= row

        found = self._store.contents.contains(tenant, contracts, keys, add)
        cause = self._leave_out_unserved(found, keys) or limited or elsewhere.cause
        is_cold = elsewhere.is_cold & is_remote
        cold, remote = (m.pack_bits(each) if each.any() else b"" for each in (is_cold, is_remote))
        return m.Found(_bits(found, request), cause, cold, remote)

    def _leave_out_unserved(self, found: NDArray[np.bool_], keys: bytes) -> Cause | None:
        if self._ownership.serves_all:
            return None
        found &= self._ownership.serves(keys)
        return self._ownership.served_prefix(keys)[1]


def _bits(found: NDArray[np.bool_], request: m.Lookup) -> bytes:
    present = np.zeros(len(request.keys) // KEY_BYTES, np.bool_)
    present[: len(found)] = found
    return m.pack_bits(present)
