"""Logs each outage of one shard, and its end. The shard's dialer thread runs it."""

import logging
from collections import deque

from gpucache.errors import one_line

MAX_OUTAGES, WINDOW_S = 8, 60
_log = logging.getLogger("gpucache")


class OutageLog:
    """Whether an outage has been logged, and when the last few were. One thread at a time calls.

    A shard that keeps coming and going has only a few outages logged in each window. One that was
    left out is logged by a later `down`, if it lasts.
    """

    def __init__(self) -> None:
        self._down_since: float | None = None
        self._is_logged = False
        self._logged_at: deque[float] = deque(maxlen=MAX_OUTAGES)

    def down(self, shard: str, why: Exception, now: float) -> None:
        """Call this after each failure."""
        if self._down_since is None:
            self._down_since = now
        is_flood = len(self._logged_at) == MAX_OUTAGES and now < self._logged_at[0] + WINDOW_S
        if not (self._is_logged or is_flood):
            self._is_logged = True
            self._logged_at.append(now)
            _log.warning("gpucache: %s is down: %s", one_line(shard), one_line(str(why)))

    def up(self, shard: str, now: float) -> None:
        if self._is_logged and self._down_since is not None:
            _log.info("gpucache: %s is back after %.1f s", one_line(shard), now - self._down_since)
        self._down_since, self._is_logged = None, False
