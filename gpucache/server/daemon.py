"""Puts one shard together and runs it until it is told to stop. The trio thread starts here."""

import contextlib
import functools
import gc
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import trio

from gpucache.base.sizes import format_size
from gpucache.memory.budget import MemoryBudget
from gpucache.memory.headroom import cgroup_limit_bytes, headroom, resident_bytes
from gpucache.security.hot_security import HotSecurity
from gpucache.security.state_directory import State
from gpucache.server import systemd
from gpucache.server.access.reload import AccessReloader
from gpucache.server.cold_tier import tier as cold_tier
from gpucache.server.connections import lanes, listeners
from gpucache.server.connections.acceptor import Acceptor, OnAuthenticated
from gpucache.server.connections.control import ControlConnection
from gpucache.server.connections.fairness import TenantFairness
from gpucache.server.connections.shared import AttachedClient
from gpucache.server.error_counts import ErrorCounts, log
from gpucache.server.membership import Membership
from gpucache.server.monitoring import status
from gpucache.server.quotas import quotas_of
from gpucache.server.requests.dispatch import Dispatcher
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.replies import ReplyCache
from gpucache.server.segments.gpus import GpuWatch, open_gpus, tier_sizes
from gpucache.server.segments.segment_memory import SegmentMemory
from gpucache.server.segments.suspension import Suspension
from gpucache.server.settings import Settings
from gpucache.server.signal import Signal
from gpucache.store.leases import Credit, LeaseLimits
from gpucache.store.memory_store import MemoryStore
from gpucache.transport.addresses import Address
from gpucache.transport.wire.frames import WIRE_VERSION
from gpucache.version import VERSION

STOP_GRACE_S = 2.0
MAX_LEASE_BYTES = 8 << 30
_CLIENT_LEASES, _CLIENT_BLOCKS = 1024, 1 << 18
_TENANT_LEASES, _TENANT_BLOCKS = 16384, 1 << 20
_TICK_S = 0.1
_CLEANUP_PAUSE_S = 0.001
_TLS_HANDSHAKE = b"\x16"


def run(
    settings: Settings, on_ready: Callable[[Address], None], reread: Callable[[], Settings]
) -> None:
    """Serve until SIGTERM or SIGINT, and `reread` at SIGHUP. Call it on the main thread."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.freeze()  # so that a full collection does not walk every imported module

    async def main() -> bool:
        with (
            trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as stops,
            trio.open_signal_receiver(signal.SIGHUP) as reloads,
        ):
            server = Server(settings)
            await server.serve(on_ready, stops.__anext__, reloads, reread)
            return server.is_suspended

    if trio.run(main):  # the driver's own exit handler crashes a process that it has checkpointed
        logging.shutdown()
        os._exit(0)


class Server:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._state = State(settings.state_dir.absolute())
        self._socket_path = settings.socket or self._state.path / "socket" / "shared.sock"
        devices = open_gpus(settings.gpus, settings.gpu_memory)
        cold_staging_bytes, cold_index_bytes = cold_tier.memory_needs(settings.cold)
        self._budget = budget = MemoryBudget.plan(
            settings.host_memory,
            settings.gpu_memory * len(devices),
            lanes.STAGING_BYTES + cold_staging_bytes,
            headroom(),
            cold_index_bytes,
        )
        self._errors = ErrorCounts()
        self._segments, self._promotions, self._progress = Signal(), Signal(), Signal()
        sizes = tier_sizes(budget, devices)
        self.store = MemoryStore(
            sizes, _lease_limits(settings), self._segments_changed, self._promotions.notify
        )
        self._set_quotas(settings)
        self._memory = SegmentMemory(self.store, budget, devices, self._errors)
        self._gpus = GpuWatch(self._memory)
        self._suspension = Suspension(
            self.store, self._memory, budget, self._errors, self._segments_changed
        )
        self._cgroup_limit_bytes = cgroup_limit_bytes()
        self.ownership = Ownership(settings.name or "", self.store)
        self._membership = None
        if settings.membership is not None:
            self._membership = Membership(
                settings.membership,
                self._state.path / "last-snapshot.toml",
                self.ownership,
                self.store.sweep,
                self._errors,
            )
        self._cold = None
        if settings.cold.location is not None:
            self._cold = cold_tier.ColdTier(
                settings, self.store, self._memory, budget, self._progress, self._errors
            )
            self.ownership.on_change.append(self._cold.follow_epoch)
        security = HotSecurity(settings.acl, settings.tenants)
        self._dispatcher = Dispatcher(
            self.store,
            security,
            self._report,
            os.fsencode(self._socket_path),
            seal_lanes=settings.seal_lanes,
            ownership=self.ownership,
            cold=self._cold.requests if self._cold else None,
            replies=ReplyCache(settings.retry_seconds),
        )
        self._dispatcher.operations.on_suspension = self._suspension.begin
        self._fairness = TenantFairness()
        self._lanes = lanes.LaneServer(self._dispatcher, self._memory, budget)
        self._access = AccessReloader(
            settings,
            self._state,
            security,
            self._dispatcher.sessions,
            self._errors,
            self._set_quotas,
        )
        self._dispatcher.operations.on_revoke = self._access.revoke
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
        reread: Callable[[], Settings],
    ) -> None:
        """If a background task fails, everything stops: a shard is never half alive."""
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
            self._address = Address(self._address.host, tcp.getsockname()[1])
            self._state.announce(self._address)
            self._log_start()
            async with trio.open_nursery() as nursery:
                if self._cold is not None:
                    await nursery.start(self._cold.run)
                on_ready(self._address)
                systemd.notify("READY=1")
                acceptor = Acceptor(self._errors, self._dispatcher.security, self._access.audit)
                nursery.start_soon(acceptor.accept, tcp, self._serve_tcp)
                nursery.start_soon(acceptor.accept, unix, self._serve_unix)
                nursery.start_soon(self._expire_and_clean_up)
                nursery.start_soon(systemd.feed_watchdog)
                nursery.start_soon(self._access.keep, reloads, reread)
                if serve_endpoints is not None:
                    nursery.start_soon(serve_endpoints)
                if self._membership is not None:
                    nursery.start_soon(self._membership.follow)
                for tier in self.store.blocks.tiers.values():
                    nursery.start_soon(self._memory.keep_segments, tier, self._segments)
                nursery.start_soon(self._suspension.run)
                if self._memory.devices:
                    nursery.start_soon(self._gpus.run)
                    nursery.start_soon(self._memory.move_blocks, self._promotions)
                await told_to_stop()
                await self._drain()
                if self._cold is not None:
                    await self._cold.finish_writing()
                nursery.cancel_scope.cancel()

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
        metrics = Metrics(self._report, self._dispatcher.latencies)
        endpoints = HttpEndpoints(metrics.render, self._why_not_ready)
        return functools.partial(Acceptor(self._errors).accept, listener, endpoints.serve)

    def _why_not_ready(self) -> str | None:
        if self.store.draining:
            return "draining"
        if self.ownership.name and not self.ownership.epoch:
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
                self._progress,
                access.audit,
            )
            connection.peer.end = scope.cancel
            try:
                await connection.serve(on_authenticated)
            finally:
                self._lanes.close_for(connection.peer)

    async def _serve_unix(self, sock: socket.socket, on_authenticated: OnAuthenticated) -> None:
        client = AttachedClient(sock, self._dispatcher, self._memory, self._segments, self._errors)
        await client.serve(on_authenticated)

    async def _expire_and_clean_up(self) -> None:
        while True:
            await trio.sleep(_CLEANUP_PAUSE_S if self.store.cleanup.step() else _TICK_S)
            self.store.expire(trio.current_time())

    async def _drain(self) -> None:
        log.info("stopping")
        systemd.notify("STOPPING=1")
        self.store.draining = True
        with trio.move_on_after(STOP_GRACE_S):
            while any(lease.active for lease in self.store.leases()):  # noqa: ASYNC110
                await trio.sleep(_TICK_S / 10)

    def _set_quotas(self, settings: Settings) -> None:
        self.store.set_quotas(quotas_of(settings))

    def _segments_changed(self) -> None:
        self._segments.notify()
        self._promotions.notify()
        self._progress.notify()

    def _report(self) -> dict[str, Any]:
        return {
            "address": str(self._address),
            "metrics_address": self._endpoints_address and str(self._endpoints_address),
            "not_ready": self._why_not_ready(),
            "version": VERSION,
            "wire_version": WIRE_VERSION,
            "generation": self._dispatcher.generation.hex(),
            "uptime_s": round(time.monotonic() - self._started_at, 3),
            "gpus": self._gpus.describe(),
            "suspension": self._suspension.describe(),
            "membership": self._membership and self._membership.describe(),
            **status.describe_store(self.store, self._budget),
            "cold": self._cold and self._cold.describe(),
            "resident_bytes": resident_bytes(),
            "cgroup_limit_bytes": self._cgroup_limit_bytes,
            "host_kernel_bytes": self._memory.kernel_bytes(),
            "security": self._access.describe(),
            "shortfalls": dict(self._dispatcher.shortfalls),
            "errors": dict(self._errors.counts),
        }

    def _log_start(self) -> None:
        sizes = (format_size(self._budget.limits[tier]) for tier in ("host", "gpu"))
        log.info("host tier %s, GPU tier %s, state in %s", *sizes, self._state.path)
        if not self._settings.acl:
            log.warning("the ACL is empty, so nobody is admitted")
        if not self._settings.seal_lanes:
            log.warning("lanes are not sealed: blocks cross the network in the clear")


def _lease_limits(settings: Settings) -> LeaseLimits:
    leases = settings.leases
    return LeaseLimits(
        ttl_s=leases.seconds,
        # It goes on the wire, which takes a plain int and no Size.
        lease_bytes=int(min(MAX_LEASE_BYTES, leases.client_bytes, leases.tenant_bytes)),
        holder=Credit(_CLIENT_LEASES, _CLIENT_BLOCKS, leases.client_bytes),
        tenant=Credit(_TENANT_LEASES, _TENANT_BLOCKS, leases.tenant_bytes),
    )
