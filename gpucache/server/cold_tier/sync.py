"""Keeps the catalog in step with the store, which other shards write to as well. Trio thread."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import trio

from gpucache.cold import format as fmt
from gpucache.cold import loading
from gpucache.cold.catalog import Catalog, Pack, TombstoneRecord
from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.fingerprint_index import merged
from gpucache.cold.format import Fingerprinter, Fingerprints, Kind
from gpucache.cold.keyring import Keyring
from gpucache.cold.stores.interface import Listing
from gpucache.contract import encode
from gpucache.errors import ConfigError
from gpucache.membership.ownership_table import SlotMask
from gpucache.server.cold_tier.calls import Calls, Stage, is_outage
from gpucache.server.error_counts import ErrorCounts
from gpucache.server.signal import Signal
from gpucache.store.types import Keyspace

_LOADERS = 8
_LOADS_PER_CALL = 32
_LIST_TIMEOUTS = 15  # a listing is many requests
_MERGE_TICK_S = 0.25
MAX_PACKS_TOLD = 4096  # Any more wait for the next sync.
_NOT_RETRIED = (
    Trouble.OTHER_CLUSTER,
    Trouble.OTHER_IDENTITY,
    Trouble.UNKNOWN_KEY,
    Trouble.UNKNOWN_VERSION,
)
_Step = Callable[[], object]  # what the trio thread is to do with an object that has been read


class CatalogSync:
    """Lists the store and loads what is new into the catalog. Only the trio thread calls it.

    It also holds the keyring and the store's clock. A sync that fails keeps what it has loaded, but
    does not advance `as_of`, so nothing is reclaimed on the strength of a partial view.
    """

    def __init__(
        self,
        calls: Calls,
        catalog: Catalog,
        key_file: Path,
        tenants: Callable[[], frozenset[str]],
        errors: ErrorCounts,
        settle_s: float,
    ) -> None:
        self.keyring = Keyring.read_or_create(key_file)
        self.used_bytes = 0
        self.as_of = -math.inf  # The last complete sync saw all that was stored before this.
        self.renewals: dict[str, tuple[float, bytes]] = {}  # when, and the ids of which packs
        self.unread: dict[str, float] = {}  # our manifests that are not in the catalog, and when
        self.refused: dict[Kind, dict[str, Trouble]] = {kind: {} for kind in Kind}
        self.ownership_version = 0  # rises when this shard's keys change
        self.wanted = Signal()  # notified when the next sync should not wait
        self._kept: SlotMask | None = None  # the slots whose blocks are indexed; None for all
        self._coverage = 0  # rises when those change
        self._told: list[str] = []
        self._was_told = Signal()
        self.is_member = False
        self._flushes = self._flushes_listed = 0
        self._version_read = -1
        self._version_done = -1
        self._calls = calls
        self._catalog = catalog
        self._key_file = key_file
        self._packs = loading.PackReader(self.keyring)
        self._tenants = tenants
        self._errors = errors
        self._settle_s = settle_s
        self._clock_offset_s = time.time() - time.monotonic()
        self._fingerprinter = functools.lru_cache(1024)(
            functools.partial(Fingerprinter, self.keyring)
        )

    @property
    def knows_tombstones(self) -> bool:
        """Until then no cold block is served: a key's last owner may have invalidated it."""
        return self._version_read == self.ownership_version

    @property
    def loading(self) -> bool:
        return self._version_done != self.ownership_version

    def follow(self, kept: SlotMask | None, *, may_have_missed: bool) -> None:
        """Index the blocks of these slots, or of all. A change has every manifest read again.

        A shard that `may_have_missed` invalidations of its keys reads the tombstones again.
        """
        kept = None if kept is None or kept.all() else kept
        is_same = kept is self._kept or np.array_equal(np.asarray(kept), np.asarray(self._kept))
        if not is_same:
            self._kept, self._coverage = kept, self._coverage + 1
        if may_have_missed or not is_same:
            self.read_again()

    @property
    def flush_is_listed(self) -> bool:
        return self._flushes_listed == self._flushes

    def list_for_flush(self) -> None:
        """A flush covers the packs that other shards wrote too, so learn of them soon."""
        self._flushes += 1
        self.wanted.notify()

    def read_again(self) -> None:
        self.ownership_version += 1
        self.wanted.notify()

    def knows_victims_of(self, tombstone: TombstoneRecord) -> bool:
        """Whether the index has every cataloged block that this tombstone could invalidate."""
        if tombstone.body.scope or not self._coverage:
            return True
        if self.loading:
            return False
        slots = np.frombuffer(tombstone.body.slots, "<u2")
        return self._kept is None or bool(len(slots) and self._kept[slots].all())

    def learn_of(self, packs: list[str]) -> None:
        self._told += packs[: MAX_PACKS_TOLD - len(self._told)]
        self._was_told.notify()

    async def load_told(self) -> None:
        """Catalogs the packs that other members have told of, without waiting for a listing."""
        while True:
            notified, names, self._told = self._was_told.next, self._told, []
            if names := [name for name in names if name not in self._catalog.packs]:
                await self._load(Kind.MANIFEST, names, self._pack_reader(), lambda _: self.now())
            await notified.wait()

    def now(self) -> float:
        """The time by the store's clock."""
        return time.monotonic() + self._clock_offset_s

    def fingerprints(self, keyspace: Keyspace, keys: bytes) -> Fingerprints:
        return self._fingerprinter(keyspace.tenant, encode(keyspace.contract)).fingerprints(keys)

    def scopes(self, keyspace: Keyspace) -> frozenset[bytes]:
        return self._packs.scopes(keyspace.tenant, keyspace.contract)

    def unreadable(self) -> Counter[str]:
        return Counter(why.value for each in self.refused.values() for why in each.values())

    def damaged(self) -> list[str]:
        """The paths of the objects that need repair, the tombstones first."""
        kinds = (Kind.TOMBSTONE, Kind.MANIFEST, Kind.RENEWAL)
        refused = ((kind, *each) for kind in kinds for each in self.refused[kind].items())
        return [kind.path(name) for kind, name, why in refused if why is Trouble.CORRUPT]

    async def sync(self) -> None:
        """Makes one pass over the store. Raises ColdFault if it could not finish."""
        ownership_version, catalog = self.ownership_version, self._catalog
        coverage, read_pack, flushes = self._coverage, self._pack_reader(), self._flushes
        await self._read_keys()
        if (tenants := self._tenants()) != self._packs.tenants:
            self._packs.tenants = tenants
            self.refused[Kind.MANIFEST].clear()
        # Only these can be taken as deleted. What this shard adds later may miss the listing.
        packs = dict(catalog.packs)
        tombstones = {
            name: each
            for name, each in catalog.tombstones.items()
            if each.written_at
            and not (each.is_hearsay and self.now() < each.written_at + fmt.SETTLE_S)
        }

        tombstone_listing, new, gone_tombstones = await self._list(Kind.TOMBSTONE, tombstones)
        if not await self._load(
            Kind.TOMBSTONE, new, self._read_tombstone, _times(tombstone_listing)
        ):
            raise ColdFault(Trouble.FAILED, "a tombstone could not be fetched")
        catalog.unreadable_tombstones = {
            name: tombstone_listing.objects[name].written_at + self._settle_s
            for name, why in self.refused[Kind.TOMBSTONE].items()
            if why is not Trouble.OTHER_CLUSTER
        }
        self._version_read = ownership_version

        manifests, new, gone = await self._list(Kind.MANIFEST, packs)
        await self._forget([packs[name] for name in gone])
        for name in gone_tombstones:  # after the packs, which were also deleted first
            catalog.forget(tombstones[name])
        for pack in packs.values():
            pack.broken = False
        new += [
            name
            for name, pack in packs.items()
            if pack.coverage not in (None, coverage) and name in manifests.objects
        ]
        whole = await self._load(Kind.MANIFEST, new, read_pack, _times(manifests))
        self.unread = {
            name: manifests.objects[name].written_at
            for name in new
            if (name not in catalog.packs or catalog.packs[name].coverage not in (None, coverage))
            and self.refused[Kind.MANIFEST].get(name) is not Trouble.OTHER_CLUSTER
        }
        catalog.keep_foreign(self.refused[Kind.MANIFEST])
        self._version_done = ownership_version
        if whole:
            self._flushes_listed = flushes

        renewals, whole = await self._take_renewals(whole)
        used_before = self.used_bytes  # The listing will include this shard's writes so far.
        payloads = await self._listing(Kind.PAYLOAD)
        listed = await trio.to_thread.run_sync(
            _size_of, tombstone_listing, manifests, renewals, payloads
        )
        self.used_bytes += listed - used_before
        if not whole:
            raise ColdFault(Trouble.FAILED, "some objects could not be fetched")
        self.as_of = tombstone_listing.began_at

    async def keep_index_merged(self) -> None:
        catalog = self._catalog
        while True:
            await trio.sleep(_MERGE_TICK_S)
            if catalog.needs_merge:
                runs = catalog.index.take_runs()
                run = await trio.to_thread.run_sync(merged, runs, catalog.numbers())
                catalog.index.replace(runs, run)

    async def _read_keys(self) -> None:
        try:
            keyring = await trio.to_thread.run_sync(
                Keyring.read, self._key_file, abandon_on_cancel=True
            )
            if keyring.cluster_id != self.keyring.cluster_id:
                raise ConfigError(f"{self._key_file} is now another cluster's; restart to use it")
        except ConfigError as mistake:
            self._errors.note("cold_key", mistake)
            return
        if keyring != self.keyring:
            self.keyring = keyring
            self.refused[Kind.MANIFEST].clear()
            packs = self._catalog.packs.values()
            locked = [pack for pack in packs if pack.key_number not in keyring.keys]
            # Their key may come back, so the reclaimer must not take them for deleted.
            self.unread.update((pack.name, pack.written_at) for pack in locked)
            await self._forget(locked)

    async def _forget(self, packs: list[Pack]) -> None:
        for pack in packs:
            self._catalog.forget(pack)
            await trio.lowlevel.checkpoint()

    async def _take_renewals(self, whole: bool) -> tuple[Listing, bool]:
        listing, new, gone = await self._list(Kind.RENEWAL, dict(self.renewals))
        for name in gone:
            self.renewals.pop(name, None)
        whole &= await self._load(Kind.RENEWAL, new, self._read_renewal, _times(listing))
        for written_at, ids in list(self.renewals.values()):
            for name in fmt.names_in(ids):
                if pack := self._catalog.packs.get(name):
                    pack.renewed_at = max(pack.renewed_at, written_at)
            await trio.lowlevel.checkpoint()
        return listing, whole

    async def _listing(self, kind: Kind) -> Listing:
        began = time.monotonic()
        work = functools.partial(self._calls.adapter.list, kind.folder)
        listing = await self._calls.run(Stage.LIST, work, _LIST_TIMEOUTS)
        self._clock_offset_s = listing.began_at - began
        return listing

    async def _list(
        self, kind: Kind, known: Collection[str]
    ) -> tuple[Listing, list[str], list[str]]:
        listing = await self._listing(kind)
        refused = self.refused[kind].items()
        self.refused[kind] = {name: why for name, why in refused if name in listing.objects}
        return listing, *await trio.to_thread.run_sync(loading.compare, listing, known)

    def _pack_reader(self) -> Callable[[str, bytes, float], _Step]:
        return functools.partial(self._read_pack, self._kept, self._coverage)

    # Each of these runs on a worker thread, and returns what the trio thread is then to do.

    def _read_tombstone(self, name: str, data: bytes, written_at: float) -> _Step:
        tombstone = TombstoneRecord(
            name, fmt.unseal_tombstone(self.keyring, name, data), written_at
        )
        # Unless it has just started, a member may hold a block whose invalidation it has missed.
        # Likewise, any shard may have yet to get an erasure whose tombstone another has written.
        body = tombstone.body
        may_be_missed = body.is_erasure is True or (self.is_member and not body.scope)
        tombstone.is_unapplied = may_be_missed and self._version_read >= 0
        return functools.partial(self._catalog.add_tombstone, tombstone)

    def _read_pack(
        self, kept: SlotMask | None, coverage: int, name: str, data: bytes, written_at: float
    ) -> _Step:
        pack, fingerprints = self._packs.read(self.keyring, name, data, written_at, kept)
        pack.coverage = coverage

        def enter() -> None:
            if coverage == self._coverage and not self._catalog.is_full:
                self._catalog.add_pack(pack, fingerprints)

        return enter

    def _read_renewal(self, name: str, data: bytes, written_at: float) -> _Step:
        ids = fmt.unseal(self.keyring, name, data, fmt.Renewal)[1].packs
        return lambda: self.renewals.update({name: (written_at, ids)})

    async def _load(
        self,
        kind: Kind,
        names: list[str],
        read: Callable[[str, bytes, float], _Step],
        written_at: Callable[[str], float],
    ) -> bool:
        """Returns whether the store gave all that was asked for."""
        refused, whole = self.refused[kind], True
        names = [name for name in names if refused.get(name) not in _NOT_RETRIED]
        step = min(_LOADS_PER_CALL, len(names) // _LOADERS + 1)
        batches = (names[at : at + step] for at in range(0, len(names), step))

        def fetch(name: str, until: float) -> _Step | ColdFault:
            try:
                data = self._calls.adapter.get(kind.path(name), fmt.MAX_OBJECT_BYTES, until)
                return read(name, data, written_at(name))
            except ColdFault as fault:
                return fault.with_traceback(None)

        def fetch_all(batch: list[str], until: float) -> list[_Step | ColdFault]:
            return [fetch(name, until) for name in batch]

        async def load() -> None:
            nonlocal whole
            for batch in batches:
                if kind is Kind.MANIFEST and self._catalog.is_full:
                    return
                try:
                    outcomes = await self._calls.run(
                        Stage.LOAD, functools.partial(fetch_all, batch)
                    )
                except ColdFault:
                    whole = False
                    return
                pairs = zip(batch, outcomes, strict=True)
                answered = [await self._enter(kind, *pair) for pair in pairs]
                whole &= all(answered)
                if not any(answered):
                    return

        async with trio.open_nursery() as loaders:
            for _ in range(_LOADERS):
                loaders.start_soon(load)
        return whole

    async def _enter(self, kind: Kind, name: str, outcome: _Step | ColdFault) -> bool:
        """Returns whether the object's state is now known."""
        await trio.lowlevel.checkpoint()
        if not isinstance(outcome, ColdFault):
            self.refused[kind].pop(name, None)
            outcome()
            return True
        if outcome.trouble is Trouble.MISSING:  # It was reclaimed since it was listed.
            return kind is not Kind.TOMBSTONE
        if self.refused[kind].get(name) is not outcome.trouble:
            self._calls.note(Stage.LOAD, outcome)
        if is_outage(outcome) or outcome.trouble is Trouble.TRUNCATED:
            return False
        if isinstance(outcome, loading.ForeignPack):
            self._catalog.add_foreign(outcome.pack)
        self.refused[kind][name] = outcome.trouble
        return True


def _times(listing: Listing) -> Callable[[str], float]:
    return lambda name: listing.objects[name].written_at


def _size_of(*listings: Listing) -> int:
    return sum(each.size_bytes for listing in listings for each in listing.objects.values())
