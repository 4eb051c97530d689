"""Each tenant's part of the status report. No I/O. Trio thread."""

import heapq
from collections import Counter

from gpucache.store.blocks import Blocks
from gpucache.store.credits import Credits
from gpucache.store.segments import HOST
from gpucache.store.tenants import Miss
from gpucache.transport.wire.status import TenantStatus

MAX_TENANTS = 256
_TIERS = ("host", "gpu", "cold")


def describe_tenants(blocks: Blocks, credits_: Credits) -> dict[str, TenantStatus]:
    """Describes the tenants that hold most. The rest are left out, so the report fits a frame."""
    host: Counter[str] = Counter()
    gpu: Counter[str] = Counter()
    for tier in blocks.tiers.values():
        for pool in tier.pools():
            (host if tier.name == HOST else gpu)[pool.tenant] += pool.taken_bytes
    described = {}
    for name in sorted(heapq.nlargest(MAX_TENANTS, blocks.tenants, key=host.__getitem__)):
        tenant = blocks.tenants[name]
        described[name] = TenantStatus(
            held_bytes=host[name],
            gpu_held_bytes=gpu[name],
            quota_bytes=tenant.quota.most_bytes,
            guaranteed_bytes=tenant.quota.guaranteed_bytes,
            leased_bytes=credits_.by_tenant[name].size_bytes,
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
        )
    return described
