"""Each tenant's quota and counters. Trio thread."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import StrEnum

from gpucache.store.keyspaces import Keyspace
from gpucache.store.tiers.segments import Share


@dataclass(frozen=True, slots=True)
class Quota:
    """A tenant's limits. None is no limit.

    `most_bytes` and `guaranteed_bytes` are of the host tier. The tenant gets the same fractions of
    each GPU tier.
    """

    most_bytes: int | None = None
    guaranteed_bytes: int = 0
    leased_bytes: int | None = None
    quarantined_bytes: int | None = None
    kept_bytes: int | None = None  # None leaves it a share of its room.
    ttl_ms: int = 0  # for a put that gives none

    @property
    def promised_bytes(self) -> int:
        """The host memory that no other tenant can count on."""
        return max(self.guaranteed_bytes, self.kept_bytes or 0)

    def share(self, room_bytes: int, host_bytes: int) -> Share:
        """The tenant's share of a tier that has `room_bytes`."""
        most_bytes = host_bytes if self.most_bytes is None else min(self.most_bytes, host_bytes)
        parts = (self.guaranteed_bytes, most_bytes)
        return Share(*(each * room_bytes // host_bytes for each in parts))


class Miss(StrEnum):
    """Why a block was not found. These words are in the status report."""

    CONTRACT = "contract"  # Memory holds no block of that contract.
    KEY = "key"


@dataclass(slots=True, eq=False)
class Tenant:
    """One tenant's quota and counters, which Blocks and MemoryStore update on the trio thread.

    Every counter but the first two only rises.
    """

    quota: Quota = Quota()
    quarantined_bytes: int = 0  # the bytes of expired leases that may still be touched
    kept_bytes: int = 0
    hit_blocks: Counter[str] = field(default_factory=Counter)  # by tier
    missed_blocks: Counter[Miss] = field(default_factory=Counter)
    stored_blocks: int = 0
    evicted_blocks: int = 0
    expired_blocks: int = 0
    erased_blocks: int = 0
    flushed_blocks: int = 0
    read_bytes: int = 0
    written_bytes: int = 0

    @property
    def quarantine_is_full(self) -> bool:
        most = self.quota.quarantined_bytes
        return most is not None and self.quarantined_bytes >= most

    def count_misses(self, keyspace: Keyspace, count: int) -> None:
        self.missed_blocks[Miss.KEY if keyspace.blocks else Miss.CONTRACT] += count
        keyspace.missed_blocks += count


Tenants = defaultdict[str, Tenant]
