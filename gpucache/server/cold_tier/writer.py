"""Write-behind: packs the blocks that were put or used, and uploads them. Trio thread.

Blocks are held just while one pack's worth is copied out.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import trio

from gpucache.base import packing
from gpucache.cold import backlog, pack
from gpucache.cold import format as fmt
from gpucache.cold.backlog import Chain, Group
from gpucache.cold.catalog import Catalog, Pack
from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.format import Fingerprints
from gpucache.cold.window import Window
from gpucache.contract import encode, select_keys
from gpucache.errors import Fault
from gpucache.memory.budget import MemoryBudget
from gpucache.memory.spans import Spans
from gpucache.server.cold_tier import intake
from gpucache.server.cold_tier.calls import Calls, Stage, timeouts_for
from gpucache.server.cold_tier.sync import CatalogSync
from gpucache.server.error_counts import ErrorCounts
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.server.settings import ColdSettings
from gpucache.server.signal import Signal
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Keyspace, Lease

PACK_BYTES = 64 << 20  # a refill spends two requests on opening each
INDEX_BYTES = backlog.SIZE_BYTES + 4 * intake.MAX_NOTED_BYTES
_BYTES_PER_BLOCK = 256  # its name while it is on its way, and its part of the manifest
_UPLOADS = 4
_TICK_S = 0.01
_PUBLISH_WITHIN_S = 0.4 * fmt.SETTLE_S  # the rest is for the last PUT, and whatever delays it
_RETRY_RANGE_S = (0.05, 5.0)
_MOST_PATIENCE = 8  # A pack that is as small as can be gets this many times its deadline at last.
_TIMED_OUT_SHARE = 0.5  # Nobody knows how much of an upload that timed out had arrived.


@dataclass(frozen=True, slots=True, eq=False)
class _PendingPack:
    keyspace: Keyspace
    contents: pack.Contents
    fingerprints: Fingerprints
    label_scope: bytes
    chains: list[Chain]
    draft: pack.Draft
    staging_bytes: int
    give_up_at: float


class Writer:
    """The blocks on their way to the store: as notes, in the backlog, and then in pending packs.

    Only the trio thread calls it, and no call waits. A failed upload is tried again for some
    minutes, and then its blocks are queued anew, as are those of one that is too large for the
    link. A block that is evicted first, or does not fit the queue, is counted in `lost_blocks`.
    """

    def __init__(
        self,
        settings: ColdSettings,
        calls: Calls,
        catalog: Catalog,
        sync: CatalogSync,
        store: MemoryStore,
        segment_memory: SegmentMemory,
        budget: MemoryBudget,
        errors: ErrorCounts,
        on_progress: Callable[[], None],
        linger_s: float,
    ) -> None:
        self.written_blocks = self.written_bytes = 0
        self.watchers: list[Callable[[str, bytes], None]] = []
        self._is_flushing = False
        self._settings = settings
        self._calls = calls
        self._catalog = catalog
        self._sync = sync
        self._contents = store.contents
        self._memory = segment_memory
        self._budget = budget
        self._errors = errors
        self._on_progress = on_progress
        # A pack must fill well before its first block is evicted, and reclaim needs many.
        room_bytes = min(store.room.host_bytes, settings.size or 1 << 60)
        self._pack_bytes = min(PACK_BYTES, settings.buffer_memory // 4, room_bytes // 16)
        most_blocks = settings.buffer_memory // 4 // _BYTES_PER_BLOCK
        turnover = intake.Turnover(store).of
        self._backlog = backlog.Backlog(self._pack_bytes, most_blocks, linger_s, turnover)
        retention_s = settings.retention_seconds
        self._intake = intake.Intake(store, catalog, sync, self._backlog, retention_s)
        self._window = Window(self._pack_bytes, _UPLOADS * self._pack_bytes)
        self._pending: set[_PendingPack] = set()
        self._pending_bytes = self._staged_bytes = 0
        self._uploads = trio.Semaphore(_UPLOADS)
        self._admitting = trio.StrictFIFOLock()
        self._wake, self._landed = Signal(), Signal()

    @property
    def lost_blocks(self) -> int:
        return self._intake.lost_blocks

    @property
    def queued_blocks(self) -> int:
        return self._intake.blocks + self._backlog.blocks + len(self._intake.under_way)

    @property
    def queued_bytes(self) -> int:
        return self._intake.size_bytes + self._backlog.size_bytes + self._pending_bytes

    @property
    def idle(self) -> bool:
        return not (self.queued_blocks or self._pending)

    @property
    def flushed_packs(self) -> int:
        """How many of the packs on their way a flush or an erasure has covered since."""
        return sum(
            not set(fmt.names_in(each.contents.after)).issuperset(
                self._catalog.flushes_of(self._sync.scopes(each.keyspace) | {each.label_scope})
            )
            for each in self._pending
        )

    def note_put(self, lease: Lease, keys: bytes) -> None:
        if _staging_bytes(1, lease.block_bytes) > self._settings.buffer_memory:
            self._errors.note("cold_write", "a block is too large; raise cold.buffer_memory")
            self._intake.lost_blocks += lease.held * lease.is_fill
            return
        self._intake.note(lease.keyspace, keys, self._intake.chain_of(lease.transfer))
        self._wake.notify()

    def note_use(self, pin: Lease, keys: bytes, now: float) -> None:
        """This renews the blocks' packs, and writes the blocks that the cold tier lacks."""
        if keys and self._intake.is_new_use(pin.keyspace, keys, now):
            self.note_put(pin, keys)

    def note_invalidation(self, keyspace: Keyspace, keys: bytes) -> None:
        """The tombstone covers the copies that are on their way, so a later put must be written."""
        for name in keyspace.names(keys).tolist():
            self._intake.under_way.pop(name, None)

    def note_erasure(self, label_scope: bytes) -> None:
        for each in self._pending:
            if each.label_scope == label_scope:
                self.note_invalidation(each.keyspace, each.contents.keys)

    def flush(self) -> None:
        """From here on, no block waits for others to fill its pack."""
        self._is_flushing = True

    async def run(self) -> None:
        async with trio.open_nursery() as uploads:
            while True:
                notified = self._wake.next
                await self._intake.sort()
                while group := self._due():
                    if pending := await self._gather(group):
                        uploads.start_soon(self._deliver, pending)
                    await self._intake.sort()
                if not self._backlog.blocks:
                    self._on_progress()
                    await notified.wait()
                await trio.sleep(_TICK_S)

    def _due(self) -> Group | None:
        self._backlog.pack_bytes = min(self._pack_bytes, self._window.size_bytes)
        group = self._backlog.due(trio.current_time(), at_once=self._is_flushing)
        if group is None or self._catalog.is_full:
            return None
        blocks = self._backlog.pack_blocks(group)
        staging_bytes = self._staged_bytes + _staging_bytes(blocks, group.block_bytes)
        return group if staging_bytes <= self._settings.buffer_memory else None

    async def _gather(self, group: Group) -> _PendingPack | None:
        keyspace, taken = group.keyspace, self._backlog.take(group, trio.current_time())
        keys, keyring = b"".join(taken), self._sync.keyring
        here, attributes, is_packed, checksums = self._contents.describe(keyspace, keys)
        fingerprints = self._sync.fingerprints(keyspace, keys)
        label_scope = fmt.label_scope(keyring, keyspace.tenant, group.label)
        here[self._catalog.in_doubt(fingerprints, label_scope)] = False
        self._intake.lost_blocks += int((~here).sum())
        # A block that was stored anew since it was queued has been queued again.
        here &= (attributes["label"] == group.label) & (is_packed == group.is_packed)
        here &= (attributes["expires_ms"] > 0) == (group.expiry_class > 0)
        here &= np.array([not each for each in self._intake.copies(keyspace, keys, attributes)])
        if not here.any():
            return None
        keys, fingerprints = select_keys(keys, here), fingerprints[here]
        chains = list({id(each): each for each in taken.values()}.values())
        heads = dict.fromkeys(itertools.chain.from_iterable(chains))
        # These blocks are in memory and in no doubt, so they were put after every known tombstone.
        after = self._catalog.tombstones_of(
            fingerprints, self._sync.scopes(keyspace) | {label_scope}
        )
        contents = pack.Contents(
            keyspace.tenant,
            encode(keyspace.contract),
            group.block_bytes,
            keys,
            bytes.fromhex("".join(after[: fmt.MAX_IDS])),
            self._settings.retention_seconds,
            bytes.fromhex("".join(itertools.islice(heads, fmt.MAX_HEADS))),
            group.label,
            int(attributes["expires_ms"][here].min()),
            packing.VERSION if group.is_packed else 0,
            checksums[here].tobytes() if checksums[here].any() else b"",
        )
        sizes = (
            _staging_bytes(len(fingerprints), group.block_bytes),
            trio.current_time() + _PUBLISH_WITHIN_S,
        )
        parts = (contents, fingerprints, label_scope, chains, pack.Draft(contents))
        self._begin(pending := _PendingPack(keyspace, *parts, *sizes))
        try:
            await self._copy_out(pending)
        except Fault as fault:
            self._errors.note("cold_write", fault)
            self._intake.lost_blocks += len(fingerprints)
            self._finish(pending)
            return None
        return pending

    async def _copy_out(self, pending: _PendingPack) -> None:
        with self._contents.holding(pending.keyspace, pending.contents.keys) as placement:
            source, on_gpu = self._memory.spans(placement)
            copy: Callable[[Spans, Spans], None]
            copy = self._memory.copy_by_gpu if on_gpu else Spans.copy_to
            # A cancel waits for the thread, since the blocks must stay held until it ends.
            await trio.to_thread.run_sync(pending.draft.fill, functools.partial(copy, source))

    async def _deliver(self, pending: _PendingPack) -> None:
        keyspace, keys = pending.keyspace, pending.contents.keys
        try:
            header, manifest = await trio.to_thread.run_sync(pending.draft.seal, self._sync.keyring)
            async with self._uploads:
                stored = await self._publish(pending)
            if stored is None:  # Blocks that are still in memory get another pack.
                self._intake.note(keyspace, keys, pending.chains[0])
                self._wake.notify()
                return
            scopes, now = self._sync.scopes(keyspace), self._sync.now()
            published = Pack.of(header, manifest, stored, scopes, now, pending.label_scope)
            self._catalog.add_pack(published, pending.fingerprints)
            self._sync.used_bytes += published.size_bytes
            self.written_blocks += published.blocks
            self.written_bytes += published.size_bytes
            for watcher in self.watchers:
                watcher(published.name, keys)
        finally:
            self._finish(pending)

    async def _publish(self, pending: _PendingPack) -> bytes | None:
        """Returns the stored manifest, or None if it was given up. A retry sends the same bytes."""
        put_manifest = functools.partial(pending.draft.put_manifest, self._calls.adapter)
        pause_s, has_payload, patience = _RETRY_RANGE_S[0], False, 1
        while trio.current_time() < pending.give_up_at:
            try:
                if has_payload:
                    return await self._calls.run(Stage.WRITE, put_manifest)
                if not (has_payload := await self._put_payload(pending, patience)):
                    return None
            except ColdFault as fault:
                if fault.trouble is Trouble.TIMEOUT and not has_payload:
                    patience = min(2 * patience, _MOST_PATIENCE)
                await trio.sleep(pause_s)
                pause_s = min(2 * pause_s, _RETRY_RANGE_S[1])
        return None

    async def _put_payload(self, pending: _PendingPack, patience: int) -> bool:
        """Returns False, having sent nothing, if the pack is too large or too late for the link."""
        calls, window, size_bytes = self._calls, self._window, pending.contents.plain_bytes
        async with self._admitting:
            while not window.admits(size_bytes):
                await self._landed.next.wait()
        now, timeouts, moved_share = trio.current_time(), timeouts_for(size_bytes), None
        is_too_large = size_bytes > 2 * max(window.size_bytes, pending.contents.block_bytes)
        if is_too_large or now >= pending.give_up_at:
            return False
        put = functools.partial(pending.draft.put_payload, calls.adapter)
        flight = window.begin(size_bytes, timeouts * calls.timeout_s, now)
        try:
            await calls.run(Stage.WRITE, put, patience * timeouts)
            moved_share = 1.0
        except ColdFault as fault:
            moved_share = _TIMED_OUT_SHARE if fault.trouble is Trouble.TIMEOUT else None
            raise
        finally:
            window.end(flight, trio.current_time(), moved_share)
            self._landed.notify()
        return True

    def _begin(self, pending: _PendingPack) -> None:
        contents, name = pending.contents, pending.draft.name
        names = pending.keyspace.names(contents.keys).tolist()
        self._intake.under_way.update(dict.fromkeys(names, intake.Copy(name, contents.expires_ms)))
        for chain in pending.chains:
            if len(chain) < fmt.MAX_HEADS:
                chain[name] = None
        self._pending.add(pending)
        self._pending_bytes += contents.plain_bytes
        self._staged_bytes += pending.staging_bytes
        self._budget.charge("staging", pending.staging_bytes)

    def _finish(self, pending: _PendingPack) -> None:
        under_way = self._intake.under_way
        for name in pending.keyspace.names(pending.contents.keys).tolist():
            if name in under_way and under_way[name].name == pending.draft.name:
                del under_way[name]
        self._pending.remove(pending)
        self._pending_bytes -= pending.contents.plain_bytes
        self._staged_bytes -= pending.staging_bytes
        self._budget.refund("staging", pending.staging_bytes)
        self._on_progress()


def _staging_bytes(blocks: int, block_bytes: int) -> int:
    return pack.staging_bytes(blocks, block_bytes) + blocks * _BYTES_PER_BLOCK
