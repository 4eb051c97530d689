"""Whether a caller waits for a lost shard, and when to try it again. No I/O."""

from dataclasses import dataclass

from gpucache.errors import Fault

_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 0.5


@dataclass(slots=True)
class Breaker:
    """One shard's circuit breaker. Its `ShardConnection` changes it, under that object's lock.

    A slow failure trips it, and callers then fail at once until the shard answers again. So a hung
    shard costs one timeout. A quick failure does not trip it, and every caller tries again, so that
    a restart is noticed at once. `retry_at` is when to dial next if no caller asks, and the pause
    before it doubles with each failure.
    """

    tripped_by: Fault | None = None
    retry_at: float = 0.0
    _pause_s: float = _FIRST_PAUSE_S

    @property
    def failing(self) -> bool:
        return self.tripped_by is not None or self._pause_s > _FIRST_PAUSE_S

    def failed(self, now: float, slow: Fault | None) -> None:
        self.tripped_by = slow
        self.retry_at = now + self._pause_s
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)

    def succeeded(self, now: float) -> None:
        self.tripped_by, self._pause_s = None, _FIRST_PAUSE_S
        # The pause prevents a busy loop on a shard that accepts connections and then drops them.
        self.retry_at = now + self._pause_s
