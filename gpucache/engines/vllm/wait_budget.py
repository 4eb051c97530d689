"""Bounds how long the engine's own thread waits for the cache. No I/O."""

_SHARE_OF_TIME = 0.01


class WaitBudget:
    """The seconds that one thread may still spend waiting, which only that thread asks.

    They grow back at 1% of the time that passes, up to `most_s`. A cache that stays slow thus
    costs the engine 1%, however often it would like to wait.
    """

    def __init__(self, most_s: float) -> None:
        self._most_s = self._left_s = most_s
        self._counted_at: float | None = None

    def left_s(self, now: float) -> float:
        if self._counted_at is not None:
            grown_s = _SHARE_OF_TIME * (now - self._counted_at)
            self._left_s = min(self._most_s, self._left_s + grown_s)
        self._counted_at = now
        return max(0.0, self._left_s)

    def spend(self, seconds: float) -> None:
        self._left_s -= seconds
