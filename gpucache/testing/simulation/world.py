"""What all the parts of one run share: random choices, the clock, the directory and the log."""

import hashlib
import random
from collections import Counter
from collections.abc import Callable

from gpucache.membership.ownership_table import keeper_table, slots_of
from gpucache.membership.snapshot import Snapshot
from gpucache.testing.simulation.clock import Clock

TIMEOUT_S = 1.0
LEASE_TTL_S = 0.4  # This is below the timeout, so that leases expire while calls still wait.
BLOCK_BYTES = 8 << 10
# This is each trouble's highest probability, at each point where it can happen.
TROUBLES = {
    "loss": 0.02,
    "reset": 0.04,
    "delay": 0.05,
    "duplicate": 0.15,
    "pause": 0.15,
    "lane_cut": 0.08,
    "lane_stall": 0.08,
    "cancel": 0.15,
    "slow_directory": 0.5,
    "operator_dies": 0.1,
    "partition": 0.2,
    "bit_flip": 0.15,
}


class Violation(Exception):
    """A checker's finding."""


class World:
    """The shared state of one run, used by whichever task or event has the turn.

    A failure is added to `failures` and the run goes on, so that every task can end. HostSimulation
    reports the first.
    """

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.failures: list[tuple[float, BaseException]] = []
        self.clock = Clock(self.rng, self.fail)
        self.counts: Counter[str] = Counter()
        self.digest = hashlib.sha256()
        self.published: list[Snapshot] = []
        self.followers: list[Callable[[Snapshot], None]] = []
        self.members: set[str] = set()  # the shards that start with a member certificate
        self.cuts: dict[frozenset[str], float] = {}  # until when two hosts cannot reach each other
        self.slow_links: dict[frozenset[str], float] = {}  # added to each message between two hosts
        self.packs = self.rng.random() < 0.3  # whether engines save some blocks packed
        # A checksum turns a wrong byte into a miss, which would hide it from the checkers.
        self.verifies = self.rng.random() < 0.4
        self.has_released_client = self.has_damage = False
        # Each run leaves some troubles out, so that its calls get far enough to meet the others.
        self._rates = {name: rate * self.rng.choice((0, 0.3, 1)) for name, rate in TROUBLES.items()}

    def happens(self, trouble: str) -> bool:
        if self.rng.random() < self._rates.get(trouble, 0):
            self.note(trouble)
            return True
        return False

    def stop_troubles(self) -> None:
        self._rates.clear()

    @property
    def is_calm(self) -> bool:
        return not self._rates

    def is_cut(self, one: str, other: str) -> bool:
        return self.cuts.get(frozenset((one, other)), 0) > self.clock.time_s

    def latency_s(self) -> float:
        if self.happens("delay"):
            return self.rng.uniform(0.05, 1.2 * TIMEOUT_S)
        return self.rng.uniform(0.0001, 0.004)

    def note(self, kind: str, *details: object) -> None:
        """Count an event, and add it to the digest."""
        self.counts[kind] += 1
        self.digest.update(repr((self.clock.time_s, kind, details)).encode())

    def fail(self, error: BaseException) -> None:
        self.failures.append((self.clock.time_s, error))

    def require(self, holds: object, otherwise: str) -> None:
        """Record a Violation. It is not raised, because the code under test might catch it."""
        if not holds:
            self.fail(Violation(otherwise))

    def swap(self, snapshot: Snapshot) -> bool:
        """The directory's compare-and-swap."""
        if snapshot.epoch != len(self.published) + 1:
            return False
        self.published.append(snapshot)
        self.note("epoch", snapshot)
        for follower in self.followers:
            self.read_directory(follower)
        return True

    def read_directory(self, then: Callable[[Snapshot], None]) -> None:
        lag_s = self.rng.uniform(0, 3 if self.happens("slow_directory") else 0.05)
        self.clock.after(lag_s, lambda: then(self.published[-1]))

    def owners(self, epoch: int, keys: bytes, rank: int = 0) -> list[str]:
        """Each key's owner, or with a `rank` of 1 its standby."""
        snapshot = self.published[epoch - 1]
        return [snapshot.shards[at].name for at in keeper_table(snapshot)[rank, slots_of(keys)]]
