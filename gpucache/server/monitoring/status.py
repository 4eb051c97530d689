"""The parts of the status report that describe the store. No I/O. Trio thread.

Each list is cut to a fixed length, so that the report fits in a frame.
"""

import dataclasses
import heapq
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from gpucache.contract import EngineBlockContract, describe
from gpucache.memory.budget import INDEX_BYTES_PER_BLOCK, MemoryBudget
from gpucache.security.acl import AclEntry, Permission
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import HOST, Holder, Keyspace
from gpucache.transport.wire.status import (
    CACHE_PARTS,
    RANK_FIELDS,
    BudgetStatus,
    ContractStatus,
    Difference,
    HolderStatus,
    TierStatus,
    differences,
)

_MAX_CONTRACTS = 64
_MAX_HOLDERS = 128
_MAX_MAPPING_IDENTITIES = 256


def describe_tiers(store: MemoryStore, budget: MemoryBudget) -> dict[str, TierStatus]:
    """Sizes are of physical memory, so a suspended tier has blocks but no bytes."""
    is_suspended = store.room.gpu_suspended and not budget.allocated["gpu"]
    return {
        str(name): TierStatus(each.room_bytes, 0, 0, 0, 0, 0, each.blocks, each.segments)
        if is_suspended and name != HOST
        else TierStatus(**dataclasses.asdict(each))
        for name, each in store.accounts().items()
    }


def describe_budget(budget: MemoryBudget, blocks: int, location_bytes: int) -> BudgetStatus:
    return BudgetStatus(
        host_bytes=budget.allocated["host"],
        gpu_bytes=budget.allocated["gpu"],
        staging_bytes=budget.allocated["staging"],
        carrier_bytes=budget.allocated["carrier"],
        index_bytes=blocks * INDEX_BYTES_PER_BLOCK + location_bytes,
        staging_limit_bytes=budget.limits["staging"],
        index_limit_bytes=budget.index_limit_bytes,
        headroom_at_start_bytes=budget.headroom.size_bytes,
        request_bytes=budget.allocated["requests"],
        request_limit_bytes=budget.limits["requests"],
    )


def keyspaces_in_use(store: MemoryStore) -> list[Keyspace]:
    keyspaces = store.contents.keyspaces()
    return [each for each in keyspaces if each.blocks or each.asked_blocks or each.located_blocks]


def describe_contracts(keyspaces: list[Keyspace]) -> list[ContractStatus]:
    """Those with the most blocks, and then those that best show why something misses.

    An engine's first rank stands for its others. One that has never hit, or that has a twin which
    runs the same model, comes before those that were only asked for more.
    """
    roles = {each: _role(each) for each in keyspaces if _is_first_rank(each.contract)}
    engines = Counter(roles.values())

    def interest(each: Keyspace) -> tuple[bool, bool, int]:
        has_twin = each in roles and engines[roles[each]] > 1
        return each in roles, has_twin or _never_hit(each), each.asked_blocks

    largest = heapq.nlargest(_MAX_CONTRACTS // 2, keyspaces, key=lambda each: each.blocks)
    others = (each for each in keyspaces if each not in largest)
    telling = heapq.nlargest(_MAX_CONTRACTS // 2, others, key=interest)
    return [_describe_keyspace(each, keyspaces) for each in largest + telling]


def describe_holders(store: MemoryStore, now: float) -> list[HolderStatus]:
    """Those that are stuck, and then those that hold most."""
    described = [_describe_holder(e, store.holders.overdue_bytes(e, now)) for e in store.holders]
    return heapq.nlargest(
        _MAX_HOLDERS, described, key=lambda e: (e.expired_leases, e.overdue_bytes, e.credit_bytes)
    )


def tenants_that_map(acl: Iterable[AclEntry]) -> dict[str, str] | None:
    """The tenant of each identity that may map memory, or None if those are too many to list."""
    tenants = {each.identity: each.tenant for each in acl if Permission.MAP in each.permissions}
    return tenants if len(tenants) <= _MAX_MAPPING_IDENTITIES else None


def packing_ratio(keyspaces: list[Keyspace]) -> float:
    """The size that their blocks in memory would have raw, over the size that they have."""
    raw_bytes = sum(each.blocks * each.stored_bytes(False) for each in keyspaces)
    saved_bytes = sum(
        e.packed_blocks * (e.stored_bytes(False) - e.stored_bytes(True)) for e in keyspaces
    )
    return round(raw_bytes / (raw_bytes - saved_bytes), 3) if raw_bytes else 1.0


def _is_first_rank(contract: EngineBlockContract) -> bool:
    return not any(getattr(contract, name) for name in RANK_FIELDS)


def _role(keyspace: Keyspace) -> tuple[object, ...]:
    """What two of a tenant's engines have in common for one part of one model's cache."""
    contract = keyspace.contract
    return keyspace.tenant, contract.model, *map(contract.extra.get, CACHE_PARTS)


def _never_hit(keyspace: Keyspace) -> bool:
    return keyspace.missed_blocks > 0 and not (keyspace.hit_blocks or keyspace.located_blocks)


def _describe_keyspace(keyspace: Keyspace, keyspaces: list[Keyspace]) -> ContractStatus:
    never_hit = _never_hit(keyspace)
    return ContractStatus(
        tenant=keyspace.tenant,
        contract=describe(keyspace.contract),
        block_bytes=keyspace.contract.block_bytes,
        blocks=keyspace.blocks,
        asked_blocks=keyspace.asked_blocks,
        found_blocks=keyspace.hit_blocks,
        located_blocks=keyspace.located_blocks,
        nearest_stored=_nearest_stored(keyspace, keyspaces) if never_hit else msgspec.UNSET,
        packed_blocks=keyspace.packed_blocks,
        packing_ratio=packing_ratio([keyspace]),
    )


def _nearest_stored(keyspace: Keyspace, keyspaces: list[Keyspace]) -> list[Difference] | None:
    stored = (other for other in keyspaces if other.blocks and other is not keyspace)
    largest = heapq.nlargest(_MAX_CONTRACTS, stored, key=lambda other: other.blocks)
    asked = _identity(keyspace)
    return min((differences(asked, _identity(other)) for other in largest), key=len, default=None)


def _identity(keyspace: Keyspace) -> dict[str, Any]:
    """The fields that separate keyspaces."""
    return {"tenant": keyspace.tenant, **describe(keyspace.contract)}


def _describe_holder(holder: Holder, overdue_bytes: int) -> HolderStatus:
    return HolderStatus(
        name=holder.name,
        tenant=holder.tenant,
        connected=holder.connections > 0,
        attached=holder.attached,
        cut_off=holder.cut_off,
        leases=len(holder.leases),
        expired_leases=sum(lease.expired for lease in holder.leases.values()),
        credit_bytes=holder.credit.size_bytes,
        pid=holder.pid,
        overdue_bytes=overdue_bytes,
    )
