"""The retry ledger: the mutations whose outcome the client does not know. No I/O. Any thread."""

import itertools
import threading

from gpucache.errors import Cause, ConfigError, Fault

MAX_ENTRIES = 4096


class Ledger:
    """Numbers the mutations that may be retried, and bounds how many have an unknown outcome.

    A client with `retry_mutations` has one, which any thread may call. An entry leaves when its
    request is answered or its time to live is over. A full ledger raises a Fault for a new
    mutation, and never drops an entry to make room.
    """

    def __init__(self, ttl_s: float, capacity: int = MAX_ENTRIES) -> None:
        self._ttl_s = ttl_s
        self._capacity = capacity
        self._numbers = itertools.count(1)
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._expiry: dict[int, float] = {}  # oldest first

    def check_retention(self, retention_s: float, shard: object) -> None:
        if retention_s <= self._ttl_s:
            raise ConfigError(
                f"retry_mutations needs a server that remembers requests for longer than the "
                f"timeout of {self._ttl_s:g} s, and {shard} does for {retention_s:g} s; "
                "shorten the timeout, or leave retries off"
            )

    def check_room(self, now: float) -> None:
        with self._lock:
            self._check_room(now)

    def enter(self, now: float) -> int:
        """Add an entry for a new mutation, and return its number."""
        with self._lock:
            self._check_room(now)
            number = next(self._numbers)
            self._expiry[number] = now + self._ttl_s
            return number

    def settle(self, number: int) -> None:
        with self._lock:
            self._expiry.pop(number, None)

    def size(self, now: float) -> int:
        with self._lock:
            return self._size(now)

    def _check_room(self, now: float) -> None:
        if self._size(now) >= self._capacity:
            raise Fault(Cause.BUSY, f"the outcome of {self._capacity} mutations is not known yet")

    def _size(self, now: float) -> int:
        while (oldest := next(iter(self._expiry), 0)) and self._expiry[oldest] <= now:
            del self._expiry[oldest]
        return len(self._expiry)
