"""Whether a caller waits for a lost shard, and when to try it again. No I/O."""

from dataclasses import dataclass

from gpucache.errors import Fault

_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 0.5


@dataclass(slots=True)
class Breaker:
    """A shard that cost one timeout costs no more until it has answered again.

    One that fails quickly is tried by every caller, so that a restart is noticed at once.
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
        self.retry_at = now + self._pause_s  # a shard that greets and hangs up is not spun on
