"""The cold tier's calls to its store: their threads, deadlines and failures. Trio thread."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from enum import StrEnum
from typing import TypeVar

import trio

from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.format import Kind, new_name
from gpucache.cold.stores.interface import Adapter
from gpucache.server.error_counts import ErrorCounts, log

T = TypeVar("T")

_THREADS = 64
_ABANDON_AFTER_S = 0.5  # past the deadline, since a hung disk or resolver ignores that
_BYTES_PER_TIMEOUT = 32 << 20
_OUTAGES_TO_FAIL = 3
_BUSY_S = 1.0  # A store that throttles is only busy if it has sent blocks within this long.
_OUTAGES = (Trouble.UNREACHABLE, Trouble.TIMEOUT, Trouble.DENIED, Trouble.THROTTLED, Trouble.FAILED)


class Stage(StrEnum):
    """These words are in the status report."""

    HEAD = "head"
    MANIFEST = "manifest"
    PAYLOAD = "payload"
    WRITE = "write"
    TOMBSTONE = "tombstone"
    RENEW = "renew"
    DELETE = "delete"
    LIST = "list"
    LOAD = "load"
    PROBE = "probe"


_REFILL_STAGES = (Stage.HEAD, Stage.MANIFEST, Stage.PAYLOAD)
_RETRIED_STAGES = (Stage.LIST, Stage.WRITE, Stage.TOMBSTONE, Stage.DELETE)


def is_outage(fault: ColdFault) -> bool:
    """Whether it says something about the store, and not about one object."""
    return fault.trouble in _OUTAGES


def timeouts_for(size_bytes: int) -> float:
    """How many times the usual timeout a transfer of this size may take."""
    return max(1, size_bytes / _BYTES_PER_TIMEOUT)


class Calls:
    """Runs each call to the store on a worker thread, and counts failures. Trio thread.

    After several outages in a row during refills, the tier is `failing`, and requests skip it until
    a probe succeeds. Failed writes do not count, since a store that refuses them may still be read.
    Nor does a wait during which any read made progress, or that began before the last outage.
    """

    def __init__(
        self,
        adapter: Adapter,
        timeout_s: float,
        errors: ErrorCounts,
        probe_pause_s: tuple[float, float],
    ) -> None:
        self.adapter = adapter
        self.timeout_s = timeout_s
        self.errors: dict[str, Counter[str]] = defaultdict(Counter)
        self._log = errors
        self._unresolved: dict[Stage, str] = {}  # how the last call at each stage failed, if it did
        self._threads = trio.CapacityLimiter(_THREADS)
        self._outages_in_a_row = 0
        self._arrival_at = self._outage_at = -math.inf
        self._failed = trio.Event()
        self._first_pause_s, self._longest_pause_s = probe_pause_s
        self._pause_s = self._first_pause_s

    @property
    def failing(self) -> bool:
        return self._failed.is_set()

    @property
    def cannot_list(self) -> bool:
        return Stage.LIST in self._unresolved

    @property
    def trouble(self) -> str | None:
        """What is wrong with the store now, for people."""
        stages = (*_REFILL_STAGES, Stage.PROBE) if self.failing else ()
        troubles = (self._unresolved.get(stage) for stage in (*stages, *_RETRIED_STAGES))
        return next(filter(None, troubles), "refills stall" if self.failing else None)

    async def run(self, stage: Stage, work: Callable[[float], T], timeouts: float = 1) -> T:
        """`work` gets its deadline. If this raises, the thread may still be running."""
        within_s, began_at = timeouts * self.timeout_s, time.monotonic()
        try:
            with trio.move_on_after(within_s + _ABANDON_AFTER_S):
                result = await trio.to_thread.run_sync(
                    work, time.monotonic() + within_s, abandon_on_cancel=True, limiter=self._threads
                )
                if stage is Stage.PAYLOAD:
                    self._outages_in_a_row, self._pause_s = 0, self._first_pause_s
                self._unresolved.pop(stage, None)
                return result
            raise ColdFault(Trouble.TIMEOUT, "the store hangs")
        except ColdFault as fault:
            self.note(stage, fault)
            self._unresolved[stage] = f"{stage.value} failed ({fault.trouble.value}): {fault}"
            if stage in _REFILL_STAGES and is_outage(fault):
                is_throttled = fault.trouble is Trouble.THROTTLED
                self.count_outage(time.monotonic() - began_at, _BUSY_S * is_throttled)
            raise

    def note(self, stage: Stage, fault: ColdFault) -> None:
        self.errors[stage.value][fault.trouble.value] += 1
        self._log.note(f"cold_{stage.value}", f"{fault.trouble.value}: {fault}")

    def note_arrival(self) -> None:
        """Some of a pack has been read. Any thread may call."""
        self._arrival_at = time.monotonic()

    def count_outage(self, waited_s: float, grace_s: float = 0) -> None:
        began_at = time.monotonic() - waited_s
        if began_at < max(self._arrival_at + grace_s, self._outage_at):
            return
        self._outage_at = time.monotonic()
        self._outages_in_a_row += 1
        if self._outages_in_a_row >= _OUTAGES_TO_FAIL and not self.failing:
            log.warning("the cold tier is failing, and is skipped until it answers again")
            self._failed.set()

    async def probe_while_failing(self) -> None:
        """The task that notices when the store is back, so that no request has to try it."""
        while True:
            await self._failed.wait()
            await trio.sleep(self._pause_s)
            self._pause_s = min(2 * self._pause_s, self._longest_pause_s)
            try:
                await self.run(Stage.PROBE, self._probe)
            except ColdFault:
                continue
            log.info("the cold tier answers again")
            self._outages_in_a_row, self._failed = 0, trio.Event()

    def _probe(self, until: float) -> None:
        try:
            # The answer to a HEAD would not tell a missing object from a missing bucket.
            self.adapter.get(Kind.PAYLOAD.path(new_name()), 0, until)
        except ColdFault as fault:
            if fault.trouble is not Trouble.MISSING:
                raise
