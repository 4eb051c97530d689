"""The connector's figures, which its scheduler gathers and vLLM carries to its API server.

There vLLM logs them as `KV Transfer metrics`, and `ConnectorMetrics` adds them to `/metrics`. They
travel in a dict. A key is the name of a metric, followed by its labels' values after dots.
"""

import itertools
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from gpucache import Client, Source

SHARDS_DOWN, LOAD_SECONDS = "shards_down", "load_seconds"  # a level, and a list of samples
_SOURCES = {"source": [each.name.lower() for each in Source if each]}
_PATHS = ["shared", "tcp"]
# Each has its meaning, and for each label the values that have a series from the start.
_COUNTERS: dict[str, tuple[str, dict[str, list[str]]]] = {
    "hits": ("Requests that were given a load", _SOURCES),
    "hit_tokens": ("The tokens of those loads", _SOURCES),
    "declined_hits": ("Hits that were computed in whole or part, as that was quicker", {}),
    "declined_tokens": ("The tokens that were computed so", {}),
    "hand_overs": ("Requests that awaited another engine's prefill", {}),
    "hand_over_missing_tokens": ("The tokens of those that did not come", {}),
    "loaded_bytes": ("Bytes that the workers loaded", {"path": _PATHS}),
    "saved_bytes": ("Bytes that the workers saved", {"path": _PATHS}),
    "shed_saves": ("Saves that were dropped, so that the engine need not wait", {}),
    "ignored_controls": ("Requests' controls that were wrong or not allowed", {}),
    "faults": ("Calls that fell short", {"cause": ["unreachable", "timeout", "busy", "full"]}),
}
_LOAD_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class ClientCounts:
    """Turns a client's totals into what has been added since the last call. One thread calls it."""

    def __init__(self, client: Client) -> None:
        self.shards_down = 0  # as of the last call
        self._client = client
        self._totals: Counter[str] = Counter()

    def take(self) -> Counter[str]:
        stats = self._client.stats
        totals = Counter(
            {
                "loaded_bytes.shared": stats.shared_bytes_read,
                "loaded_bytes.tcp": stats.payload_bytes_received,
                "saved_bytes.shared": stats.shared_bytes_written,
                "saved_bytes.tcp": stats.payload_bytes_sent,
                **{f"faults.{cause}": count for cause, count in stats.faults.items()},
            }
        )
        added, self._totals, self.shards_down = totals - self._totals, totals, stats.shards_down
        return added


@dataclass
class ConnectorStats(KVConnectorStats):  # type: ignore[misc]
    """The figures since the last log line. One thread at a time uses it."""

    def reset(self) -> None:
        self.data.clear()

    def aggregate(self, other: KVConnectorStats) -> Self:
        for key, value in other.data.items():
            is_added = key in self.data and key != SHARDS_DOWN
            self.data[key] = self.data[key] + value if is_added else value
        return self

    def reduce(self) -> dict[str, float]:
        return {
            key: round(statistics.fmean(value), 4) if key.startswith(LOAD_SECONDS) else value
            for key, value in self.data.items()
        }

    def is_empty(self) -> bool:
        return not self.data


class ConnectorMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    """The series `vllm:gpucache_*`. vLLM's API server calls it, on the thread of its event loop."""

    def __init__(
        self,
        config: Any,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(config, metric_types, labelnames, per_engine_labelvalues)
        self._metrics: dict[str, Any] = {}

        def add(
            kind: Any, name: str, about: str, labels: dict[str, list[str]], **more: Any
        ) -> None:
            self._metrics[name] = metric = metric_types[kind](
                name=f"vllm:gpucache_{name}",
                documentation=about,
                labelnames=[*labelnames, *labels],
                **more,
            )
            # Prometheus sees the first rise of a series only if the series was there before.
            for own, *values in itertools.product(
                per_engine_labelvalues.values(), *labels.values()
            ):
                metric.labels(*own, *values)

        for name, (about, labels) in _COUNTERS.items():
            add(prometheus_client.Counter, name, about, labels)
        about = "The time for which a request waited for its load"
        add(prometheus_client.Histogram, LOAD_SECONDS, about, _SOURCES, buckets=_LOAD_BUCKETS_S)
        about = "Servers that the engine cannot reach"
        add(prometheus_client.Gauge, SHARDS_DOWN, about, {}, multiprocess_mode="mostrecent")

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, value in transfer_stats_data.items():
            name, *values = key.split(".")
            series = self._metrics[name].labels(*self.per_engine_labelvalues[engine_idx], *values)
            if name == SHARDS_DOWN:
                series.set(value)
            elif name == LOAD_SECONDS:
                for seconds in value:
                    series.observe(seconds)
            else:
                series.inc(value)
