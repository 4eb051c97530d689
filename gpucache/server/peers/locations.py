"""Which members hold the blocks of the slots that this shard keeps. No I/O. Trio thread."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from gpucache.base.index import Index, Names, Rows, RowStack
from gpucache.contract import KEY_BYTES
from gpucache.membership.ownership_table import SlotMask, slots_of
from gpucache.transport.wire.messages import MAX_HOLDERS

BYTES_PER_LOCATION = 88  # its row, its part of the index, and its place in the list of free rows
ROWS_PER_STEP = 1 << 13
_NAME = np.dtype("V8")

HolderIds = NDArray[np.uint32]  # 0 is no holder


class Locations:
    """A table from a block's name to the ids of up to `MAX_HOLDERS` holders, the newest first.

    Only the trio thread calls it, and no call fails. A location is only a hint, so a name is a
    secret hash of tenant, contract and key. A full table takes room from the tenant that has most,
    whose locations that were told longest ago go first.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # The kernel gives these columns memory only as their rows come into use.
        self._names: Names = np.zeros(capacity, _NAME)
        self._holders: HolderIds = np.zeros((capacity, MAX_HOLDERS), np.uint32)
        self._slot = np.zeros(capacity, np.uint16)
        self._tenant = np.zeros(capacity, np.uint32)  # 0 in a free row
        self._told = np.zeros(capacity, np.int64)
        self._index = Index(self._names)
        self._free = RowStack()
        self._fresh = self._hand = self._clock = 0
        self._tenant_ids: dict[str, int] = {}
        self._counts: Counter[int] = Counter()
        self._secret = secrets.token_bytes(16)
        self._factors = np.frombuffer(secrets.token_bytes(2 * KEY_BYTES), np.uint64)
        self._sweep_row: int | None = None

    def __len__(self) -> int:
        return len(self._index)

    def find(self, tenant: str, contract: bytes, keys: bytes) -> HolderIds:
        """A row of holders for each key."""
        rows = self._index.find(self._names_of(tenant, contract, keys))
        holders: HolderIds = self._holders[rows] * (rows >= 0)[:, None]
        return holders

    def add(self, holder: int, tenant: str, contract: bytes, keys: bytes) -> None:
        names, first = np.unique(self._names_of(tenant, contract, keys), return_index=True)
        rows = self._index.find(names)
        self._clock += 1
        known = rows[rows >= 0]
        self._told[known] = self._clock
        known = known[(self._holders[known] != holder).all(axis=1)]
        self._holders[known, 1:] = self._holders[known, :-1]
        self._holders[known, 0] = holder
        if len(new := np.flatnonzero(rows < 0)[: self.capacity]):
            taken, number = self._take_rows(len(new)), self._number_of(tenant)
            self._index.add(names[new], taken)
            self._holders[taken] = (holder, *[0] * (MAX_HOLDERS - 1))
            self._slot[taken] = slots_of(keys)[first[new]]
            self._tenant[taken], self._told[taken] = number, self._clock
            self._counts[number] += len(new)

    def remove(self, holder: int | None, tenant: str, contract: bytes, keys: bytes) -> None:
        """Take one holder out of these blocks' locations, or with None all holders."""
        rows = np.unique(self._index.find(self._names_of(tenant, contract, keys)))
        rows = rows[rows >= 0]
        holders = self._holders[rows]
        self._keep(rows, np.zeros_like(holders, np.bool_) if holder is None else holders != holder)

    def begin_sweep(self) -> None:
        self._sweep_row = 0

    @property
    def is_sweeping(self) -> bool:
        return self._sweep_row is not None

    def sweep(self, kept: SlotMask, holders: Collection[int]) -> None:
        """Take one step of removing all other slots and holders."""
        if (first := self._sweep_row) is None:
            return
        end = first + ROWS_PER_STEP
        rows = first + np.flatnonzero(self._tenant[first:end])
        self._keep(rows, np.isin(self._holders[rows], list(holders)) & kept[self._slot[rows], None])
        self._sweep_row = end if end < self._fresh else None

    def _names_of(self, tenant: str, contract: bytes, keys: bytes) -> Names:
        keyspace = hashlib.blake2b(contract + b"\0" + tenant.encode(), key=self._secret).digest()
        words = np.frombuffer(keys, np.uint32).reshape(-1, len(self._factors))
        hashes = words.astype(np.uint64).dot(self._factors) + np.frombuffer(keyspace, np.uint64, 1)
        names: Names = hashes.view(_NAME)
        return names

    def _number_of(self, tenant: str) -> int:
        return self._tenant_ids.setdefault(tenant, len(self._tenant_ids) + 1)

    def _keep(self, rows: Rows, stays: NDArray[np.bool_]) -> None:
        holders = self._holders[rows] * stays
        holders = np.take_along_axis(holders, (holders == 0).argsort(axis=1, kind="stable"), 1)
        self._holders[rows] = holders
        self._release(rows[holders[:, 0] == 0])

    def _release(self, rows: Rows) -> None:
        if len(rows):
            self._index.remove(rows)
            self._counts.subtract(Counter(self._tenant[rows].tolist()))
            self._tenant[rows] = 0
            self._free.push(rows)

    def _take_rows(self, count: int) -> Rows:
        while (short := count - (self.capacity - len(self))) > 0:
            self._evict(short)
        reused = self._free.pop(count)
        fresh = np.arange(self._fresh, self._fresh + count - len(reused))
        self._fresh += len(fresh)
        return np.concatenate([reused, fresh])

    def _evict(self, most: int) -> None:
        """Free the oldest of the largest tenant's locations in the next rows."""
        ((largest, _),) = self._counts.most_common(1)
        first, end = self._hand, self._hand + ROWS_PER_STEP
        self._hand = end if end < self._fresh else 0
        rows = first + np.flatnonzero(self._tenant[first:end] == largest)
        self._release(rows[self._told[rows].argsort()[: min(most, len(rows) // 2 + 1)]])
