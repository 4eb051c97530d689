"""Gives blocks their labels and expiries, keeps them, and finds them by label. Trio thread."""

from collections.abc import Mapping, Set

import numpy as np

from gpucache.base.attributes import ATTRIBUTES, PUT_TERMS, Attributes, PutTerms
from gpucache.base.index import Rows
from gpucache.contract import prefix_length
from gpucache.store.blocks import Blocks
from gpucache.store.keyspaces import Keyspace
from gpucache.store.tenants import Quota
from gpucache.store.tiers.segments import HOST

KEPT_SHARE = 0.5  # of a tenant's room, unless the config gives a size


class Lifetimes:
    """Applies what puts ask for their blocks. MemoryStore calls it, on the trio thread.

    A tenant's room is its guarantee plus an equal part of what is promised to nobody, within its
    quota. So kept blocks never fill memory, and never stand in the way of a guarantee.
    """

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._equal_part_bytes = blocks.tiers[HOST].size.room_bytes

    def share_out(self, quotas: Mapping[str, Quota], tenants: Set[str]) -> None:
        """A tenant that now keeps too much stops keeping the blocks that it used longest ago."""
        blocks = self._blocks
        promised_bytes = sum(each.promised_bytes for each in quotas.values())
        free_bytes = blocks.tiers[HOST].size.room_bytes - promised_bytes
        self._equal_part_bytes = free_bytes // max(1, len(tenants))
        for name, tenant in blocks.tenants.items():
            most_bytes = self.most_kept_bytes(name) if name in tenants or not tenants else 0
            if tenant.kept_bytes > most_bytes:
                rows = self._of_tenant(name, np.flatnonzero(blocks.slots.kept))
                rows = rows[np.argsort(-blocks.slots.stamp[rows])]
                blocks.stop_keeping(rows[blocks.slot_bytes(rows).cumsum() > most_bytes])

    def most_kept_bytes(self, tenant: str) -> int:
        quota = self._blocks.tenants[tenant].quota
        if quota.kept_bytes is not None:
            return quota.kept_bytes
        room_bytes = quota.guaranteed_bytes + self._equal_part_bytes
        return int(KEPT_SHARE * min(room_bytes, quota.most_bytes or room_bytes))

    def with_default(self, tenant: str, terms: PutTerms | None, count: int) -> PutTerms | None:
        """The terms of a put's `count` keys, with the tenant's time to live where it gave none."""
        if not (default_ms := self._blocks.tenants[tenant].quota.ttl_ms):
            return None if terms is None else terms[:count]
        terms = np.zeros(count, PUT_TERMS) if terms is None else terms[:count].copy()
        terms["ttl_ms"][terms["ttl_ms"] == 0] = default_ms
        return terms

    def attributes(self, terms: PutTerms) -> Attributes:
        """What new blocks get if they are stored now."""
        attributes = np.zeros(len(terms), ATTRIBUTES)
        attributes["label"] = terms["label"]
        attributes["expires_ms"] = (self._blocks.now_ms() + terms["ttl_ms"]) * (terms["ttl_ms"] > 0)
        return attributes

    def renew(self, keyspace: Keyspace, rows: Rows, terms: PutTerms) -> int:
        """Lengthen the lives of stored blocks, and keep them. Returns how many were not kept.

        `rows` has the row of each key, or -1. A put with no time to live changes none. A block
        behind a missing one is not kept yet, or it could take the share that its head needs.
        """
        reachable = prefix_length(rows >= 0)
        blocks, (rows, terms) = self._blocks, (rows[rows >= 0], terms[rows >= 0])
        expiries = blocks.slots.attributes["expires_ms"]
        if (mortal := expiries[rows] != 0).any():
            np.maximum.at(expiries, rows[mortal], self.attributes(terms[mortal])["expires_ms"])
        rows, terms = rows[:reachable], terms[:reachable]
        wanted = rows[(terms["keep"] != 0) & (blocks.slots.kept[rows] == 0)]
        if not len(wanted):
            return 0
        wanted = wanted[np.sort(np.unique(wanted, return_index=True)[1])]
        left_bytes = (
            self.most_kept_bytes(keyspace.tenant) - blocks.tenants[keyspace.tenant].kept_bytes
        )
        count = int(np.count_nonzero(blocks.slot_bytes(wanted).cumsum() <= left_bytes))
        blocks.keep(keyspace, wanted[:count])
        return len(wanted) - count

    def labelled(self, tenant: str, label: int) -> Rows:
        slots = self._blocks.slots
        labels = slots.attributes["label"][: slots.rows_used if slots.has_attributes else 0]
        return self._of_tenant(tenant, np.flatnonzero(labels == np.uint64(label)))

    def _of_tenant(self, tenant: str, rows: Rows) -> Rows:
        ids = self._blocks.slots.keyspace[rows]
        by_id = self._blocks.keyspaces.by_id
        own = [each for each in np.unique(ids).tolist() if each and by_id[each].tenant == tenant]
        return rows[np.isin(ids, own)]
