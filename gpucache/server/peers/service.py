"""Runs a `Member` in the server, with real sockets and threads. Trio thread."""

import contextlib
import os
from collections.abc import Callable

import trio

from gpucache.base.threads import ThreadPool
from gpucache.errors import Cause, Fault
from gpucache.memory.budget import MemoryBudget, max_blocks
from gpucache.routing.shard_connection import ClientContext
from gpucache.security.authority import is_member_certificate
from gpucache.security.hot_security import HotSecurity
from gpucache.server.error_counts import ErrorCounts, log
from gpucache.server.peers import fetches, member, prefetches
from gpucache.server.peers.links import FETCHES_AT_ONCE, Links, Loop
from gpucache.server.peers.locations import BYTES_PER_LOCATION
from gpucache.server.peers.member import Member
from gpucache.server.requests.interfaces import ColdBlocks
from gpucache.server.requests.ownership import Ownership
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.server.settings import Settings
from gpucache.server.signal import Signal, from_any_thread
from gpucache.store.memory_store import MemoryStore
from gpucache.transport.addresses import Address
from gpucache.transport.control.tls import ClientTls, Credentials
from gpucache.transport.network import Sockets
from gpucache.transport.parts import lanes_per_shard
from gpucache.transport.rdma.pairs import Pairs
from gpucache.transport.stats import StatsRecorder

LOCATIONS_PER_BLOCK = 2  # for each block that the host tier can index
_STEP_BYTES = 2 << 20
_HELPERS = 3 * lanes_per_shard()
STAGING_BYTES = (FETCHES_AT_ONCE + _HELPERS) * 2 * _STEP_BYTES
INDEX_BYTES = fetches.INDEX_BYTES + member.INDEX_BYTES + prefetches.INDEX_BYTES
INDEX_BYTES_PER_HOST_BLOCK = LOCATIONS_PER_BLOCK * BYTES_PER_LOCATION


def member_credentials(settings: Settings) -> Credentials | None:
    """The credentials with which this shard is a member, or None if it is to run without."""
    if settings.name is None or settings.membership is None or settings.credentials is None:
        return None
    credentials = Credentials.at(settings.credentials.absolute())
    if is_member_certificate(credentials, settings.name):
        return credentials
    log.warning(
        "the certificate does not name the member %s, so this shard stores only its own keys; "
        "run gpucache credentials renew %s, and restart it",
        *[settings.name] * 2,
    )
    return None


class _ErrorRecorder(StatsRecorder):
    """Counts the faults of a member's calls among the server's errors. Any thread may call."""

    def __init__(self, note: Callable[[tuple[str, str]], None]) -> None:
        super().__init__()
        self._note = note

    def fault(self, fault: Fault) -> None:
        if fault.cause is not Cause.CANCELLED:
            self._note((f"peer_{fault.cause.value}", str(fault)))


class PeerService:
    """A member's links and its one task. Only the trio thread calls it.

    When `run` is cancelled it waits for the fetches' threads, since they write to the segments.
    """

    def __init__(
        self,
        credentials: Credentials,
        timeout_s: float,
        generation: bytes,
        store: MemoryStore,
        ownership: Ownership,
        cold: ColdBlocks | None,
        security: HotSecurity,
        memory: SegmentMemory,
        budget: MemoryBudget,
        progress: Signal,
        errors: ErrorCounts,
        rdma: Pairs | None = None,
    ) -> None:
        recorder = _ErrorRecorder(from_any_thread(lambda error: errors.note(*error)))
        pool = ThreadPool(helpers=_HELPERS)
        tls = ClientTls(credentials, os.environ.get("GPUCACHE_SERVER_NAME") or None)
        self._network = Sockets(tls, timeout_s, recorder, pool, _STEP_BYTES, rdma)
        context = ClientContext(self._network, timeout_s, "tcp", recorder, pool)
        loop = Loop(from_any_thread(lambda work: work()), trio.current_time)
        self._links = Links(context, loop, ownership.on_behind)
        if rdma:
            ownership.watch(
                lambda new: rdma.keep_only([Address.parse(m.address) for m in new.snapshot.shards])
            )
        self._budget = budget
        self._staging_bytes = 0
        self._wake = Signal()
        self.member = Member(
            generation,
            store,
            ownership,
            cold,
            self._links,
            security,
            capacity=LOCATIONS_PER_BLOCK * max_blocks(budget.limits["host"]),
            spans=lambda placement: memory.spans(placement)[0],
            wake=self._wake.notify,
            on_progress=progress.notify,
        )

    async def run(self) -> None:
        try:
            while True:
                woken = self._wake.next
                due_at = self.member.step(trio.current_time())
                if (more_bytes := self._network.scratch_bytes - self._staging_bytes) > 0:
                    self._budget.charge("staging", more_bytes)
                    self._staging_bytes += more_bytes
                with trio.move_on_at(due_at):
                    await woken.wait()
        finally:
            self._links.close()
            with trio.CancelScope(shield=True), contextlib.suppress(RuntimeError):
                while self._links.busy:  # noqa: ASYNC110
                    await trio.sleep(0.01)
                await trio.to_thread.run_sync(self._links.join)
