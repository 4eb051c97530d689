"""The blocks that are being copied here from other members. No I/O. Trio thread.

Each piece of a fetch lands in a fill of its own, so the store's rules for leases hold: an
invalidation voids it, its room is on the accounts, and only a commit makes it visible.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpucache.base.attributes import ATTRIBUTES, Attributes
from gpucache.base.index import Names
from gpucache.contract import KEY_BYTES, prefix_length, select_keys
from gpucache.errors import Cause, Fault
from gpucache.memory.checksums import Checksums
from gpucache.memory.spans import Addresses, Spans
from gpucache.server.peers.bars import Bars
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Keyspace, Lease, Placement
from gpucache.transport.data_path import Grant

MAX_BLOCKS = 1 << 16  # on their way at once
INDEX_BYTES = MAX_BLOCKS * 256
# A Get in parts is answered once it has this much. Smaller parts cost the engine more calls, and
# it must copy the last part after the fetch has ended.
_PART_BYTES = 128 << 20


@dataclass(slots=True, eq=False)
class Fetch:
    """Blocks of one chain that one search and one get bring. `Fetches` changes it."""

    keyspace: Keyspace
    keys: bytes
    names: Names
    stamps: Addresses
    ordered_at: float
    attributes: Attributes  # Its thread sets a block's before that block lands.
    voided: set[bytes] = field(default_factory=set)  # the names invalidated since it was ordered
    abandoned: bool = False
    cause: Cause | None = None  # once it is over, why a block that may exist did not come


@dataclass(slots=True, eq=False)
class Landing:
    """The room for one piece of a fetch."""

    fetch: Fetch
    positions: Addresses  # among the fetch's keys
    lease: Lease
    checksums: Checksums  # for each of `positions`
    count: int = 0  # how many of the piece's blocks are stored already or have room
    memory: Spans | None = None  # set once the room is there, for the lease's `positions`


class Fetches:
    """Each fetch under way, by its blocks' names. Only the trio thread calls it.

    `start` passes a fetch to a thread, which calls `open`, `reserve` and `land` for each piece and
    then `finish`. A piece that fails commits the blocks that arrived before the failure.
    """

    def __init__(
        self,
        store: MemoryStore,
        bars: Bars,
        start: Callable[[Fetch], None],
        spans: Callable[[Placement], Spans],
        on_progress: Callable[[], None],
    ) -> None:
        self.fetched_blocks = self.copied_blocks = self.pending_bytes = 0
        self.store = store
        self._bars = bars
        self._start = start
        self._spans = spans
        self._on_progress = on_progress
        self._by_name: dict[bytes, Fetch] = {}
        self._under_way: dict[Fetch, None] = {}
        self._erased: dict[str, OrderedDict[int, float]] = {}  # by tenant, each bar's end
        self._numbers = itertools.count(1)

    def __len__(self) -> int:
        return len(self._under_way)

    def brings(self, name: bytes) -> bool:
        return name in self._by_name

    def missing(self, keyspace: Keyspace, keys: bytes, now: float) -> Addresses:
        """Where the chain lacks blocks that no fetch brings, up to the first barred one."""
        names = keyspace.names(keys)
        missing = self.store.contents.missing(keyspace.tenant, keyspace.contract, keys)
        barred = self._bars.cover(keyspace.tenant, keyspace.contract, keys, now)
        missing = missing[: prefix_length(~barred[missing])]
        return missing[[name not in self._by_name for name in names[missing].tolist()]]

    def order(
        self, keyspace: Keyspace, keys: bytes, stamp: int, most_bytes: int, now: float
    ) -> Fetch | None:
        """Fetch the blocks that are `missing`, or as many of them as `most_bytes` allows.

        `stamp` is for the chain's first key. A Fault means that too much is being fetched.
        """
        names, size = keyspace.names(keys), keyspace.contract.block_bytes
        if not len(missing := self.missing(keyspace, keys, now)):
            return None
        missing = missing[: min(most_bytes // size, MAX_BLOCKS - len(self._by_name))]
        if not len(missing):
            raise Fault(Cause.BUSY, "too many blocks are being fetched, or are leased")
        self.store.contents.use(keyspace, keys, stamp)  # The head must not evict the tail.
        blocks = (select_keys(keys, missing), names[missing], stamp - missing)
        fetch = Fetch(keyspace, *blocks, now, np.zeros(len(missing), ATTRIBUTES))
        self._start(fetch)
        self._under_way[fetch] = None
        self._by_name.update(dict.fromkeys(fetch.names.tolist(), fetch))
        self.pending_bytes += len(missing) * size
        return fetch

    def void(self, keyspace: Keyspace | None, keys: bytes) -> None:
        """These blocks were invalidated. The store itself voids the fills that are open."""
        fetches = [each for each in self._under_way if each.keyspace is keyspace]
        if keyspace and fetches:
            gone = set(keyspace.names(keys).tolist())
            for fetch in fetches:
                fetch.voided.update(gone.intersection(fetch.names.tolist()))

    def bar_label(self, tenant: str, label: int, until: float, now: float) -> None:
        """Store no block of this label from a fetch that is ordered before `until`."""
        oldest_at = min((each.ordered_at for each in self._under_way), default=now)
        own = self._erased.setdefault(tenant, OrderedDict())
        while own and next(iter(own.values())) < oldest_at:
            own.popitem(last=False)
        own[label] = max(until, own.pop(label, until))

    def abandon_all(self) -> None:
        """No fetch under way opens another fill."""
        for fetch in self._under_way:
            fetch.abandoned = True

    def open(self, fetch: Fetch, grant: Grant, piece: slice, now: float) -> Landing:
        """The piece's blocks keep the form and the checksums that they have at their holder."""
        store, keyspace, positions = self.store, fetch.keyspace, grant.positions[piece]
        if fetch.abandoned or not store.contents.is_current(keyspace):
            raise Fault(Cause.CANCELLED, "the blocks were flushed, or their epoch is over")
        holder = store.holders.connect(f"fetches/{keyspace.tenant}", keyspace.tenant)
        number, stamp = next(self._numbers), int(fetch.stamps[positions[0]])
        try:
            lease = store.open(
                holder,
                number,
                keyspace.contract,
                now,
                is_fill=True,
                stamp=stamp,
                is_packed=grant.is_packed,
            )
        except Fault:
            store.disconnect(holder)
            raise
        return Landing(fetch, positions, lease, grant.checks.checksums[piece])

    def reserve(self, landing: Landing, now: float, *, may_wait: bool) -> bool:
        """Returns whether the landing has all the room that it will get."""
        fetch, lease = landing.fetch, landing.lease
        keys = select_keys(fetch.keys, landing.positions)
        reserved = self.store.reserve(lease, keys, now, may_wait=may_wait, is_copy=True)
        if reserved is None:
            return False
        landing.count, short = reserved
        fetch.cause = fetch.cause or short
        if lease.held:
            self.store.begin_copy(lease.holder, lease.number, 0, lease.held, is_fill=True)
            landing.memory = self._spans(self.store.placement(lease))
        return True

    def land(self, landing: Landing, moved: int) -> None:
        """End a landing, of whose lease the first `moved` blocks have arrived."""
        store, fetch, lease = self.store, landing.fetch, landing.lease
        before = lease.keyspace.blocks
        try:
            if landing.memory is not None:
                store.end_copy(lease, 0, moved)
                attributes = fetch.attributes[landing.positions[lease.positions[:moved]]]
                count = 0 if fetch.abandoned else self._count_unbarred(fetch, attributes)
                store.forms.note_filled(lease, landing.checksums[lease.positions[:count]])
                store.commit(lease.holder, lease.number, count, attributes, fetch.voided)
        except Fault as fault:
            fetch.cause = fetch.cause or fault.cause
        finally:
            store.release(lease.holder, lease.number)
            store.disconnect(lease.holder)
        self.fetched_blocks += moved
        self.copied_blocks += lease.keyspace.blocks - before
        if moved == lease.held:
            self._forget(fetch, fetch.names[landing.positions[: landing.count]])

    def finish(self, fetch: Fetch, cause: Cause | None) -> None:
        fetch.cause = fetch.cause or cause
        del self._under_way[fetch]
        self.pending_bytes -= len(fetch.names) * fetch.keyspace.contract.block_bytes
        self._forget(fetch, fetch.names)

    def _count_unbarred(self, fetch: Fetch, attributes: Attributes) -> int:
        bars = self._erased.get(fetch.keyspace.tenant, OrderedDict())
        labels = attributes["label"].tolist() if bars else ()
        for count, label in enumerate(labels):
            if bars.get(label, -math.inf) >= fetch.ordered_at:
                fetch.cause = fetch.cause or Cause.NOT_OWNER
                return count
        return len(attributes)

    def _forget(self, fetch: Fetch, names: Names) -> None:
        for name in names.tolist():
            if self._by_name.get(name) is fetch:
                del self._by_name[name]
        self._on_progress()


@dataclass(slots=True)
class FetchingGet:
    """A Get whose pin grows as its blocks land, so that none is evicted before the reply.

    Only the trio thread calls it. It shares the fetches of other readers, and orders the rest. If a
    fetch fails or is late, the pin keeps the blocks before it, and a late one goes on.
    """

    fetches: Fetches
    lease: Lease
    keys: bytes
    in_parts: bool
    short: Cause | None = None
    more: bool = False
    _own: Fetch | None = None
    _awaited: bytes = b""  # the name of the block after the pin

    def advance(self, now: float, *, may_wait: bool) -> bool:
        """Returns whether the pin is final."""
        lease, fetches = self.lease, self.fetches
        if not lease.active:
            raise Fault(Cause.LEASE_LOST, f"lease {lease.number} ended while it waited")
        if may_wait and fetches.brings(self._awaited):
            return False
        self.short = fetches.store.extend_pin(lease, self.keys, "peer")
        rest = self.keys[lease.held * KEY_BYTES :]
        if self.short or not rest or not self._is_coming(rest, now):
            return True
        if may_wait and not (self.in_parts and lease.held * lease.block_bytes >= _PART_BYTES):
            return False
        self.more = self.in_parts and bool(lease.held)
        if self.more:
            fetches.store.forget_misses(lease)
        else:
            self.short = Cause.TIMEOUT
        return True

    def _is_coming(self, rest: bytes, now: float) -> bool:
        """Whether the next block is on its way. If not, `short` says why, unless it is absent."""
        lease, fetches, keyspace = self.lease, self.fetches, self.lease.keyspace
        self._awaited = keyspace.names(rest[:KEY_BYTES]).tobytes()
        if fetches.brings(self._awaited):
            return True
        # Another reader's fetch may have searched before the block was put, so only this Get's own
        # proves it absent.
        if self._own and self._awaited in self._own.names.tolist():
            self.short = self._own.cause if self._own.cause is not Cause.CANCELLED else None
            return False
        most_bytes = fetches.store.blocks_allowed(lease) * lease.block_bytes
        try:
            self._own = fetches.order(keyspace, rest, lease.stamp - lease.held, most_bytes, now)
        except Fault as fault:
            self.short = fault.cause
            return False
        if fetches.brings(self._awaited):
            return True
        # The block is barred. A client that can read it from a holder is sent there.
        self.short = Cause.NOT_OWNER if self.in_parts else None
        return False
