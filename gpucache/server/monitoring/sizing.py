"""The status report's estimate of the hit rate at other sizes of memory. No I/O. Trio thread."""

from gpucache.store.memory_store import MemoryStore
from gpucache.transport.wire.status import Estimate, SizingStatus


def describe_sizing(store: MemoryStore) -> SizingStatus | None:
    """None until a block has been asked for."""
    tenants = [store.tenant_accounts(name).tenant for name in store.tenants()]
    if not (asked := sum(each.hit_blocks.total() + each.missed_blocks.total() for each in tenants)):
        return None
    hits, sample = sum(e.hit_blocks["host"] + e.hit_blocks["gpu"] for e in tenants), store.reuse
    return SizingStatus(
        asked_blocks=asked,
        sampled_blocks=sample.sampled_blocks,
        memory_bytes=sample.room_bytes,
        hit_rate=hits / asked,
        estimates=[
            Estimate(factor, int(factor * sample.room_bytes), min(max((hits + more) / asked, 0), 1))
            for factor, more in sample.hit_changes().items()
        ],
    )
