"""Describes a get or put and its sources, and sizes its leases. No I/O. Any thread."""

from dataclasses import dataclass, field
from typing import Protocol

from gpucache.base.attributes import Attributes
from gpucache.base.deadline import Deadline
from gpucache.contract import EngineBlockContract
from gpucache.errors import Cause
from gpucache.routing.owners import PartGroups
from gpucache.routing.transfers.overflows import Overflows
from gpucache.routing.transfers.terms import MixedTerms, Terms
from gpucache.transport.data_path import Memory
from gpucache.transport.wire.messages import MAX_KEYS

# These size the fills on the shared path. No copy overlaps the first fill's reservation or the last
# fill's commit, so both fills are short. The first lasts just long enough to overlap the second's
# request. The last is committed soon after the one before it, while the server is still awake.
_FIRST_FILL_BYTES = 128 << 20
_FILL_BYTES = 256 << 20
_LAST_FILL_BYTES = 48 << 20
# A pin of many keys takes the server a millisecond or more, while a GPU's link is idle. So a short
# pin comes first, whose copy takes about as long as the request for the rest.
_MANY_KEYS, _FIRST_PIN_BYTES, _FIRST_PIN_BYTES_PER_KEY = 1024, 96 << 20, 64 << 10
# One lease of the server's largest size may take all of a client's credit. A call holds at most
# this share of that size, which leaves the rest to short calls.
CALL_CREDIT_SHARE = 0.75
_LEASES_AT_ONCE = 3

# After these, another shard may do what one did not. A limit or a cancel would hold there too.
SHARD_TROUBLES = frozenset(
    {
        Cause.UNREACHABLE,
        Cause.TIMEOUT,
        Cause.DRAINING,
        Cause.CUT_OFF,
        Cause.NOT_OWNER,
        Cause.STALE_EPOCH,
        Cause.SHARD_BEHIND,
    }
)


@dataclass(frozen=True, slots=True)
class Coding:
    """What a caller does with the bytes of one contract's blocks."""

    verifies: bool = False  # It makes and checks their checksums.
    unpacks: bool = True  # Otherwise the server does that for it.
    overflows: Overflows | None = None  # It is set if the caller packs what it saves.

    @property
    def packs(self) -> bool:
        return self.overflows is not None and self.overflows.should_pack


@dataclass(slots=True)
class Call:
    """What all the parts of one get or put have in common."""

    contract: EngineBlockContract
    is_fill: bool
    memory: Memory
    deadline: Deadline
    spin: bool = False  # whether the caller polls briefly for a reply before it sleeps
    is_provisional: bool = False  # whether the caller asks again for what a get does not give
    start: int = 0  # the number of the caller's keys before these, which are done already
    is_final: bool = True  # whether a miss ends the call
    tenant: str = ""  # A member fetches for this tenant.
    terms: Terms | MixedTerms | None = None  # of a put
    # A copy has these for each key. Its get sets them before a block moves, and its put sends them.
    attributes: Attributes | None = None
    coding: Coding = Coding()
    is_packed: bool = False  # the form in which a put stores its blocks
    # These are the positions of a put's blocks that need the other form. All its parts share them.
    skipped: list[int] = field(default_factory=list)
    may_have_damage: bool = False  # A block failed its checksum, or a GPU gave no verdict.
    after: Cause | None = None  # why the source before this one gave less, if a fault was why
    fell_short: Cause | None = None  # likewise for this one, once it has run


class PartSource(Protocol):
    """Somewhere to read or store blocks: one server, or a fleet."""

    @property
    def searches(self) -> bool:
        """Whether `parts` waits for servers."""

    def takes_over(self, after: Cause | None, done: int) -> bool:
        """Whether to ask this source, when those before it gave `done` blocks and ended so."""

    def parts(self, call: Call, keys: bytes) -> PartGroups:
        """Yield the keys' parts in order of their first key, grouped as by `Owners.all_shards`."""


Branch = tuple[PartSource, ...]
"""Sources to try in order. Each is asked for the keys after those that the ones before it gave."""


@dataclass(frozen=True, slots=True)
class Fallback:
    """A `PartSource` that is asked only if the one before it fell short for one of `causes`."""

    source: PartSource
    causes: frozenset[Cause] = SHARD_TROUBLES
    searches = True

    def takes_over(self, after: Cause | None, done: int) -> bool:
        return after in self.causes

    def parts(self, call: Call, keys: bytes) -> PartGroups:
        return self.source.parts(call, keys)


def lease_blocks(
    call: Call, keys: int, done: int, *, server_bytes: int, path_bytes: int, is_shared: bool
) -> int:
    """How many blocks the next lease may hold, when `done` of a shard's `keys` are covered.

    `server_bytes` is the largest lease that the server allows, and `path_bytes` suits the path.
    """
    size, most_bytes = call.contract.block_bytes, server_bytes
    if keys * size > server_bytes * CALL_CREDIT_SHARE:
        most_bytes = int(server_bytes * CALL_CREDIT_SHARE) // _LEASES_AT_ONCE
    if is_shared and call.is_fill:
        before_last = (keys - done) * size - _LAST_FILL_BYTES
        wanted = min(max(before_last, _LAST_FILL_BYTES), _FILL_BYTES)
        most_bytes = min(most_bytes, wanted if done else _FIRST_FILL_BYTES)
    elif is_shared and call.memory.device and keys >= _MANY_KEYS and not done:
        first_bytes = _FIRST_PIN_BYTES + keys * _FIRST_PIN_BYTES_PER_KEY
        if 2 * first_bytes <= keys * size:
            most_bytes = min(most_bytes, first_bytes)
    return max(1, min(most_bytes // size, -(-path_bytes // size), MAX_KEYS))
