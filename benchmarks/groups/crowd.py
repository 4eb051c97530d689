"""Client processes that all transfer during the same period of time."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing.connection import Connection
from typing import TypeVar

from gpucache.measuring.rows import OURS, Row, in_turns

T = TypeVar("T")

Transfer = Callable[[], float]
"""A transfer moves its blocks once, and returns how many bytes they have."""

ClientSetup = Callable[[], AbstractContextManager[Transfer]]
"""Entering a setup connects a client, and leaving it checks the bytes of its last transfer."""

_START_DELAY_S = 0.02


class Crowd(contextlib.ExitStack):
    """Client processes that wait for a period, and then repeat their transfer until it ends.

    The main thread calls `start` and `shares` in turn, and `check` last. If a client fails, the
    next wait for it raises `EOFError`. Closing the crowd kills the clients.
    """

    def __init__(self, setup: ClientSetup, count: int) -> None:
        super().__init__()
        context = multiprocessing.get_context("forkserver")
        assert isinstance(setup, partial)
        context.set_forkserver_preload(["__main__", setup.func.__module__])
        self._pipes: list[Connection] = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_run_client, args=(setup, theirs), daemon=True)
            process.start()
            theirs.close()
            self.callback(process.kill)
            self._pipes.append(ours)
        for pipe in self._pipes:
            pipe.recv()

    def start(self, count: int, duration_s: float) -> float:
        """Tells the first `count` clients when to begin, and returns that time."""
        self._working, self._began = self._pipes[:count], time.monotonic() + _START_DELAY_S
        for pipe in self._working:
            pipe.send((self._began, self._began + duration_s))
        return self._began

    def meanwhile(self, count: int, duration_s: float, call: Callable[[], T]) -> list[T]:
        """Starts `count` clients, and repeats `call` while they work, at least once."""
        began = self.start(count, duration_s)
        time.sleep(max(0, began - time.monotonic()))
        results = [call()]
        while time.monotonic() < began + duration_s:
            results.append(call())
        return results

    def shares(self) -> list[float]:
        """Waits for the period to end, and returns each client's part of the rate in GB/s."""
        moved, ends = zip(*(pipe.recv() for pipe in self._working), strict=True)
        return [each / 1e9 / (max(ends) - self._began) for each in moved]

    def check(self) -> None:
        """Has every client check its bytes and exit."""
        for pipe in self._pipes:
            pipe.send(None)
        for pipe in self._pipes:
            pipe.recv()

    def rows(self, who: str, fewer: list[int], duration_s: float, rounds: int) -> list[Row]:
        """Measures the whole crowd beside fewer clients, and the slowest client's share."""
        least_shares = []

        def total(count: int, duration_s: float) -> float:
            self.start(count, duration_s)
            shares = self.shares()
            least_shares.append(100 * min(shares) / statistics.mean(shares))
            return sum(shares)

        contenders = {f"{n} at once": lambda n=n: total(n, duration_s / 4) for n in fewer}
        contenders[OURS] = lambda: total(len(self._pipes), duration_s)
        rates = in_turns(f"{who} at once", rounds, contenders)
        self.check()
        of_all = least_shares[len(fewer) :: len(contenders)][1:]
        return [rates, Row(f"slowest of {who}", "% of the mean", {OURS: of_all})]


def _run_client(setup: ClientSetup, pipe: Connection) -> None:
    with setup() as transfer:
        transfer()
        pipe.send("ready")
        while period := pipe.recv():
            begin, end = period
            time.sleep(max(0, begin - time.monotonic()))
            moved = transfer()
            while time.monotonic() < end:
                moved += transfer()
            pipe.send((moved, time.monotonic()))
    pipe.send("checked")
