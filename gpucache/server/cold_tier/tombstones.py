"""Makes invalidations durable. Trio thread."""

import functools
from collections.abc import Callable

import trio

from gpucache.cold import format as fmt
from gpucache.cold.catalog import Catalog, Grave
from gpucache.cold.format import Kind, Tombstone
from gpucache.cold.stores.interface import ColdFault
from gpucache.server.cold_tier.calls import Calls, Stage
from gpucache.server.cold_tier.sync import Survey

MAX_PENDING = 1024
_MAX_SHARE = 0.5  # of the catalog
_WRITERS = 8
_RETRY_RANGE_S = (0.05, 5.0)


class Tombstones:
    def __init__(
        self, calls: Calls, catalog: Catalog, survey: Survey, on_progress: Callable[[], None]
    ) -> None:
        self.pending = 0
        self._calls = calls
        self._catalog = catalog
        self._survey = survey
        self._on_progress = on_progress
        self._ordered, self._orders = trio.open_memory_channel[Grave](MAX_PENDING)

    def bury(self, tombstone: Tombstone) -> Grave | None:
        """It holds on this shard at once, and is durable when it has its time. None: no room."""
        if self.pending >= MAX_PENDING or self._catalog.graves_share >= _MAX_SHARE:
            return None
        grave = Grave(fmt.new_name(), tombstone, None)
        self._catalog.add_grave(grave)
        self.pending += 1
        self._ordered.send_nowait(grave)
        return grave

    async def run(self) -> None:
        async with trio.open_nursery() as writers:
            for _ in range(_WRITERS):
                writers.start_soon(self._write_each)

    async def _write_each(self) -> None:
        async for grave in self._orders:
            data = fmt.seal(self._survey.ring, grave.name, grave.tombstone)
            put = functools.partial(self._calls.adapter.put, Kind.TOMBSTONE.path(grave.name), data)
            pause_s = _RETRY_RANGE_S[0]
            while grave.written_at is None:
                try:
                    await self._calls.run(Stage.TOMBSTONE, put)
                    grave.written_at = self._survey.now()
                except ColdFault:
                    await trio.sleep(pause_s)
                    pause_s = min(2 * pause_s, _RETRY_RANGE_S[1])
            self.pending -= 1
            self._on_progress()
