"""The tenants' section of `gpucache status`."""

from collections.abc import Iterator

from rich.console import RenderableType

from gpucache.base.sizes import format_size
from gpucache.cli.screen import table, text
from gpucache.transport.wire.status import Status, TenantStatus


def section(report: Status) -> Iterator[RenderableType]:
    tenants = {name: each for name, each in report.tenants.items() if _is_of_note(each)}
    if tenants:
        rows = ([name, *_figures(each)] for name, each in tenants.items())
        yield table(["tenant"], ["held", "guaranteed", "quota", "asked", "hit", "evicted"], rows)
    for name, each in tenants.items():
        if each.kept_bytes:
            sizes = map(format_size, (each.kept_bytes, each.kept_limit_bytes))
            yield text("{} keeps {} of the {} that it may".format(name, *sizes))
        if each.quarantine_is_full:
            yield text(f"{name} is over its quarantined_memory, so it is served by lane", "yellow")


def _is_of_note(tenant: TenantStatus) -> bool:
    is_active = tenant.stored_blocks or tenant.asked_blocks or tenant.leased_bytes
    return bool(is_active or tenant.guaranteed_bytes or tenant.quota_bytes)


def _figures(tenant: TenantStatus) -> list[str]:
    limits = (tenant.guaranteed_bytes, tenant.quota_bytes)
    asked = tenant.asked_blocks
    return [
        format_size(tenant.held_bytes),
        *(format_size(each) if each else "" for each in limits),
        f"{asked:,}",
        f"{sum(tenant.hit_blocks.values()) / asked:.1%}" if asked else "",
        f"{tenant.evicted_blocks:,}",
    ]
