"""Splits a call's keys by owner, for one epoch. No I/O. Any thread."""

import itertools
from collections.abc import Iterator

import numpy as np

from gpucache.contract import KEY_BYTES
from gpucache.membership.ownership_table import owner_table, slots_of
from gpucache.membership.snapshot import Snapshot
from gpucache.memory.spans import Addresses
from gpucache.transport.addresses import Address

_KEY = np.dtype((np.void, KEY_BYTES))


class Routes:
    """The owner of each slot and the address of each shard in one snapshot. It never changes."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.epoch = snapshot.epoch
        self.addresses = tuple(Address.parse(member.address) for member in snapshot.shards)
        self._table = owner_table(snapshot)

    def split(self, keys: bytes) -> Iterator[tuple[Address, bytes, Addresses | None]]:
        """Yield each owner's address, keys and their positions, in order of the owners' first keys.

        The positions are None if one owner has all the keys.
        """
        owners = self._table[slots_of(keys)]
        if not len(owners):
            return
        order = owners.argsort(kind="stable")
        grouped = owners[order]
        ends = (grouped[1:] != grouped[:-1]).nonzero()[0].tolist()
        if not ends:
            yield self.addresses[owners.item(0)], keys, None
            return
        packed = np.frombuffer(keys, _KEY).take(order).tobytes()
        edges = [0, *[end + 1 for end in ends], len(order)]
        spans = [(order.item(start), start, stop) for start, stop in itertools.pairwise(edges)]
        for _, start, stop in sorted(spans):
            own_keys = packed[start * KEY_BYTES : stop * KEY_BYTES]
            yield self.addresses[grouped.item(start)], own_keys, order[start:stop]
