"""What this shard knows to be in the cold tier. No I/O. Trio thread.

A tombstone invalidates its blocks in every pack, except in packs whose manifests name it as older
than themselves. That rule needs no clock, and also covers packs that this shard has not seen yet.
"""

import itertools
import math
import sys
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from typing import TypeVar

import msgspec
import numpy as np

from gpucache.cold.fingerprint_index import FingerprintIndex, Numbers
from gpucache.cold.format import Fingerprints, Header, Manifest, Tombstone, names_in
from gpucache.cold.pack import payload_bytes
from gpucache.contract import KEY_BYTES

# An entry is 16 bytes, and a merge holds up to three and a half copies for a moment.
ENTRY_BYTES = 56
OBJECT_BYTES = 1024  # An object costs its record here and its entries in a listing.
AFTER_BYTES = 256  # Each tombstone that a pack names costs the name and a place in a set.
# Keeping a manifest saves a request in each refill. These bytes are in addition to the limit.
MANIFESTS_BYTES = 8 << 20
_MOST_MANIFEST_BYTES = 8 << 10  # A few large manifests must not take all those bytes.
_NO_NAMES: frozenset[str] = frozenset()
K = TypeVar("K")


class Pack(msgspec.Struct, gc=False, eq=False):
    """The catalog's record of one pack. Its times are by the store's clock."""

    name: str
    key_number: int
    blocks: int
    payload_bytes: int
    size_bytes: int
    after: frozenset[str]  # the tombstones that are older than it, and so do not apply to it
    scopes: frozenset[bytes]  # the scopes of the flushes that would cover it
    retention_s: int
    written_at: float
    manifest: bytes = b""  # the sealed manifest, if the catalog has room for it
    heads: bytes = b""
    first_key: int = 0  # a hash, which the other ranks' packs of the same blocks share
    label: int = 0
    label_scope: bytes = b""  # that of the erasures that would cover it
    expires_ms: int = 0
    renewed_at: float = -math.inf
    used_at: float = -math.inf
    broken: bool = False  # A read failed, so it is not used until the next sync.
    flushed: bool = False  # or erased
    deleting: bool = False  # Its deletion has begun, so it serves nothing.
    number: int = 0
    indexed: int = 0  # how many of its blocks the index has
    coverage: int | None = None  # which of the shard's sets of slots chose those; None for all

    @property
    def fresh_at(self) -> float:
        return max(self.written_at, self.renewed_at)

    @property
    def last_use(self) -> float:
        return max(self.written_at, self.renewed_at, self.used_at)

    @property
    def catalog_bytes(self) -> int:
        named_bytes = len(self.after) * AFTER_BYTES + len(self.heads)
        return self.indexed * ENTRY_BYTES + named_bytes + OBJECT_BYTES

    def has_expired(self, unix_s: float) -> bool:
        return 0 < self.expires_ms <= unix_s * 1000

    @classmethod
    def of(
        cls,
        header: Header,
        manifest: Manifest,
        stored: bytes,
        scopes: frozenset[bytes],
        written_at: float,
        label_scope: bytes = b"",
    ) -> "Pack":
        """`stored` is the sealed manifest, as it is in the store."""
        payload = payload_bytes(manifest)
        sizes = (manifest.blocks, payload, payload + len(stored))
        after = frozenset(map(sys.intern, names_in(manifest.after))) or _NO_NAMES
        times = (manifest.retention_s, written_at)
        kept = stored if len(stored) <= _MOST_MANIFEST_BYTES else b""
        pack = cls(header.name, header.key_number, *sizes, after, scopes, *times, kept)
        pack.heads, pack.label, pack.expires_ms = (
            manifest.heads,
            manifest.label,
            manifest.expires_ms,
        )
        pack.first_key = zlib.crc32(manifest.tenant.encode() + manifest.keys[:KEY_BYTES])
        pack.label_scope = label_scope
        return pack


class TombstoneRecord(msgspec.Struct, gc=False, eq=False):
    """The catalog's record of one tombstone."""

    name: str
    body: Tombstone
    written_at: float | None  # None until it is durable
    number: int = 0
    is_hearsay: bool = False  # Another shard is writing it, and it has not been listed yet.
    is_unapplied: bool = False  # It is known only from a listing, so its blocks may be in memory.

    @property
    def fingerprints(self) -> Fingerprints:
        return np.frombuffer(self.body.fingerprints, "<u8")


class Catalog:
    """The packs and tombstones that this shard knows, and an index of their blocks.

    A member of a fleet indexes only the blocks of its own slots, and those that it wrote.

    The server's cold tier uses it on the trio thread. It can lag behind the store, and two blocks
    can share a fingerprint, so `locate` only suggests a pack: the manifest decides. A tombstone
    applies from the moment it is added, before it is durable. The callers keep to `limit_bytes`, by
    checking `is_full` before they add a pack.
    """

    def __init__(self, limit_bytes: int, unix_time: Callable[[], float] = time.time) -> None:
        self.limit_bytes = limit_bytes
        self.packs: dict[str, Pack] = {}
        # These are of other tenants or contracts. They serve nothing, and only a flush, an erasure
        # or their expiry has them deleted.
        self.foreign: dict[str, Pack] = {}
        self.flushed: dict[Pack, None] = {}  # those of both kinds that are to be deleted
        self.tombstones: dict[str, TombstoneRecord] = {}
        self.index = FingerprintIndex()
        self.blocks = 0
        # Each of these tombstones may apply to any pack that was written before its time here and
        # does not name it, so such a pack serves nothing.
        self.unreadable_tombstones: dict[str, float] = {}
        self._unix_time = unix_time
        self._dead_blocks = 0
        self._packs_bytes = self._manifests_bytes = 0
        self._flushes: dict[bytes, dict[str, TombstoneRecord]] = {}  # by scope, with the erasures
        self._by_scopes: dict[frozenset[bytes], set[Pack]] = {}
        self._by_label: dict[bytes, set[Pack]] = {}
        self._by_number: dict[int, Pack | TombstoneRecord] = {}
        self._numbers = itertools.count(1)

    @property
    def size_bytes(self) -> int:
        return self._packs_bytes + self._tombstones_bytes

    @property
    def _tombstones_bytes(self) -> int:
        return self._dead_blocks * ENTRY_BYTES + len(self.tombstones) * OBJECT_BYTES

    @property
    def is_full(self) -> bool:
        return self.size_bytes >= self.limit_bytes

    @property
    def tombstones_share(self) -> float:
        """The fraction of the catalog's limit that tombstones take."""
        return self._tombstones_bytes / self.limit_bytes

    @property
    def needs_merge(self) -> bool:
        return self.index.scattered or len(self.index) > 1.125 * (self.blocks + self._dead_blocks)

    def add_pack(self, pack: Pack, fingerprints: Fingerprints) -> None:
        """Index these of the pack's blocks. They replace those of an earlier `coverage`."""
        if (known := self.packs.setdefault(pack.name, pack)) is not pack:
            if known.coverage is not None and known.coverage != pack.coverage:
                self._reindex(known, fingerprints, pack.coverage)
        else:
            pack.indexed = len(fingerprints)
            self.blocks += pack.indexed
            self._packs_bytes += pack.catalog_bytes
            if self._manifests_bytes + len(pack.manifest) > MANIFESTS_BYTES:
                pack.manifest = b""
            self._manifests_bytes += len(pack.manifest)
            if foreign := self.foreign.get(pack.name):
                self.forget(foreign)
            self._group(pack)
            self._enter(pack, fingerprints)

    def add_foreign(self, pack: Pack) -> None:
        if pack.name not in self.packs and self.foreign.setdefault(pack.name, pack) is pack:
            pack.manifest = pack.heads = b""
            self._group(pack)

    def keep_foreign(self, names: Container[str]) -> None:
        for pack in [each for each in self.foreign.values() if each.name not in names]:
            self.forget(pack)

    def add_tombstone(self, tombstone: TombstoneRecord) -> TombstoneRecord:
        """Returns the catalog's record of it, which may be an earlier one."""
        known = self.tombstones.setdefault(tombstone.name, tombstone)
        known.is_hearsay &= tombstone.is_hearsay
        known.is_unapplied &= tombstone.is_unapplied
        if known is tombstone:
            self._dead_blocks += len(tombstone.fingerprints)
            self._enter(tombstone, tombstone.fingerprints)
            if tombstone.body.scope:
                self._flushes.setdefault(tombstone.body.scope, {})[tombstone.name] = tombstone
                for pack in self._flushed_by(tombstone):
                    self._mark_flushed(pack)
        return known

    def forget(self, record: Pack | TombstoneRecord) -> bool:
        """Returns whether the record was known. Its index entries stay until the next merge."""
        if isinstance(record, Pack) and self.foreign.get(record.name) is record:
            self._ungroup(self.foreign.pop(record.name))
        elif self._by_number.pop(record.number, None) is None:
            return False
        elif isinstance(record, Pack):
            self._ungroup(record)
            self.blocks -= self.packs.pop(record.name).indexed
            self._packs_bytes -= record.catalog_bytes
            self._manifests_bytes -= len(record.manifest)
        else:
            self._dead_blocks -= len(self.tombstones.pop(record.name).fingerprints)
            if own := self._flushes.get(record.body.scope):
                del own[record.name]
                if not own:
                    del self._flushes[record.body.scope]
        return True

    def numbers(self) -> Numbers:
        """The numbers of the known records, whose index entries a merge must keep."""
        return np.fromiter(self._by_number, np.int64, len(self._by_number))

    def locate(self, fingerprints: Fingerprints) -> list[Pack | None]:
        """For each block, the pack that may serve it and lasts longest, or else is newest."""
        copies, tombstones = self._matches(fingerprints)
        located: list[Pack | None] = [None] * len(fingerprints)
        for position, pack in copies:
            best = located[position]
            if self._serves(pack, tombstones.get(position)) and (
                best is None or _worth(best) < _worth(pack)
            ):
                located[position] = pack
        return located

    def still_serves(self, pack: Pack, fingerprints: Fingerprints) -> list[bool]:
        """Whether blocks that were read from `pack` have not been invalidated since."""
        tombstones = self._matches(fingerprints)[1]
        return [
            self._serves(pack, tombstones.get(position)) for position in range(len(fingerprints))
        ]

    def tombstones_of(self, fingerprints: Fingerprints, scopes: frozenset[bytes]) -> list[str]:
        """The tombstones that a new pack of these blocks must name."""
        invalidations = set[str]().union(*self._matches(fingerprints)[1].values())
        return [*self.unreadable_tombstones, *self.flushes_of(scopes), *sorted(invalidations)]

    def flushes_of(self, scopes: frozenset[bytes]) -> list[str]:
        return sorted(name for scope in scopes for name in self._flushes.get(scope, ()))

    def in_doubt(self, fingerprints: Fingerprints, label_scope: bytes = b"") -> list[int]:
        """The positions of the blocks whose copy in memory may be older than a tombstone."""
        if any(each.is_unapplied for each in self._flushes.get(label_scope, {}).values()):
            return list(range(len(fingerprints)))
        tombstones = self._matches(fingerprints)[1].items() if self.tombstones else ()
        return [
            position
            for position, names in tombstones
            if any(self.tombstones[name].is_unapplied for name in names)
        ]

    def killed_by(self, tombstone: TombstoneRecord) -> dict[Pack, int]:
        """The packs in which this tombstone invalidates blocks, and how many in each."""
        flushed = Counter({pack: pack.blocks for pack in self._flushed_by(tombstone)})
        copies = self._matches(np.unique(tombstone.fingerprints))[0]
        return Counter(pack for _, pack in copies if tombstone.name not in pack.after) | flushed

    def _flushed_by(self, tombstone: TombstoneRecord) -> list[Pack]:
        if not (scope := tombstone.body.scope):
            return []
        groups = (packs for scopes, packs in self._by_scopes.items() if scope in scopes)
        in_scope = itertools.chain(self._by_label.get(scope, ()), *groups)
        return [pack for pack in in_scope if tombstone.name not in pack.after]

    def _group(self, pack: Pack) -> None:
        self._by_scopes.setdefault(pack.scopes, set()).add(pack)
        if pack.label_scope:
            self._by_label.setdefault(pack.label_scope, set()).add(pack)
        if not pack.after.issuperset(self.flushes_of(pack.scopes | {pack.label_scope})):
            self._mark_flushed(pack)

    def _ungroup(self, pack: Pack) -> None:
        self.flushed.pop(pack, None)
        _discard(self._by_scopes, pack.scopes, pack)
        if pack.label_scope:
            _discard(self._by_label, pack.label_scope, pack)

    def _mark_flushed(self, pack: Pack) -> None:
        pack.flushed = True
        if pack.retention_s:
            self.flushed[pack] = None

    def _reindex(self, pack: Pack, fingerprints: Fingerprints, coverage: int | None) -> None:
        self.blocks += len(fingerprints) - pack.indexed
        self._packs_bytes += (len(fingerprints) - pack.indexed) * ENTRY_BYTES
        pack.indexed, pack.coverage = len(fingerprints), coverage
        del self._by_number[pack.number]
        self._enter(pack, fingerprints)

    def _enter(self, record: Pack | TombstoneRecord, fingerprints: Fingerprints) -> None:
        record.number = next(self._numbers)
        self._by_number[record.number] = record
        if len(fingerprints):
            self.index.add(fingerprints, record.number)

    def _matches(
        self, fingerprints: Fingerprints
    ) -> tuple[list[tuple[int, Pack]], dict[int, list[str]]]:
        copies: list[tuple[int, Pack]] = []
        tombstones: dict[int, list[str]] = defaultdict(list)
        for position, number in self.index.find(fingerprints):
            record = self._by_number.get(number)
            if type(record) is Pack:
                copies.append((position, record))
            elif record is not None:
                tombstones[position].append(record.name)
        return copies, tombstones

    def _serves(self, pack: Pack, tombstones: list[str] | None) -> bool:
        if pack.broken or pack.flushed or pack.deleting:
            return False
        if pack.expires_ms and pack.has_expired(self._unix_time()):
            return False
        for name, until in self.unreadable_tombstones.items():
            if pack.written_at < until and name not in pack.after:
                return False
        # A block that is often invalidated has many old copies. The lengths rule them out quickly.
        return tombstones is None or (
            len(tombstones) <= len(pack.after) and pack.after.issuperset(tombstones)
        )


def _worth(pack: Pack) -> tuple[float, float]:
    return pack.expires_ms or math.inf, pack.written_at


def _discard(groups: dict[K, set[Pack]], key: K, pack: Pack) -> None:
    groups[key].discard(pack)
    if not groups[key]:
        del groups[key]
