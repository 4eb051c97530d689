"""Decides how many bytes may be on their way to or from the store. No I/O. Trio thread.

Transfers share the link, and each has a deadline. If too many ran at once on a slow link, all would
time out nearly done, and the store would get nothing.
"""

from dataclasses import dataclass

LEAST_BYTES = 1 << 20
_TARGET_SHARE = 0.5  # of a transfer's deadline


@dataclass(frozen=True, slots=True)
class Flight:
    """One transfer, and all the bytes that were under way when it began."""

    size_bytes: int
    load_bytes: int
    began_at: float
    allowed_s: float


class Window:
    """The limit of one direction, and the bytes under way. Each `begin` needs an `end`."""

    def __init__(self, first_bytes: int, most_bytes: int) -> None:
        self.size_bytes = first_bytes
        self._least_bytes = min(LEAST_BYTES, first_bytes)
        self._most_bytes = most_bytes
        self._flying_bytes = 0

    def admits(self, size_bytes: int) -> bool:
        return not self._flying_bytes or self._flying_bytes + size_bytes <= self.size_bytes

    def begin(self, size_bytes: int, allowed_s: float, now: float) -> Flight:
        self._flying_bytes += size_bytes
        return Flight(size_bytes, self._flying_bytes, now, allowed_s)

    def end(self, flight: Flight, now: float, moved_share: float | None) -> None:
        """`moved_share` is below 1 if time ran out, and None if a failure says nothing of speed."""
        load_bytes = max(flight.load_bytes, self._flying_bytes)
        self._flying_bytes -= flight.size_bytes
        if moved_share is None:
            return
        target_s, took_s = _TARGET_SHARE * flight.allowed_s, now - flight.began_at
        if moved_share == 1 and took_s <= target_s:
            gain = min(2.0, target_s / max(took_s, 1e-9))
            size_bytes = max(self.size_bytes, int(gain * load_bytes))
        else:
            size_bytes = min(self.size_bytes, int(moved_share * load_bytes * target_s / took_s))
        self.size_bytes = min(max(size_bytes, self._least_bytes), self._most_bytes)
