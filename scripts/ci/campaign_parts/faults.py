"""The kinds of fault. Each runs in a thread of its own, and has healed when it returns."""

import contextlib
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from campaign_parts.processes import Client, Process, Shard, until
from campaign_parts.records import TENANTS
from campaign_parts.rig import CLIENTS, Rig
from gpucache.security import credentials

P = TypeVar("P", bound=Process)
_RUN_UP_S = 0.05
_ONE_OPERATOR = threading.Lock()  # of the certificates


class Strike:
    """One fault's choices, which follow from its seed."""

    def __init__(self, rig: Rig, seed: str, lasts_s: float) -> None:
        self._rig, self._rng, self._lasts_s = rig, random.Random(seed), lasts_s

    def kill_client(self) -> None:
        with self._one_of(self._rig.mortal_clients) as client:
            self._hurry(client)
            client.end(signal.SIGKILL)
            client.start()

    def stop_client(self) -> None:
        with self._one_of(self._rig.clients) as client:
            self._hurry(client)
            with client.stopped():
                self._last()
                self._rig.note_quarantine()

    def kill_shard(self) -> None:
        self._restart_shard(signal.SIGKILL)

    def terminate_shard(self) -> None:
        self._restart_shard(signal.SIGTERM)

    def stop_shard(self) -> None:
        with self._busy_shard(self._rig.shards) as shard, shard.stopped():
            self._last()

    def cut_connections(self) -> None:
        with self._busy_shard(self._rig.shards) as shard:
            self._cut_again_and_again(shard.relay.cut)

    def half_open_connections(self) -> None:
        with self._busy_shard(self._rig.shards) as shard:
            until("a connection to cut", lambda: shard.relay.connections)
            with shard.relay.half_open():
                self._last()
                self._rig.note_quarantine()

    def stall_connections(self) -> None:
        with self._busy_shard(self._rig.shards) as shard, shard.relay.stalled():
            self._last()

    def cut_s3(self) -> None:
        self._cut_again_and_again(self._rig.s3_relay.cut)

    def stall_s3(self) -> None:
        with self._rig.s3_relay.stalled():
            self._last()

    def change_membership(self) -> None:
        """A shard leaves, and comes back with another weight."""
        rig, leaver = self._rig, self._rng.choice(self._rig.shards)
        self._hurry()
        rig.make_members({shard: 1 for shard in rig.shards if shard is not leaver})
        self._last()
        rig.make_members(dict.fromkeys(rig.shards, 1) | {leaver: self._rng.randint(1, 3)})

    def renew_certificates(self) -> None:
        with _ONE_OPERATOR:
            for name in (*TENANTS, *(shard.name for shard in self._rig.shards)):
                credentials.renew(self._rig.state, name)
            self._await_certificates()

    def rotate_ca(self) -> None:
        with _ONE_OPERATOR:
            credentials.rotate(self._rig.state)
            self._await_certificates()
            self._last()
            credentials.finish_rotation(self._rig.state)
            self._await_certificates()

    def _restart_shard(self, how: signal.Signals) -> None:
        with self._busy_shard(self._rig.mortal_shards) as shard:
            shard.end(how)
            shard.start()

    def _cut_again_and_again(self, cut: Callable[[], int]) -> None:
        """So that handshakes and retries are cut too."""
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
            self._hurry()
            yield shard

    def _hurry(self, *clients: Client) -> None:
        """Paced clients are mostly idle. By default two neighbours, who use both data paths."""
        first = self._rng.randrange(CLIENTS - 1)
        for client in clients or self._rig.clients[first : first + 2]:
            client.order("sprint")
        time.sleep(_RUN_UP_S * (1 + self._rng.random()))

    def _last(self) -> None:
        time.sleep(self._lasts_s)


KINDS: dict[str, Callable[[Strike], None]] = {
    name: method for name, method in vars(Strike).items() if not name.startswith("_")
}
