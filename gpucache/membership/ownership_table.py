"""Which shard owns a key, and which stands by for it. No I/O. Any thread.

A key's route falls in one of `SLOTS` slots, and weighted rendezvous hashing gives each slot an
owner. The next shard in that order is its standby, and the two are the slot's keepers. The
arithmetic is all in integers, so that a client in another language gets the same table.
`docs/protocol.md` specifies it.
"""

import functools
import hashlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES, ROUTE_BYTES
from gpucache.membership.snapshot import Snapshot

SLOT_BITS = 16
SLOTS = 1 << SLOT_BITS
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SLOT_SHIFT = np.uint64(64 - SLOT_BITS)
_ROUTE = np.dtype("<u8")
_LOG_BITS = 24
OwnerTable = NDArray[np.uint16]  # positions in `Snapshot.shards`
SlotMask = NDArray[np.bool_]  # a flag for each slot


@dataclass(frozen=True, slots=True)
class SlotChange:
    """The slots that one shard loses and gains with a new snapshot.

    After a missed epoch any shard may have owned any slot, so one that it owns still is in both.
    """

    snapshot: Snapshot
    lost: SlotMask
    gained: SlotMask
    kept: SlotMask  # those that it owns now, and for a member also those that it stands by for
    continues: bool  # If not, the shard drops everything.


def slots_of(keys: bytes) -> NDArray[np.intp]:
    """The slot of each packed key."""
    routes = np.frombuffer(keys, _ROUTE)[:: KEY_BYTES // ROUTE_BYTES]
    return (routes * _GOLDEN >> _SLOT_SHIFT).astype(np.intp)


def owner_table(snapshot: Snapshot) -> OwnerTable:
    """The read-only table of each slot's owner. `table[slots_of(keys)]` routes packed keys.

    A large fleet's table is slow to make, so the latest tables are cached.
    """
    table: OwnerTable = keeper_table(snapshot)[0]
    return table


def keeper_table(snapshot: Snapshot) -> OwnerTable:
    """Two rows: each slot's owner, and its standby. A fleet's only shard is both."""
    return _table(tuple((member.name, member.weight) for member in snapshot.shards))


def slots_kept(snapshot: Snapshot, name: str) -> SlotMask:
    """The slots that the shard owns or stands by for."""
    is_named = np.array([member.name == name for member in snapshot.shards])
    owned, stood_by = is_named[keeper_table(snapshot)]
    kept: SlotMask = owned | stood_by
    return kept


def slots_owned(snapshot: Snapshot, name: str) -> SlotMask:
    is_named = np.array([member.name == name for member in snapshot.shards])
    return is_named[owner_table(snapshot)]


def shares(snapshot: Snapshot) -> list[float]:
    """Each shard's share of the slots, and so of the keys."""
    counts = np.bincount(owner_table(snapshot), minlength=len(snapshot.shards))
    return [count / SLOTS for count in counts.tolist()]


def moved_share(before: Snapshot, after: Snapshot) -> float:
    """The share of the slots, and so of the keys, whose owner differs."""
    places = {member.name: place for place, member in enumerate(after.shards)}
    renumbered = np.array([places.get(member.name, -1) for member in before.shards])
    return float(np.mean(renumbered[owner_table(before)] != owner_table(after)))


@functools.lru_cache(maxsize=32)
def _table(members: tuple[tuple[str, int], ...]) -> OwnerTable:
    by_weight = defaultdict(list)
    for place, (name, weight) in enumerate(members):
        by_weight[weight].append((place, name))
    # Among equal weights the greater draw wins, so only the best two need their logarithms.
    candidates = ((weight, *_greatest_draws(members)) for weight, members in by_weight.items())
    weight, best_draws, keepers = next(candidates)
    if len(by_weight) > 1:
        best_costs = _costs(best_draws, weight)
        if len(by_weight[weight]) == 1:
            best_costs[1] = np.iinfo(np.int64).max
        for weight, draws, places in candidates:
            for rank in range(min(2, len(by_weight[weight]))):
                costs = _costs(draws[rank], weight)
                wins = (costs < best_costs) | ((costs == best_costs) & (draws[rank] > best_draws))
                for best, new in ((best_costs, costs), (best_draws, draws[rank])):
                    _insert(best, new, wins)
                _insert(keepers, places[rank], wins)
    keepers.flags.writeable = False
    return keepers


def _insert(best: NDArray[Any], new: NDArray[Any], wins: NDArray[np.bool_]) -> None:
    """Put `new` in its rank among the two rows of `best`. `wins` says which of them it beats."""
    np.copyto(best[1], new, where=wins[1])
    np.copyto(best[1], best[0], where=wins[0])
    np.copyto(best[0], new, where=wins[0])


def _greatest_draws(members: list[tuple[int, str]]) -> tuple[NDArray[np.uint64], OwnerTable]:
    """For each slot, return the two greatest draws of these members and their shards' positions."""
    steps = np.arange(1, SLOTS + 1, dtype=np.uint64) * _GOLDEN
    best, keepers = np.zeros((2, SLOTS), np.uint64), np.full((2, SLOTS), members[0][0], np.uint16)
    for place, name in members:
        # SplitMix64, seeded by the name: its nth output is the shard's draw for slot n.
        seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
        draws = steps + np.uint64(seed)
        draws ^= draws >> np.uint64(30)
        draws *= np.uint64(0xBF58476D1CE4E5B9)
        draws ^= draws >> np.uint64(27)
        draws *= np.uint64(0x94D049BB133111EB)
        draws ^= draws >> np.uint64(31)
        placed = (draws > best[1]).nonzero()[0]
        draws, first = draws[placed], best[0, placed]
        is_first = draws > first
        best[0, placed], best[1, placed] = np.maximum(draws, first), np.minimum(draws, first)
        keepers[1, placed] = np.where(is_first, keepers[0, placed], place)
        keepers[0, placed[is_first]] = place
    return best, keepers


def _costs(draws: NDArray[np.uint64], weight: int) -> NDArray[np.int64]:
    """-log2(draw / 2**64) / weight in fixed point. Each squaring yields a bit of the logarithm."""
    top = (draws >> np.uint64(33)).astype(np.int64) | 1
    log = np.frexp(top)[1].astype(np.int64) - 1
    mantissa = top << (30 - log)
    bit = np.empty_like(mantissa)
    for _ in range(_LOG_BITS):  # Temporary arrays would cost page faults in every client at once.
        mantissa *= mantissa
        mantissa >>= 30
        mantissa >>= np.right_shift(mantissa, 31, out=bit)
        log <<= 1
        log |= bit
    costs: NDArray[np.int64] = (((31 << _LOG_BITS) - log) << 16) // weight
    return costs
