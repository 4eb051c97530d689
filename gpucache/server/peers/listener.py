"""Takes in what the other members announce, and says who holds a block. No I/O. Trio thread."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES, select_keys
from gpucache.errors import Cause, Fault
from gpucache.membership.ownership_table import SLOTS, SlotMask, slots_of
from gpucache.membership.snapshot import MAX_SHARDS
from gpucache.server.peers.locations import HolderIds, Locations
from gpucache.transport.wire import messages as m

# A member that is down never finishes telling. The table counts as full once none has told more of
# what it held before for this long.
FILLING_S = 10.0
_SENDERS_REMEMBERED = 4 * MAX_SHARDS


@dataclass(slots=True)
class _Record:
    """What one start of one other member has told this one. `id` stands for it in the table."""

    id: int
    generation: bytes
    token: bytes  # The sender tells everything again when this changes.


class Listener:
    """The locations of this shard's slots, and a record of each member that tells of them.

    Only the trio thread calls it. A message that is refused, late or doubled changes nothing. What
    a member told before it restarted or left the fleet is ignored at once, and swept out later.
    """

    def __init__(self, capacity: int, generation: bytes) -> None:
        self.locations = Locations(capacity)
        self._generation = generation
        self._kept: SlotMask = np.zeros(SLOTS, np.bool_)
        self._records: dict[str, _Record] = {}
        self._names: dict[int, str] = {}  # by the records' ids
        # The last sequence of each sender's start outlives its record. The least recent is first.
        self._sequences: dict[tuple[str, bytes], int] = {}
        self._ids = itertools.count(1)
        self._awaited: set[str] = set()
        self._filling_until = 0.0

    def adopt(self, others: set[str], kept: SlotMask, now: float, *, continues: bool) -> None:
        """Follow a new epoch. Unless it `continues` the last one, nothing that was told stands."""
        for name in [each for each in self._records if not continues or each not in others]:
            del self._names[self._records.pop(name).id]
        self._kept, self._awaited, self._filling_until = kept, set(others), now + FILLING_S
        self.locations.begin_sweep()

    def is_filling(self, now: float) -> bool:
        return bool(self._awaited) and now < self._filling_until

    def expect_nothing_of(self, name: str) -> None:
        self._awaited.discard(name)

    def generation_of(self, name: str) -> bytes | None:
        return self._records[name].generation if name in self._records else None

    def is_new(self, name: str, message: m.Announce | m.Forget) -> bool:
        """Whether to apply the message. From then on, it and all before it are old."""
        sender = (name, message.generation)
        last = self._sequences.pop(sender, 0)
        self._sequences[sender] = max(last, message.sequence)
        if len(self._sequences) > _SENDERS_REMEMBERED:
            del self._sequences[next(iter(self._sequences))]
        is_new = message.sequence > last
        if name not in self._records or (is_new and self.generation_of(name) != message.generation):
            if old := self._records.get(name):
                del self._names[old.id]
                self.locations.begin_sweep()
            number = next(self._ids)
            token = self._generation + number.to_bytes(8, "little")
            self._records[name] = _Record(number, message.generation, token)
            self._names[number] = name
        return is_new

    def token(self, name: str) -> bytes:
        return self._records[name].token

    def hear(self, name: str, message: m.Announce, now: float) -> None:
        """Apply an announcement that `check` has passed and that `is_new`."""
        record, counts = self._records[name], m.unpack_numbers(message.counts).tolist()
        held = m.unpack_bits(message.held, sum(counts)) != 0
        kept, first = self._kept[slots_of(message.keys)], 0
        for tenant, contract, count in zip(message.tenants, message.contracts, counts, strict=True):
            keys = message.keys[first * KEY_BYTES : (first + count) * KEY_BYTES]
            at, first = slice(first, first + count), first + count
            if gone := select_keys(keys, ~held[at]):
                self.locations.remove(record.id, tenant, contract, gone)
            if here := select_keys(keys, held[at] & kept[at]):
                self.locations.add(record.id, tenant, contract, here)
        if message.completes == record.token:
            self._awaited.discard(name)
        elif name in self._awaited:
            self._filling_until = now + FILLING_S

    def holders(
        self, tenant: str, contracts: list[bytes], keys: bytes
    ) -> tuple[HolderIds, list[str]]:
        """For each contract and key, its holders as numbers from 1 in a list of names, or 0."""
        found = np.stack([self.locations.find(tenant, each, keys) for each in contracts])
        if not found.any():
            return found, []
        ids, inverse = np.unique(found, return_inverse=True)
        is_live: NDArray[np.bool_] = np.array([each in self._names for each in ids.tolist()])
        numbers = (is_live.cumsum() * is_live).astype(np.uint32)
        names = [self._names[each] for each in ids[is_live].tolist()]
        return numbers[inverse].reshape(found.shape), names

    def sweep(self) -> bool:
        """Take a step of removing what no longer counts, and return whether there are more."""
        self.locations.sweep(self._kept, self._names)
        return self.locations.is_sweeping


def check(message: m.Announce) -> None:
    counts = m.unpack_numbers(message.counts).tolist()
    is_whole = sum(counts) * KEY_BYTES == len(message.keys) and min(counts, default=0) >= 0
    if not is_whole or not len(counts) == len(message.tenants) == len(message.contracts):
        raise Fault(Cause.INVALID, "an announcement's groups do not fit its keys")
