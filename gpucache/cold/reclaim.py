"""Chooses the packs to delete and to renew. No I/O. Any thread, since it changes nothing."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpucache.cold.catalog import Pack
from gpucache.cold.format import names_in

# Reclaim starts above the high share of a limit, and goes on down to the low share.
HIGH_SHARE, LOW_SHARE = 0.9, 0.8
_RENEWALS_PER_RETENTION = 8
_ONE_USE_S = 5.0  # Ranks whose packs were used within this long served the same request.
_STEP_S = 1e-4  # between a pack and the one before it in its chain


@dataclass(frozen=True, slots=True)
class Excess:
    """The bytes that reclaim must free in the store and in the catalog."""

    stored_bytes: float
    catalog_bytes: float

    def __bool__(self) -> bool:
        return self.stored_bytes > 0 or self.catalog_bytes > 0


def over(used_bytes: int, limit_bytes: int | None) -> float:
    if limit_bytes is None or used_bytes <= HIGH_SHARE * limit_bytes:
        return 0
    return used_bytes - LOW_SHARE * limit_bytes


def needed_at(packs: Sequence[Pack]) -> dict[Pack, float]:
    """When each pack was last of use, which for a chain's head is just after its tail was.

    A block cannot hit without those before it or without its other ranks', and a chain's head is
    written first. So by their own times alone, heads would go and leave tails that never hit.
    """
    latest: dict[int, float] = defaultdict(lambda: -math.inf)
    for pack in packs:
        latest[pack.first_key] = max(latest[pack.first_key], pack.last_use)
    own = {
        pack: at if (at := latest[pack.first_key]) < pack.last_use + _ONE_USE_S else pack.last_use
        for pack in packs
    }
    by_name, needed = {pack.name: pack for pack in packs}, dict(own)
    for pack in packs:
        names = names_in(pack.heads) if pack.heads and not (pack.flushed or pack.deleting) else ()
        for steps, name in enumerate(reversed(names), 1):
            if head := by_name.get(name):
                needed[head] = max(needed[head], own[pack] + steps * _STEP_S)
    return needed


def victims(packs: Sequence[Pack], excess: Excess, now: float) -> list[Pack]:
    """The packs to delete: the flushed and the expired, then those needed longest ago.

    A pack without a retention is never chosen. One that is being deleted counts as gone, because
    otherwise a store that refuses deletions would get every pack chosen in turn.
    """

    def is_due(pack: Pack, used_at: float) -> bool:
        is_over = pack.deleting or pack.flushed or pack.has_expired(now)
        return is_over or used_at + pack.retention_s <= now

    enrolled = [pack for pack in packs if pack.retention_s]
    if not (excess or any(is_due(pack, pack.last_use) for pack in enrolled)):
        return []
    needed = needed_at(packs)

    def must_go(pack: Pack) -> bool:
        return is_due(pack, needed[pack])

    def order(pack: Pack) -> tuple[float, float]:
        return -math.inf if must_go(pack) else needed[pack], -pack.written_at

    chosen = []
    for pack in sorted(enrolled, key=order):
        if not (excess or must_go(pack)):
            break
        chosen.append(pack)
        excess = Excess(
            excess.stored_bytes - pack.size_bytes, excess.catalog_bytes - pack.catalog_bytes
        )
    return [pack for pack in chosen if not pack.deleting]


def due_for_renewal(packs: Iterable[Pack]) -> list[Pack]:
    """The packs that were used well after their last renewal, so each costs few renewals."""
    return [
        pack
        for pack in packs
        if pack.retention_s
        and not pack.deleting
        and pack.used_at - pack.fresh_at > pack.retention_s / _RENEWALS_PER_RETENTION
    ]


def is_spent(
    written_at: float, names: Iterable[str], packs: Mapping[str, Pack], unread: Mapping[str, object]
) -> bool:
    """Whether each pack that a renewal names has gone, or has a later renewal."""
    return all(
        packs[name].renewed_at > written_at if name in packs else name not in unread
        for name in names
    )
