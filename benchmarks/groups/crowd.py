"""Client processes that all work through the same stretch of time."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection

from gpucache.measuring.rows import OURS, Row, in_turns

Member = Callable[[], AbstractContextManager[Callable[[], int]]]
"""Sets up, gives a function that does one transfer and returns its bytes, and then checks them."""

_NOTICE_S = 0.02


class Crowd(contextlib.ExitStack):
    def __init__(self, member: Member, count: int) -> None:
        super().__init__()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["__main__", member.func.__module__])
        self._pipes: list[Connection] = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_take_part, args=(member, theirs), daemon=True)
            process.start()
            theirs.close()
            self.callback(process.kill)
            self._pipes.append(ours)
        for pipe in self._pipes:
            pipe.recv()

    def start(self, count: int, seconds: float) -> float:
        """The first `count` members begin at the moment that this returns as its result."""
        self._working, self._began = self._pipes[:count], time.monotonic() + _NOTICE_S
        for pipe in self._working:
            pipe.send((self._began, self._began + seconds))
        return self._began

    def shares(self) -> list[float]:
        """Each working member's part of the total rate, in GB/s."""
        moved, ends = zip(*(pipe.recv() for pipe in self._working), strict=True)
        return [each / 1e9 / (max(ends) - self._began) for each in moved]

    def check(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)
        for pipe in self._pipes:
            pipe.recv()

    def rows(self, who: str, fewer: list[int], seconds: float, rounds: int) -> list[Row]:
        """The whole crowd's rate beside that of fewer members, and its slowest member's share."""
        least_shares = []

        def total(count: int, seconds: float) -> float:
            self.start(count, seconds)
            shares = self.shares()
            least_shares.append(100 * min(shares) / statistics.mean(shares))
            return sum(shares)

        contenders = {f"{n} at once": lambda n=n: total(n, seconds / 4) for n in fewer}
        contenders[OURS] = lambda: total(len(self._pipes), seconds)
        rates = in_turns(f"{who} at once", rounds, contenders)
        self.check()
        of_all = least_shares[len(fewer) :: len(contenders)][1:]
        return [rates, Row(f"slowest of {who}", "% of the mean", {OURS: of_all})]


def _take_part(member: Member, pipe: Connection) -> None:
    with member() as transfer:
        transfer()
        pipe.send("ready")
        while stretch := pipe.recv():
            begin, end = stretch
            time.sleep(max(0, begin - time.monotonic()))
            moved = transfer()
            while time.monotonic() < end:
                moved += transfer()
            pipe.send((moved, time.monotonic()))
    pipe.send("checked")
