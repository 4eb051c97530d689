"""Counts the bytes of each tier by state, from the slots and the leases. Trio thread.

Nothing is counted as it changes, so the figures cannot drift from what the store holds.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gpucache.base.index import NO_ROWS, Rows
from gpucache.store.allocator import Move
from gpucache.store.blocks import Blocks
from gpucache.store.leases.lease import Lease
from gpucache.store.tenants import Tenant
from gpucache.store.tiers.segments import TierId


@dataclass(frozen=True, slots=True)
class TierAccounts:
    """One tier's bytes by state. Live, filling, quarantined and free add up to allocated."""

    room_bytes: int
    allocated_bytes: int
    live_bytes: int
    filling_bytes: int
    quarantined_bytes: int
    free_bytes: int
    blocks: int
    segments: int


@dataclass(frozen=True, slots=True)
class TenantAccounts:
    """What one tenant holds now, and its quota and counters."""

    host_bytes: int
    gpu_bytes: int
    leased_bytes: int
    most_kept_bytes: int
    tenant: Tenant


def count_tiers(
    blocks: Blocks, leases: Iterable[Lease], moves: Iterable[Move]
) -> dict[TierId, TierAccounts]:
    """A slot is quarantined if an ended lease holds it, or a reader holds its dropped block."""
    slots = blocks.slots
    filling, overdue, read = [NO_ROWS], [NO_ROWS], [blocks.held_by_server]
    for lease in leases:
        (overdue if not lease.active else filling if lease.is_fill else read).append(lease.rows)
    for move in moves:
        filling.append(move.target_rows)
        read.append(move.source_rows)
    held = np.concatenate(read)
    quarantined = np.unique(np.concatenate([*overdue, held[slots.keyspace[held] == 0]]))
    groups = (np.concatenate(filling), quarantined, quarantined[slots.keyspace[quarantined] != 0])
    return {name: _count_tier(blocks, name, *groups) for name in blocks.tiers}


def _count_tier(
    blocks: Blocks, name: TierId, filling: Rows, quarantined: Rows, committed_in_quarantine: Rows
) -> TierAccounts:
    tier, slots = blocks.tiers[name], blocks.slots
    slot_bytes = {key: each.slot_bytes for key, each in tier.ready.items() if each.used}

    def size_of(rows: Rows) -> int:
        counts = slots.count_by_segment(rows)
        return sum(slot_bytes.get(segment, 0) * n for segment, n in counts.items())

    committed = {
        key: int(np.count_nonzero(slots.keyspace[tier.ready[key].selector])) for key in slot_bytes
    }
    ready_bytes = sum(each.size_bytes for each in tier.ready.values())
    retired_bytes = sum(each.size_bytes for each in tier.retired.values())
    return TierAccounts(
        room_bytes=tier.size.room_bytes,
        allocated_bytes=ready_bytes + retired_bytes,
        live_bytes=sum(n * slot_bytes[key] for key, n in committed.items())
        - size_of(committed_in_quarantine),
        filling_bytes=size_of(filling),
        quarantined_bytes=size_of(quarantined) + retired_bytes,
        free_bytes=ready_bytes
        - sum(tier.ready[key].used * each for key, each in slot_bytes.items()),
        blocks=sum(committed.values()),
        segments=len(tier.ready) + len(tier.retired),
    )
