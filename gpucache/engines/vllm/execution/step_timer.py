"""Measures how long the engine takes to compute a prompt. It runs on the model runner's thread."""

import time
from typing import Any

import torch


class StepTimer:
    """Times one step at a time, and never waits for the GPU. The model runner's thread calls it.

    A step that is begun and never ended is forgotten at the next `begin`.
    """

    def __init__(self, *, on_gpu: bool) -> None:
        make_event: Any = torch.cuda.Event
        self._events = [make_event(enable_timing=True) for _ in range(2 if on_gpu else 0)]
        self._tokens = 0
        self._began_at = 0.0
        self._seconds: float | None = None  # the time on the CPU, once the step has ended

    def begin(self, tokens: int) -> None:
        """Call this before each step, with 0 if that step is not to be timed."""
        if self._seconds is None:
            self._tokens, self._began_at = tokens, time.monotonic()
            if tokens and self._events:
                self._events[0].record()

    def end(self) -> None:
        if self._tokens and self._seconds is None:
            self._seconds = time.monotonic() - self._began_at
            if self._events:
                self._events[1].record()

    def take(self) -> list[tuple[int, float]]:
        """The tokens and seconds of the timed step, if it is over."""
        if self._seconds is None or (self._events and not self._events[1].query()):
            return []
        tokens, seconds, self._tokens, self._seconds = self._tokens, self._seconds, 0, None
        if self._events:
            seconds = self._events[0].elapsed_time(self._events[1]) / 1000
        return [(tokens, seconds)]
