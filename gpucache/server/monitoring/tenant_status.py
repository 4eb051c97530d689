"""Each tenant's part of the status report. No I/O. Trio thread."""

import heapq

from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Miss
from gpucache.transport.wire.status import TenantStatus

MAX_TENANTS = 256
_TIERS = ("host", "gpu", "cold")


def describe_tenants(store: MemoryStore) -> dict[str, TenantStatus]:
    """Describes the tenants that hold most. The rest are left out, so the report fits a frame."""
    accounts, described = {name: store.tenant_accounts(name) for name in store.tenants()}, {}
    for name in sorted(heapq.nlargest(MAX_TENANTS, accounts, key=lambda n: accounts[n].host_bytes)):
        own, tenant = accounts[name], accounts[name].tenant
        described[name] = TenantStatus(
            held_bytes=own.host_bytes,
            gpu_held_bytes=own.gpu_bytes,
            quota_bytes=tenant.quota.most_bytes,
            guaranteed_bytes=tenant.quota.guaranteed_bytes,
            leased_bytes=own.leased_bytes,
            quarantined_bytes=tenant.quarantined_bytes,
            quarantine_is_full=tenant.quarantine_is_full,
            asked_blocks=tenant.hit_blocks.total() + tenant.missed_blocks.total(),
            hit_blocks=dict.fromkeys(_TIERS, 0) | +tenant.hit_blocks,
            missed_blocks={why.value: tenant.missed_blocks[why] for why in Miss},
            stored_blocks=tenant.stored_blocks,
            evicted_blocks=tenant.evicted_blocks,
            flushed_blocks=tenant.flushed_blocks,
            read_bytes=tenant.read_bytes,
            written_bytes=tenant.written_bytes,
            kept_bytes=tenant.kept_bytes,
            kept_limit_bytes=own.most_kept_bytes,
            expired_blocks=tenant.expired_blocks,
            erased_blocks=tenant.erased_blocks,
        )
    return described
