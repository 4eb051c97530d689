"""What all the parts of one run share: its chance, clock, weather, directory and record."""

import hashlib
import random
from collections import Counter
from collections.abc import Callable

from gpucache.membership.ownership_table import owner_table, slots_of
from gpucache.membership.snapshot import Snapshot
from gpucache.testing.simulation.clock import Clock

TIMEOUT_S = 1.0
LEASE_TTL_S = 0.4  # below the timeout, so that leases expire under calls that are still waiting
BLOCK_BYTES = 8 << 10
# The chance of each, where it can happen, in the worst weather.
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
}


class Violation(Exception):
    """A checker's finding."""


class World:
    def __init__(self, seed: int) -> None:
        self.chance = random.Random(seed)
        self.failures: list[tuple[float, BaseException]] = []
        self.clock = Clock(self.chance, self.fail)
        self.counts: Counter[str] = Counter()
        self.digest = hashlib.sha256()
        self.published: list[Snapshot] = []
        self.followers: list[Callable[[Snapshot], None]] = []
        # A run leaves some troubles out, so that the others get further.
        self._rates = {
            name: rate * self.chance.choice((0, 0.3, 1)) for name, rate in TROUBLES.items()
        }

    def happens(self, trouble: str) -> bool:
        if self.chance.random() < self._rates.get(trouble, 0):
            self.note(trouble)
            return True
        return False

    def calm(self) -> None:
        self._rates.clear()

    def latency_s(self) -> float:
        if self.happens("delay"):
            return self.chance.uniform(0.05, 1.2 * TIMEOUT_S)
        return self.chance.uniform(0.0001, 0.004)

    def note(self, kind: str, *details: object) -> None:
        self.counts[kind] += 1
        self.digest.update(repr((self.clock.time_s, kind, details)).encode())

    def fail(self, error: BaseException) -> None:
        self.failures.append((self.clock.time_s, error))

    def require(self, holds: object, otherwise: str) -> None:
        """Recorded, not raised: the code under test might catch it."""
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
        lag_s = self.chance.uniform(0, 3 if self.happens("slow_directory") else 0.05)
        self.clock.after(lag_s, lambda: then(self.published[-1]))

    def owners(self, epoch: int, keys: bytes) -> list[str]:
        snapshot = self.published[epoch - 1]
        return [snapshot.shards[each].name for each in owner_table(snapshot)[slots_of(keys)]]
