"""The records that cross the store's boundary. Only the store changes them. Trio thread."""

from gpucache.store.accounts import TenantAccounts, TierAccounts
from gpucache.store.allocator import Move
from gpucache.store.events import BlockEvent, Change
from gpucache.store.forms import OnVerdicts, Suspects
from gpucache.store.keyspaces import Keyspace, Selection
from gpucache.store.leases.lease import Credit, Holder, Lease, LeaseLimits
from gpucache.store.recent_misses import RECENT_MISSES_BYTES
from gpucache.store.reuse import REUSE_SAMPLE_BYTES
from gpucache.store.slots import Placement, SegmentId
from gpucache.store.tenants import Miss, Quota
from gpucache.store.tiers.segments import (
    FIRST_GPU,
    HOST,
    MAX_GPUS,
    MAX_SEGMENTS,
    UNMAP_WAIT_S,
    Segment,
    TierId,
    TierSize,
)

__all__ = [
    "FIRST_GPU",
    "HOST",
    "MAX_GPUS",
    "MAX_SEGMENTS",
    "RECENT_MISSES_BYTES",
    "REUSE_SAMPLE_BYTES",
    "UNMAP_WAIT_S",
    "BlockEvent",
    "Change",
    "Credit",
    "Holder",
    "Keyspace",
    "Lease",
    "LeaseLimits",
    "Miss",
    "Move",
    "OnVerdicts",
    "Placement",
    "Quota",
    "Segment",
    "SegmentId",
    "Selection",
    "Suspects",
    "TenantAccounts",
    "TierAccounts",
    "TierId",
    "TierSize",
]
