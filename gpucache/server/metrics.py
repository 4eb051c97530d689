"""The status report as Prometheus metrics. No I/O. Trio thread.

A label's values come from the config or from a fixed list, never from a client.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gpucache.errors import Cause
from gpucache.server.latencies import BOUNDS_S, Latencies

Report = dict[str, Any]
Rows = Iterable[Sequence[Any]]  # each is the labels' values, then the figure
_STATES = ("live", "filling", "quarantined", "free")


class Metrics(Collector):
    def __init__(self, report: Callable[[], Report], latencies: Latencies) -> None:
        self._report = report
        self._latencies = latencies
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        report = self._report()
        for section in (_server, _memory, _trouble):
            yield from section(report)
        yield _latency(self._latencies)


def _server(report: Report) -> Iterator[Metric]:
    member = report["membership"] or {"name": "", "epoch": 0}
    about = (report["version"], member["name"], 1)
    yield _gauge("info", "The release, and the name in its fleet", "version shard", [about])
    yield _gauge("ready", "1 while it grants leases", "", [[not report["not_ready"]]])
    yield _gauge("epoch", "The newest epoch that it knows", "", [[member["epoch"]]])
    yield _gauge("clients", "Clients connected or holding leases", "", [[report["holder_count"]]])
    yield _gauge("leases", "Pins and fills", "", [[report["leases"]]])


def _memory(report: Report) -> Iterator[Metric]:
    tiers, budget = report["tiers"].items(), report["budget"]
    rooms = ((name, tier["room_bytes"]) for name, tier in tiers)
    yield _gauge("room_bytes", "The most that a tier may take", "tier", rooms)
    states = ((name, each, tier[f"{each}_bytes"]) for name, tier in tiers for each in _STATES)
    yield _gauge("memory_bytes", "What a tier has taken", "tier state", states)
    uses = ((use, budget[f"{use}_bytes"]) for use in ("index", "staging"))
    yield _gauge("overhead_bytes", "Host memory besides the blocks", "use", uses)
    yield _gauge("blocks", "Blocks in memory", "tier", ((name, t["blocks"]) for name, t in tiers))
    moves = [("gpu", report["promoted_blocks"]), ("host", report["demoted_blocks"])]
    yield _counter("moved_blocks", "Blocks moved into a tier from another", "tier", moves)


def _trouble(report: Report) -> Iterator[Metric]:
    causes = ((cause.value, report["shortfalls"].get(cause.value, 0)) for cause in Cause)
    yield _counter("shortfalls", "Requests refused or cut short", "cause", causes)
    yield _counter("errors", "Trouble that the server survived", "kind", report["errors"].items())


def _latency(latencies: Latencies) -> Metric:
    family = HistogramMetricFamily(
        "gpucache_request_seconds", "From a request's arrival to its reply", labels=["request"]
    )
    bounds = [*map(str, BOUNDS_S), "+Inf"]
    for request, histogram in latencies.by_request.items():
        buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
        family.add_metric([request], buckets, histogram.total_s)
    return family


def _gauge(name: str, meaning: str, labels: str, rows: Rows) -> Metric:
    return _filled(GaugeMetricFamily(f"gpucache_{name}", meaning, labels=labels.split()), rows)


def _counter(name: str, meaning: str, labels: str, rows: Rows) -> Metric:
    return _filled(CounterMetricFamily(f"gpucache_{name}", meaning, labels=labels.split()), rows)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, rows: Rows) -> Metric:
    for *values, figure in rows:
        family.add_metric(values, figure)
    return family
