"""The memory behind the store's segments, and the tasks that make, move and destroy it.

The trio thread decides; worker threads make the slow calls.
"""

import functools
import os
from dataclasses import dataclass

import numpy as np
import trio

from gpucache.cuda.device import THREAD_STREAM, Device
from gpucache.errors import Fault
from gpucache.memory import mappings
from gpucache.memory.budget import Account, MemoryBudget
from gpucache.memory.spans import Spans
from gpucache.server.bell import Bell
from gpucache.server.error_log import ErrorLog
from gpucache.store.memory_store import MemoryStore
from gpucache.store.segments import Segment, TierName
from gpucache.store.slots import Rows, SegmentId
from gpucache.store.tier import UNMAP_PATIENCE_S, Tier

_ACCOUNTS: dict[TierName, Account] = {TierName.HOST: "host", TierName.GPU: "gpu"}


@dataclass(frozen=True, slots=True)
class Memory:
    fd: int
    mapping: mappings.Mapping

    def destroy(self) -> None:
        os.close(self.fd)
        self.mapping.close()


class Backing:
    def __init__(
        self, store: MemoryStore, budget: MemoryBudget, device: Device | None, errors: ErrorLog
    ) -> None:
        self.device = device
        self.memory: dict[SegmentId, Memory] = {}
        self._store = store
        self._budget = budget
        self._errors = errors

    def spans(self, rows: Rows, block_bytes: int) -> tuple[Spans, bool]:
        """Where these blocks lie in this process, and whether any is on the GPU."""
        slots = self._store.blocks.slots
        ids, inverse = np.unique(slots.segment[rows], return_inverse=True)
        mapped = [self.memory[each].mapping for each in ids.tolist()]
        bases = np.array([each.address for each in mapped], np.int64)
        on_gpu = any(isinstance(each, mappings.GpuMapping) for each in mapped)
        return Spans.of(bases[inverse] + slots.offset[rows], block_bytes), on_gpu

    def copy_by_gpu(self, source: Spans, target: Spans) -> None:
        """A worker thread. Nothing is still being copied when this returns or raises."""
        device = self.device
        assert device is not None
        with device.current():
            try:
                source.copy_to(target, functools.partial(device.copy, stream=THREAD_STREAM))
            finally:
                device.synchronize(THREAD_STREAM)

    def kernel_bytes(self) -> int:
        """What the kernel says the host segments take."""
        on_host = (
            each for each in self.memory.values() if isinstance(each.mapping, mappings.HostMapping)
        )
        return sum(os.fstat(each.fd).st_blocks * 512 for each in on_host)

    async def keep_segments(self, tier: Tier, changed: Bell) -> None:
        while True:
            ring = changed.next_ring
            if disposable := tier.disposable():
                await self._destroy(tier, disposable[0])
            elif order := tier.next_order():
                await self._make(tier, order)
            else:
                await ring.wait()

    async def move_blocks(self, wished: Bell) -> None:
        moves = self._store.moves
        while True:
            ring = wished.next_ring
            move = None if self._store.draining else moves.plan(trio.current_time())
            if move is None:
                # Room that was awaited may be given up on, and that rings no bell.
                with trio.move_on_after(UNMAP_PATIENCE_S):
                    await ring.wait()
                continue
            source, target = (
                self.spans(rows, move.block_bytes)[0] for rows in (move.sources, move.targets)
            )
            try:
                await trio.to_thread.run_sync(self.copy_by_gpu, source, target)
            except Fault as fault:
                self._errors.note("move", fault)
                moves.finish(move, copied=False)
            else:
                moves.finish(move, copied=True)

    def close(self) -> None:
        while self.memory:
            self.memory.popitem()[1].destroy()

    async def _make(self, tier: Tier, segment: Segment) -> None:
        try:
            memory = await trio.to_thread.run_sync(self._create, segment)
        except (OSError, Fault) as error:
            self._errors.note(f"{tier.name.value}_segment", error)
            tier.not_made(segment, trio.current_time())
        else:
            self.memory[segment.id] = memory
            self._budget.charge(_ACCOUNTS[tier.name], segment.size_bytes)
            tier.made(segment)

    def _create(self, segment: Segment) -> Memory:
        if segment.tier is TierName.HOST:
            return Memory(*mappings.create_host(segment.size_bytes, self.device))
        assert self.device is not None
        return Memory(*mappings.create_gpu(segment.size_bytes, self.device))

    async def _destroy(self, tier: Tier, segment: Segment) -> None:
        await trio.lowlevel.checkpoint()
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self.memory.pop(segment.id).destroy)
        self._budget.refund(_ACCOUNTS[tier.name], segment.size_bytes)
        tier.destroyed(segment)
