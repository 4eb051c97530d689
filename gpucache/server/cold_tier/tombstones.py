"""Makes invalidations, flushes and erasures durable. Trio thread."""

import functools
from collections.abc import Callable

import trio

from gpucache.cold import format as fmt
from gpucache.cold.catalog import Catalog, TombstoneRecord
from gpucache.cold.faults import ColdFault
from gpucache.cold.format import Kind, Tombstone
from gpucache.server.cold_tier.calls import Calls, Stage
from gpucache.server.cold_tier.sync import CatalogSync

MAX_PENDING = 1024
_MAX_SHARE = 0.5  # of the catalog
_WRITERS = 8
_RETRY_RANGE_S = (0.05, 5.0)


class Tombstones:
    """The queue of tombstones, and the tasks that write them. Only the trio thread calls it.

    A failed write is tried again until it succeeds. A tombstone that is still queued when the
    server dies is lost, so an invalidation is confirmed only once its tombstone is written.
    """

    def __init__(
        self, calls: Calls, catalog: Catalog, sync: CatalogSync, on_progress: Callable[[], None]
    ) -> None:
        self.pending = 0
        self._calls = calls
        self._catalog = catalog
        self._sync = sync
        self._on_progress = on_progress
        self._ordered, self._orders = trio.open_memory_channel[TombstoneRecord](MAX_PENDING)

    def add(self, body: Tombstone, name: str | None = None) -> TombstoneRecord | None:
        """Puts a tombstone in force on this shard, and queues it. Returns None if there is no room.

        It is durable once its `written_at` is set. Another shard may have written it already.
        """
        if self.pending >= MAX_PENDING or self._catalog.tombstones_share >= _MAX_SHARE:
            return None
        new = TombstoneRecord(name or fmt.new_name(), body, None)
        if (tombstone := self._catalog.add_tombstone(new)) is new:
            self.pending += 1
            self._ordered.send_nowait(tombstone)
        return tombstone

    async def run(self) -> None:
        async with trio.open_nursery() as writers:
            for _ in range(_WRITERS):
                writers.start_soon(self._write_each)

    async def _write_each(self) -> None:
        async for tombstone in self._orders:
            data = fmt.seal(self._sync.keyring, tombstone.name, tombstone.body)
            put = functools.partial(
                self._calls.adapter.put, Kind.TOMBSTONE.path(tombstone.name), data
            )
            pause_s = _RETRY_RANGE_S[0]
            while tombstone.written_at is None:
                try:
                    await self._calls.run(Stage.TOMBSTONE, put)
                    tombstone.written_at = self._sync.now()
                except ColdFault:
                    await trio.sleep(pause_s)
                    pause_s = min(2 * pause_s, _RETRY_RANGE_S[1])
            self.pending -= 1
            self._on_progress()
