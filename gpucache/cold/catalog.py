"""What this shard knows to be in the cold tier. No I/O. Trio thread.

A tombstone kills its blocks in every pack, but for packs that name it as older than themselves.
That needs no clock, and holds for packs that nobody has seen yet.
"""

import itertools
import math
import sys
from collections import Counter, defaultdict

import msgspec
import numpy as np

from gpucache.cold.fingerprint_index import MarkIndex, Numbers
from gpucache.cold.format import Header, Manifest, Marks, Tombstone, names_in
from gpucache.cold.pack import payload_bytes

# An entry is 16 bytes, and a merge holds up to three and a half copies for a moment.
ENTRY_BYTES = 56
OBJECT_BYTES = 1024  # its record here, and its lines in a listing
AFTER_BYTES = 256  # a tombstone that a pack names: its place in a set, and the name
# A manifest that is kept saves each refill from its pack a request. This is beside the limit.
MANIFESTS_BYTES = 8 << 20
_MOST_MANIFEST_BYTES = 8 << 10  # so that a few packs of small blocks do not take it all
_NO_NAMES: frozenset[str] = frozenset()


class Pack(msgspec.Struct, gc=False, eq=False):
    """Its times are by the store's clock."""

    name: str
    key_number: int
    blocks: int
    payload_bytes: int
    size_bytes: int
    after: frozenset[str]  # the names of the tombstones that spare it
    scopes: frozenset[bytes]  # shared by the packs of one tenant and contract
    retention_s: int
    written_at: float
    manifest: bytes = b""  # as it is stored, if the catalog has room for it
    renewed_at: float = -math.inf
    used_at: float = -math.inf
    broken: bool = False  # a read failed; the next survey gives it another chance
    flushed: bool = False
    doomed: bool = False  # its deletion has begun
    number: int = 0

    @property
    def fresh_at(self) -> float:
        return max(self.written_at, self.renewed_at)

    @property
    def last_use(self) -> float:
        return max(self.written_at, self.renewed_at, self.used_at)

    @property
    def catalog_bytes(self) -> int:
        return self.blocks * ENTRY_BYTES + len(self.after) * AFTER_BYTES + OBJECT_BYTES

    @classmethod
    def of(
        cls,
        header: Header,
        manifest: Manifest,
        stored: bytes,
        scopes: frozenset[bytes],
        written_at: float,
    ) -> "Pack":
        """`stored` is the manifest, sealed."""
        payload = payload_bytes(manifest)
        sizes = (manifest.blocks, payload, payload + len(stored))
        after = frozenset(map(sys.intern, names_in(manifest.after))) or _NO_NAMES
        times = (manifest.retention_s, written_at)
        kept = stored if len(stored) <= _MOST_MANIFEST_BYTES else b""
        return cls(header.name, header.key_number, *sizes, after, scopes, *times, kept)


class Grave(msgspec.Struct, gc=False, eq=False):
    """A tombstone, as the catalog has it."""

    name: str
    tombstone: Tombstone
    written_at: float | None  # None until it is durable
    number: int = 0

    @property
    def marks(self) -> Marks:
        return np.frombuffer(self.tombstone.marks, "<u8")

    def flushes(self, pack: Pack) -> bool:
        return self.tombstone.scope in pack.scopes and self.name not in pack.after


class Catalog:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.packs: dict[str, Pack] = {}
        self.graves: dict[str, Grave] = {}
        self.index = MarkIndex()
        self.blocks = 0
        # A tombstone that cannot be read may kill any block of a pack written before this.
        self.distrusted_before = -math.inf
        self._dead_blocks = 0
        self._packs_bytes = self._manifests_bytes = 0
        self._flushes: dict[str, Grave] = {}
        self._by_number: dict[int, Pack | Grave] = {}
        self._numbers = itertools.count(1)

    @property
    def size_bytes(self) -> int:
        return self._packs_bytes + self._graves_bytes

    @property
    def _graves_bytes(self) -> int:
        return self._dead_blocks * ENTRY_BYTES + len(self.graves) * OBJECT_BYTES

    @property
    def is_full(self) -> bool:
        return self.size_bytes >= self.limit_bytes

    @property
    def graves_share(self) -> float:
        """The part of its limit that tombstones take."""
        return self._graves_bytes / self.limit_bytes

    @property
    def needs_merge(self) -> bool:
        return self.index.scattered or len(self.index) > 1.125 * (self.blocks + self._dead_blocks)

    def add_pack(self, pack: Pack, marks: Marks) -> None:
        if self.packs.setdefault(pack.name, pack) is pack:
            self.blocks += pack.blocks
            self._packs_bytes += pack.catalog_bytes
            if self._manifests_bytes + len(pack.manifest) > MANIFESTS_BYTES:
                pack.manifest = b""
            self._manifests_bytes += len(pack.manifest)
            pack.flushed = any(grave.flushes(pack) for grave in self._flushes.values())
            self._enter(pack, marks)

    def add_grave(self, grave: Grave) -> None:
        if self.graves.setdefault(grave.name, grave) is grave:
            self._dead_blocks += len(grave.marks)
            self._enter(grave, grave.marks)
            if grave.tombstone.scope:
                self._flushes[grave.name] = grave
                for pack in self.packs.values():
                    pack.flushed |= grave.flushes(pack)

    def forget(self, record: Pack | Grave) -> bool:
        """Returns whether it was known."""
        if self._by_number.pop(record.number, None) is None:
            return False
        if isinstance(record, Pack):
            self.blocks -= self.packs.pop(record.name).blocks
            self._packs_bytes -= record.catalog_bytes
            self._manifests_bytes -= len(record.manifest)
        else:
            self._dead_blocks -= len(self.graves.pop(record.name).marks)
            self._flushes.pop(record.name, None)
        return True

    def numbers(self) -> Numbers:
        """Those whose entries a merge must keep."""
        return np.fromiter(self._by_number, np.int64, len(self._by_number))

    def locate(self, marks: Marks) -> list[Pack | None]:
        """For each block, the newest pack that may serve it."""
        copies, graves = self._matches(marks)
        located: list[Pack | None] = [None] * len(marks)
        for position, pack in copies:
            best = located[position]
            if self._serves(pack, graves.get(position)) and (
                best is None or best.written_at < pack.written_at
            ):
                located[position] = pack
        return located

    def still_serves(self, pack: Pack, marks: Marks) -> list[bool]:
        """Whether blocks that were read from `pack` have not been invalidated since."""
        graves = self._matches(marks)[1]
        return [self._serves(pack, graves.get(position)) for position in range(len(marks))]

    def graves_of(self, marks: Marks, scopes: frozenset[bytes]) -> set[str]:
        """The tombstones that a new pack of these blocks must name."""
        flushes = {name for name, each in self._flushes.items() if each.tombstone.scope in scopes}
        return flushes.union(*self._matches(marks)[1].values())

    def killed_by(self, grave: Grave) -> dict[Pack, int]:
        """The packs with blocks which only this tombstone may be keeping dead, and how many."""
        in_reach = self.packs.values() if grave.tombstone.scope else ()
        flushed = Counter({pack: pack.blocks for pack in in_reach if grave.flushes(pack)})
        copies = self._matches(np.unique(grave.marks))[0]
        return Counter(pack for _, pack in copies if grave.name not in pack.after) | flushed

    def _enter(self, record: Pack | Grave, marks: Marks) -> None:
        record.number = next(self._numbers)
        self._by_number[record.number] = record
        if len(marks):
            self.index.add(marks, record.number)

    def _matches(self, marks: Marks) -> tuple[list[tuple[int, Pack]], dict[int, list[str]]]:
        copies: list[tuple[int, Pack]] = []
        graves: dict[int, list[str]] = defaultdict(list)
        for position, number in self.index.find(marks):
            record = self._by_number.get(number)
            if type(record) is Pack:
                copies.append((position, record))
            elif record is not None:
                graves[position].append(record.name)
        return copies, graves

    def _serves(self, pack: Pack, graves: list[str] | None) -> bool:
        if pack.broken or pack.flushed or pack.doomed or pack.written_at < self.distrusted_before:
            return False
        # Counting first spares the search in each old copy of a block that is often invalidated.
        return graves is None or (len(graves) <= len(pack.after) and pack.after.issuperset(graves))
