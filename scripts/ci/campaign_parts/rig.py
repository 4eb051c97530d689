"""Runs S3, the shards and their clients, and checks them for leaks at each rest."""

import contextlib
import importlib
import os
import signal
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import gpucache
from campaign_parts import judges
from campaign_parts.processes import Client, Process, Shard, Stuck, nixl_pids, segments_of, until
from campaign_parts.records import TENANTS, ClientConfig, Evidence
from campaign_parts.relay import Relay
from gpucache.cold.keyring import Keyring
from gpucache.security.state_directory import State

SHARDS, CLIENTS = 3, 16
RDMA_SHARDS = 2  # The first ones read from each other through NIXL, and the others by lanes.
_PATHS: tuple[Literal["auto", "tcp", "shared"], ...] = ("tcp", "shared", "tcp", "auto")

# Sizes and times are small, so that eviction, expiry and reclaim all happen many times.
_CONFIG = """
listen = "127.0.0.1:0"
host_memory = "32MiB"
membership = "fleet.toml"
leases.seconds = 2

[cold]
location = "{location}"
endpoint = "http://{s3_address}"
key_file = "cold.key"
size = "256MiB"
retention_seconds = 60
timeout_seconds = 3
flush_seconds = 1

[tenants.{TENANTS[0]}]
guaranteed_memory = "8MiB"

[tenants.{TENANTS[1]}]
memory = "12MiB"

[[acl]]
identity = "default"
tenant = "operators"
permissions = ["operate"]
"""
_ACL_ENTRY = """
[[acl]]
identity = "{0}"
tenant = "{0}"
permissions = ["read", "write", "invalidate", "map"]
"""


class Rig(contextlib.ExitStack):
    """Owns every process of a campaign, and kills those that are left when it is closed.

    The main thread starts it, and calls `work`, `rest` and `finish`. The fault threads call
    `make_members` and `note_quarantine`. A method raises `Stuck` if what it waits for never
    happens, except that a leak that stays is added to the evidence.
    """

    def __init__(self, seed: int, logs: Path, evidence: Evidence) -> None:
        super().__init__()
        self._evidence = evidence
        # Each generation of a shard counts from zero.
        self._counts: dict[str, dict[str, int]] = defaultdict(dict)
        self._home = home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="campaign")))
        self.state = state = State(home / "ca")
        with state.locked():
            state.make_authority()
        self.plane = gpucache.ControlPlane(home / "fleet.toml", state.credentials_file())
        self.s3_relay = self.enter_context(Relay())
        self.shards = [self._shard(f"shard-{n}", logs, n < RDMA_SHARDS) for n in range(SHARDS)]
        for tenant in TENANTS:
            state.issue(tenant)
        self.clients = [self._client(n, seed, logs) for n in range(CLIENTS)]
        self.processes: list[Process] = [*self.shards, *self.clients]
        # The other processes are never killed, so that a leak adds up in them.
        self.killable_shards, self.killable_clients = self.shards[1:], self.clients[CLIENTS // 2 :]

    def start(self) -> None:
        s3_server = importlib.import_module("tests.cold.s3_server")  # It has no types for mypy.
        s3_server.use_own_credentials(os.environ)
        s3 = self.enter_context(s3_server.S3Server(self._home / "s3"))
        self.s3_relay.target_port = s3.port
        config = _CONFIG.format(
            location=s3.new_location(), s3_address=self.s3_relay.address, TENANTS=TENANTS
        )
        (self._home / "shard.toml").write_text(config + "".join(map(_ACL_ENTRY.format, TENANTS)))
        Keyring.read_or_create(self._home / "cold.key")
        for process in self.processes:
            self.callback(process.end, signal.SIGKILL)
        with ThreadPoolExecutor() as pool:
            list(pool.map(Shard.start, self.shards))
        self.make_members(dict.fromkeys(self.shards, 1))
        for client in self.clients:
            client.start()
        self._bring_to_rest()

    def make_members(self, weights: dict[Shard, int]) -> None:
        members = [gpucache.Member(each.name, each.relay.address, n) for each, n in weights.items()]
        until("a change of membership", lambda: self.plane.apply_membership(members))

    def work(self) -> None:
        for client in self.clients:
            client.send("work")

    def rest(self) -> None:
        """Pauses the clients, checks for leaks and records footprints. No fault may be under way.

        The clients stay connected, because a disconnection could free what has leaked.
        """
        self._bring_to_rest()
        self._await_no_leak()
        for process in self.processes:
            if process not in (*self.killable_shards, *self.killable_clients):
                self._evidence.footprints.setdefault(process.name, []).append(process.footprint())

    def note_quarantine(self) -> None:
        """Counts the shards that have memory in quarantine, leaving out those under a fault."""
        for shard in self.shards:
            if shard.lock.acquire(blocking=False):
                try:
                    with contextlib.suppress(gpucache.Error):
                        if self._status(shard)["tiers"]["host"]["quarantined_bytes"]:
                            self._evidence.counts["quarantines_seen"] += 1
                finally:
                    shard.lock.release()

    def finish(self) -> None:
        for client in self.clients:
            client.end(None)
        self._await_no_leak(clients_are_gone=True)
        for shard in self.shards:
            shard.end(signal.SIGTERM)

    def _bring_to_rest(self) -> None:
        for client in self.clients:
            client.send("rest")
        for client in self.clients:
            until(f"{client.name} to put and get on every shard", client.has_come_to_rest)

    def _await_no_leak(self, *, clients_are_gone: bool = False) -> None:
        leaks: list[str] = []

        def none_is_left() -> bool:
            leaks[:] = self._leaks(clients_are_gone)
            return not leaks

        try:
            until("the shards' status", none_is_left)
        except Stuck:
            if not leaks:
                raise
            self._evidence.leaks += leaks

    def _leaks(self, clients_are_gone: bool) -> list[str]:
        leaks, served = [], set()
        for shard in self.shards:
            status, segments = self._status(shard), shard.segments()
            held = judges.held_at_rest(status, len(segments), clients_are_gone)
            leaks += [f"{shard.name}: {each}" for each in held]
            served |= segments
            for role, pid in nixl_pids(status).items():
                if dead := segments_of(pid) - segments:
                    leaks.append(
                        f"{shard.name}: {len(dead)} retired segments in its {role} process"
                    )
        for client in () if clients_are_gone else self.clients:
            if dead := client.segments() - served:
                leaks.append(f"{client.name}: {len(dead)} segments that no shard has")
        return leaks

    def _status(self, shard: Shard) -> dict[str, Any]:
        status = shard.status(self.state.credentials_file())
        for name, count in {
            "cold_hit_blocks": status["cold"]["hit_blocks"],
            "fetched_blocks": status["peers"]["copied_blocks"],
            "rdma_bytes": status["peers"]["rdma_bytes_received"],
            "peer_lane_bytes": status["peers"]["tcp_bytes_received"],
        }.items():
            self._counts[name][status["generation"]] = count
            self._evidence.counts[name] = sum(self._counts[name].values())
        self._evidence.statuses[shard.name] = status
        if transport := status["peers"]["rdma_transport"]:
            self._evidence.transports.add(transport)
        return status

    def _shard(self, name: str, logs: Path, has_rdma: bool) -> Shard:
        flags = ["--config", str(self._home / "shard.toml"), "--state-dir", str(self._home / name)]
        flags += ["--rdma"] * has_rdma
        shard = Shard(name, logs, self._evidence, flags, self.state.issue_shard(name))
        self.enter_context(shard.relay)
        return shard

    def _client(self, number: int, seed: int, logs: Path) -> Client:
        tenant = TENANTS[number % len(TENANTS)]
        config = ClientConfig(
            seed=f"{seed} {number}",
            snapshot=str(self._home / "fleet.toml"),
            credentials=str(self.state.credentials_file(tenant)),
            tenant=tenant,
            data_path=_PATHS[number % len(_PATHS)],
            retry_mutations=number % 5 == 0,
            local=self.shards[number // 4 % SHARDS].relay.address if number % 4 == 3 else None,
        )
        return Client(f"client-{number}", logs, self._evidence, config)
