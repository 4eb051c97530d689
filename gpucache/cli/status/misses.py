"""Why nothing hits, in words, from the status reports of one server or of a fleet's shards."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from gpucache.transport.wire.status import ContractStatus, Difference, Status

_KEYS_DIFFER = (
    "its {blocks:,} stored blocks have other keys. Either no prefix has come twice yet, or the "
    "keys differ: compare the tokens, salt, adapter and the engine's hash seed."
)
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


def why_it_never_hits(name: str, blocks: int, nearest: list[Difference] | None) -> Iterator[str]:
    why = _KEYS_DIFFER.format(blocks=blocks) if blocks else "none of its blocks is stored."
    yield f"{name} has never hit: {why}"
    if nearest:
        yield "  The nearest stored contract differs in:"
        for each in nearest:
            yield f"    {each.field}: asked {each.asked}, stored {each.stored}"
    elif not blocks:
        yield "  Nor is any other contract's: check that an engine saves to this server."


def never_hit(reports: Iterable[Status]) -> Iterator[str]:
    """Explains each contract that has been asked for, and that no shard has found a block of."""
    keyspaces: dict[str, list[ContractStatus]] = {}
    for report in reports:
        for keyspace in report.contracts:
            identity = json.dumps([keyspace.tenant, keyspace.contract], sort_keys=True)
            keyspaces.setdefault(identity, []).append(keyspace)
    for parts in keyspaces.values():
        was_asked = any(each.asked_blocks for each in parts)
        if was_asked and not any(each.found_blocks for each in parts):
            differences = [each.nearest_stored for each in parts if each.nearest_stored]
            yield from why_it_never_hits(
                f"{contract_name(parts[0].contract)} of {parts[0].tenant}",
                sum(each.blocks for each in parts),
                min(differences, key=len, default=None),
            )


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
