"""The tenants' section of `gpucache status`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from rich.console import RenderableType

from gpucache.base.sizes import format_size
from gpucache.cli.screen import table, text
from gpucache.transport.wire.status import Status, TenantStatus


def summed(reports: Iterable[Status]) -> dict[str, TenantStatus]:
    """Each tenant's figures over a fleet's shards."""
    parts: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    for report in reports:
        for name, tenant in report.tenants.items():
            parts[name].append(msgspec.structs.astuple(tenant))
    return {name: TenantStatus(*map(_total, *parts[name])) for name in sorted(parts)}


def hit_rate(tenants: Iterable[TenantStatus]) -> float | None:
    """None if they have asked for nothing."""
    counts = [(sum(each.hit_blocks.values()), each.asked_blocks) for each in tenants]
    asked = sum(asked for _, asked in counts)
    return sum(hits for hits, _ in counts) / asked if asked else None


def section(all_tenants: Mapping[str, TenantStatus]) -> Iterator[RenderableType]:
    tenants = {name: each for name, each in all_tenants.items() if _is_of_note(each)}
    if tenants:
        rows = ([name, *_figures(each)] for name, each in tenants.items())
        yield table(["tenant"], ["held", "guaranteed", "quota", "asked", "hit", "evicted"], rows)
    for name, each in tenants.items():
        if each.kept_bytes:
            sizes = map(format_size, (each.kept_bytes, each.kept_limit_bytes))
            yield text("{} keeps {} of the {} that it may".format(name, *sizes))
        if each.quarantine_is_full:
            yield text(f"{name} is over its quarantined_memory, so it is served by lane", "yellow")


def _total(*figures: Any) -> Any:
    """A tenant that has no quota on one shard has none in the fleet."""
    if None in figures:
        return None
    if isinstance(figures[0], dict):
        total = Counter[str]()
        for counts in figures:
            total.update(counts)
        return dict(total)
    return any(figures) if isinstance(figures[0], bool) else sum(figures)


def _is_of_note(tenant: TenantStatus) -> bool:
    is_active = tenant.stored_blocks or tenant.asked_blocks or tenant.leased_bytes
    return bool(is_active or tenant.guaranteed_bytes or tenant.quota_bytes)


def _figures(tenant: TenantStatus) -> list[str]:
    limits = (tenant.guaranteed_bytes, tenant.quota_bytes)
    rate = hit_rate([tenant])
    return [
        format_size(tenant.held_bytes),
        *(format_size(each) if each else "" for each in limits),
        f"{tenant.asked_blocks:,}",
        "" if rate is None else f"{rate:.1%}",
        f"{tenant.evicted_blocks:,}",
    ]
