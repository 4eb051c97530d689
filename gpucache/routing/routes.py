"""Splits a call's keys among the shards of one epoch. No I/O. Any thread."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpucache.membership.ownership_table import keeper_table, slots_of
from gpucache.membership.snapshot import Snapshot
from gpucache.memory.spans import Addresses
from gpucache.transport.addresses import Address

NOBODY = -1
Places = NDArray[np.int16]  # shards, by their positions in the snapshot, or `NOBODY`
Share = tuple[int, Addresses]  # a shard's place, and the rising positions of its keys in a call


class Routes:
    """The keepers of each slot and the address of each shard in one snapshot. It never changes."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.epoch = snapshot.epoch
        self.addresses = tuple(Address.parse(member.address) for member in snapshot.shards)
        self.places = {member.name: place for place, member in enumerate(snapshot.shards)}
        self.weights = np.array([member.weight for member in snapshot.shards], np.float64)
        self._table = keeper_table(snapshot).view(np.int16)

    def keepers(self, keys: bytes) -> Places:
        """Two rows: each key's owner, and its standby."""
        return self._table.take(slots_of(keys), axis=1)


def split(places: Places) -> Iterator[Share]:
    """Yield the share of each shard that `places` names, in order of the shards' first keys."""
    if not len(places):
        return
    order = places.argsort(kind="stable")
    grouped = places[order]
    ends = (grouped[1:] != grouped[:-1]).nonzero()[0].tolist()
    edges = [0, *[end + 1 for end in ends], len(order)]
    spans = [(order.item(start), start, stop) for start, stop in itertools.pairwise(edges)]
    for _, start, stop in sorted(spans):
        if (place := grouped.item(start)) != NOBODY:
            yield place, order[start:stop]
