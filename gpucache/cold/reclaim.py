"""Chooses the packs to delete and to renew. No I/O. Any thread, since it changes nothing."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gpucache.cold.catalog import Pack

# Reclaim starts above the high share of a limit, and goes on down to the low share.
HIGH_SHARE, LOW_SHARE = 0.9, 0.8
_RENEWALS_PER_RETENTION = 8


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


def victims(packs: Iterable[Pack], excess: Excess, now: float) -> list[Pack]:
    """The packs to delete: the flushed and the expired, then the least recently used.

    A pack without a retention is never chosen. One that is being deleted counts as gone, because
    otherwise a store that refuses deletions would get every pack chosen in turn.
    """

    def must_go(pack: Pack) -> bool:
        return pack.deleting or pack.flushed or pack.last_use + pack.retention_s <= now

    enrolled = (pack for pack in packs if pack.retention_s)
    chosen = []
    for pack in sorted(enrolled, key=lambda each: -math.inf if must_go(each) else each.last_use):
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
