"""The records of leases and their holders, a lease's states, and the limits. Trio thread."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from gpucache.base.attributes import PutTerms
from gpucache.base.index import NO_ROWS, Names, Rows
from gpucache.store.keyspaces import Keyspace, keys_of
from gpucache.store.slots import NAME, SegmentId
from gpucache.store.tiers.segments import FIRST_GPU, Segment, TierId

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
    # For each recent lease, this has its transfer, and the stamp for the next lease's first key.
    chain_ends: dict[int, tuple[int, int]] = field(default_factory=dict)
    connections: int = 0
    attached: bool = False  # It uses the shared path, so it may have segments mapped.
    pid: int | None = None  # known once it is attached, if it is in the server's PID namespace
    imports: dict[SegmentId, Segment] = field(default_factory=dict)  # those that it may have mapped
    cut_off: bool = False
    gpu_tier: TierId | None = FIRST_GPU  # The blocks that it reads are promoted to this tier.


class CopyState(IntEnum):
    """How far the server has moved one block of a lease over a lane, or that it need not."""

    UNTOUCHED = 0
    BEGUN = 1
    MOVED = 2
    READ = 3  # Another member has read it by RDMA.


class LeaseState(Enum):
    ACTIVE = auto()
    EXPIRED = auto()
    RELEASED = auto()  # by a commit, a release, or the end of its holder
    RELEASED_LATE = auto()  # after it had expired


class LeaseEvent(Enum):
    EXPIRY = auto()
    RELEASE = auto()


# An event that is not listed for a state changes nothing.
NEXT_STATE = {
    (LeaseState.ACTIVE, LeaseEvent.EXPIRY): LeaseState.EXPIRED,
    (LeaseState.ACTIVE, LeaseEvent.RELEASE): LeaseState.RELEASED,
    (LeaseState.EXPIRED, LeaseEvent.RELEASE): LeaseState.RELEASED_LATE,
}
# These are the states in which the holder may touch a lease's slots, by whether it is shared. The
# server begins no copy for a lease that is not active, but a shared one's holder needs no server.
TOUCHABLE = {False: {LeaseState.ACTIVE}, True: {LeaseState.ACTIVE, LeaseState.EXPIRED}}


@dataclass(slots=True, eq=False)
class Lease:
    """A holder's hold on slots: a pin, to read blocks, or a fill, to write them.

    Only MemoryStore changes it, on the trio thread. Its slots stay held for as long as it
    `may_be_touched`. From when it is no longer `active`, that is in quarantine.
    """

    holder: Holder
    number: int
    keyspace: Keyspace
    is_fill: bool
    shared: bool  # The holder knows where its slots are, and can touch them at any time.
    transfer: int  # This is the same in all the leases of one get or put, and in no other.
    stamp: int  # This is the stamp of its first key. Each later key's is one less.
    opened_at: float
    expires_at: float
    state: LeaseState = LeaseState.ACTIVE
    # These are the numbers of the leases before and after it in one transfer, or 0.
    follows: int = 0
    followed_by: int = 0
    rows: Rows = field(default_factory=lambda: NO_ROWS)
    progress: NDArray[np.int64] = field(default_factory=lambda: NO_ROWS)
    # A fill has all its keys' names and terms, and the position of each row's key.
    names: Names = field(default_factory=lambda: np.empty(0, NAME))
    terms: PutTerms | None = None
    positions: Rows = field(default_factory=lambda: NO_ROWS)
    # It must not publish the names that were invalidated after it began, or the labels erased.
    voided: set[bytes] = field(default_factory=set)
    erased: set[int] = field(default_factory=set)
    unkept: int = 0  # a fill's blocks that are stored, but did not fit the tenant's kept share
    missed: int = 0  # a pin's keys that were not stored, counted when it ends
    copies: int = 0  # the server's own copies that are under way
    is_peers: bool = False  # It is a pin from which another member copies.
    only_plain: bool = False  # That member would lose a block's attributes.
    is_packed: bool = False  # the form of a fill's blocks
    skipped: Rows = field(default_factory=lambda: NO_ROWS)  # positions that need the other form
    is_unpacked: bool = False  # The server unpacks a pin's blocks for its holder.
    was_rechecked: bool = False

    @property
    def block_bytes(self) -> int:
        """The size of a raw block, by which credits and rates count a block of either form."""
        return self.keyspace.contract.block_bytes

    @property
    def filled_bytes(self) -> int:
        """The size of each of a fill's blocks."""
        return self.keyspace.stored_bytes(self.is_packed)

    @property
    def held(self) -> int:
        """How many blocks it has slots for."""
        return len(self.rows)

    @property
    def keys(self) -> bytes:
        """The keys that a fill covers, with those that were stored already."""
        return keys_of(self.names)

    def stored_keys(self, count: int) -> bytes:
        """The first `count` of a fill's keys, without those that it skipped."""
        return keys_of(np.delete(self.names[:count], self.skipped[self.skipped < count]))

    @property
    def active(self) -> bool:
        return self.state is LeaseState.ACTIVE

    @property
    def expired(self) -> bool:
        return self.state in (LeaseState.EXPIRED, LeaseState.RELEASED_LATE)

    @property
    def may_be_touched(self) -> bool:
        return self.copies > 0 or self.state in TOUCHABLE[self.shared]

    def undergo(self, event: LeaseEvent) -> bool:
        """Returns whether the state has changed."""
        before, self.state = self.state, NEXT_STATE.get((self.state, event), self.state)
        return self.state is not before
