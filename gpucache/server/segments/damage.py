"""Reads the blocks that clients have found damaged, to see whether they are. Trio thread."""

import functools
import math
from collections.abc import Callable

import numpy as np
import trio

from gpucache.errors import Fault
from gpucache.memory.checksums import read_crcs
from gpucache.memory.spans import Spans
from gpucache.server.error_counts import ErrorCounts
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.store.types import OnVerdicts, Suspects


class DamageFinder:
    """The rechecks that wait, which one worker thread does in order. The trio thread calls it.

    Each holds a pin, so the limits on leases bound them. Blocks that cannot be read are not taken
    for damaged.
    """

    def __init__(
        self, memory: SegmentMemory, errors: ErrorCounts, on_progress: Callable[[], None]
    ) -> None:
        self.damaged_blocks = 0
        self._memory = memory
        self._errors = errors
        self._on_progress = on_progress
        self._queue, self._queued = trio.open_memory_channel[tuple[Suspects, OnVerdicts]](math.inf)

    def find(self, suspects: Suspects, then: OnVerdicts) -> None:
        self._queue.send_nowait((suspects, then))

    async def run(self) -> None:
        async for suspects, then in self._queued:
            blocks, on_gpu = self._memory.spans(suspects.placement)
            copy = self._memory.copy_by_gpu if on_gpu else Spans.copy_to
            read = functools.partial(read_crcs, blocks, suspects.placement.sizes, copy)
            try:
                crcs = await self._memory.call_driver(read)
            except Fault as fault:
                self._errors.note("recheck", fault)
                crcs = suspects.crcs
            if count := int(np.count_nonzero(is_damaged := crcs != suspects.crcs)):
                self.damaged_blocks += count
                self._errors.note(
                    "damaged_block",
                    f"{count} blocks of the tenant {suspects.pin.keyspace.tenant!r} failed their "
                    "checksums and are dropped; check this machine's memory, and the engines that "
                    "map it",
                )
            then(is_damaged, trio.current_time())
            self._on_progress()
