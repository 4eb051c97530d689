"""Runs a member's two NIXL processes, and hands out the keys of its segments. Trio thread.

Other members read through the serving process, and this one reads through the other. So giving up a
read disturbs nobody who reads from here, and nobody ever gets a key of the reading process.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from concurrent.futures import wait

import msgspec
import trio

from gpucache.base.threads import ThreadPool
from gpucache.errors import Cause, Fault
from gpucache.memory.mappings import GpuMapping
from gpucache.security.hot_security import HotSecurity
from gpucache.server.error_counts import ErrorCounts, log
from gpucache.server.peers.nixl_keeper import NixlKeeper
from gpucache.server.requests.pending import PendingReply
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.server.signal import Signal, from_any_thread
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Holder, SegmentId
from gpucache.transport.rdma import trial
from gpucache.transport.rdma.pairs import Pairs
from gpucache.transport.rdma.process import NixlProcess
from gpucache.transport.rdma.regions import PROBE, PROBE_BYTES, Region, Regions, scratch_region
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.status import PeerStatus, RdmaStatus

STAGING_BYTES = 2 * (128 << 20)  # the processes' own memory; the segments are the server's pages
_MAX_PAIRS_REPORTED = 64


class RdmaService:
    """The member's `MemoryKeys`. Only the trio thread calls it.

    A process that ends is started again, and meanwhile blocks travel by lane. A segment counts as
    imported until neither process has it, so its room is not given out before. When a member that
    has keys loses its access, both processes are ended, which voids all keys.
    """

    def __init__(
        self,
        environment: Mapping[str, str],
        timeout_s: float,
        store: MemoryStore,
        memory: SegmentMemory,
        security: HotSecurity,
        signals: tuple[Signal, Signal],
        errors: ErrorCounts,
    ) -> None:
        self._timeout_s = timeout_s
        self._store, self._memory, self._security = store, memory, security
        self._segments_changed, progress = signals
        self._on_progress = from_any_thread(lambda _: progress.notify())
        self._regions = regions = Regions()
        self._importer = Holder("a NIXL process", "")
        no_gpus = {**environment, "CUDA_VISIBLE_DEVICES": ""}
        self._serving, self._reading = self._keepers = (
            NixlKeeper("serving", environment if memory.devices else no_gpus, regions, errors),
            # UCX reads another machine's GPU by TCP only if it sees one here. It makes no context.
            NixlKeeper("reading", environment, regions, errors),
        )
        # For each identity and certificate's key, this has the last process that it got keys of.
        self._recipients: dict[tuple[str, str], NixlProcess] = {}
        self._transports: frozenset[str] = frozenset()
        self.pairs = Pairs(self._reading.ready, regions, ThreadPool(), timeout_s)
        security.watch(self._enforce)

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Waits for both processes, or raises `Unavailable`. Leaving ends them."""
        with contextlib.ExitStack() as stack:
            self._regions.add(stack.enter_context(scratch_region(PROBE, PROBE_BYTES)))
            stack.callback(self._end_processes)
            with scratch_region(trial.SOURCE, trial.TRIAL_BYTES) as source:
                self._regions.add(source)
                for keeper, process in [(each, each.spawn()) for each in self._keepers]:
                    trial.await_start(process)
                    process.drop(source.id)
                    keeper.is_started = True
                self._regions.remove(source.id)
            yield

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for keeper in self._keepers:
                nursery.start_soon(keeper.run)
            while True:
                changed = self._segments_changed.next
                for segment in self._follow_segments():
                    nursery.start_soon(self._drop, segment)
                await changed.wait()

    def added_to(self, status: PeerStatus) -> PeerStatus:
        if process := self._reading.process:
            self._transports = process.transports or self._transports
        pids = {each.role: process.pid for each in self._keepers if (process := each.ready())}
        on_lanes = self.pairs.on_lanes()[:_MAX_PAIRS_REPORTED]
        return msgspec.structs.replace(
            status,
            rdma_bytes_received=self.pairs.received_bytes,
            rdma_transport=", ".join(sorted(self._transports)) or None,
            rdma=RdmaStatus(self._serving.registered_bytes, pids, on_lanes),
        )

    def _end_processes(self) -> None:
        for keeper in self._keepers:
            keeper.kill()
        wait([each.process.ended for each in self._keepers if each.process], self._timeout_s)

    # Keys

    @property
    def agent(self) -> str:
        return process.name if (process := self._serving.ready()) else ""

    def give_key(self, identity: str, key: str, request: m.AskKey, now: float) -> PendingReply:
        process, region = self._serving.ready(), self._regions.by_id.get(request.segment)
        if process is None:
            raise Fault(Cause.BUSY, "this member's NIXL process is restarting")
        if region is None:  # It is retired, but a pin may still hold some of its blocks.
            return PendingReply(now, lambda *_: m.MemoryKey(process.name))
        self._recipients[identity, key] = process
        (registration := process.register(region.id)).add_done_callback(self._on_progress)

        def attempt(now: float, may_wait: bool) -> m.MemoryKey | None:
            if not registration.done():
                if may_wait:
                    return None
                raise Fault(Cause.TIMEOUT, "the segment is still being registered")
            if registration.exception():
                return m.MemoryKey(process.name)
            found, on_gpu = registration.result(), region.gpu is not None
            return m.MemoryKey(process.name, found.key, found.address, region.size_bytes, on_gpu)

        return PendingReply(now + request.wait_ms / 1000, attempt)

    def _enforce(self) -> None:
        for recipient, process in list(self._recipients.items()):
            try:
                self._security.identify(*recipient)
            except Fault as fault:
                del self._recipients[recipient]
                if process.is_alive:
                    log.info("voiding all RDMA keys, since %s", fault)
                    for keeper in self._keepers:  # The reading one may be connected to it too.
                        keeper.kill()

    # Segments

    def _follow_segments(self) -> list[Region]:
        """Adds the new segments to the regions, and removes and returns those that must go."""
        room, leaving = self._store.room, []
        for number, mapping in self._memory.mappings.items():
            if (segment := room.find(number)) is None:
                continue
            gpu = mapping.device.label if isinstance(mapping, GpuMapping) else None
            is_idle = segment.retired_at is not None and not segment.used
            is_wanted = not (is_idle or (gpu and room.gpu_suspended))
            if is_wanted and number not in self._importer.imports:
                self._store.holders.mapped(self._importer, segment)
                descriptor = functools.partial(self._memory.descriptor, number)
                self._regions.add(
                    Region(number, mapping.address, mapping.size_bytes, descriptor, gpu)
                )
                for keeper in self._keepers:
                    keeper.more_regions.notify()
            elif not is_wanted and number in self._regions.by_id:
                leaving.append(self._regions.by_id[number])
                self._regions.remove(number)
        return leaving

    async def _drop(self, region: Region) -> None:
        if region.gpu and self._store.room.gpu_suspended:
            self._serving.kill()  # A suspend is to free the GPU, where it has a context too.
        for keeper in self._keepers:
            await keeper.drop(region, self._timeout_s)
        self._store.holders.unmapped(self._importer, SegmentId(region.id))
