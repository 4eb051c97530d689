"""Checks the fleet as a whole: that invalidated blocks stay away, and who holds what."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from gpucache.contract import KEY_BYTES, EngineBlockContract, encode, pack_keys, select_keys
from gpucache.testing.simulation.check_bytes import Name, names_of
from gpucache.testing.simulation.shard import SimulatedShard
from gpucache.testing.simulation.world import World


@dataclass(frozen=True, slots=True)
class _Invalidation:
    began: float
    ended: float


class FleetChecker:
    """Judges the engines' calls by what all the shards did. One serves a whole run.

    An invalidation that was confirmed, and that reached every shard with the block, is final: no
    later get may give bytes whose put had returned before it began.
    """

    def __init__(self, world: World, shards: Mapping[str, SimulatedShard]) -> None:
        self._world = world
        self._shards = shards
        self._put_at: dict[bytes, float] = {}  # by stamp
        self._applied_at: dict[tuple[SimulatedShard, Name], float] = {}
        self._final: dict[Name, list[_Invalidation]] = defaultdict(list)

    def watch(self, shard: SimulatedShard) -> None:
        def applied(tenant: str, contract: EngineBlockContract, keys: bytes) -> None:
            for name in names_of(tenant, encode(contract), keys):
                self._applied_at[shard, name] = self._world.clock.time_s

        shard.store.on_invalidate.append(applied)

    def put_returned(self, stamps: list[bytes], count: int) -> None:
        self._put_at.update(dict.fromkeys(stamps[:count], self._world.clock.time_s))

    def invalidated(
        self, tenant: str, contract: EngineBlockContract, keys: list[bytes], began: float
    ) -> None:
        fleet = [shard for shard in self._shards.values() if shard.up and shard.ownership.name]
        is_calm = self._world.is_calm
        for name in names_of(tenant, encode(contract), pack_keys(keys)):
            # With no trouble there is no excuse for a shard that the invalidation did not reach.
            if is_calm or all(
                self._applied_at.get((shard, name), -1) >= began
                or not shard.ownership.holds(name[2])[0]
                for shard in fleet
            ):
                self._final[name].append(_Invalidation(began, self._world.clock.time_s))
                self._world.counts["final_invalidations"] += 1

    def got(
        self,
        tenant: str,
        contract: EngineBlockContract,
        keys: list[bytes],
        stamps: list[bytes],
        began: float,
    ) -> None:
        names = names_of(tenant, encode(contract), pack_keys(keys))
        for name, stamp in zip(names, stamps, strict=False):
            put_at = self._put_at.get(stamp, began)
            is_back = any(put_at < each.began and each.ended < began for each in self._final[name])
            self._world.require(not is_back, "a block came back after its invalidation")

    def held(self, tenant: str) -> dict[EngineBlockContract, list[bytes]]:
        """The keys of the tenant's blocks in the fleet, unless a table is too small for them."""
        held: dict[EngineBlockContract, list[bytes]] = defaultdict(list)
        fleet = [shard for shard in self._shards.values() if shard.ownership.name]
        if any(shard.has_small_table for shard in fleet):
            return held
        for store in (shard.store for shard in fleet):
            for keyspace, all_keys in store.contents.scan(0, store.blocks.slots.rows_used)[0]:
                if keyspace.tenant == tenant:
                    here, attributes, *_ = store.contents.describe(keyspace, all_keys)
                    keys = select_keys(all_keys, here & (attributes["expires_ms"] == 0))
                    starts = range(0, len(keys), KEY_BYTES)
                    held[keyspace.contract] += [keys[at : at + KEY_BYTES] for at in starts]
        return held
