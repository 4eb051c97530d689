"""The sizes and rates of loads and saves, for SGLang's own histograms."""

from collections import deque
from typing import Any

from sglang.srt.observability.metrics_collector import StorageMetrics

from gpucache.engines.sglang.identity import Use

_MAX_SAMPLES = 4096  # SGLang never asks for them unless its metrics are on.


class Rates:
    """The latest batches that moved a page, until SGLang takes them.

    Its prefetch and backup threads call `add`, and its scheduler's thread calls `take`. A deque's
    ends need no lock.
    """

    def __init__(self) -> None:
        self._samples: deque[tuple[Use, int, float]] = deque(maxlen=_MAX_SAMPLES)

    def add(self, use: Use, pages: int, size_bytes: int, seconds: float) -> None:
        self._samples.append((use, pages, size_bytes / (1 << 30) / seconds))

    def take(self) -> Any:
        metrics = StorageMetrics()
        for _ in range(len(self._samples)):
            use, pages, gib_per_s = self._samples.popleft()
            (metrics.prefetch_pgs if use == "load" else metrics.backup_pgs).append(pages)
            rates = metrics.prefetch_bandwidth if use == "load" else metrics.backup_bandwidth
            rates.append(gib_per_s)
        return metrics
