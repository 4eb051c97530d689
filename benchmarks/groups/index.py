"""The store's index at 100,000 and 1,000,000 blocks: time and memory a block, and longest pause.

It drives the real MemoryStore, with no bytes behind it and no socket before it, so a call's time is
the time for which the server answers nobody.

Each store first takes twice the blocks that it holds. Then the stores take turns at rounds of puts
that evict, and of lookups and gets of random stored chains. Last, a second tenant fills half of
each store, and is flushed.
"""

import gc
import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from gpucache.measuring.replay import replay_contract
from gpucache.measuring.rows import OURS, Row
from gpucache.memory.headroom import resident_bytes
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import HOST, Credit, Holder, LeaseLimits, Selection, TierSize
from groups import Jobs, Scale

T = TypeVar("T")
CONTRACT = replay_contract(4096)  # The smallest slot puts the most blocks in a segment.
CHAIN_BLOCKS = 512
ROUNDS, CHAINS_A_ROUND = 15, 64
AMPLE = Credit(1 << 10, 1 << 20, 1 << 40)


class Driver:
    """Calls one store as the server would, on the main thread, and times every call.

    A call that stores or finds too few blocks fails an assertion, which ends the job.
    """

    def __init__(self, blocks: int) -> None:
        size = TierSize(blocks * CONTRACT.block_bytes, blocks)
        self.store = MemoryStore({HOST: size}, LeaseLimits(30, 1 << 40, AMPLE, AMPLE))
        self.first, self.second = (self.store.holders.connect(name, name) for name in "ab")
        self.blocks, self.chains, self.spent_s = blocks, 0, 0.0
        self.longest_ms = 0.0
        self.us_a_block: dict[str, list[float]] = defaultdict(list)
        self.choose = random.Random(0)

    def timed(self, call: Callable[..., T], *args: Any, **terms: Any) -> T:
        began = time.perf_counter()
        result = call(*args, **terms)
        took_s = time.perf_counter() - began
        self.spent_s += took_s
        self.longest_ms = max(self.longest_ms, 1000 * took_s)
        return result

    def put(self, holder: Holder) -> int:
        store, number, keys = self.store, holder.newest_number + 1, chain(self.chains)
        self.chains += 1
        lease = self.timed(store.open, holder, number, CONTRACT, 0, is_fill=True)
        while self.timed(store.reserve, lease, keys, 0, may_wait=True) is None:
            if move := store.moves.plan(0):
                self.timed(store.moves.finish, move, 0, copied=True)
            if segment := store.room.disposable(HOST):
                store.room.destroyed(segment)
            if order := store.room.next_order(HOST):
                store.room.made(order)
        store.begin_copy(holder, number, 0, CHAIN_BLOCKS, is_fill=True)
        store.end_copy(lease, 0, CHAIN_BLOCKS)
        return self.timed(store.commit, holder, number, CHAIN_BLOCKS)

    def lookup(self, holder: Holder) -> int:
        return int(
            self.timed(self.store.contents.contains, holder.tenant, [CONTRACT], self.stored()).sum()
        )

    def get(self, holder: Holder) -> int:
        number = holder.newest_number + 1
        lease = self.timed(self.store.open, holder, number, CONTRACT, 0, is_fill=False)
        self.timed(self.store.pin, lease, self.stored())
        self.timed(self.store.release, holder, number)
        return len(lease.rows)

    def stored(self) -> bytes:
        return chain(self.chains - 1 - self.choose.randrange(self.blocks // CHAIN_BLOCKS // 2))

    def round(self) -> None:
        for work in (self.put, self.lookup, self.get):
            self.spent_s = 0
            blocks = sum(work(self.first) for _ in range(CHAINS_A_ROUND))
            assert blocks == CHAINS_A_ROUND * CHAIN_BLOCKS, f"a {work.__name__} fell short"
            self.us_a_block[work.__name__].append(1e6 * self.spent_s / blocks)

    def hand_over(self) -> None:
        self.timed(self.store.accounts)
        for _ in range(self.blocks // CHAIN_BLOCKS // 2):
            self.put(self.second)
        self.timed(self.store.flush, Selection(self.second.tenant))
        while self.timed(self.store.clean_up):
            pass


def chain(number: int) -> bytes:
    return random.Random(number).randbytes(32 * CHAIN_BLOCKS)


def jobs(scale: Scale) -> Jobs:
    yield partial(at_two_sizes, scale)


def at_two_sizes(scale: Scale) -> list[Row]:
    gc.freeze()  # as the server does
    drivers, bytes_a_block = {}, {}
    for name, blocks in [("100,000 blocks", 100_000), (OURS, 1_000_000)]:
        before = resident_bytes()
        drivers[name] = driver = Driver(max(scale.of(blocks), 8 * CHAIN_BLOCKS))
        for _ in range(2 * driver.blocks // CHAIN_BLOCKS):
            driver.put(driver.first)
        bytes_a_block[name] = [(resident_bytes() - before) / len(driver.store.contents)]
    for _ in range(scale.rounds(ROUNDS)):
        for driver in drivers.values():
            driver.round()
    for driver in drivers.values():
        driver.hand_over()
    each = drivers.items()
    return [
        *(
            Row(f"index, {call} a block", "µs", {name: d.us_a_block[call] for name, d in each})
            for call in drivers[OURS].us_a_block
        ),
        Row("index, memory a block", "bytes", bytes_a_block),
        Row("index, longest pause", "ms", {name: [d.longest_ms] for name, d in each}),
    ]
