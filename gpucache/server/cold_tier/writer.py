"""Write-behind: packs the blocks that were put or used, and uploads them. Trio thread.

A request only queues keys here. Blocks are held just while one pack's worth is copied out.
"""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import trio

from gpucache.cold import backlog, pack
from gpucache.cold import format as fmt
from gpucache.cold.catalog import Catalog, Pack
from gpucache.cold.faults import ColdFault
from gpucache.cold.format import Fingerprints
from gpucache.contract import KEY_BYTES, encode, select_keys
from gpucache.errors import Fault
from gpucache.memory.budget import MemoryBudget
from gpucache.memory.spans import Spans
from gpucache.server.cold_tier.calls import Calls, Stage, timeouts_for
from gpucache.server.cold_tier.sync import CatalogSync
from gpucache.server.error_counts import ErrorCounts
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.server.settings import ColdSettings
from gpucache.server.signal import Signal
from gpucache.store.keyspaces import Keyspace
from gpucache.store.memory_store import MemoryStore
from gpucache.store.segments import HOST
from gpucache.store.slots import Rows

PACK_BYTES = 64 << 20  # a refill spends two requests on opening each
_MAX_NOTED_BYTES = 4 << 20
INDEX_BYTES = backlog.SIZE_BYTES + 4 * _MAX_NOTED_BYTES
_BYTES_PER_BLOCK = 256  # its name while it is on its way, and its part of the manifest
_UPLOADS = 4
_TICK_S = 0.01
_USE_MEMORY_S = 5.0  # a chain that is read again within this long is not looked at again
_MAX_USES = 4096
_PUBLISH_WITHIN_S = 0.4 * fmt.SETTLE_S  # the rest is for the last PUT, and whatever delays it
_RETRY_RANGE_S = (0.05, 5.0)


@dataclass(frozen=True, slots=True)
class _PendingPack:
    keyspace: Keyspace
    keys: bytes
    names: list[bytes]
    fingerprints: Fingerprints
    draft: pack.Draft
    staging_bytes: int
    give_up_at: float


class Writer:
    """The blocks on their way to the store: as notes, in the backlog, and then in pending packs.

    Only the trio thread calls it, and no call waits. A failed upload is tried again for some
    minutes, and then its blocks are queued anew. A block that is evicted first, or does not fit the
    queue, is counted in `lost_blocks`.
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
        self.written_blocks = self.written_bytes = self.lost_blocks = 0
        self.watchers: list[Callable[[str, bytes], None]] = []
        self._is_flushing = False
        self._settings = settings
        self._calls = calls
        self._catalog = catalog
        self._sync = sync
        self._blocks = blocks = store.blocks
        self._sweep = store.sweep
        self._memory = segment_memory
        self._budget = budget
        self._errors = errors
        self._on_progress = on_progress
        # A pack must fill well before its first block is evicted, and reclaim needs many.
        limits = (blocks.tiers[HOST].size.room_bytes, settings.size or 1 << 60)
        self._backlog = backlog.Backlog(
            min(PACK_BYTES, settings.buffer_memory // 4, min(limits) // 16),
            settings.buffer_memory // 4 // _BYTES_PER_BLOCK,
            linger_s,
        )
        self._noted: deque[tuple[Keyspace, bytes]] = deque()
        self._noted_bytes = 0
        self._uses: set[tuple[int, bytes]] = set()
        self._uses_end_at = 0.0
        self._under_way: set[bytes] = set()  # by name
        self._staged_bytes = 0
        self._other_queued_bytes = 0  # of the blocks in notes and in pending packs
        self._uploads = trio.Semaphore(_UPLOADS)
        self._wake = Signal()

    @property
    def queued_blocks(self) -> int:
        return self._noted_bytes // KEY_BYTES + self._backlog.blocks + len(self._under_way)

    @property
    def queued_bytes(self) -> int:
        return self._backlog.size_bytes + self._other_queued_bytes

    @property
    def idle(self) -> bool:
        return not (self.queued_blocks or self._staged_bytes)

    def note_put(self, keyspace: Keyspace, keys: bytes) -> None:
        if self._noted_bytes + len(keys) > _MAX_NOTED_BYTES:
            self.lost_blocks += len(keys) // KEY_BYTES
            return
        self._noted.append((keyspace, keys))
        self._noted_bytes += len(keys)
        self._other_queued_bytes += _blocks_bytes(keyspace, keys)
        self._wake.notify()

    def note_use(self, keyspace: Keyspace, keys: bytes, now: float) -> None:
        """This renews the blocks' packs, and writes the blocks that the cold tier lacks."""
        if now >= self._uses_end_at or len(self._uses) >= _MAX_USES:
            self._uses = set()
            self._uses_end_at = now + min(_USE_MEMORY_S, self._settings.retention_seconds / 8)
        if keys and (use := (keyspace.id, keys[-KEY_BYTES:])) not in self._uses:
            self._uses.add(use)
            self.note_put(keyspace, keys)

    def note_invalidation(self, keyspace: Keyspace, keys: bytes) -> None:
        """The tombstone covers the copies that are on their way, so a later put must be written."""
        self._under_way.difference_update(keyspace.names(keys).tolist())

    def flush(self) -> None:
        """From here on, no block waits for others to fill its pack."""
        self._is_flushing = True

    async def run(self) -> None:
        async with trio.open_nursery() as uploads:
            while True:
                notified = self._wake.next
                await self._sort_notes()
                while keyspace := self._due():
                    if pending := await self._gather(keyspace):
                        uploads.start_soon(self._deliver, pending)
                    await self._sort_notes()
                if not self._backlog.blocks:
                    self._on_progress()
                    await notified.wait()
                await trio.sleep(_TICK_S)

    async def _sort_notes(self) -> None:
        """Moves notes to the backlog in batches, since a look at the catalog has a fixed cost."""
        while self._noted:
            keyspace, keys = self._noted.popleft()
            while self._noted and self._noted[0][0] is keyspace and len(keys) < 1024 * KEY_BYTES:
                keys += self._noted.popleft()[1]
            self._noted_bytes -= len(keys)
            self._other_queued_bytes -= _blocks_bytes(keyspace, keys)
            wanted = self._not_stored(keyspace, keys)
            if self._staging_bytes(keyspace, 1) > self._settings.buffer_memory:
                self._errors.note("cold_write", "a block is too large; raise cold.buffer_memory")
                self.lost_blocks += len(wanted)
            else:
                self.lost_blocks += self._backlog.add(keyspace, wanted, trio.current_time())
            await trio.lowlevel.checkpoint()

    def _not_stored(self, keyspace: Keyspace, keys: bytes) -> list[bytes]:
        located, now = (
            self._catalog.locate(self._sync.fingerprints(keyspace, keys)),
            self._sync.now(),
        )
        for each in set(located):
            if each is not None:
                each.used_at = now
        pairs = zip(keyspace.names(keys).tolist(), located, strict=True)
        under_way = self._under_way
        return [name[-KEY_BYTES:] for name, at in pairs if at is None and name not in under_way]

    def _due(self) -> Keyspace | None:
        keyspace = self._backlog.due(trio.current_time(), at_once=self._is_flushing)
        if keyspace is None or self._catalog.is_full:
            return None
        wanted = self._staging_bytes(keyspace, self._backlog.pack_blocks(keyspace))
        return keyspace if self._staged_bytes + wanted <= self._settings.buffer_memory else None

    async def _gather(self, keyspace: Keyspace) -> _PendingPack | None:
        keys = b"".join(self._backlog.take(keyspace, trio.current_time()))
        names = keyspace.names(keys)
        rows = self._blocks.index.find(names)
        here = (rows >= 0) & ~self._sweep.covers(names) & (keyspace in self._blocks.keyspaces)
        fingerprints = self._sync.fingerprints(keyspace, keys)
        here[self._catalog.in_doubt(fingerprints)] = False
        self.lost_blocks += int((~here).sum())
        if not here.any():
            return None
        keys, fingerprints = select_keys(keys, here), fingerprints[here]
        # These blocks are in memory and in no doubt, so they were put after every known tombstone.
        after = sorted(self._catalog.tombstones_of(fingerprints, self._sync.scopes(keyspace)))[
            : fmt.MAX_IDS
        ]
        contents = pack.Contents(
            keyspace.tenant,
            encode(keyspace.contract),
            keyspace.contract.block_bytes,
            keys,
            bytes.fromhex("".join(after)),
            self._settings.retention_seconds,
        )
        pending = _PendingPack(
            keyspace,
            keys,
            names[here].tolist(),
            fingerprints,
            pack.Draft(contents),
            self._staging_bytes(keyspace, len(fingerprints)),
            trio.current_time() + _PUBLISH_WITHIN_S,
        )
        self._under_way.update(pending.names)
        self._other_queued_bytes += _blocks_bytes(keyspace, keys)
        self._staged_bytes += pending.staging_bytes
        self._budget.charge("staging", pending.staging_bytes)
        try:
            await self._copy_out(rows[here], contents.block_bytes, pending.draft)
        except Fault as fault:
            self._errors.note("cold_write", fault)
            self.lost_blocks += len(fingerprints)
            self._finish(pending)
            return None
        return pending

    async def _copy_out(self, rows: Rows, block_bytes: int, draft: pack.Draft) -> None:
        source, on_gpu = self._memory.spans(rows, block_bytes)
        copy: Callable[[Spans, Spans], None] = self._memory.copy_by_gpu if on_gpu else Spans.copy_to
        with self._blocks.holding(rows):
            # A cancel waits for the thread, since the blocks must stay held until it ends.
            await trio.to_thread.run_sync(draft.fill, functools.partial(copy, source))

    async def _deliver(self, pending: _PendingPack) -> None:
        try:
            header, manifest = await trio.to_thread.run_sync(pending.draft.seal, self._sync.keyring)
            async with self._uploads:
                stored = await self._publish(pending)
            if stored is None:  # Blocks that are still in memory get another pack.
                self.note_put(pending.keyspace, pending.keys)
                return
            scopes = self._sync.scopes(pending.keyspace)
            published = Pack.of(header, manifest, stored, scopes, self._sync.now())
            self._catalog.add_pack(published, pending.fingerprints)
            self._sync.used_bytes += published.size_bytes
            self.written_blocks += published.blocks
            self.written_bytes += published.size_bytes
            for watcher in self.watchers:
                watcher(published.name, pending.keys)
        finally:
            self._finish(pending)

    async def _publish(self, pending: _PendingPack) -> bytes | None:
        """Returns the stored manifest, or None if time ran out. A retry sends the same bytes."""
        adapter, draft = self._calls.adapter, pending.draft
        pause_s, has_payload = _RETRY_RANGE_S[0], False
        while trio.current_time() < pending.give_up_at:
            try:
                if has_payload:
                    put_manifest = functools.partial(draft.put_manifest, adapter)
                    return await self._calls.run(Stage.WRITE, put_manifest)
                put_payload = functools.partial(draft.put_payload, adapter)
                await self._calls.run(Stage.WRITE, put_payload, timeouts_for(pending.staging_bytes))
                has_payload = True
            except ColdFault:
                await trio.sleep(pause_s)
                pause_s = min(2 * pause_s, _RETRY_RANGE_S[1])
        return None

    def _finish(self, pending: _PendingPack) -> None:
        self._under_way.difference_update(pending.names)
        self._other_queued_bytes -= _blocks_bytes(pending.keyspace, pending.keys)
        self._staged_bytes -= pending.staging_bytes
        self._budget.refund("staging", pending.staging_bytes)
        self._on_progress()

    def _staging_bytes(self, keyspace: Keyspace, blocks: int) -> int:
        return pack.staging_bytes(blocks, keyspace.contract.block_bytes) + blocks * _BYTES_PER_BLOCK


def _blocks_bytes(keyspace: Keyspace, keys: bytes) -> int:
    return len(keys) // KEY_BYTES * keyspace.contract.block_bytes
