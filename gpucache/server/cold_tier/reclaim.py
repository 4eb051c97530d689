"""Renews the packs that are in use, and deletes what is expired or over the limit. Trio thread."""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Reversible

import trio

from gpucache.cold import format as fmt
from gpucache.cold import reclaim
from gpucache.cold.catalog import Catalog, Pack
from gpucache.cold.faults import ColdFault
from gpucache.cold.format import Kind
from gpucache.cold.stores.interface import delete_verified
from gpucache.server.cold_tier.calls import Calls, Stage
from gpucache.server.cold_tier.sync import CatalogSync
from gpucache.server.signal import Signal
from gpucache.server.timings import Timings

_DELETERS = 8
_PACKS_PER_RENEWAL = 4096
_CROWDED_TOMBSTONES_SHARE = 0.25


class Reclaimer:
    """Deletes packs, renewals and tombstones that are no longer needed. Trio thread.

    A pack that could not be deleted stays queued. Deletions are ordered so that any shard can
    finish one that was cut short.
    """

    def __init__(self, calls: Calls, catalog: Catalog, sync: CatalogSync, timings: Timings) -> None:
        self.reclaimed_packs = 0
        self.queued = 0
        self._queue: deque[tuple[Pack, float]] = deque()  # each with its last use when chosen
        self._calls = calls
        self._catalog = catalog
        self._sync = sync
        self._timings = timings
        self._wake = Signal()

    def check_limits(self) -> None:
        if self._excess() or self._catalog.flushed:
            self._wake.notify()

    async def run(self) -> None:
        """Judges age by the last complete sync's time, since renewals are known only up to then."""
        cleaned_as_of = -math.inf
        while True:
            notified, as_of = self._wake.next, self._sync.as_of
            if self._excess() or as_of > cleaned_as_of:
                packs = list(self._catalog.packs.values())
                chosen = await trio.to_thread.run_sync(
                    reclaim.victims, packs, self._excess(), as_of
                )
                self._queue_first(chosen)
            self._queue_first(self._catalog.flushed)
            await self._work_off_queue()
            if as_of > cleaned_as_of:
                cleaned_as_of = as_of
                foreign = self._catalog.foreign.values()
                self._queue_first([each for each in foreign if each.has_expired(as_of)])
                await self._delete_spent_renewals()
                await self._delete_spent_tombstones(as_of)
                await self._work_off_queue()
            with trio.move_on_after(self._timings.cold_delete_retry_s):
                await notified.wait()

    async def renew(self) -> None:
        """Writes renewals. The next sync reads them back, and learns their time from the store."""
        packs = list(self._catalog.packs.values())
        due = await trio.to_thread.run_sync(reclaim.due_for_renewal, packs)
        with contextlib.suppress(ColdFault):
            for at in range(0, len(due), _PACKS_PER_RENEWAL):
                ids = bytes.fromhex(
                    "".join(pack.name for pack in due[at : at + _PACKS_PER_RENEWAL])
                )
                name = fmt.new_name()
                data = fmt.seal(self._sync.keyring, name, fmt.Renewal(ids))
                put = functools.partial(self._calls.adapter.put, Kind.RENEWAL.path(name), data)
                await self._calls.run(Stage.RENEW, put)

    def _queue_first(self, packs: Reversible[Pack]) -> None:
        """A pack whose deletion has failed is queued already."""
        queued = {pack for pack, _ in self._queue}
        new = (pack for pack in reversed(packs) if pack.retention_s and pack not in queued)
        self._queue.extendleft((pack, pack.last_use) for pack in new)

    def _excess(self) -> reclaim.Excess:
        return reclaim.Excess(
            reclaim.over(self._sync.used_bytes, self._calls.adapter.limit_bytes),
            reclaim.over(self._catalog.size_bytes, self._catalog.limit_bytes),
        )

    async def _work_off_queue(self) -> None:
        """One attempt at each. What fails goes to the back, behind all that is chosen next."""
        self.queued = len(self._queue)
        attempts, failed = iter(range(self.queued)), []

        async def delete() -> None:
            for _ in attempts:
                pack, last_use = self._queue.popleft()
                is_due = pack.deleting or pack.flushed or pack.last_use == last_use
                is_known = pack.name in self._catalog.packs or pack.name in self._catalog.foreign
                if is_due and is_known and not await self._delete_pack(pack):
                    failed.append((pack, last_use))

        async with trio.open_nursery() as deleters:
            for _ in range(_DELETERS):
                deleters.start_soon(delete)
        self._queue.extend(failed)
        self.queued = len(failed)

    async def _delete_pack(self, pack: Pack) -> bool:
        """The manifest goes last, so that a deletion cut short is taken up again by any shard."""
        pack.deleting = True
        for kind in (Kind.PAYLOAD, Kind.MANIFEST):
            if not await self._delete(kind, pack.name):
                return False
        if self._catalog.forget(pack):  # A sync may have noticed the deletion first.
            self._sync.used_bytes -= pack.size_bytes
        self.reclaimed_packs += 1
        return True

    async def _delete_spent_renewals(self) -> None:
        sync = self._sync
        for name, (written_at, ids) in list(sync.renewals.items()):
            await trio.lowlevel.checkpoint()
            spent = reclaim.is_spent(
                written_at, fmt.names_in(ids), self._catalog.packs, sync.unread
            )
            # During a sync, a pack may be missing only because it is yet to be loaded.
            if spent and written_at < sync.as_of and await self._delete(Kind.RENEWAL, name):
                sync.renewals.pop(name, None)

    async def _delete_spent_tombstones(self, as_of: float) -> None:
        """A tombstone is spent once every older pack has been seen, and it covers none of them."""
        catalog = self._catalog
        seen_until = min(as_of, min(self._sync.unread.values(), default=math.inf))
        settled_before = seen_until - self._timings.cold_settle_s
        # If tombstones crowd the catalog, even packs with live blocks go, to make room for more.
        crowded = catalog.tombstones_share > _CROWDED_TOMBSTONES_SHARE
        useless: set[Pack] = set()
        oldest_at = min((pack.written_at for pack in catalog.packs.values()), default=math.inf)
        for tombstone in list(catalog.tombstones.values()):
            await trio.lowlevel.checkpoint()
            if tombstone.written_at is None or tombstone.written_at >= settled_before:
                continue
            if killed := catalog.killed_by(tombstone):
                useless.update(pack for pack in killed if crowded or killed[pack] >= pack.blocks)
                continue
            # A member that lacks some of its slots must wait until no pack is as old as it.
            is_outlived = tombstone.written_at + self._timings.cold_settle_s < oldest_at
            is_spent = is_outlived or self._sync.knows_victims_of(tombstone)
            if is_spent and await self._delete(Kind.TOMBSTONE, tombstone.name):
                catalog.forget(tombstone)
        self._queue.extend(
            (pack, pack.last_use) for pack in useless if pack.retention_s and not pack.deleting
        )

    async def _delete(self, kind: Kind, name: str) -> bool:
        work = functools.partial(delete_verified, self._calls.adapter, kind.path(name))
        try:
            await self._calls.run(Stage.DELETE, work)
        except ColdFault:
            return False
        return True
