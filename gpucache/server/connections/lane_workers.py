"""The threads and staging buffers that move the lanes' payloads, a short turn at a time.

A turn ends when its time is up, or when the client keeps it waiting. A slow client thus costs a
worker only moments, and whoever comes next gets one soon.
"""

import contextlib
import os
import time
from collections.abc import Hashable, Iterator
from enum import Enum, auto

import trio

from gpucache.memory.budget import MemoryBudget
from gpucache.security.hot_security import HotSecurity
from gpucache.server.connections.fairness import FairSemaphore
from gpucache.transport.tcp.lane_io import Lane
from gpucache.transport.tcp.payload import Receiver, Sender
from gpucache.transport.tcp.steps import Scratch, StepSizer
from gpucache.transport.wire.records import ByteViews

WORKERS = min(64, max(16, 4 * len(os.sched_getaffinity(0))))
# A step is longer than a client's, since the lanes of all clients share one GIL here: steps of
# 1 MiB made a crowded server 17 to 36% slower. Workers keep their priority, or a busy engine on the
# same machine would starve them.
STEP_BYTES = 2 << 20
_SCRATCH_BYTES = 2 * STEP_BYTES
STAGING_BYTES = WORKERS * _SCRATCH_BYTES
TURN_S = 0.2
PATIENCE_S = 0.05  # A worker waits this long for the socket to move one step.
_HURRIED_PATIENCE_S = 0.005  # It waits this long for a slow lane while others are ready.


class Turn(Enum):
    """How a lane fared in its turn."""

    KEPT_UP = auto()
    WAITED = auto()  # It moved a step or more, and then its socket kept the worker waiting.
    SLOW = auto()  # It kept the worker waiting before it had moved a step.


class LaneWorkers:
    """A bounded number of workers, each with one scratch. Only the trio thread calls it.

    If there are several tenants, each may have half of the workers. Its clients share them equally,
    and its slow lanes may have half of them. A turn that fails or is cancelled gives its worker
    back once the thread has ended.
    """

    def __init__(self, security: HotSecurity, budget: MemoryBudget, turn_s: float) -> None:
        self._security = security
        self._budget = budget
        self._turn_s = turn_s
        self._workers = trio.Semaphore(WORKERS)
        self._threads = trio.CapacityLimiter(WORKERS)  # Segments are made on other threads.
        self._shares: dict[tuple[str, int], tuple[FairSemaphore, trio.Semaphore]] = {}
        self._idle_scratch: list[Scratch] = []

    async def take_turn(
        self, tenant: str, client: Hashable, lane: Lane, payload: Sender | Receiver, last: Turn
    ) -> Turn:
        """Move some of the payload, or all of it. `last` is how the lane's last turn went."""
        share, slow_share = self._shares_of(tenant)
        is_slow = last is Turn.SLOW
        async with (
            slow_share if is_slow else contextlib.nullcontext(),
            share.held_by(client),
            self._workers,
        ):
            is_hurried = is_slow and slow_share.statistics().tasks_waiting
            patience_s = min(_HURRIED_PATIENCE_S if is_hurried else PATIENCE_S, self._turn_s)
            with self._scratch() as scratch:
                # A cancel waits for the thread, since the blocks must stay held until it ends.
                return await trio.to_thread.run_sync(
                    self._move, lane, payload, scratch, patience_s, limiter=self._threads
                )

    def _move(
        self, lane: Lane, payload: Sender | Receiver, scratch: Scratch, patience_s: float
    ) -> Turn:
        """This runs on a worker thread."""
        sending, has_waited = isinstance(payload, Sender), False
        ends_at, before_bytes = time.monotonic() + self._turn_s, lane.pumped_bytes

        def pump(buffers: ByteViews) -> bool:
            nonlocal has_waited
            lane.pump_once(buffers, patience_s, sending=sending)
            has_waited = bool(buffers)
            return not has_waited and time.monotonic() < ends_at

        payload.advance(scratch, pump)
        if not has_waited:
            return Turn.KEPT_UP
        return Turn.SLOW if lane.pumped_bytes - before_bytes < STEP_BYTES else Turn.WAITED

    def _shares_of(self, tenant: str) -> tuple[FairSemaphore, trio.Semaphore]:
        """A reload can add tenants, so the share is part of the key."""
        share = WORKERS if self._security.tenant_count == 1 else WORKERS // 2
        if (tenant, share) not in self._shares:
            self._shares[tenant, share] = FairSemaphore(share), trio.Semaphore(share // 2)
        return self._shares[tenant, share]

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Scratch]:
        if not self._idle_scratch:
            self._budget.charge("staging", _SCRATCH_BYTES)
            self._idle_scratch.append(Scratch(StepSizer(STEP_BYTES, STEP_BYTES)))
        scratch = self._idle_scratch.pop()
        try:
            yield scratch
        finally:
            self._idle_scratch.append(scratch)
