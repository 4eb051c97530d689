"""Counts the errors that the server survives. Trio thread."""

import logging
from collections import Counter

log = logging.getLogger("gpucache.server")


class ErrorCounts:
    """The number of errors of each kind, for the status report. Only the trio thread calls it.

    A kind is logged the 1st, 2nd, 4th and 8th time and so on, so that a lasting fault cannot fill
    the log.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def note(self, kind: str, detail: object, traceback: BaseException | None = None) -> None:
        self.counts[kind] += 1
        if self.counts[kind].bit_count() == 1:
            fields = {"error": kind, "count": self.counts[kind]}
            text = f"{kind} ({self.counts[kind]} so far): {detail}"
            log.warning("%s", text, exc_info=traceback, extra={"fields": fields})
