"""Works out which of the blocks that were put or used the store lacks. Trio thread.

A request only leaves a note here. The writer's task sorts the notes into the backlog.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import trio

from gpucache.base.attributes import Attributes
from gpucache.cold.backlog import Backlog, Chain, Group
from gpucache.cold.catalog import Catalog, Pack
from gpucache.cold.format import MAX_HEADS
from gpucache.contract import KEY_BYTES
from gpucache.server.cold_tier.sync import CatalogSync
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import BlockEvent, Change, Keyspace

MAX_NOTED_BYTES = 4 << 20
_USE_MEMORY_S = 5.0  # a chain that is read again within this long is not looked at again
_MAX_USES = _MAX_CHAINS = 4096


class Copy(NamedTuple):
    """The pack in which a block is on its way to the store."""

    name: str
    expires_ms: int


class Turnover:
    """How many times over each tenant's memory has been filled. Only the trio thread calls it."""

    def __init__(self, store: MemoryStore) -> None:
        self._room = store.room
        self._stored_bytes: Counter[str] = Counter()
        self._total_bytes = 0
        store.events.listen(self._note)

    def of(self, tenant: str) -> float:
        room_bytes, own_bytes = self._room.host_bytes, self._room.host_bytes_of(tenant)
        own = self._stored_bytes[tenant] / own_bytes if own_bytes < room_bytes else 0
        return self._total_bytes / room_bytes + own

    def _note(self, event: BlockEvent) -> None:
        if event.change is Change.STORED:
            size_bytes = blocks_bytes(event.keyspace, event.keys)
            self._stored_bytes[event.keyspace.tenant] += size_bytes
            self._total_bytes += size_bytes


class Intake:
    """The notes that wait to be sorted, and the blocks that are under way.

    Only the trio thread calls it. A note that does not fit is counted in `lost_blocks`.
    """

    def __init__(
        self,
        store: MemoryStore,
        catalog: Catalog,
        sync: CatalogSync,
        backlog: Backlog,
        retention_s: float,
    ) -> None:
        self.blocks = self.size_bytes = self.lost_blocks = 0
        self.under_way: dict[bytes, Copy] = {}  # by the blocks' names
        self._contents = store.contents
        self._catalog = catalog
        self._sync = sync
        self._backlog = backlog
        self._use_memory_s = min(_USE_MEMORY_S, retention_s / 8)
        self._noted: deque[tuple[Keyspace, bytes, Chain]] = deque()
        self._chains: dict[int, Chain] = {}  # by transfer, the oldest first
        self._uses: set[tuple[int, bytes]] = set()
        self._uses_end_at = 0.0

    def chain_of(self, transfer: int) -> Chain:
        if len(self._chains) > _MAX_CHAINS:
            del self._chains[next(iter(self._chains))]
        return self._chains.setdefault(transfer, {})

    def note(self, keyspace: Keyspace, keys: bytes, chain: Chain) -> None:
        if self.blocks * KEY_BYTES + len(keys) > MAX_NOTED_BYTES:
            self.lost_blocks += len(keys) // KEY_BYTES
        elif keys:
            self._noted.append((keyspace, keys, chain))
            self.blocks += len(keys) // KEY_BYTES
            self.size_bytes += blocks_bytes(keyspace, keys)

    def is_new_use(self, keyspace: Keyspace, keys: bytes, now: float) -> bool:
        if now >= self._uses_end_at or len(self._uses) >= _MAX_USES:
            self._uses, self._uses_end_at = set(), now + self._use_memory_s
        before = len(self._uses)
        self._uses.add((keyspace.id, keys[-KEY_BYTES:]))
        return len(self._uses) > before

    async def sort(self) -> None:
        """Renews the packs that have the noted blocks, and queues the other blocks."""
        while self._noted:
            keyspace, keys, chain = self._noted.popleft()
            self.blocks -= len(keys) // KEY_BYTES
            self.size_bytes -= blocks_bytes(keyspace, keys)
            here, attributes, is_packed, _ = self._contents.describe(keyspace, keys)
            copies, wanted = list(self.copies(keyspace, keys, attributes)), defaultdict(list)
            used_at, now_ms = self._sync.now(), self._contents.now_ms()
            for copy in dict.fromkeys(filter(None, copies)):
                if isinstance(copy, Pack):
                    copy.used_at = used_at
                if len(chain) < MAX_HEADS:
                    chain[copy.name] = None
            lacking = np.flatnonzero([copy is None for copy in copies])
            self.lost_blocks += int(np.count_nonzero(~here[lacking]))
            lacking = lacking[here[lacking]]
            kinds = zip(attributes[lacking].tolist(), is_packed[lacking].tolist(), strict=True)
            for at, kind in zip(lacking.tolist(), kinds, strict=True):
                wanted[kind].append(keys[at * KEY_BYTES : (at + 1) * KEY_BYTES])
            for ((label, expires_ms), form), own in wanted.items():
                group = Group.of(keyspace, label, expires_ms, now_ms, form)
                self.lost_blocks += self._backlog.add(group, own, chain, trio.current_time())
            await trio.lowlevel.checkpoint()

    def copies(
        self, keyspace: Keyspace, keys: bytes, attributes: Attributes
    ) -> Iterator[Pack | Copy | None]:
        """Each block's pack, or None. A block that a put has given twice the life needs another."""
        located = self._catalog.locate(self._sync.fingerprints(keyspace, keys))
        names, now_ms = keyspace.names(keys).tolist(), self._contents.now_ms()
        expiries = attributes["expires_ms"].tolist()
        for name, pack, expires_ms in zip(names, located, expiries, strict=True):
            copy = self.under_way.get(name) or pack
            if copy and copy.expires_ms:
                life_ms = expires_ms - now_ms if expires_ms else math.inf
                yield copy if 2 * (copy.expires_ms - now_ms) >= life_ms else None
            else:
                yield copy


def blocks_bytes(keyspace: Keyspace, keys: bytes) -> int:
    return len(keys) // KEY_BYTES * keyspace.contract.block_bytes
