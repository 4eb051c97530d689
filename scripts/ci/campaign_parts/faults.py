"""The kinds of fault. Each runs in a thread of its own, and is undone before it returns."""

import contextlib
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from campaign_parts.processes import Client, Process, Shard, nixl_pids, until
from campaign_parts.records import DAMAGED_TENANT, TENANTS
from campaign_parts.rig import CLIENTS, RDMA_SHARDS, Rig
from gpucache.security import credentials

P = TypeVar("P", bound=Process)
_BURST_LEAD_S = 0.05
_SLOW_BYTES_PER_S = 1 << 20
_CERTIFICATES_LOCK = threading.Lock()  # A renewal and a rotation must not overlap.


class Injector:
    """Injects one fault. Each public method is a kind of fault, and the seed picks its target.

    One thread of the campaign's pool uses it. A method raises `Stuck` if a process has died or does
    not recover, which ends the campaign.
    """

    def __init__(self, rig: Rig, seed: str, duration_s: float) -> None:
        self._rig, self._rng, self._duration_s = rig, random.Random(seed), duration_s

    def kill_client(self) -> None:
        with self._one_of(self._rig.killable_clients) as client:
            self._start_burst(client)
            client.end(signal.SIGKILL)
            client.start()

    def stop_client(self) -> None:
        with self._one_of(self._rig.clients) as client:
            self._start_burst(client)
            with client.stopped():
                self._hold()
                self._rig.note_quarantine()

    def kill_shard(self) -> None:
        self._restart_shard(signal.SIGKILL)

    def terminate_shard(self) -> None:
        self._restart_shard(signal.SIGTERM)

    def stop_shard(self) -> None:
        with self._busy_shard(self._rig.shards) as shard, shard.stopped():
            self._hold()

    def stop_and_kill_nixl(self) -> None:
        """Stops one of a shard's NIXL processes, so that reads are under way when it dies."""
        role, pids = self._rng.choice(["serving", "reading"]), {}
        with self._one_of(self._rig.shards[:RDMA_SHARDS]) as shard:

            def is_running() -> bool:
                pids.update(nixl_pids(shard.status(self._rig.state.credentials_file())))
                return role in pids

            until(f"{shard.name} to have a {role} process", is_running)
            with contextlib.suppress(ProcessLookupError):  # The shard may end it first.
                os.kill(pids[role], signal.SIGSTOP)
                self._start_burst(*(each for each in self._rig.clients if each.config.local))
                self._hold()
                os.kill(pids[role], signal.SIGKILL)

    def flip_bits(self) -> None:
        """Damages the segments that one tenant's clients map, while those clients are busy."""
        clients = [each for each in self._rig.clients if each.config.tenant == DAMAGED_TENANT]
        segments: set[int] = set()
        for client in clients:
            with client.lock:
                client.require_alive()
                segments |= client.segments()
        for shard in self._rig.shards:
            with self._one_of([shard]):
                self._start_burst(*self._rng.sample(clients, 2))
                shard.flip_bits(segments, self._rng)

    def cut_connections(self) -> None:
        with self._busy_shard(self._rig.shards) as shard:
            self._cut_repeatedly(shard.relay.cut)

    def half_open_connections(self) -> None:
        with self._busy_shard(self._rig.shards) as shard:
            until("a connection to cut", lambda: shard.relay.connections)
            with shard.relay.half_open():
                self._hold()
                self._rig.note_quarantine()

    def stall_connections(self) -> None:
        with self._busy_shard(self._rig.shards) as shard, shard.relay.stalled():
            self._hold()

    def cut_s3(self) -> None:
        self._cut_repeatedly(self._rig.s3_relay.cut)

    def stall_s3(self) -> None:
        with self._rig.s3_relay.stalled():
            self._hold()

    def slow_s3(self) -> None:
        with self._rig.s3_relay.slowed(_SLOW_BYTES_PER_S):
            self._start_burst()
            self._hold()

    def change_membership(self) -> None:
        """Removes a shard from the fleet, and adds it again with a random weight."""
        rig, leaver = self._rig, self._rng.choice(self._rig.shards)
        self._start_burst()
        rig.make_members({shard: 1 for shard in rig.shards if shard is not leaver})
        self._hold()
        rig.make_members(dict.fromkeys(rig.shards, 1) | {leaver: self._rng.randint(1, 3)})

    def renew_certificates(self) -> None:
        with _CERTIFICATES_LOCK:
            for name in (*TENANTS, *(shard.name for shard in self._rig.shards)):
                credentials.renew(self._rig.state, name)
            self._await_certificates()

    def rotate_ca(self) -> None:
        with _CERTIFICATES_LOCK:
            credentials.rotate(self._rig.state)
            self._await_certificates()
            self._hold()
            credentials.finish_rotation(self._rig.state)
            self._await_certificates()

    def _restart_shard(self, how: signal.Signals) -> None:
        with self._busy_shard(self._rig.killable_shards) as shard:
            shard.end(how)
            shard.start()

    def _cut_repeatedly(self, cut: Callable[[], int]) -> None:
        """Cuts several times, so that handshakes and retries are cut too."""
        until("a connection to cut", cut)
        for _ in range(8):
            time.sleep(self._rng.expovariate(10))
            cut()

    def _await_certificates(self) -> None:
        for shard in self._rig.shards:
            until(f"{shard.name} to show its new certificate", shard.shows_its_newest_certificate)

    @contextlib.contextmanager
    def _one_of(self, processes: Sequence[P]) -> Iterator[P]:
        process = self._rng.choice(processes)
        with process.lock:
            process.require_alive()
            yield process

    @contextlib.contextmanager
    def _busy_shard(self, shards: Sequence[Shard]) -> Iterator[Shard]:
        with self._one_of(shards) as shard:
            self._start_burst()
            yield shard

    def _start_burst(self, *clients: Client) -> None:
        """Makes clients busy, since paced clients are idle for most of the time.

        The default is two clients with consecutive numbers, which between them use both data paths.
        """
        first = self._rng.randrange(CLIENTS - 1)
        for client in clients or self._rig.clients[first : first + 2]:
            client.send("burst")
        time.sleep(_BURST_LEAD_S * (1 + self._rng.random()))

    def _hold(self) -> None:
        time.sleep(self._duration_s)


KINDS: dict[str, Callable[[Injector], None]] = {
    name: method for name, method in vars(Injector).items() if not name.startswith("_")
}
