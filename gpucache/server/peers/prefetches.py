"""Fetches what lookups have found, while the link has nothing better to do. No I/O. Trio thread.

A lookup is only a hint: an engine whose link is full computes the prompt instead. If every hint
were fetched at once, the hits that it declines would slow those that it takes, until it took none.
"""

import contextlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from gpucache.contract import KEY_BYTES, EngineBlockContract
from gpucache.errors import Fault
from gpucache.security.hot_security import HotSecurity
from gpucache.server.peers.fetches import Fetches
from gpucache.server.peers.links import FETCHES_AT_ONCE
from gpucache.store.memory_store import MemoryStore

MAX_REGISTERED = 4096
MAX_WAITING, MAX_WAITING_KEYS, WAIT_S = 1024, 1 << 17, 5.0
INDEX_BYTES = MAX_WAITING_KEYS * KEY_BYTES + MAX_WAITING * 256
BUSY_BYTES = 512 << 20  # With this much on its way, every lane has work.
_ROOM_SHARE = 4  # Lookups may order at most a quarter of the host tier at once.


@dataclass(frozen=True, slots=True)
class _Hint:
    tenant: str
    contract: EngineBlockContract
    keys: bytes
    sharers: int  # the contracts of its lookup, which get equal parts of the room
    until: float


class Prefetches:
    """The contracts that engines on this node use, and the lookups that wait for the link.

    Only the trio thread calls it, and no call fails. A lookup that is dropped costs its Get some
    time, since that Get then orders the fetch.
    """

    def __init__(self, store: MemoryStore, fetches: Fetches, security: HotSecurity) -> None:
        self._store = store
        self._fetches = fetches
        self._security = security
        self._registered: dict[tuple[str, EngineBlockContract], None] = {}  # least recent first
        self._waiting: deque[_Hint] = deque()
        self._waiting_keys = 0

    def register(self, tenant: str, contract: EngineBlockContract) -> None:
        self._registered.pop((tenant, contract), None)
        self._registered[tenant, contract] = None
        if len(self._registered) > MAX_REGISTERED:
            del self._registered[next(iter(self._registered))]

    def request(
        self, tenant: str, contracts: Sequence[EngineBlockContract], keys: bytes, now: float
    ) -> None:
        wanted = [each for each in contracts if keys and (tenant, each) in self._registered]
        for contract in wanted:
            self._waiting.append(_Hint(tenant, contract, keys, len(wanted), now + WAIT_S))
            self._waiting_keys += len(keys) // KEY_BYTES
            self.step(now)
        while len(self._waiting) > MAX_WAITING or self._waiting_keys > MAX_WAITING_KEYS:
            self._take_oldest()

    def step(self, now: float) -> None:
        """Call this whenever a fetch has ended. Half of the threads stay free for Gets."""
        fetches = self._fetches
        while (
            self._waiting
            and fetches.pending_bytes < BUSY_BYTES
            and len(fetches) < FETCHES_AT_ONCE // 2
        ):
            if (hint := self._take_oldest()).until > now and not self._store.draining:
                with contextlib.suppress(Fault):
                    self._start(hint, now)

    def _take_oldest(self) -> _Hint:
        hint = self._waiting.popleft()
        self._waiting_keys -= len(hint.keys) // KEY_BYTES
        return hint

    def _start(self, hint: _Hint, now: float) -> None:
        store, fetches, size = self._store, self._fetches, hint.contract.block_bytes
        share_bytes = store.room.host_bytes // _ROOM_SHARE
        room_bytes = min(share_bytes // hint.sharers, share_bytes - fetches.pending_bytes)
        keyspace = store.contents.keyspace(hint.tenant, hint.contract)
        if room_bytes > 0 and store.contents.is_current(keyspace):
            stamp = store.contents.use(keyspace, hint.keys)
            blocks = min(len(fetches.missing(keyspace, hint.keys, now)), room_bytes // size)
            blocks = self._security.admit_early_fetch(hint.tenant, blocks, size, now)
            fetches.order(keyspace, hint.keys, stamp, blocks * size, now)
