"""Eviction policies beside LRU on a trace: the share of blocks that hit, at several capacities.

    python benchmarks/eviction.py TRACE [--capacities BLOCKS ...]

It prints one JSON object, which is the same on any machine. As in the store, only a prefix hits,
and a request uses its blocks last to first, so that a chain's tail leaves before its head.
"""

import argparse
import heapq
import itertools
import json
import math
from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Protocol

from gpucache.measuring.trace import read_trace

CAPACITIES = [1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072]
Queue = OrderedDict[int, None]  # The block that is evicted next comes first.


class Policy(Protocol):
    """An eviction policy. `use` stores a request's blocks, and evicts down to the capacity."""

    @property
    def stored(self) -> Container[int]: ...

    def use(self, chain: Sequence[int]) -> None: ...


class Lru:
    """Evicts the block that was used least recently."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.stored = capacity, Queue()

    def use(self, chain: Sequence[int]) -> None:
        for block in reversed(chain):
            self.stored[block] = None
            self.stored.move_to_end(block)
        while len(self.stored) > self.capacity:
            self.stored.popitem(last=False)


class Aging:
    """GreedyDual: a block's rank is its worth plus the rank of the last block that was evicted."""

    def __init__(self, capacity: int, worth: Callable[[int, int], float]) -> None:
        self.capacity, self.worth, self.floor = capacity, worth, 0.0
        # Each block has its count of uses, and the serial number of its last use.
        self.stored: dict[int, tuple[int, int]] = {}
        self.ranks: list[tuple[float, int, int]] = []
        self.numbers = itertools.count()

    def use(self, chain: Sequence[int]) -> None:
        for depth, block in reversed(list(enumerate(chain))):
            uses, number = self.stored.get(block, (0, 0))[0] + 1, next(self.numbers)
            self.stored[block] = uses, number
            heapq.heappush(self.ranks, (self.floor + self.worth(uses, depth), number, block))
        while len(self.stored) > self.capacity:
            rank, number, block = heapq.heappop(self.ranks)
            if self.stored.get(block, (0, -1))[1] == number:
                self.floor = rank
                del self.stored[block]


class Arc:
    """ARC: blocks used once and blocks used again have separate queues that share the capacity.

    Each queue remembers the ids that it evicted, its ghosts. A use of a ghost enlarges that queue.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.room_for_once = capacity, 0.0
        self.stored: set[int] = set()
        self.once, self.again, self.once_ghosts, self.again_ghosts = (Queue() for _ in range(4))

    def use(self, chain: Sequence[int]) -> None:
        for block in reversed(chain):
            if block in self.once_ghosts:
                self.room_for_once += max(1, len(self.again_ghosts) / len(self.once_ghosts))
            elif block in self.again_ghosts:
                self.room_for_once -= max(1, len(self.once_ghosts) / len(self.again_ghosts))
            self.room_for_once = min(max(self.room_for_once, 0), self.capacity)
            queues = (self.once, self.again, self.once_ghosts, self.again_ghosts)
            if known := [each for each in queues if block in each]:
                del known[0][block]
            (self.again if known else self.once)[block] = None
            self.stored.add(block)
        while len(self.stored) > self.capacity:
            from_once = len(self.once) > self.room_for_once or not self.again
            block, _ = (self.once if from_once else self.again).popitem(last=False)
            (self.once_ghosts if from_once else self.again_ghosts)[block] = None
            self.stored.remove(block)
        while len(self.once) + len(self.once_ghosts) > self.capacity:
            self.once_ghosts.popitem(last=False)
        while len(self.once_ghosts) + len(self.again_ghosts) > self.capacity:
            self.again_ghosts.popitem(last=False)


POLICIES: dict[str, Callable[[int], Policy]] = {
    "lru": Lru,
    "frequency": lambda capacity: Aging(capacity, lambda uses, _: uses),
    "ghosts": Arc,
    "depth": lambda capacity: Aging(capacity, lambda _, depth: 1 / math.log2(depth + 2)),
}


def hit_rate(policy: Policy, requests: list[list[int]]) -> float:
    hits = 0
    for chain in requests:
        hits += sum(1 for _ in itertools.takewhile(policy.stored.__contains__, chain))
        policy.use(chain)
    return hits / max(1, sum(map(len, requests)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--block-tokens", type=int, default=512)
    parser.add_argument("--capacities", type=int, nargs="+", default=CAPACITIES, metavar="BLOCKS")
    options = parser.parse_args()
    requests = read_trace(options.trace, options.block_tokens)
    rates = {
        name: [round(hit_rate(policy(each), requests), 4) for each in options.capacities]
        for name, policy in POLICIES.items()
    }
    print(json.dumps({"capacities": options.capacities, "hit_rates": rates}))


if __name__ == "__main__":
    main()
