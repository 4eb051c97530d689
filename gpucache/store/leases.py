"""The records of leases and their holders, and the limits on them. Trio thread."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from gpucache.store.keyspaces import Keyspace
from gpucache.store.segments import FIRST_GPU, TierId
from gpucache.store.slots import NAME, NO_ROWS, Names, Rows

# Bytes that cross a lane buy their lease the time that they would take at this rate, so a client
# that trickles still loses it.
SLOWEST_BYTES_PER_S = 64 << 10
LONGEST_LEASE_S = 3600.0  # No client's timeout is longer.


@dataclass(slots=True)
class Credit:
    """What some leases hold between them, or a limit on that."""

    leases: int = 0
    blocks: int = 0
    size_bytes: int = 0

    def blocks_left(self, limit: "Credit", block_bytes: int) -> int:
        return min(limit.blocks - self.blocks, (limit.size_bytes - self.size_bytes) // block_bytes)


@dataclass(frozen=True, slots=True)
class LeaseLimits:
    """How long an idle lease lasts, its largest size, and what a holder and a tenant may hold."""

    ttl_s: float
    lease_bytes: int
    holder: Credit
    tenant: Credit


@dataclass(slots=True, eq=False)
class Holder:
    """One client of one identity, with its leases. It is used on the trio thread.

    It outlives a connection, so that the client can send a release again after it reconnects. Lease
    numbers only rise, and one that is not above `newest_number` is refused, so a request that
    arrives after its own release holds nothing.
    """

    name: str
    tenant: str
    leases: "dict[int, Lease]" = field(default_factory=dict)
    credit: Credit = field(default_factory=Credit)
    newest_number: int = 0
    # For each recent lease, this has the stamp for the first key of a lease that follows it.
    chain_ends: dict[int, int] = field(default_factory=dict)
    connections: int = 0
    attached: bool = False  # It uses the shared path, so it may have segments mapped.
    cut_off: bool = False
    gpu_tier: TierId | None = FIRST_GPU  # The blocks that it reads are promoted to this tier.


class CopyState(IntEnum):
    """How far the server has moved one block of a lease over a lane."""

    UNTOUCHED = 0
    BEGUN = 1
    MOVED = 2


@dataclass(slots=True, eq=False)
class Lease:
    """A holder's hold on slots: a pin, to read blocks, or a fill, to write them.

    MemoryStore changes it, on the trio thread. It is `active` until it expires or is released.
    After that its slots stay held, in quarantine, while the server has `copies` under way, and if
    it is `shared`, until it is released.
    """

    holder: Holder
    number: int
    keyspace: Keyspace
    is_fill: bool
    shared: bool  # The holder knows where its slots are, and can touch them at any time.
    stamp: int  # This is the stamp of its first key. Each later key's is one less.
    opened_at: float
    expires_at: float
    # These are the numbers of the leases before and after it in one transfer, or 0.
    follows: int = 0
    followed_by: int = 0
    rows: Rows = field(default_factory=lambda: NO_ROWS)
    progress: NDArray[np.int64] = field(default_factory=lambda: NO_ROWS)
    # A fill has all its keys' names, the position of each row's key, and the names that it must
    # not publish because they were invalidated after it began.
    names: Names = field(default_factory=lambda: np.empty(0, NAME))
    positions: Rows = field(default_factory=lambda: NO_ROWS)
    voided: set[bytes] = field(default_factory=set)
    missed: int = 0  # a pin's keys that were not stored, counted when it ends
    copies: int = 0  # the server's own copies that are under way
    is_peers: bool = False  # It is a pin from which another member copies.
    expired: bool = False
    released: bool = False

    @property
    def block_bytes(self) -> int:
        return self.keyspace.contract.block_bytes

    @property
    def active(self) -> bool:
        return not self.expired and not self.released
