"""Refill: from packs back into memory. Trio thread.

Each piece of a chain is read into a fill of its own, so the store's rules for leases hold: an
invalidation voids it, its room is on the accounts, and only a commit makes it visible.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import trio

from gpucache.base.attributes import ATTRIBUTES
from gpucache.cold import format as fmt
from gpucache.cold.catalog import Catalog, Pack
from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.format import Kind
from gpucache.cold.pack import READ_STAGING_BYTES, OpenPack, ReadTarget, check_size
from gpucache.cold.window import Flight, Window
from gpucache.contract import KEY_BYTES, encode, prefix_length
from gpucache.errors import Cause, Fault
from gpucache.memory.budget import MemoryBudget
from gpucache.memory.checksums import CHECKSUM
from gpucache.server.cold_tier.calls import Calls, Stage, is_outage, timeouts_for
from gpucache.server.cold_tier.sync import CatalogSync
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.server.signal import Signal
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import UNMAP_WAIT_S, Keyspace, Lease

READERS = 16
# A request costs as much CPU as several megabytes do, so pieces grow once every reader has one. But
# a Get can use a chain's head alone, so no piece is far larger than all those before it together.
LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 8 << 20, 64 << 20
_PIECE_GROWTH = 7
_OPEN_PACKS = 16
_LEAST_SHARE = 0.25  # A read that timed out with nothing may have met an outage, not a slow link.
_HEAD_START_S_PER_BYTE = 0.01 / (64 << 20)  # of each pack's opening over the next one's
_MAX_BLOCKS = 1 << 15  # on their way at once
STAGING_BYTES = READERS * READ_STAGING_BYTES
INDEX_BYTES = (_OPEN_PACKS + 2 * READERS) * fmt.MAX_OBJECT_BYTES // 2 + _MAX_BLOCKS * 256


@dataclass(slots=True, eq=False)
class Piece:
    """Blocks that follow each other in their chain and lie in one pack. They are one read."""

    keyspace: Keyspace
    pack: Pack
    stamp: int  # of its first block
    ownership_version: int
    names: list[bytes] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    opened: OpenPack | None = None
    moved_share: float | None = None  # of its bytes, unless it failed for another cause than time
    done: bool = False
    short: Cause | None = Cause.COLD  # once it is done, why not all its blocks arrived

    @property
    def keys(self) -> list[bytes]:
        return [name[-KEY_BYTES:] for name in self.names]

    @property
    def manifest(self) -> fmt.Manifest:
        assert self.opened is not None
        return self.opened.manifest

    @property
    def size_bytes(self) -> int:
        return len(self.names) * self.keyspace.contract.block_bytes


class Refiller:
    """Cuts chains into pieces and reads them in parallel. Only the trio thread calls it.

    Every piece ends as `done`. One that fails commits no block, and its chain starts no later
    piece. A damaged pack is marked as broken and skipped until the next sync.
    """

    def __init__(
        self,
        calls: Calls,
        catalog: Catalog,
        sync: CatalogSync,
        store: MemoryStore,
        segment_memory: SegmentMemory,
        budget: MemoryBudget,
        progress: Signal,
    ) -> None:
        self.refilled_blocks = self.refilled_bytes = self.pending_bytes = 0
        self._calls = calls
        self._catalog = catalog
        self._sync = sync
        self._store = store
        self._memory = segment_memory
        self._budget = budget
        self._progress = progress
        self._pieces: dict[bytes, Piece] = {}  # by each of their blocks' names
        self._open: dict[str, OpenPack] = {}  # the least recently used first
        self._openers, self._readers = trio.Semaphore(READERS), trio.Semaphore(READERS)
        self._window = Window(READERS * _MOST_PIECE_BYTES, READERS * _MOST_PIECE_BYTES)
        self._admitting = trio.StrictFIFOLock()
        self._numbers = itertools.count(1)
        self._ordered, self._orders = trio.open_memory_channel[list[Piece]](_MAX_BLOCKS)

    def refill_matching(
        self, keyspace: Keyspace, keys: bytes, stamp: int, most_bytes: int
    ) -> list[Piece]:
        """Order what the chain lacks, up to the first block that is nowhere. No I/O.

        Returns the pieces to wait for, in order; others may have ordered some of them.
        """
        names, size = keyspace.names(keys), keyspace.contract.block_bytes
        self._store.contents.use(keyspace, keys, stamp)  # The head must not evict the tail.
        missing = self._store.contents.missing(keyspace.tenant, keyspace.contract, keys)
        missing = missing[: min(most_bytes // size, _MAX_BLOCKS - len(self._pieces))]
        located = self._catalog.locate(self._sync.fingerprints(keyspace, keys)[missing])
        share_bytes = min(len(missing) * size // READERS, _MOST_PIECE_BYTES)
        piece_bytes = ordered_bytes = 0
        awaited: dict[Piece, None] = {}
        new: list[Piece] = []
        for at, name, pack in zip(missing.tolist(), names[missing].tolist(), located, strict=True):
            if pack is None:
                break
            if name not in self._pieces:
                last = new[-1] if new else None
                if not (
                    last
                    and (last.pack, last.stamp - len(last.names)) == (pack, stamp - at)
                    and (len(last.names) + 1) * size <= min(piece_bytes, self._window.size_bytes)
                ):
                    new.append(Piece(keyspace, pack, stamp - at, self._sync.ownership_version))
                    piece_bytes = max(
                        min(share_bytes, _PIECE_GROWTH * ordered_bytes), LEAST_PIECE_BYTES
                    )
                new[-1].names.append(name)
                self._pieces[name] = new[-1]
                self.pending_bytes += size
                ordered_bytes += size
            awaited[self._pieces[name]] = None
        if new:
            self._ordered.send_nowait(new)
        return list(awaited)

    async def run(self) -> None:
        async with trio.open_nursery() as chains:
            async for pieces in self._orders:
                chains.start_soon(self._refill, pieces)

    async def _refill(self, pieces: list[Piece]) -> None:
        """Room is taken in the chain's order, and only for a pack that has proved to be there."""
        by_pack: dict[Pack, list[Piece]] = {}
        for piece in pieces:
            by_pack.setdefault(piece.pack, []).append(piece)
        opened = {pack: trio.Event() for pack in by_pack}
        started: list[Piece] = []
        async with trio.open_nursery() as readers:
            async with trio.open_nursery() as openers:
                openers.start_soon(self._open_packs, by_pack, opened)
                for piece in pieces:
                    await opened[piece.pack].wait()
                    if piece.opened is None or any(each.done and each.short for each in started):
                        break
                    flight = await self._admit(piece)
                    started.append(piece)
                    readers.start_soon(self._fetch, piece, flight)
                openers.cancel_scope.cancel()
            for piece in pieces[len(started) :]:
                self._finish(piece)

    async def _open_packs(
        self, by_pack: dict[Pack, list[Piece]], opened: dict[Pack, trio.Event]
    ) -> None:
        """Staggers the openings. Together, they would share the GIL and delay the first read."""
        async with trio.open_nursery() as openers:
            for pack, pieces in by_pack.items():
                openers.start_soon(self._open_pack, pieces, opened[pack])
                size_bytes = sum(each.size_bytes for each in pieces)
                with trio.move_on_after(size_bytes * _HEAD_START_S_PER_BYTE):
                    await opened[pack].wait()

    async def _open_pack(self, pieces: list[Piece], done: trio.Event) -> None:
        pack, keyspace = pieces[0].pack, pieces[0].keyspace
        with self._broken_on_fault(pack):
            opened = self._open.pop(pack.name, None) or await self._read_manifest(pack)
            if opened is not None:
                self._open[pack.name] = opened
                if len(self._open) > _OPEN_PACKS:
                    del self._open[next(iter(self._open))]
                keys = [key for piece in pieces for key in piece.keys]
                with self._noted(Stage.MANIFEST):
                    places = iter(opened.places(keyspace.tenant, encode(keyspace.contract), keys))
                for piece in pieces:
                    piece.opened, piece.places = opened, [next(places) for _ in piece.names]
        done.set()

    async def _read_manifest(self, pack: Pack) -> OpenPack | None:
        adapter, keyring = self._calls.adapter, self._sync.keyring

        def read(until: float) -> OpenPack:
            data = adapter.get(Kind.MANIFEST.path(pack.name), fmt.MAX_OBJECT_BYTES, until)
            return OpenPack(keyring, pack.name, data)

        async with self._openers:
            if self._calls.failing:
                return None
            head = functools.partial(check_size, adapter, pack.name, pack.payload_bytes)
            await self._calls.run(Stage.HEAD, head)
            if not pack.manifest:
                return await self._calls.run(Stage.MANIFEST, read)
            with self._noted(Stage.MANIFEST):  # Its key may have been retired.
                return OpenPack(keyring, pack.name, pack.manifest)

    async def _admit(self, piece: Piece) -> Flight:
        async with self._admitting:
            await self._readers.acquire()
            while not self._window.admits(piece.size_bytes):
                await self._progress.next.wait()
        allowed_s = timeouts_for(piece.size_bytes) * self._calls.timeout_s
        return self._window.begin(piece.size_bytes, allowed_s, trio.current_time())

    async def _fetch(self, piece: Piece, flight: Flight) -> None:
        store, tenant = self._store, piece.keyspace.tenant
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._broken_on_fault(piece.pack))
                if self._calls.failing or piece.pack.broken:
                    return
                holder = store.holders.connect(f"cold tier/{tenant}", tenant)
                stack.callback(store.disconnect, holder)
                number, contract = next(self._numbers), piece.keyspace.contract
                now, is_packed = trio.current_time(), bool(piece.manifest.packing)
                lease = store.open(
                    holder,
                    number,
                    contract,
                    now,
                    is_fill=True,
                    stamp=piece.stamp,
                    is_packed=is_packed,
                )
                stack.callback(store.release, holder, number)
                if lease.keyspace is not piece.keyspace:  # It was flushed or evicted meanwhile.
                    return
                short = await self._reserve(lease, b"".join(piece.keys))
                if lease.held:
                    await self._read(piece, lease)
                    self._commit(piece, lease)
                piece.short = short
        except Fault as refusal:
            piece.short = Cause.BUSY if refusal.cause is Cause.BUSY else Cause.COLD
        finally:
            self._readers.release()
            self._window.end(flight, trio.current_time(), piece.moved_share)
            self._finish(piece)

    async def _reserve(self, lease: Lease, keys: bytes) -> Cause | None:
        give_up_at = trio.current_time() + 2 * UNMAP_WAIT_S
        while True:
            notified, now = self._progress.next, trio.current_time()
            may_wait = now < give_up_at
            if reserved := self._store.reserve(lease, keys, now, may_wait=may_wait, is_copy=True):
                return reserved[1]
            with trio.move_on_after(UNMAP_WAIT_S / 4):
                await notified.wait()

    async def _read(self, piece: Piece, lease: Lease) -> None:
        assert piece.opened is not None
        count, moved = lease.held, 0
        spans = self._memory.spans(self._store.placement(lease))[0]
        destination = ReadTarget(spans, lease.filled_bytes, self._calls.note_arrival)
        places = np.array(piece.places)[lease.positions]
        read = functools.partial(piece.opened.read_into, self._calls.adapter, places, destination)
        self._store.begin_copy(lease.holder, lease.number, 0, count, is_fill=True)
        self._budget.charge("staging", READ_STAGING_BYTES)
        try:
            await self._calls.run(Stage.PAYLOAD, read, timeouts_for(spans.size_bytes))
            moved, piece.moved_share = count, 1
        except ColdFault as fault:
            if fault.trouble is Trouble.TIMEOUT:
                piece.moved_share = max(destination.filled_bytes / spans.size_bytes, _LEAST_SHARE)
            raise
        finally:
            destination.revoke()
            self._budget.refund("staging", READ_STAGING_BYTES)
            self._store.end_copy(lease, 0, moved)

    def _commit(self, piece: Piece, lease: Lease) -> None:
        """Checks tombstones and ownership again, which may have changed before the fill began."""
        if piece.ownership_version != self._sync.ownership_version:
            raise Fault(Cause.COLD, "the keys may have changed owners")
        fingerprints = self._sync.fingerprints(piece.keyspace, b"".join(piece.keys))[
            lease.positions
        ]
        count = prefix_length(np.array(self._catalog.still_serves(piece.pack, fingerprints)))
        attributes = np.full(count, np.array((piece.pack.label, piece.pack.expires_ms), ATTRIBUTES))
        if piece.manifest.checksums:
            places = np.array(piece.places)[lease.positions]
            checksums = np.frombuffer(piece.manifest.checksums, CHECKSUM)[places]
            self._store.forms.note_filled(lease, checksums)
        self._store.commit(lease.holder, lease.number, count, attributes)
        piece.pack.used_at = self._sync.now()
        self.refilled_blocks += count
        self.refilled_bytes += count * lease.filled_bytes

    def _finish(self, piece: Piece) -> None:
        piece.done, piece.opened = True, None
        for name in piece.names:
            del self._pieces[name]
        self.pending_bytes -= piece.size_bytes
        self._progress.notify()

    @contextlib.contextmanager
    def _noted(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except ColdFault as fault:
            self._calls.note(stage, fault)
            raise

    @contextlib.contextmanager
    def _broken_on_fault(self, pack: Pack) -> Iterator[None]:
        """Marks a damaged or missing pack, so that it is skipped and a put writes a new one."""
        try:
            yield
        except ColdFault as fault:
            self._open.pop(pack.name, None)
            pack.broken |= not is_outage(fault)
