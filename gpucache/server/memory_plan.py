"""Adds up what a server's parts need, and plans its memory from that. Any thread."""

from gpucache.memory.budget import MemoryBudget
from gpucache.memory.headroom import Headroom
from gpucache.server.cold_tier.tier import memory_needs
from gpucache.server.connections import lane_workers
from gpucache.server.peers import rdma, service
from gpucache.server.settings import Settings
from gpucache.store.types import RECENT_MISSES_BYTES, REUSE_SAMPLE_BYTES


def plan_memory(
    settings: Settings, headroom: Headroom, *, gpus: int = 0, is_member: bool = False
) -> MemoryBudget:
    """Raises `ConfigError` if such a server does not fit in `headroom`."""
    staging_bytes, index_bytes = memory_needs(settings.cold)
    staging_bytes += lane_workers.STAGING_BYTES + settings.rdma.enabled * rdma.STAGING_BYTES
    index_bytes += REUSE_SAMPLE_BYTES + RECENT_MISSES_BYTES
    return MemoryBudget.plan(
        settings.host_memory,
        settings.gpu_memory * gpus,
        staging_bytes + is_member * service.STAGING_BYTES,
        headroom,
        index_bytes + is_member * service.INDEX_BYTES,
        is_member * service.INDEX_BYTES_PER_HOST_BLOCK,
    )
