"""Keeps one NIXL process running, with the server's segments registered. Trio thread."""

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import trio

from gpucache.server.error_counts import ErrorCounts
from gpucache.server.signal import Signal, from_any_thread
from gpucache.transport.rdma import trial
from gpucache.transport.rdma.environment import locking_advice
from gpucache.transport.rdma.process import NixlProcess
from gpucache.transport.rdma.regions import PROBE, Region, Regions

HANG_S = 30.0  # Registering the segments that are asked for at once can take seconds.
RESTART_PAUSE_S = (0.1, 60.0)  # It doubles while processes crash sooner than the longest pause.


class NixlKeeper:
    """The NIXL process of one role, across its restarts. The trio thread calls it, but for `ready`.

    A process that ends or hangs is counted as an error, and replaced. A segment that cannot be
    registered is counted too, and is not tried again before that.
    """

    def __init__(
        self, role: str, environment: Mapping[str, str], regions: Regions, errors: ErrorCounts
    ) -> None:
        self.role = role
        self.process: NixlProcess | None = None  # the latest, which may be starting or have ended
        self.is_started = False
        self.more_regions = Signal()
        self._environment = environment
        self._regions = regions
        self._errors = errors
        self._registered: dict[int, int] = {}  # by segment, the bytes that have a key

    @property
    def registered_bytes(self) -> int:
        return sum(self._registered.values()) if self.ready() else 0

    def ready(self) -> NixlProcess | None:
        process = self.process
        return process if process and self.is_started and process.is_alive else None

    def spawn(self) -> NixlProcess:
        self.is_started, self._registered = False, {}
        self.process = NixlProcess(self._environment, self._regions)
        return self.process

    def kill(self) -> None:
        if self.process:
            self.process.kill()

    async def run(self) -> None:
        pause_s, longest_s = RESTART_PAUSE_S
        while process := self.process:
            began_at = trio.current_time()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._register_all, process)
                nursery.start_soon(self._watch, process)
                await _done(process.ended)
                nursery.cancel_scope.cancel()
            self._errors.note(f"rdma_{self.role}_ended", process.why_ended)
            has_failed = process.has_crashed or not self.is_started
            is_failing = has_failed and trio.current_time() - began_at < longest_s
            pause_s = min(2 * pause_s, longest_s) if is_failing else RESTART_PAUSE_S[0]
            await trio.sleep(pause_s)
            with contextlib.suppress(OSError):  # The old process then stands for this one.
                self.spawn()

    async def drop(self, region: Region, timeout_s: float) -> None:
        """Returns once the process does not have the region, if need be because it was ended."""
        self._registered.pop(region.id, None)
        if self.process and self.process.was_given(region.id):
            await _drop_or_end(self.process, region.id, timeout_s)

    async def _watch(self, process: NixlProcess) -> None:
        while True:
            await _drop_or_end(process, trial.SOURCE, HANG_S if self.is_started else trial.START_S)
            await trio.sleep(HANG_S / 4)

    async def _register_all(self, process: NixlProcess) -> None:
        """It takes one at a time, so that a segment which a read needs can come in between."""
        self.is_started = not (await _done(process.register(PROBE))).exception()
        if not self.is_started:
            process.kill()
        while process.is_alive:
            changed = self.more_regions.next
            for region in list(self._regions.by_id.values()):
                is_needed = region.gpu is None or self.role == "serving"  # Reads go to the host.
                if region.id == PROBE or region.id in self._registered or not is_needed:
                    continue
                error = (await _done(process.register(region.id))).exception()
                if region.id in self._regions.by_id and process.is_alive:
                    self._registered[region.id] = 0 if error else region.size_bytes
                    if error:
                        self._errors.note("rdma_segment", f"{error}{locking_advice()}")
            await changed.wait()


async def _drop_or_end(process: NixlProcess, segment: int, timeout_s: float) -> None:
    """Dropping a segment that it does not have only shows that the process answers."""
    with trio.move_on_after(timeout_s):
        if not (await _done(process.drop(segment))).exception():
            return
    process.kill()
    await _done(process.ended)


async def _done(future: Future[Any]) -> Future[Any]:
    event = trio.Event()
    future.add_done_callback(from_any_thread(lambda _: event.set()))
    await event.wait()
    return future
