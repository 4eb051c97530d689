"""The status report as Prometheus metrics. No I/O. Trio thread.

A label's values come from the config or from a fixed list, never from a client.
"""

import datetime
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gpucache.errors import Cause
from gpucache.server.latencies import BOUNDS_S, Latencies
from gpucache.transport.wire.status import Status

Rows = Iterable[Sequence[Any]]  # each is the labels' values, then the figure
# These have the same names in the report.
_TENANT_GAUGES = {
    "held_bytes": "Host memory that a tenant holds",
    "gpu_held_bytes": "GPU memory that a tenant holds",
    "quota_bytes": "A tenant's quota, where it has one",
    "guaranteed_bytes": "A tenant's guaranteed share",
    "leased_bytes": "What a tenant's leases hold",
    "quarantined_bytes": "What a tenant's expired leases hold",
    "kept_bytes": "What a tenant keeps from eviction",
    "kept_limit_bytes": "The most that a tenant may keep",
}
_TENANT_COUNTERS = {
    "stored_blocks": "Blocks committed",
    "evicted_blocks": "Blocks evicted",
    "flushed_blocks": "Blocks flushed",
    "expired_blocks": "Blocks whose time to live ended",
    "erased_blocks": "Blocks erased by label",
    "read_bytes": "Bytes granted to gets",
    "written_bytes": "Bytes committed",
}
_COLD_GAUGES = {
    "blocks": "Blocks that the cold tier can refill",
    "stored_bytes": "The size of the cold tier's objects",
    "queued_bytes": "Bytes that wait to be written",
    "queued_tombstones": "Tombstones that wait to be written",
    "queued_deletions": "Packs that wait to be deleted",
}
_COLD_COUNTERS = {
    "refilled_bytes": "Bytes read from the cold tier",
    "written_bytes": "Bytes written to the cold tier",
    "lost_blocks": "Blocks that left memory before they were written",
    "late_gets": "Gets that stopped waiting for a refill",
    "skipped_gets": "Gets that skipped a slow or failing cold tier",
}
_PEER_GAUGES = {
    "locations": "Blocks of its slots whose holders it knows",
    "location_limit": "The most locations that it keeps",
    "fetching_bytes": "Bytes of the fetches under way",
    "unannounced_blocks": "Changes that an owner or a standby has yet to hear of",
}
_PEER_COUNTERS = {
    "fetched_blocks": "Blocks received from other members",
    "copied_blocks": "Fetched blocks that were stored",
    "served_blocks": "Blocks sent to other members",
    "tcp_bytes_received": "Bytes of the blocks received from other members by lanes",
    "tcp_bytes_sent": "Bytes of the blocks sent to other members by lanes",
    "rdma_bytes_received": "Bytes that NIXL read from other members",
    "rdma_bytes_sent": "Bytes that other members read through NIXL",
    "stale_locations": "Blocks that an owner took to be here, and that had gone",
}


class Metrics(Collector):
    """A Prometheus collector that makes a new status report at each scrape. Trio thread.

    It keeps no figures of its own, so a scrape that fails loses nothing.
    """

    def __init__(self, report: Callable[[], Status], latencies: Latencies) -> None:
        self._report = report
        self._latencies = latencies
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        report = self._report()
        for section in (_server, _memory, _tenants, _cold, _peers, _trouble):
            yield from section(report)
        yield _latency(self._latencies)


def _server(report: Status) -> Iterator[Metric]:
    member = report.membership
    about = (report.version, member.name if member else "", 1)
    yield _gauge("info", "The release, and the name in its fleet", "version shard", [about])
    yield _gauge("ready", "1 while it grants leases", "", [[not report.not_ready]])
    yield _gauge("epoch", "The newest epoch that it knows", "", [[member.epoch if member else 0]])
    yield _gauge("clients", "Clients connected or holding leases", "", [[report.holder_count]])
    yield _gauge("leases", "Pins and fills", "", [[report.leases]])
    yield _gauge("packed_blocks", "Blocks in memory that are packed", "", [[report.packed_blocks]])
    about_ratio = "The raw size of the blocks in memory over their stored size"
    yield _gauge("packing_ratio", about_ratio, "", [[report.packing_ratio]])
    about_damage = "Blocks that failed their checksums, and were dropped"
    yield _counter("damaged_blocks", about_damage, "", [[report.damaged_blocks]])
    if expires := report.security.certificate_expires:
        at = [[datetime.datetime.fromisoformat(expires).timestamp()]]
        yield _gauge("certificate_expiry_timestamp_seconds", "When its certificate ends", "", at)


def _memory(report: Status) -> Iterator[Metric]:
    tiers, budget = report.tiers.items(), report.budget
    rooms = ((name, tier.room_bytes) for name, tier in tiers)
    yield _gauge("room_bytes", "The most that a tier may take", "tier", rooms)
    states = ((name, *pair) for name, tier in tiers for pair in tier.bytes_by_state().items())
    yield _gauge("memory_bytes", "What a tier has taken", "tier state", states)
    uses = [
        ("index", budget.index_bytes),
        ("staging", budget.staging_bytes),
        ("carrier", budget.carrier_bytes),
        ("requests", budget.request_bytes),
    ]
    yield _gauge("overhead_bytes", "Host memory besides the blocks", "use", uses)
    yield _gauge("blocks", "Blocks in memory", "tier", ((name, t.blocks) for name, t in tiers))
    moves = [("gpu", report.promoted_blocks), ("host", report.demoted_blocks)]
    yield _counter("moved_blocks", "Blocks moved into a tier from another", "tier", moves)


def _tenants(report: Status) -> Iterator[Metric]:
    tenants = report.tenants.items()
    for name, label, meaning in (
        ("hit_blocks", "tier", "Blocks that hit"),
        ("missed_blocks", "cause", "Blocks that missed"),
    ):
        rows = ((tenant, *pair) for tenant, each in tenants for pair in getattr(each, name).items())
        yield _counter(name, meaning, f"tenant {label}", rows)
    for make, figures in ((_gauge, _TENANT_GAUGES), (_counter, _TENANT_COUNTERS)):
        for name, meaning in figures.items():
            values = ((tenant, getattr(each, name)) for tenant, each in tenants)
            yield make(name, meaning, "tenant", (row for row in values if row[1] is not None))


def _cold(report: Status) -> Iterator[Metric]:
    if not (cold := report.cold):
        return
    yield _gauge("cold_failing", "1 while it is skipped", "", [[cold.state == "failing"]])
    yield _gauge("cold_damaged", "1 while an object needs repair", "", [[bool(cold.damaged)]])
    for make, figures in ((_gauge, _COLD_GAUGES), (_counter, _COLD_COUNTERS)):
        for name, meaning in figures.items():
            yield make(f"cold_{name}", meaning, "", [[getattr(cold, name)]])
    errors = ((stage, *pair) for stage, causes in cold.errors.items() for pair in causes.items())
    yield _counter("cold_errors", "Failed calls to the cold tier", "stage cause", errors)


def _peers(report: Status) -> Iterator[Metric]:
    if not (peers := report.peers):
        return
    yield _gauge("peers_down", "Other members that do not answer", "", [[len(peers.down)]])
    on_lanes = [[len(peers.rdma.on_lanes) if peers.rdma else 0]]
    yield _gauge("peers_on_lanes", "Other members that it cannot read by RDMA", "", on_lanes)
    for make, figures in ((_gauge, _PEER_GAUGES), (_counter, _PEER_COUNTERS)):
        for name, meaning in figures.items():
            yield make(f"peer_{name}", meaning, "", [[getattr(peers, name)]])


def _trouble(report: Status) -> Iterator[Metric]:
    causes = ((cause.value, report.shortfalls.get(cause.value, 0)) for cause in Cause)
    yield _counter("shortfalls", "Requests refused or cut short", "cause", causes)
    yield _counter("errors", "Trouble that the server survived", "kind", report.errors.items())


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
