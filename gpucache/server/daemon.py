"""Builds one server and runs it until it is told to stop. The trio thread starts here."""

import contextlib
import functools
import gc
import logging
import os
import resource
import secrets
import signal
import socket
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future

import msgspec
import trio

from gpucache.base.sizes import format_size
from gpucache.membership.snapshot import Snapshot
from gpucache.memory.headroom import cgroup_limit_bytes, headroom, resident_bytes
from gpucache.security.hot_security import HotSecurity
from gpucache.security.state_directory import State
from gpucache.server import systemd
from gpucache.server.access.reload import AccessReloader
from gpucache.server.access.sessions import Sessions
from gpucache.server.cold_tier.tier import ColdTier
from gpucache.server.config_file import ConfigFile
from gpucache.server.connections import lanes, listeners
from gpucache.server.connections.acceptor import Acceptor, OnAuthenticated
from gpucache.server.connections.control import ControlConnection
from gpucache.server.connections.fairness import TenantFairness
from gpucache.server.connections.request_memory import RequestMemory
from gpucache.server.connections.shared import AttachedClient
from gpucache.server.error_counts import ErrorCounts, log
from gpucache.server.membership import Membership
from gpucache.server.memory_plan import plan_memory
from gpucache.server.monitoring import status
from gpucache.server.monitoring.sizing import describe_sizing
from gpucache.server.monitoring.tenant_status import describe_tenants
from gpucache.server.peers import rdma, service
from gpucache.server.peers.locations import BYTES_PER_LOCATION
from gpucache.server.quotas import quotas_of, writers_of
from gpucache.server.requests.dispatch import Dispatcher
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.replies import ReplyCache
from gpucache.server.segments.damage import DamageFinder
from gpucache.server.segments.gpus import GpuWatch, open_gpus, tier_sizes
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.server.segments.suspension import Suspension
from gpucache.server.settings import Settings
from gpucache.server.signal import Signal
from gpucache.server.snapshot_reader import SnapshotReader
from gpucache.server.timings import DEFAULT_TIMINGS, Timings
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Credit, LeaseLimits, OnVerdicts, Suspects
from gpucache.transport.addresses import Address
from gpucache.transport.rdma.environment import environment_for
from gpucache.transport.wire import messages
from gpucache.transport.wire.frames import WIRE_VERSION
from gpucache.transport.wire.status import Status, to_report
from gpucache.version import VERSION

MAX_LEASE_BYTES = 8 << 30
_CLIENT_LEASES, _CLIENT_BLOCKS = 1024, 1 << 18
_TENANT_LEASES, _TENANT_BLOCKS = 16384, 1 << 20
_TICK_S = 0.1
_CLEANUP_PAUSE_S = 0.001
_TLS_HANDSHAKE = b"\x16"


def run(
    settings: Settings,
    on_ready: Callable[[Address], None],
    config: ConfigFile,
    timings: Timings = DEFAULT_TIMINGS,
) -> None:
    """Serve until SIGTERM or SIGINT, and follow `config`. Call it on the main thread."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.freeze()  # so that a full collection does not walk every imported module

    async def main() -> bool:
        with (
            trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as stops,
            trio.open_signal_receiver(signal.SIGHUP) as reloads,
        ):
            server = Server(settings, timings)
            await server.serve(on_ready, stops.__anext__, reloads, config)
            return server.is_suspended

    if trio.run(main):  # the driver's own exit handler crashes a process that it has checkpointed
        logging.shutdown()
        os._exit(0)


class Server:
    """One server's parts, and the tasks that run them. Only the trio thread calls it.

    It is the dispatcher's `ServerControls`. If a background task fails, `serve` closes the sockets,
    frees the memory and raises, so a server never runs with a part missing.
    """

    def __init__(self, settings: Settings, timings: Timings) -> None:
        self._settings = settings
        self._timings = timings
        self._state = State(settings.state_dir.absolute())
        self._socket_path = settings.socket or self._state.path / "socket" / "shared.sock"
        devices = open_gpus(settings.gpus, settings.gpu_memory)
        as_member = service.member_credentials(settings)
        self._budget = budget = plan_memory(
            settings, headroom(), gpus=len(devices), is_member=as_member is not None
        )
        self._errors = ErrorCounts()
        self._segments, self._moves, self._progress = Signal(), Signal(), Signal()
        self._tenants_segments: dict[str, Signal] = defaultdict(Signal)
        sizes = tier_sizes(budget, devices)
        self._store = MemoryStore(
            sizes,
            _lease_limits(settings),
            self._segments_changed,
            self._moves.notify,
            self._progress.notify,
        )
        self._set_quotas(settings)
        self._memory = SegmentMemory(self._store, budget, devices, self._errors)
        self._damage = DamageFinder(self._memory, self._errors, self._progress.notify)
        self._gpus = GpuWatch(self._memory)
        self._suspension = Suspension(
            self._store, self._memory, budget, self._errors, self._segments_changed
        )
        self._cgroup_limit_bytes = cgroup_limit_bytes()
        self._snapshots = SnapshotReader(self._progress.notify)
        self._membership = None
        if settings.name is not None and settings.membership is not None:
            self._membership = Membership(
                settings.name,
                settings.membership,
                self._state.path / "last-snapshot.toml",
                self._store,
                self._errors,
                is_member=as_member is not None,
            )
        self._ownership = (
            self._membership.ownership if self._membership else Ownership("", self._store)
        )
        self._cold = None
        if settings.cold.location is not None:
            self._cold = ColdTier(
                settings, timings, self._store, self._memory, budget, self._progress, self._errors
            )
            self._ownership.watch(
                functools.partial(self._cold.follow_epoch, is_member=bool(as_member))
            )
        cold, generation = self._cold.requests if self._cold else None, secrets.token_bytes(16)
        security = HotSecurity(settings.acl, settings.tenants)
        self._rdma = self._peers = None
        if settings.rdma.enabled:
            budget.charge("staging", rdma.STAGING_BYTES)
            self._rdma = rdma.RdmaService(
                environment_for(settings.rdma.devices, budget.limits["host"]),
                timings.peer_timeout_s,
                self._store,
                self._memory,
                security,
                (self._segments, self._progress),
                self._errors,
            )
        if as_member:
            parts = (self._store, self._ownership, cold, security, self._memory, budget)
            self._peers = service.PeerService(
                as_member,
                timings.peer_timeout_s,
                generation,
                *parts,
                self._progress,
                self._errors,
                self._rdma.pairs if self._rdma else None,
            )
            if self._cold is not None:
                self._cold.await_slots()
                self._cold.watch_packs(self._peers.member.note_pack)
        self._sessions = Sessions(self._store, security)
        self._access = AccessReloader(
            settings, timings, self._state, security, self._sessions, self._errors, self._set_quotas
        )
        self._dispatcher = Dispatcher(
            self._store,
            security,
            self._sessions,
            self,
            os.fsencode(self._socket_path),
            seal_lanes=settings.seal_lanes,
            ownership=self._ownership,
            cold=cold,
            peers=self._peers.member if self._peers else None,
            rdma=self._rdma,
            generation=generation,
            replies=ReplyCache(settings.retry_seconds),
            ticket_ttl_s=timings.ticket_ttl_s,
        )
        self._fairness, self._request_memory = TenantFairness(), RequestMemory(budget)
        self._lanes = lanes.LaneServer(self._dispatcher, self._memory, budget, timings.stall_s)
        self._started_at = time.monotonic()
        self._address = Address.parse(settings.listen)
        self._endpoints_address: Address | None = None

    @property
    def is_suspended(self) -> bool:
        return self._memory.driver_is_off

    async def serve(
        self,
        on_ready: Callable[[Address], None],
        told_to_stop: Callable[[], Awaitable[object]],
        reloads: AsyncIterator[object],
        config: ConfigFile,
    ) -> None:
        """Runs until `told_to_stop` returns. At each of `reloads`, it loads `config` again."""
        settings = self._settings
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._state.locked())
            self._access.start()
            if self._membership is not None:
                self._membership.start()
            tcp = stack.enter_context(listeners.listen_tcp(self._address))
            unix = stack.enter_context(
                listeners.listen_unix(self._socket_path, settings.socket_group)
            )
            serve_endpoints = self._open_endpoints(stack)
            stack.callback(self._memory.close)
            if self._rdma is not None:
                stack.enter_context(self._rdma.started())
            self._address = Address(self._address.host, tcp.getsockname()[1])
            self._state.announce(self._address)
            self._log_start()
            async with trio.open_nursery() as nursery:
                if self._cold is not None:
                    await nursery.start(self._cold.run)
                on_ready(self._address)
                systemd.notify("READY=1")
                acceptor = Acceptor(
                    self._errors,
                    self._timings.authenticate_s,
                    self._dispatcher.security,
                    self._access.audit,
                )
                nursery.start_soon(acceptor.accept, tcp, self._serve_tcp)
                nursery.start_soon(acceptor.accept, unix, self._serve_unix)
                nursery.start_soon(self._expire_and_clean_up)
                nursery.start_soon(systemd.feed_watchdog)
                nursery.start_soon(self._access.keep, reloads, config)
                if serve_endpoints is not None:
                    nursery.start_soon(serve_endpoints)
                if self._membership is not None:
                    nursery.start_soon(self._membership.follow)
                if self._peers is not None:
                    nursery.start_soon(self._peers.run)
                if self._rdma is not None:
                    nursery.start_soon(self._rdma.run)
                for tier in self._store.room.tier_ids:
                    nursery.start_soon(self._memory.keep_segments, tier, self._segments)
                nursery.start_soon(self._suspension.run)
                nursery.start_soon(self._damage.run)
                if self._memory.devices:
                    nursery.start_soon(self._gpus.run)
                nursery.start_soon(self._memory.move_blocks, self._moves)
                await told_to_stop()
                await self._drain()
                if self._cold is not None:
                    await self._cold.finish_writing()
                nursery.cancel_scope.cancel()

    def report(self, flushed_blocks: int | None = None) -> messages.Report:
        flushed = msgspec.UNSET if flushed_blocks is None else flushed_blocks
        return to_report(msgspec.structs.replace(self._status(), flushed_blocks=flushed))

    def begin_suspension(self, request: messages.Suspend | messages.Resume) -> None:
        self._suspension.begin(request)

    def revoke(self, revocations: bytes) -> None:
        self._access.revoke(revocations)

    def read_snapshot(self, text: bytes) -> Future[Snapshot]:
        return self._snapshots.read(text)

    def find_damage(self, suspects: Suspects, then: OnVerdicts) -> None:
        self._damage.find(suspects, then)

    def _open_endpoints(self, stack: contextlib.ExitStack) -> Callable[[], Awaitable[None]] | None:
        if self._settings.metrics is None:
            return None
        # Imported here, since they would delay every other start.
        from gpucache.server.monitoring.http import HttpEndpoints
        from gpucache.server.monitoring.metrics import Metrics

        asked = Address.parse(self._settings.metrics)
        listener = stack.enter_context(listeners.listen_tcp(asked, "--metrics"))
        self._endpoints_address = Address(asked.host, listener.getsockname()[1])
        log.info("metrics at http://%s/metrics", self._endpoints_address)
        metrics = Metrics(self._status, self._dispatcher.latencies)
        endpoints = HttpEndpoints(
            metrics.render, self._why_not_ready, lambda: self._ownership.is_left_out
        )
        acceptor = Acceptor(self._errors, self._timings.authenticate_s)
        # No HTTP client authenticates, so the acceptor bounds their time and their number.
        return functools.partial(acceptor.accept, listener, lambda sock, _: endpoints.serve(sock))

    def _why_not_ready(self) -> str | None:
        if self._store.draining:
            return "draining"
        if self._ownership.name and not self._ownership.epoch:
            return "it has yet to read its fleet's snapshot"
        return None

    async def _serve_tcp(self, sock: socket.socket, on_authenticated: OnAuthenticated) -> None:
        await trio.lowlevel.wait_readable(sock)
        if sock.recv(1, socket.MSG_PEEK) != _TLS_HANDSHAKE:
            await self._lanes.serve(sock, on_authenticated)
            return
        with trio.socket.socket(fileno=sock.detach()) as trio_socket, trio.CancelScope() as scope:
            stream, access = trio.SocketStream(trio_socket), self._access
            connection = ControlConnection(
                stream,
                access.context,
                self._dispatcher,
                self._fairness,
                self._request_memory,
                self._progress,
                access.audit,
                self._timings.stall_s,
                end=scope.cancel,
            )
            try:
                await connection.serve(on_authenticated)
            finally:
                self._lanes.close_for(connection.peer)

    async def _serve_unix(self, sock: socket.socket, on_authenticated: OnAuthenticated) -> None:
        client = AttachedClient(
            sock,
            self._dispatcher,
            self._sessions,
            self._memory,
            self._tenants_segments,
            self._errors,
        )
        await client.serve(on_authenticated)

    async def _expire_and_clean_up(self) -> None:
        while True:
            has_more = self._store.clean_up() | self._store.reuse.step()
            await trio.sleep(_CLEANUP_PAUSE_S if has_more else _TICK_S)
            self._store.expire(trio.current_time())

    async def _drain(self) -> None:
        log.info("stopping")
        systemd.notify("STOPPING=1")
        self._store.set_draining(True)
        with trio.move_on_after(self._timings.stop_grace_s):
            while any(lease.active for lease in self._store.leases()):  # noqa: ASYNC110
                await trio.sleep(_TICK_S / 10)

    def _set_quotas(self, settings: Settings) -> None:
        self._store.set_quotas(quotas_of(settings), writers_of(settings))

    def _segments_changed(self, tenant: str | None = None) -> None:
        """A change that names no tenant may concern the clients of all."""
        of_tenants = self._tenants_segments
        told = of_tenants.values() if tenant is None else [of_tenants[tenant]]
        for each in (self._segments, self._moves, self._progress, *told):
            each.notify()

    def _status(self) -> Status:
        store, moves = self._store, self._store.moves
        keyspaces = status.keyspaces_in_use(store)
        holders, blocks = list(store.holders), len(store.contents)
        peers = self._peers.member.describe(trio.current_time()) if self._peers else None
        if peers and self._rdma:
            peers = self._rdma.added_to(peers)
        location_bytes = peers.locations * BYTES_PER_LOCATION if peers else 0
        return Status(
            address=str(self._address),
            metrics_address=str(self._endpoints_address) if self._endpoints_address else None,
            not_ready=self._why_not_ready(),
            version=VERSION,
            wire_version=WIRE_VERSION,
            generation=self._dispatcher.generation.hex(),
            uptime_s=round(time.monotonic() - self._started_at, 3),
            gpus=self._gpus.describe(),
            suspension=self._suspension.describe(),
            membership=self._membership.describe() if self._membership else None,
            draining=store.draining,
            blocks=blocks,
            evicted_blocks=store.evicted_blocks,
            promoted_blocks=moves.promoted_blocks,
            demoted_blocks=moves.demoted_blocks,
            compacted_blocks=moves.compacted_blocks,
            damaged_blocks=self._damage.damaged_blocks,
            packed_blocks=sum(each.packed_blocks for each in keyspaces),
            packing_ratio=status.packing_ratio(keyspaces),
            leases=sum(len(holder.leases) for holder in holders),
            tiers=status.describe_tiers(store, self._budget),
            budget=status.describe_budget(self._budget, blocks, location_bytes),
            tenants=describe_tenants(store),
            contract_count=len(keyspaces),
            contracts=status.describe_contracts(keyspaces),
            holder_count=len(holders),
            holders=status.describe_holders(store, trio.current_time()),
            cold=self._cold.describe() if self._cold else None,
            resident_bytes=resident_bytes(),
            cgroup_limit_bytes=self._cgroup_limit_bytes,
            host_kernel_bytes=self._memory.kernel_bytes(),
            security=self._access.describe(),
            shortfalls=dict(self._dispatcher.shortfalls),
            errors=dict(self._errors.counts),
            peers=peers,
            sizing=describe_sizing(store),
            tenants_that_map=status.tenants_that_map(self._dispatcher.security.entries),
        )

    def _log_start(self) -> None:
        sizes = (format_size(self._budget.limits[tier]) for tier in ("host", "gpu"))
        log.info("host tier %s, GPU tier %s, state in %s", *sizes, self._state.path)
        if not self._settings.acl:
            log.warning("the ACL is empty, so nobody is admitted")
        if not self._settings.seal_lanes:
            log.warning("lanes are not sealed: blocks cross the network in the clear")
        if self._rdma is not None:
            log.warning(
                "RDMA is on: blocks cross the network in the clear, and a member can reach them all"
                if self._peers
                else "RDMA is on, but only a member of a fleet uses it"
            )
        elif self._settings.rdma.devices:
            log.warning("RDMA is off, though it has devices; set rdma.enabled or pass --rdma")


def _lease_limits(settings: Settings) -> LeaseLimits:
    leases = settings.leases
    return LeaseLimits(
        ttl_s=leases.seconds,
        # It goes on the wire, which takes a plain int and no Size.
        lease_bytes=int(min(MAX_LEASE_BYTES, leases.client_bytes, leases.tenant_bytes)),
        holder=Credit(_CLIENT_LEASES, _CLIENT_BLOCKS, leases.client_bytes),
        tenant=Credit(_TENANT_LEASES, _TENANT_BLOCKS, leases.tenant_bytes),
    )
