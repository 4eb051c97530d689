"""Why nothing hits, in words, from the status reports of one server or of a fleet's shards.

Engines that should share blocks but differ in their contracts each go on hitting their own. No
count shows that, so such contracts are found by comparing them.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from gpucache.transport.wire.status import (
    CACHE_PARTS,
    RANK_FIELDS,
    ContractStatus,
    Difference,
    Status,
    differences,
)

_KEYS_DIFFER = (
    "its {blocks:,} stored blocks have other keys. Either no prefix has come twice yet, or the "
    "keys differ: compare the tokens, salt, adapter and the engine's hash seed."
)
_PARTS = tuple(f"extra.{name}" for name in CACHE_PARTS)
# A difference in these follows from most others, so it is named only if there is no other.
_DERIVED = ("layer_bytes", "extra.layer_specs", "extra.byte_order")
_MEANINGS = {
    "block_tokens": "the engine's block size",
    "tp_size": "the tensor-parallel size",
    "pp_size": "the pipeline-parallel size",
    "cp_size": "the context-parallel size",
    "extra.attention": "the attention backend",
    "extra.byte_order": "the order of a page's axes",
    "extra.device": "the kind of GPU or CPU",
    "extra.engine": "the engine or its version",
    "extra.hash": "vLLM's --prefix-caching-hash-algo",
    "extra.hash_seed": "a digest of PYTHONHASHSEED",
    "extra.layer_specs": "a digest of how each layer is cached",
    "extra.model_config": "a digest of the model's config.json and its overrides",
    "extra.weights": "a digest of the weights",
}
_REFUSALS = {
    "denied": "were denied: see the audit log, and the ACL",
    "rate_limited": "were over a tenant's rate: raise it under [tenants]",
    "draining": "met a drain: run gpucache cluster drain --undo",
    "full": "found no room: see quarantine and the tenants' quotas",
    "not_owner": "went to a shard that does not own the keys: give engines the fleet's snapshot",
}


def contract_name(fields: dict[str, Any]) -> str:
    words = [f"{fields['model']}@{fields['revision']}", fields["dtype"]]
    words += [
        f"{kind} {fields[f'{kind}_rank']}/{fields[f'{kind}_size']}"
        for kind in ("tp", "pp", "cp")
        if fields[f"{kind}_size"] > 1
    ]
    if fields["namespace"] != "default":
        words.append(f"in {fields['namespace']}")
    return " ".join(words)


def explain(contracts: Sequence[tuple[str, ContractStatus]]) -> Iterator[str]:
    """Tells of those that have never hit, and of those that cannot use another engine's blocks.

    Each contract comes with the name to call it by.
    """
    told: set[object] = set()
    # Of two engines that differ, the one with fewer blocks is the likelier to be wrong.
    for name, own in sorted(contracts, key=lambda each: each[1].blocks):
        twin, unequal = _nearest_twin(own, contracts)
        # Each part of two engines' caches differs in the same way, in both directions.
        ways = frozenset((e.field, frozenset([e.asked, e.stored])) for e in unequal)
        is_renamed = any(each.field == "model" for each in unequal)
        signature = (own.tenant, None if is_renamed else own.contract["model"], ways)
        if own.asked_blocks and not (own.found_blocks or own.located_blocks):
            yield from _why_it_never_hits(name, own, unequal)
        elif unequal and own.asked_blocks > own.found_blocks and signature not in told:
            yield f"{name} cannot use the blocks of {twin}. They differ in:"
            yield from map(_in_words, unequal)
        else:
            continue
        told.add(signature)


def explain_shards(reports: Iterable[Status]) -> Iterator[str]:
    """Like `explain`, with each contract's counts added up over the shards."""
    keyspaces: dict[str, list[ContractStatus]] = {}
    for report in reports:
        for keyspace in report.contracts:
            identity = json.dumps([keyspace.tenant, keyspace.contract], sort_keys=True)
            keyspaces.setdefault(identity, []).append(keyspace)
    summed = map(_summed, keyspaces.values())
    return explain([(f"{contract_name(each.contract)} of {each.tenant}", each) for each in summed])


def _summed(parts: list[ContractStatus]) -> ContractStatus:
    counts = ("blocks", "asked_blocks", "found_blocks", "located_blocks")
    nearest = [each.nearest_stored for each in parts if each.nearest_stored]
    return msgspec.structs.replace(
        parts[0],
        nearest_stored=min(nearest, key=len, default=None),
        **{name: sum(getattr(each, name) for each in parts) for name in counts},
    )


def _why_it_never_hits(name: str, own: ContractStatus, of_twin: list[Difference]) -> Iterator[str]:
    why = _KEYS_DIFFER.format(blocks=own.blocks) if own.blocks else "none of its blocks is stored."
    yield f"{name} has never hit: {why}"
    nearest = of_twin or _telling(own.nearest_stored or [])
    if own.blocks and any(each.field in RANK_FIELDS + _PARTS for each in nearest):
        return  # That is another contract of the same engine.
    if nearest:
        yield "  The nearest stored contract differs in:"
        yield from map(_in_words, nearest)
    elif not own.blocks:
        yield "  Nor is any other contract's: check that an engine saves to this server."


def _nearest_twin(
    own: ContractStatus, contracts: Sequence[tuple[str, ContractStatus]]
) -> tuple[str, list[Difference]]:
    """The name of the twin that differs least, and how it does. With no twin, both are empty."""
    twins = (
        (name, _telling(differences(own.contract, other.contract)))
        for name, other in contracts
        if other.blocks
        and other is not own
        and other.tenant == own.tenant
        and _are_twins(own.contract, other.contract)
    )
    return min(twins, key=lambda each: len(each[1]), default=("", []))


def _are_twins(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two engines seem to run one model, and these are one part of their first ranks."""
    if any(each[rank] for each in (one, other) for rank in RANK_FIELDS):
        return False
    unequal = {each.field for each in differences(one, other)}
    # vLLM names a model by its architecture, which models of other depths have too.
    if unequal.intersection(_PARTS) or ("layers" in unequal and "pp_size" not in unequal):
        return False
    return "model" not in unequal or unequal == {"model"}


def _telling(unequal: list[Difference]) -> list[Difference]:
    return [each for each in unequal if each.field not in _DERIVED] or unequal


def _in_words(each: Difference) -> str:
    meaning = f" ({_MEANINGS[each.field]})" if each.field in _MEANINGS else ""
    return f"    {each.field}{meaning}: asked {each.asked}, stored {each.stored}"


def why_no_hits(counts: Counter[str]) -> Iterator[str]:
    """For a time without a hit. `counts` has what was counted in it, refusals by their cause."""
    refusals = [
        f"{counts[cause]:,} requests {why}" for cause, why in _REFUSALS.items() if counts[cause]
    ]
    yield from refusals
    if not counts["missed"]:
        if not refusals:
            yield "No engine asks for blocks: compare its GPUCACHE_ADDRESS, and read its log."
    elif not counts["stored"]:
        yield "Engines ask but save nothing: check their 'write' permission, and read their logs."
    elif counts["evicted"]:
        yield "Blocks may go before they are used again: gpucache status estimates other sizes."
