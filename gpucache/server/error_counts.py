"""Trouble that the server survives: counted for status, and logged ever more rarely."""

import logging
from collections import Counter

log = logging.getLogger("gpucache.server")


class ErrorCounts:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def note(self, kind: str, detail: object, traceback: BaseException | None = None) -> None:
        self.counts[kind] += 1
        if self.counts[kind].bit_count() == 1:  # the 1st, 2nd, 4th, ... time
            fields = {"error": kind, "count": self.counts[kind]}
            text = f"{kind} ({self.counts[kind]} so far): {detail}"
            log.warning("%s", text, exc_info=traceback, extra={"fields": fields})
