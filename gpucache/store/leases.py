"""The records of who holds what, and the bounds on it. Trio thread."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from gpucache.store.keyspaces import Keyspace
from gpucache.store.segments import FIRST_GPU, TierId
from gpucache.store.slots import NAME, NO_ROWS, Names, Rows


@dataclass(slots=True)
class Credit:
    """What some leases hold between them; also a bound on that."""

    leases: int = 0
    blocks: int = 0
    size_bytes: int = 0

    def blocks_left(self, limit: "Credit", block_bytes: int) -> int:
        return min(limit.blocks - self.blocks, (limit.size_bytes - self.size_bytes) // block_bytes)


@dataclass(frozen=True, slots=True)
class LeaseLimits:
    ttl_s: float
    lease_bytes: int
    holder: Credit
    tenant: Credit


@dataclass(slots=True, eq=False)
class Holder:
    """One client of one identity. It outlives a connection, so that a release can be sent again."""

    name: str
    tenant: str
    leases: "dict[int, Lease]" = field(default_factory=dict)
    credit: Credit = field(default_factory=Credit)
    newest_number: int = 0
    # For recent leases, the stamp below their last block's: where their chain goes on.
    chain_ends: dict[int, int] = field(default_factory=dict)
    connections: int = 0
    attached: bool = False
    cut_off: bool = False
    gpu_tier: TierId | None = FIRST_GPU  # where what it reads should rise to


class CopyState(IntEnum):
    """How far the server has moved one block of a lease over a lane."""

    UNTOUCHED = 0
    BEGUN = 1
    MOVED = 2


@dataclass(slots=True, eq=False)
class Lease:
    holder: Holder
    number: int
    keyspace: Keyspace
    is_fill: bool
    shared: bool  # the holder knows its places, so it may be touching them unseen
    stamp: int  # of its first key; each later key's is one less
    expires_at: float
    rows: Rows = field(default_factory=lambda: NO_ROWS)
    progress: NDArray[np.int64] = field(default_factory=lambda: NO_ROWS)
    # A fill's keys, which of them its rows are for, and which were invalidated meanwhile.
    names: Names = field(default_factory=lambda: np.empty(0, NAME))
    positions: Rows = field(default_factory=lambda: NO_ROWS)
    voided: set[bytes] = field(default_factory=set)
    missed: int = 0  # a pin's keys that were not stored, counted when it ends
    copies: int = 0  # the server's own, under way
    expired: bool = False
    released: bool = False

    @property
    def block_bytes(self) -> int:
        return self.keyspace.contract.block_bytes

    @property
    def active(self) -> bool:
        return not self.expired and not self.released
