"""Measures one direction of the link to a shard, and sizes parts and leases by that. No I/O.

Lanes share the link, so every part on its way slows the others. If the time runs out, all that
came after the first unfinished part was moved for nothing. So no more is on its way at once than
the link carries in a lease's time, which is a small share of the timeout.
"""

from dataclasses import dataclass

from gpucache.base.threads import SYSTEM

_LEASE_S = 0.5
_LEASES_IN_A_TIMEOUT = 5
# These are shares of a lease's time. A part takes less than all of it, which leaves room to try
# another lane. Only whole records can be checked, so a part that is cut short keeps only those.
_PART_SHARE, _RECORD_SHARE, _QUICK_SHARE = 0.8, 0.25, 0.25
_LEAST_LEASE_BYTES, _MOST_LEASE_BYTES = 256 << 10, 1 << 30
# A lane idles for a round trip between parts, so large parts are faster.
_LEAST_PART_BYTES, _MOST_PART_BYTES = 128 << 10, 128 << 20
_LEAST_RECORD_BYTES = 32 << 10
_FIRST_BYTES_PER_S = 1e6
# A slow link may let a short burst through at once, so a part is at most this many times as large
# as one that has been seen to be quick.
_GROWTH = 8


class Pace:
    """The rate of one direction of a link, and the parts that are on their way.

    Any thread may read the sizes. The lock of the lanes' `Turns` guards the rest. A part that fails
    after a long time is measured by the bytes that crossed.
    """

    def __init__(self, timeout_s: float, first_lease_bytes: int) -> None:
        self.lease_bytes = first_lease_bytes
        self._lease_s = min(_LEASE_S, timeout_s / _LEASES_IN_A_TIMEOUT)
        self._bytes_per_s = self._lane_bytes_per_s = _FIRST_BYTES_PER_S
        self._proven_bytes = 0
        self._moving: list[Part] = []  # oldest first
        self._moving_bytes = self._moved_bytes = 0
        # This clock runs n times slower while n parts share the link.
        self._shared_s = self._looked_at = 0.0

    @property
    def part_bytes(self) -> int:
        """The most that a part should have."""
        share_bytes = int(self._lane_bytes_per_s * self._lease_s * _PART_SHARE)
        most_bytes = min(share_bytes, _GROWTH * self._proven_bytes, _MOST_PART_BYTES)
        return max(most_bytes, _LEAST_PART_BYTES)

    @property
    def record_bytes(self) -> int:
        """The most that a record should have. A power of two leaves no short step at its end."""
        share_bytes = int(self._bytes_per_s * self._lease_s * _RECORD_SHARE)
        return 1 << (max(share_bytes, _LEAST_RECORD_BYTES).bit_length() - 1)

    def begin(self, part: "Part") -> bool:
        """Count the part as on its way, unless it would delay those that are by too much."""
        now, rate = SYSTEM.now(), self._bytes_per_s
        is_full = self._moving_bytes >= max(rate * self._lease_s, _LEAST_LEASE_BYTES)
        is_late = self._moving_bytes + part.size_bytes > rate * (part.due_at - now)
        if self._moving and (is_full or is_late):
            return False
        self._tick(now)
        self._moving.append(part)
        self._moving_bytes += part.size_bytes
        part.began_at, part.began_shared_s = now, self._shared_s
        part.began_moved_bytes, part.oldest_began_at = self._moved_bytes, self._moving[0].began_at
        return True

    def end(self, part: "Part") -> None:
        self._tick(now := SYSTEM.now())
        self._moving.remove(part)
        self._moving_bytes -= part.size_bytes
        if part.crossed_bytes is None or self._shared_s <= part.began_shared_s:
            return
        self._moved_bytes += part.crossed_bytes
        took_s = now - part.began_at
        lane_rate = part.crossed_bytes / took_s
        rate = part.crossed_bytes / (self._shared_s - part.began_shared_s)
        # This part may have had more than its share, so a rise needs bytes that have arrived.
        seen_rate = (self._moved_bytes - part.began_moved_bytes) / (now - part.oldest_began_at)
        rate = min(rate, max(seen_rate, self._bytes_per_s))
        if took_s >= self._lease_s * _QUICK_SHARE:
            self._proven_bytes = part.crossed_bytes
        elif part.crossed_bytes == part.size_bytes >= _LEAST_PART_BYTES // 2:
            # Much of a quick part's time is the round trip, so the link may well be faster.
            rate, lane_rate = max(rate, self._bytes_per_s), max(lane_rate, self._lane_bytes_per_s)
            self._proven_bytes = max(self._proven_bytes, part.crossed_bytes)
        else:
            return
        self._bytes_per_s, self._lane_bytes_per_s = rate, lane_rate
        lease_bytes = max(int(rate * self._lease_s), _LEAST_LEASE_BYTES)
        self.lease_bytes = min(lease_bytes, _MOST_LEASE_BYTES)

    def _tick(self, now: float) -> None:
        if self._moving:
            self._shared_s += (now - self._looked_at) / len(self._moving)
        self._looked_at = now


@dataclass(slots=True, eq=False)
class Part:
    """The bytes of one lane request, as a `Claim` on the link. It belongs to the moving thread."""

    pace: Pace
    size_bytes: int
    due_at: float
    crossed_bytes: int | None = None  # It stays None if no request was sent.
    began_at: float = 0.0
    began_shared_s: float = 0.0
    began_moved_bytes: int = 0
    oldest_began_at: float = 0.0  # of the parts that were on their way when this one began

    def begin(self) -> bool:
        return self.pace.begin(self)

    def end(self) -> None:
        self.pace.end(self)
