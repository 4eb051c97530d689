"""Checks what a client sends, and how a shard treats epochs and retried mutations."""

from collections import Counter

from gpucache.contract import KEY_BYTES
from gpucache.errors import Cause
from gpucache.store.leases import Holder
from gpucache.testing.simulation.shard import SimulatedShard
from gpucache.testing.simulation.world import World
from gpucache.transport.wire import messages

_ROUTED = messages.Lookup | messages.Get | messages.ReservePut | messages.Invalidate


class SendChecker:
    """Checks that one client asks only owners, and repeats only what it may.

    The client's network calls `sent` for each request, on the task that sends it.
    """

    def __init__(self, world: World, *, retries: bool) -> None:
        self._world = world
        self._retries = retries
        self._sent: Counter[tuple[object, ...]] = Counter()
        self._backfills: Counter[object] = Counter()

    def sent(self, shard: str, request: messages.Message) -> None:
        world, client_call = self._world, self._world.clock.task.client_call
        if isinstance(request, _ROUTED) and request.epoch:
            owners = set(world.owners(request.epoch, request.keys))
            world.require(owners == {shard}, "a shard was asked for a key that it does not own")
        if isinstance(request, messages.ReservePut) and not request.epoch and not request.follows:
            self._backfills[client_call] += 1  # One task makes backfill after backfill.
        if isinstance(request, messages.Get):
            # The leases of one transfer do not overlap, so the first key identifies a Get.
            get = (client_call, self._backfills[client_call], shard, request.keys[:KEY_BYTES])
            self._once(get, "a Get was sent again")
        if isinstance(request, messages.Commit | messages.Invalidate):
            if not self._retries:
                self._once((client_call, shard, request), "a mutation was sent again by default")
            world.require(bool(request.mutation) == self._retries, "a retry could apply twice")

    def _once(self, what: tuple[object, ...], otherwise: str) -> None:
        self._sent[what] += 1
        self._world.require(self._sent[what] == 1, otherwise)


class EpochChecker:
    """A `Checker` of the epochs that a shard serves, and that it applies each mutation once."""

    def __init__(self, shard: SimulatedShard) -> None:
        self._shard = shard
        self._world = shard.world
        self._mutations = 0
        self._applied: set[tuple[str, int]] = set()

    def asked(self, holder: Holder, request: messages.Request) -> None:
        self._mutations = self._shard.store.mutations

    def answered(self, holder: Holder, request: messages.Request, reply: messages.Reply) -> None:
        world, own = self._world, self._shard.ownership.epoch
        if isinstance(request, _ROUTED) and getattr(reply, "cause", None) is Cause.STALE_EPOCH:
            world.require(request.epoch < own, "an epoch was refused before a newer was published")
        if isinstance(request, messages.Get | messages.Lookup) and 0 < request.epoch < own:
            world.require(isinstance(reply, messages.Refused), "an epoch that is over was served")
        if isinstance(request, messages.Commit | messages.Invalidate) and request.mutation:
            mutation = (holder.name, request.mutation)
            if self._shard.store.mutations > self._mutations:
                world.require(mutation not in self._applied, "a retried mutation applied twice")
                self._applied.add(mutation)
            elif mutation in self._applied:
                world.note("mutation_recalled")

    def settled(self) -> None:
        snapshot = self._shard.ownership.snapshot
        is_published = snapshot is None or snapshot in self._world.published
        self._world.require(is_published, "a shard took up a snapshot that was never published")
