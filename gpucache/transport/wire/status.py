"""The status report, which answers every operator's call. No I/O. Any thread.

It travels as JSON, and a field's name here is its key there. Released programs read those keys, so
a field may be added, with a default, but never renamed or removed.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from gpucache.transport.wire.messages import Report

# One engine has a contract for each rank, and for each part of its cache. These fields, and these
# names in `extra`, say which.
RANK_FIELDS = ("tp_rank", "pp_rank", "cp_rank")
CACHE_PARTS = ("group", "pool", "part")
_MAX_DIFFERENCES = 16
_MAX_TEXT_BYTES = 160


class GpuStatus(Struct, frozen=True):
    """The last two figures are None while the server is suspended, or if the driver gave none."""

    tier: str
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int | None
    tracked_bytes: int | None


class SuspensionStatus(Struct, frozen=True):
    phase: str
    failure: str | None
    checkpointed: bool
    released_bytes: int
    step_seconds: dict[str, float]


class MembershipStatus(Struct, frozen=True):
    name: str
    epoch: int
    fenced: bool
    share: float
    dropping: bool
    dropped_blocks: int
    directory: str
    directory_trouble: str | None
    is_left_out: bool = False  # It knows a snapshot, which does not name it.


class TierStatus(Struct, frozen=True):
    room_bytes: int
    allocated_bytes: int
    live_bytes: int
    filling_bytes: int
    quarantined_bytes: int
    free_bytes: int
    blocks: int
    segments: int

    def bytes_by_state(self) -> dict[str, int]:
        """These add up to `allocated_bytes`."""
        return {
            "live": self.live_bytes,
            "filling": self.filling_bytes,
            "quarantined": self.quarantined_bytes,
            "free": self.free_bytes,
        }


class BudgetStatus(Struct, frozen=True):
    host_bytes: int
    gpu_bytes: int
    staging_bytes: int
    carrier_bytes: int
    index_bytes: int
    staging_limit_bytes: int
    index_limit_bytes: int
    headroom_at_start_bytes: int
    request_bytes: int = 0
    request_limit_bytes: int = 0


class TenantStatus(Struct, frozen=True):
    held_bytes: int
    gpu_held_bytes: int
    quota_bytes: int | None
    guaranteed_bytes: int
    leased_bytes: int
    quarantined_bytes: int
    quarantine_is_full: bool
    asked_blocks: int
    hit_blocks: dict[str, int]  # by tier
    missed_blocks: dict[str, int]  # by cause
    stored_blocks: int
    evicted_blocks: int
    flushed_blocks: int
    read_bytes: int
    written_bytes: int
    kept_bytes: int = 0
    kept_limit_bytes: int = 0
    expired_blocks: int = 0
    erased_blocks: int = 0


class Difference(Struct, frozen=True):
    """One field in which a contract that was asked for differs from one that is stored."""

    field: str
    asked: str
    stored: str


class ContractStatus(Struct, frozen=True):
    """`nearest_stored` is set only if it was asked for and never hit. None: nothing is stored."""

    tenant: str
    contract: dict[str, Any]
    block_bytes: int
    blocks: int
    asked_blocks: int
    found_blocks: int
    nearest_stored: list[Difference] | UnsetType | None = UNSET
    packed_blocks: int = 0
    packing_ratio: float = 1.0
    located_blocks: int = 0  # found by lookups, whether or not a get followed


class HolderStatus(Struct, frozen=True):
    name: str
    tenant: str
    connected: bool
    attached: bool
    cut_off: bool
    leases: int
    expired_leases: int
    credit_bytes: int
    pid: int | None = None  # of an attached client, as the server sees it
    overdue_bytes: int = 0  # of retired segments that it is late to unmap


class ColdStatus(Struct, frozen=True):
    location: str
    state: str
    trouble: str | None
    cluster: str
    key: int
    blocks: int
    packs: int
    tombstones: int
    unreadable: dict[str, int]  # objects, by the reason
    stored_bytes: int
    limit_bytes: int | None
    catalog_bytes: int
    hit_blocks: int
    hit_bytes: int
    late_gets: int
    skipped_gets: int
    refilled_blocks: int
    refilled_bytes: int
    refilling_bytes: int
    written_blocks: int
    written_bytes: int
    lost_blocks: int
    queued_blocks: int
    queued_bytes: int
    queued_tombstones: int
    queued_deletions: int
    reclaimed_packs: int
    errors: Mapping[str, Mapping[str, int]]  # by stage, and then by cause
    damaged: list[str] = []  # the first few paths
    warning: str | None = None
    flushed_packs: int = 0  # those that a flush or an erasure covers, and that are still stored
    flush_is_listed: bool = True  # The store has been listed since the last flush.


class RdmaStatus(Struct, frozen=True):
    registered_bytes: int  # of the segments that other members can read
    pids: dict[str, int]  # of the NIXL processes that are running, by role
    on_lanes: list[str]  # the members that were last read by lanes instead, each with the reason


class PeerStatus(Struct, frozen=True):
    """A member's dealings with the other members."""

    fetched_blocks: int
    copied_blocks: int  # those of the fetched ones that were stored here
    served_blocks: int
    tcp_bytes_received: int
    tcp_bytes_sent: int
    fetching_bytes: int
    locations: int
    location_limit: int
    stale_locations: int  # blocks that were asked for here on an owner's word, and had gone
    unannounced_blocks: int
    filling: bool  # Some member has yet to tell this one of its blocks.
    down: list[str]
    not_members: list[str]
    rdma_bytes_received: int = 0  # all that NIXL moved, by whichever transport
    rdma_transport: str | None = None  # as UCX names it; None until the first read
    rdma_bytes_sent: int = 0
    rdma: RdmaStatus | None = None  # None unless RDMA is on


class SecurityStatus(Struct, frozen=True):
    certificate_expires: str | None
    revocations: int
    reloads: int
    needs_restart: list[str]
    trouble: dict[str, str]


class Estimate(Struct, frozen=True):
    factor: float
    memory_bytes: int
    hit_rate: float


class SizingStatus(Struct, frozen=True):
    """The share of the blocks asked for that memory gave, and would have given at other sizes."""

    asked_blocks: int
    sampled_blocks: int
    memory_bytes: int
    hit_rate: float
    estimates: list[Estimate]


class Status(Struct, frozen=True):
    """One server. `flushed_blocks` is set only in the answer to a flush."""

    address: str
    metrics_address: str | None
    not_ready: str | None
    version: str
    wire_version: int
    generation: str
    uptime_s: float
    gpus: list[GpuStatus]
    suspension: SuspensionStatus
    membership: MembershipStatus | None
    draining: bool
    blocks: int
    evicted_blocks: int
    promoted_blocks: int
    demoted_blocks: int
    leases: int
    tiers: dict[str, TierStatus]
    budget: BudgetStatus
    tenants: dict[str, TenantStatus]
    contract_count: int
    contracts: list[ContractStatus]
    holder_count: int
    holders: list[HolderStatus]
    cold: ColdStatus | None
    resident_bytes: int
    cgroup_limit_bytes: int | None
    host_kernel_bytes: int
    security: SecurityStatus
    shortfalls: dict[str, int]
    errors: dict[str, int]
    flushed_blocks: int | UnsetType = UNSET
    peers: PeerStatus | None = None
    compacted_blocks: int = 0
    damaged_blocks: int = 0
    packed_blocks: int = 0
    packing_ratio: float = 1.0
    sizing: SizingStatus | None = None
    tenants_that_map: dict[str, str] | None = None  # by identity; None if they are too many


def differences(asked: Mapping[str, Any], stored: Mapping[str, Any]) -> list[Difference]:
    """The first few of two contracts' fields that are unequal, with long texts shortened."""
    one, other = _as_texts(asked), _as_texts(stored)
    names = [name for name in one | other if one.get(name) != other.get(name)]
    return [
        Difference(*map(_shortened, (name, one.get(name, "unset"), other.get(name, "unset"))))
        for name in names[:_MAX_DIFFERENCES]
    ]


def _as_texts(fields: Mapping[str, Any]) -> dict[str, str]:
    """Fields are compared as text, since in Python True == 1."""
    extra = {f"extra.{name}": value for name, value in fields["extra"].items()}
    return {name: repr(value) for name, value in {**fields, **extra}.items() if name != "extra"}


def _shortened(text: str) -> str:
    if len(json.dumps(text)) <= _MAX_TEXT_BYTES:
        return text
    kept = _MAX_TEXT_BYTES // (4 if text.isascii() else 24)  # JSON spends up to 12 on a character
    return f"{text[:kept]}...{text[-kept:]}"


# Both directions use the json module: a path may hold a lone surrogate, which msgspec refuses.


def to_report(status: Status) -> Report:
    # A size from the config is a subclass of int, which msgspec passes to the hook.
    return Report(json.dumps(msgspec.to_builtins(status, enc_hook=int)).encode())


def from_report(report: Report) -> Status:
    """Keys that a later release has added are passed over."""
    return from_json_object(json.loads(report.json))


def from_json_object(fields: Mapping[str, Any]) -> Status:
    return msgspec.convert(fields, Status)
