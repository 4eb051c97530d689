"""Cuts a record into steps, each of one cipher call and one socket call. Any thread.

A step must run very little Python, because its thread returns from each call with cold caches and
the other lanes wait for the GIL meanwhile. All of a record's steps are therefore laid out before
the first begins.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpucache.memory.spans import Spans, view_at
from gpucache.transport.wire.records import ByteViews

_IN_PLACE_FROM_BYTES = 256 << 10  # Smaller pieces are gathered first, to save calls.
_STEP_BYTES_PER_S_WAITED = 8e9
_WAITS_AVERAGED = 4
_TIMED_FROM_BYTES = 1 << 20  # A shorter call ends before another thread has taken the GIL.


class Step(NamedTuple):
    """A range of a transfer's bytes, with its plain buffers and those that cross the socket."""

    start: int
    stop: int
    plain: ByteViews
    wire: ByteViews
    is_timed: bool


class StepSizer:
    """Chooses how many bytes a step moves. Lanes on any threads may share one.

    After each call a lane waits for the GIL, for 5 ms while an engine runs Python. Steps grow until
    they take longer than those waits, and shrink to fit the CPU's cache when the waits end. There
    is no lock, since a lost update only changes a step's size.
    """

    def __init__(self, least_bytes: int, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._least_bytes = least_bytes
        self._wait_s = 0.0

    @property
    def step_bytes(self) -> int:
        steps = max(1, int(self._wait_s * _STEP_BYTES_PER_S_WAITED / self._least_bytes))
        return min(steps * self._least_bytes, self.most_bytes)

    @property
    def is_waiting(self) -> bool:
        """Whether the lanes have lately waited for the GIL."""
        return self.step_bytes > self._least_bytes

    def timed(self, compute: Callable[[ByteViews, memoryview], None], *buffers: Any) -> None:
        """Call `compute`, and count the time that this thread spends off the CPU as a wait."""
        began = time.perf_counter() - time.thread_time()
        compute(*buffers)
        waited_s = time.perf_counter() - time.thread_time() - began
        self._wait_s += (waited_s - self._wait_s) / _WAITS_AVERAGED


class Scratch:
    """Buffers for one step's plain and sealed bytes. One transfer at a time may use them.

    Their pages take memory only once a step has touched them.
    """

    def __init__(self, sizer: StepSizer) -> None:
        self.sizer = sizer
        # A thread that calls torch gives the GIL up so often that a lane never waits for it. Each
        # of the lane's calls then makes that thread wait instead, which the sizer cannot see.
        self.takes_longest_steps = False
        memory = np.empty(2 * sizer.most_bytes, np.uint8)
        self.plain, self.sealed = memory.data[: sizer.most_bytes], memory.data[sizer.most_bytes :]
        self._address = memory.ctypes.data

    @property
    def step_bytes(self) -> int:
        return self.sizer.most_bytes if self.takes_longest_steps else self.sizer.step_bytes

    def spans(self, size_bytes: int) -> Spans:
        """The first `size_bytes` of `plain`."""
        return Spans.at(self._address, size_bytes)


def lay_out(
    spans: Spans, first: int, end: int, scratch: Scratch, *, encrypts: bool, staged: bool
) -> list[Step]:
    """Return the steps for these bytes. If `staged`, the plain bytes pass through the scratch."""
    views: deque[memoryview] = deque()
    if not staged:
        chosen = spans if end - first == spans.size_bytes else spans.window(first, end)
        views.extend(view_at(*piece) for piece in chosen.pieces())

    def step(start: int, stop: int) -> Step:
        plain = [scratch.plain[: stop - start]] if staged else take(views, stop - start)
        wire = [scratch.sealed[: stop - start]] if encrypts else list(plain)
        return Step(start, stop, plain, wire, start == first and stop - start >= _TIMED_FROM_BYTES)

    step_bytes = scratch.step_bytes
    return [step(at, min(at + step_bytes, end)) for at in range(first, end, step_bytes)]


def take(views: deque[memoryview], size_bytes: int) -> ByteViews:
    taken = []
    while size_bytes:
        if len(view := views.popleft()) > size_bytes:
            views.appendleft(view[size_bytes:])
        taken.append(view[:size_bytes])
        size_bytes -= len(taken[-1])
    return taken


def is_scattered(spans: Spans) -> bool:
    return (len(spans.addresses) - 1) * _IN_PLACE_FROM_BYTES > spans.size_bytes
