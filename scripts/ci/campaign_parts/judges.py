"""Decides from the evidence whether a campaign has failed. It does no I/O."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from campaign_parts.records import TIMEOUT_S, Evidence, Footprint, Span
from gpucache.security.acl import NO_TENANT

SLACK_S = 0.5
# Some growth is normal: pools of threads and connections fill on demand, and malloc keeps memory.
GROWTH_ALLOWED = {
    "client": Footprint(fds=4, threads=4, memory_bytes=16 << 20),
    "shard": Footprint(fds=24, threads=24, memory_bytes=48 << 20),
}
_FEW_RESTS = 8  # With fewer rests the pools are still filling, so twice the growth is allowed.
MUST_HAPPEN = (
    "get_hit_blocks", "get_into_hit_blocks", "load_hit_blocks", "cold_hit_blocks",
    "fetched_blocks", "rdma_bytes", "peer_lane_bytes", "expired_chains", "erased_chains",
    "packed_blocks", "overflowed_blocks", "damaged_blocks",
    "put_calls", "save_calls", "lookup_calls", "invalidate_calls",
    "payload_bytes_sent", "payload_bytes_received", "shared_bytes_written", "shared_bytes_read",
    "fault_timeout", "fault_unreachable",
)  # fmt: skip


def failures(evidence: Evidence) -> Iterator[str]:
    """Yields the findings that no later round can undo."""
    yield from (f"wrong: {each}" for each in evidence.wrong)
    yield from (f"error: {each}" for each in evidence.errors)
    yield from (f"leak: {each}" for each in evidence.leaks)
    for (name, call, _), took_s in slow_calls(evidence).items():
        if took_s > TIMEOUT_S + SLACK_S:
            yield f"late: {name}: a {call} took {took_s:.2f} s, with a timeout of {TIMEOUT_S} s"


def slow_calls(evidence: Evidence) -> dict[tuple[str, str, float], float]:
    """Returns the seconds that each slow call took, less the time that its process was stopped.

    A call may be reported several times while it lasts. The last report replaces the others.
    """
    return {
        (name, call.what, call.began): _running_s(call, evidence.stops.get(name, ()))
        for name, calls in list(evidence.slow.items())
        for call in calls
    }


def _running_s(call: Span, stops: Iterable[Span]) -> float:
    overlaps = (min(call.ended, each.ended) - max(call.began, each.began) for each in stops)
    return call.ended - call.began - sum(each for each in overlaps if each > 0)


def held_at_rest(status: Mapping[str, Any], segments: int, clients_are_gone: bool) -> Iterator[str]:
    """Yields what an idle shard should not hold. `segments` is the kernel's count of them."""
    host = status["tiers"]["host"]
    held = {
        "leases": status["leases"],
        "bytes filling": host["filling_bytes"],
        "bytes in quarantine": host["quarantined_bytes"],
        "bytes neither live nor free": (
            host["allocated_bytes"] - host["live_bytes"] - host["free_bytes"]
        ),
        "segments outside its accounts": segments - host["segments"],
        "bytes of tenants' credit": sum(
            each["leased_bytes"] + each["quarantined_bytes"] for each in status["tenants"].values()
        ),
        "bytes being fetched": status["peers"] and status["peers"]["fetching_bytes"],
        "holders that have left": sum(
            each["tenant"] != "operators"
            and ((clients_are_gone and each["tenant"] != NO_TENANT) or not each["connected"])
            for each in status["holders"]
        ),
    }
    return (f"{amount} {what}" for what, amount in held.items() if amount)


def growth(footprints: Sequence[Footprint]) -> tuple[Footprint, Footprint]:
    """Returns the median footprints of the first and of the last quarter of the rests."""

    def median(some: Sequence[Footprint]) -> Footprint:
        columns = zip(*((each.fds, each.threads, each.memory_bytes) for each in some), strict=True)
        return Footprint(*map(statistics.median_low, columns))

    quarter = max(1, len(footprints) // 4)
    return median(footprints[:quarter]), median(footprints[-quarter:])


def not_flat(evidence: Evidence) -> Iterator[str]:
    """Yields each resource of which a process has gained more than is allowed."""
    for name, footprints in evidence.footprints.items():
        allowed = GROWTH_ALLOWED[name.partition("-")[0]]
        for what in ("fds", "threads", "memory_bytes"):
            early, late = (getattr(each, what) for each in growth(footprints))
            if late - early > getattr(allowed, what) * (2 if len(footprints) < _FEW_RESTS else 1):
                yield f"not flat: {name}: {what} went from {early:,} to {late:,}"


def vacuous(evidence: Evidence, kinds: Iterable[str]) -> Iterator[str]:
    """Yields each kind of fault, call or hit that never happened, and so was not tested."""
    yield from (f"vacuous: no {kind}" for kind in kinds if not evidence.faults[kind])
    yield from (f"vacuous: no {name}" for name in MUST_HAPPEN if not evidence.counts[name])
