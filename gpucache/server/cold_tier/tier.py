"""Puts the cold tier together, runs its tasks, and reports on it. Trio thread."""

import contextlib
from collections.abc import Callable

import numpy as np
import trio

from gpucache.base.sizes import format_size
from gpucache.cold.catalog import MANIFESTS_BYTES, Catalog
from gpucache.cold.faults import ColdFault
from gpucache.cold.keyring import key_file_of
from gpucache.cold.stores.opening import open_adapter
from gpucache.membership.ownership_table import SLOTS, SlotChange
from gpucache.memory.budget import MemoryBudget
from gpucache.server.cold_tier import refill, writer
from gpucache.server.cold_tier.calls import Calls
from gpucache.server.cold_tier.reclaim import Reclaimer
from gpucache.server.cold_tier.requests import ColdRequests
from gpucache.server.cold_tier.sync import CatalogSync
from gpucache.server.cold_tier.tombstones import Tombstones
from gpucache.server.error_counts import ErrorCounts, log
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.server.settings import ColdSettings, Settings
from gpucache.server.signal import Signal
from gpucache.server.timings import Timings
from gpucache.store.memory_store import MemoryStore
from gpucache.transport.wire.status import ColdStatus

_LOADING_PAUSE_S = 5.0  # the longest pause between syncs while the catalog is still loading
_MAX_DAMAGED = 16  # in a status report
_EFFECTS = {
    "tombstones": "the packs that are older serve nothing",
    "manifests": "no later tombstone is deleted",
    "renewals": "its packs may be reclaimed early",
}


def memory_needs(settings: ColdSettings) -> tuple[int, int]:
    """Returns the most staging memory and the most index memory that the cold tier takes."""
    if settings.location is None:
        return 0, 0
    catalog_bytes = settings.catalog_memory + MANIFESTS_BYTES
    index_bytes = catalog_bytes + writer.INDEX_BYTES + refill.INDEX_BYTES
    return settings.buffer_memory + refill.STAGING_BYTES, index_bytes


class ColdTier:
    """The cold tier's parts and tasks. Only the trio thread calls it.

    Trouble with the object store never ends a task: blocks miss, and the status says why. It
    notifies `progress` for the requests that wait on it, and waits on the same signal for new
    segments.
    """

    def __init__(
        self,
        settings: Settings,
        timings: Timings,
        store: MemoryStore,
        segment_memory: SegmentMemory,
        budget: MemoryBudget,
        progress: Signal,
        errors: ErrorCounts,
    ) -> None:
        self._settings = own = settings.cold
        self._timings = timings
        self._progress = progress
        self._advice: set[str] = set()
        assert own.location is not None
        self._location = own.location
        adapter = open_adapter(own.location, own.size, own.endpoint)
        key_file = own.key_file or key_file_of(settings.state_dir.absolute())
        listed = frozenset(entry.tenant for entry in settings.acl)

        def tenants() -> frozenset[str]:
            """A tenant that a reload has added counts from its first request."""
            return listed.union(store.tenants())

        self._catalog = catalog = Catalog(own.catalog_memory)
        self._calls = calls = Calls(
            adapter, own.timeout_seconds, errors, timings.cold_probe_pause_s
        )
        self._sync = sync = CatalogSync(
            calls, catalog, key_file, tenants, errors, timings.cold_settle_s
        )
        parts = (calls, catalog, sync)
        self._reclaimer = Reclaimer(*parts, timings)
        self._tombstones = Tombstones(*parts, self._wrote)
        self._refiller = refill.Refiller(*parts, store, segment_memory, budget, progress)
        self._writer = writer.Writer(
            own, *parts, store, segment_memory, budget, errors, self._wrote, timings.cold_linger_s
        )
        self.requests = ColdRequests(
            own.latency_ms, store, *parts, self._refiller, self._writer, self._tombstones
        )

    def follow_epoch(self, change: SlotChange, *, is_member: bool) -> None:
        """A member catalogs the slots that it keeps, and any other shard the whole store."""
        has_moved = change.gained.any() or change.lost.any()
        self._sync.follow(change.kept if is_member else None, may_have_missed=bool(has_moved))

    def await_slots(self) -> None:
        """Catalog no block until the first epoch, since a member's slots are not known before."""
        self._sync.is_member = True
        self._sync.follow(np.zeros(SLOTS, np.bool_), may_have_missed=False)

    def watch_packs(self, watcher: Callable[[str, bytes], None]) -> None:
        """Have `watcher` told the name and the keys of each pack that this shard publishes."""
        self._writer.watchers.append(watcher)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as tasks:
            for part in (self._writer, self._refiller, self._tombstones, self._reclaimer):
                tasks.start_soon(part.run)
            tasks.start_soon(self._calls.probe_while_failing)
            tasks.start_soon(self._sync.keep_index_merged)
            tasks.start_soon(self._keep_syncing)
            tasks.start_soon(self._sync.load_told)
            with trio.move_on_after(self._timings.cold_start_wait_s):
                while self._sync.loading:  # noqa: ASYNC110
                    await trio.sleep(0.005)
            task_status.started()

    async def finish_writing(self) -> None:
        """Write what is queued, for as long as the settings allow."""
        writer, within_s = self._writer, self._settings.flush_seconds
        writer.flush()
        report_at = trio.current_time()
        with trio.move_on_after(within_s):
            while not writer.idle or self._tombstones.pending:
                if trio.current_time() >= report_at:
                    left = (writer.queued_blocks, format_size(writer.queued_bytes))
                    log.info("flushing to the cold tier: %d blocks left (%s)", *left)
                    report_at += 1
                with trio.move_on_at(report_at):
                    await self._progress.next.wait()
            await self._reclaimer.renew()
            log.info("the cold tier is flushed")
            return
        log.warning("%d blocks were not flushed in %g s", writer.queued_blocks, within_s)

    def describe(self) -> ColdStatus:
        calls, catalog, sync, writer = self._calls, self._catalog, self._sync, self._writer
        return ColdStatus(
            location=self._location,
            state=self._state(),
            trouble=calls.trouble or (self._damage() if catalog.unreadable_tombstones else None),
            cluster=sync.keyring.cluster_id.hex(),
            key=sync.keyring.newest,
            blocks=catalog.blocks,
            packs=len(catalog.packs),
            tombstones=len(catalog.tombstones),
            unreadable=sync.unreadable(),
            stored_bytes=sync.used_bytes,
            limit_bytes=calls.adapter.limit_bytes,
            catalog_bytes=catalog.size_bytes,
            hit_blocks=self.requests.hit_blocks,
            hit_bytes=self.requests.hit_bytes,
            late_gets=self.requests.late_gets,
            skipped_gets=self.requests.skipped_gets,
            refilled_blocks=self._refiller.refilled_blocks,
            refilled_bytes=self._refiller.refilled_bytes,
            refilling_bytes=self._refiller.pending_bytes,
            written_blocks=writer.written_blocks,
            written_bytes=writer.written_bytes,
            lost_blocks=writer.lost_blocks,
            queued_blocks=writer.queued_blocks,
            queued_bytes=writer.queued_bytes,
            queued_tombstones=self._tombstones.pending,
            queued_deletions=self._reclaimer.queued,
            reclaimed_packs=self._reclaimer.reclaimed_packs,
            errors=calls.errors,
            damaged=sync.damaged()[:_MAX_DAMAGED],
            warning=calls.adapter.warning,
            flushed_packs=len(catalog.flushed) + writer.flushed_packs,
            flush_is_listed=sync.flush_is_listed,
        )

    def _state(self) -> str:
        if self._calls.failing or self._calls.cannot_list:
            return "failing"
        if self._sync.loading:
            return "loading"
        return "damaged" if self._catalog.unreadable_tombstones else "ready"

    def _damage(self) -> str | None:
        if damaged := self._sync.damaged():
            kind = damaged[0].partition("/")[0]
            return f"{damaged[0]} is damaged, so {_EFFECTS[kind]}; run gpucache cold repair"
        for name in self._catalog.unreadable_tombstones:
            return f"tombstones/{name} is of a later release, so {_EFFECTS['tombstones']}; upgrade"
        return None

    def _log_advice(self) -> None:
        advice = {each for each in (self._damage(), self._calls.adapter.warning) if each}
        for each in advice - self._advice:
            log.warning("cold tier: %s", each)
        self._advice = advice

    def _wrote(self) -> None:
        self._reclaimer.check_limits()
        self._progress.notify()

    async def _keep_syncing(self) -> None:
        """Syncs often after a change, since the keys' last owner may still be writing."""
        least_s, most_s = self._timings.cold_sync_pause_s
        most_s, pause_s = min(most_s, self._settings.retention_seconds / 4), least_s
        while True:
            notified = self._sync.wanted.next
            with contextlib.suppress(ColdFault):
                await self._sync.sync()
            self._log_advice()
            self._reclaimer.check_limits()
            longest_s = _LOADING_PAUSE_S if self._sync.loading else most_s
            with trio.move_on_after(min(pause_s, longest_s)):
                await notified.wait()
            pause_s = least_s if notified.is_set() else min(2 * pause_s, most_s)
            if not self._sync.loading:
                await self._reclaimer.renew()
