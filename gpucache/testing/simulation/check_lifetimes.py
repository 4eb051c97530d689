"""Checks that expired and erased blocks hit nowhere, whichever shard has copied them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from gpucache.base.attributes import PUT_TERMS
from gpucache.contract import KEY_BYTES
from gpucache.routing.transfers.terms import Terms
from gpucache.store.types import Holder
from gpucache.testing.simulation.check_bytes import Name, names_of
from gpucache.testing.simulation.shard import SimulatedShard
from gpucache.testing.simulation.world import LEASE_TTL_S, World
from gpucache.transport.wire import messages

_LATEST_COMMIT_S = LEASE_TTL_S + 0.02  # after its fill was asked for


@dataclass(frozen=True, slots=True)
class _Erasure:
    began: float
    ended: float
    reached_outsider: bool


class LifetimeChecker:
    """A `Checker` of every shard, which also judges the engines' gets. One serves a whole run."""

    def __init__(self, world: World, shards: Mapping[str, SimulatedShard]) -> None:
        self._world = world
        self._shards = shards
        self._terms: dict[bytes, Terms] = {}  # by stamp
        self._put_at: dict[bytes, float] = {}
        self._lives_until: dict[Name, float] = defaultdict(float)  # at most, if it expires at all
        self._erasures: dict[tuple[str, str], list[_Erasure]] = defaultdict(list)

    def asked(self, holder: Holder, request: messages.Request) -> None:
        if isinstance(request, messages.ReservePut) and request.terms:
            terms = messages.unpack_records(
                request.terms, PUT_TERMS, len(request.keys) // KEY_BYTES
            )
            assert terms is not None
            until = self._world.clock.time_s + _LATEST_COMMIT_S + int(terms["ttl_ms"].max()) / 1000
            for name in names_of(holder.tenant, request.contract, request.keys):
                self._lives_until[name] = max(self._lives_until[name], until)

    def begun(self, holder: Holder, request: messages.Request) -> None:
        pass

    def answered(self, holder: Holder, request: messages.Request, reply: messages.Reply) -> None:
        pass

    def settled(self) -> None:
        pass

    def will_put(self, stamps: list[bytes], terms: Terms | None) -> None:
        if terms:
            self._terms.update(dict.fromkeys(stamps, terms))

    def put_returned(self, stamps: list[bytes], count: int) -> None:
        self._put_at.update(dict.fromkeys(stamps[:count], self._world.clock.time_s))

    def erased(self, tenant: str, label: str, began: float, *, has_outsider: bool) -> None:
        """A shard that has left the fleet and not heard of it may serve a client that has not."""
        listed = {each.name for each in self._world.published[-1].shards}
        for name, shard in self._shards.items():
            known = shard.ownership.snapshot
            if name not in listed and known and any(each.name == name for each in known.shards):
                return
        self._erasures[tenant, label].append(
            _Erasure(began, self._world.clock.time_s, has_outsider)
        )
        self._world.counts["final_erasures"] += 1

    def got(
        self, names: list[Name], stamps: list[bytes], began: float, *, has_outsider: bool
    ) -> None:
        for name, stamp in zip(names, stamps, strict=False):
            if (terms := self._terms.get(stamp)) is None:
                continue
            is_alive = not terms.ttl_ms or began <= self._lives_until[name]
            self._world.require(is_alive, "a block hit after its time to live")
            is_back = any(
                self._put_at.get(stamp, began) < each.began and each.ended < began
                for each in self._erasures[name[0], terms.label]
                if each.reached_outsider or not has_outsider
            )
            self._world.require(not is_back, "a block came back after its erasure")
