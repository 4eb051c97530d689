"""Shares a few things, such as lanes or buffers, fairly between calls. Any thread."""

import bisect
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from gpucache.base.deadline import Deadline


class Claim(Protocol):
    """What a turn needs besides a free place. Both methods run under the lock of its `Turns`."""

    def begin(self) -> bool:
        """Take it and return True, or return False to be asked again when another turn ends."""

    def end(self) -> None: ...


@dataclass(slots=True, eq=False)
class _Waiter:
    rank: int
    claim: Claim | None
    has_turn: bool = False
    woken: threading.Lock = field(default_factory=threading.Lock)


class Turns:
    """`count` places, which go round the calls that wait for one. Any thread may take a turn.

    A call is known by its deadline. However many of its threads wait, it gets one place in each
    round, for the thread of lowest rank. A semaphore would let a thread that has just given its
    place back take it again. A wait that fails leaves nothing taken.
    """

    def __init__(self, count: int) -> None:
        self._free = count
        self._lock = threading.Lock()
        # The first call is the next to be served.
        self._waiting: dict[Deadline, list[_Waiter]] = {}

    @contextlib.contextmanager
    def taken(
        self, deadline: Deadline, rank: int = 0, claim: Claim | None = None
    ) -> Iterator[None]:
        deadline.left_s()
        waiter = _Waiter(rank, claim)
        waiter.woken.acquire()
        try:
            with self._lock:
                waiters = self._waiting.setdefault(deadline, [])
                bisect.insort(waiters, waiter, key=lambda each: each.rank)
                self._hand_out()
            if not waiter.has_turn:
                deadline.acquire(waiter.woken)
            yield
        finally:
            with self._lock:
                self._leave(deadline, waiter)
                self._hand_out()

    def _leave(self, deadline: Deadline, waiter: _Waiter) -> None:
        if waiter.has_turn:
            self._free += 1
            if waiter.claim:
                waiter.claim.end()
        elif waiter in (waiters := self._waiting.get(deadline, [])):
            waiters.remove(waiter)
            if not waiters:
                del self._waiting[deadline]

    def _hand_out(self) -> None:
        while self._free and (call := self._next_call()):
            waiter, *others = self._waiting.pop(call)
            if others:
                self._waiting[call] = others
            self._free -= 1
            waiter.has_turn = True
            waiter.woken.release()

    def _next_call(self) -> Deadline | None:
        for call, waiters in self._waiting.items():
            if (claim := waiters[0].claim) is None or claim.begin():
                return call
        return None
