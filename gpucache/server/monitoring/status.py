"""What `gpucache status` shows, as plain data. No I/O. Trio thread."""

import dataclasses
import heapq
import json
from typing import Any

from gpucache.contract import describe
from gpucache.memory.budget import INDEX_BYTES_PER_BLOCK, MemoryBudget
from gpucache.server.monitoring.tenant_status import describe_tenants
from gpucache.store.keyspaces import Keyspace
from gpucache.store.leases import Holder
from gpucache.store.memory_store import MemoryStore
from gpucache.store.segments import HOST

_MAX_CONTRACTS = 64
_MAX_HOLDERS = 128
_MAX_DIFFERENCES = 16
_MAX_TEXT_BYTES = 160


def describe_store(store: MemoryStore, budget: MemoryBudget) -> dict[str, Any]:
    keyspaces = [
        keyspace for keyspace in store.blocks.keyspaces if keyspace.blocks or keyspace.asked_blocks
    ]
    stocked = heapq.nlargest(_MAX_CONTRACTS // 2, keyspaces, key=lambda keyspace: keyspace.blocks)
    others = (keyspace for keyspace in keyspaces if keyspace not in stocked)
    asked = heapq.nlargest(_MAX_CONTRACTS // 2, others, key=lambda keyspace: keyspace.asked_blocks)
    holders = sorted(store.holders, key=lambda each: (-_overdue(each), -each.credit.size_bytes))
    blocks = len(store.blocks.index)
    return {
        "draining": store.draining,
        "blocks": blocks,
        "evicted_blocks": store.blocks.evicted,
        "promoted_blocks": store.promotions.moved.total() - store.promotions.moved[HOST],
        "demoted_blocks": store.promotions.moved[HOST],
        "leases": sum(len(holder.leases) for holder in holders),
        "tiers": _describe_tiers(store, budget),
        "budget": {
            **{f"{account}_bytes": size for account, size in budget.allocated.items()},
            "index_bytes": blocks * INDEX_BYTES_PER_BLOCK,
            "staging_limit_bytes": budget.limits["staging"],
            "index_limit_bytes": budget.index_limit_bytes,
            "headroom_at_start_bytes": budget.headroom.size_bytes,
        },
        "tenants": describe_tenants(store.blocks, store.credits),
        "contract_count": len(keyspaces),
        "contracts": [_describe_keyspace(keyspace, keyspaces) for keyspace in stocked + asked],
        "holder_count": len(holders),
        "holders": [_describe_holder(holder) for holder in holders[:_MAX_HOLDERS]],
    }


def _describe_tiers(store: MemoryStore, budget: MemoryBudget) -> dict[str, dict[str, int]]:
    """Physical bytes: a suspended tier has blocks, but no memory."""
    tiers = {str(name): dataclasses.asdict(each) for name, each in store.accounts().items()}
    if store.blocks.gpu_suspended and not budget.allocated["gpu"]:
        states = ("allocated", "live", "filling", "quarantined", "free")
        for name in tiers.keys() - {str(HOST)}:
            tiers[name] |= {f"{each}_bytes": 0 for each in states}
    return tiers


def _describe_keyspace(keyspace: Keyspace, keyspaces: list[Keyspace]) -> dict[str, Any]:
    fields = describe(keyspace.contract)
    described = {
        "tenant": keyspace.tenant,
        "contract": fields,
        "block_bytes": keyspace.contract.block_bytes,
        "blocks": keyspace.blocks,
        "asked_blocks": keyspace.asked_blocks,
        "found_blocks": keyspace.found_blocks,
    }
    if keyspace.asked_blocks and not keyspace.found_blocks:
        stocked = (other for other in keyspaces if other.blocks and other is not keyspace)
        nearby = heapq.nlargest(_MAX_CONTRACTS, stocked, key=lambda other: other.blocks)
        mine = _identity(keyspace)
        differences = [_differences(mine, _identity(other)) for other in nearby]
        described["nearest_stored"] = min(differences, key=len, default=None)
    return described


def _identity(keyspace: Keyspace) -> dict[str, str]:
    """All that keeps one keyspace's blocks from another's. As text, since in Python True == 1."""
    fields = {"tenant": keyspace.tenant, **describe(keyspace.contract)}
    extra = {f"extra.{name}": value for name, value in fields.pop("extra").items()}
    return {name: repr(value) for name, value in (fields | extra).items()}


def _differences(asked: dict[str, str], stored: dict[str, str]) -> list[dict[str, str]]:
    """Few and shortened, so that the report fits in a frame."""
    names = [name for name in asked | stored if asked.get(name) != stored.get(name)]
    return [
        {
            "field": _shortened(name),
            "asked": _shortened(asked.get(name, "unset")),
            "stored": _shortened(stored.get(name, "unset")),
        }
        for name in names[:_MAX_DIFFERENCES]
    ]


def _shortened(text: str) -> str:
    if len(json.dumps(text)) <= _MAX_TEXT_BYTES:
        return text
    kept = _MAX_TEXT_BYTES // (4 if text.isascii() else 24)  # JSON spends up to 12 on a character
    return f"{text[:kept]}...{text[-kept:]}"


def _describe_holder(holder: Holder) -> dict[str, Any]:
    return {
        "name": holder.name,
        "tenant": holder.tenant,
        "connected": holder.connections > 0,
        "attached": holder.attached,
        "cut_off": holder.cut_off,
        "leases": len(holder.leases),
        "expired_leases": _overdue(holder),
        "credit_bytes": holder.credit.size_bytes,
    }


def _overdue(holder: Holder) -> int:
    return sum(lease.expired for lease in holder.leases.values())
