"""How long requests took, from the frame's arrival to its reply. No I/O. Trio thread."""

import bisect
from collections import defaultdict
from dataclasses import dataclass, field

BOUNDS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0)


@dataclass(slots=True)
class Histogram:
    """One count for each of `BOUNDS_S`, and a last one for all that took longer."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    total_s: float = 0.0


class Latencies:
    """A histogram for each kind of request. Only the trio thread calls it, and no call fails."""

    def __init__(self) -> None:
        self.by_request: dict[str, Histogram] = defaultdict(Histogram)

    def observe(self, request: object, took_s: float) -> None:
        histogram = self.by_request[type(request).__name__]
        histogram.counts[bisect.bisect_left(BOUNDS_S, took_s)] += 1
        histogram.total_s += took_s
