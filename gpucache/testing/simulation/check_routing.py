"""Checks what a client sends, and how a shard treats epochs and retried mutations."""

from collections import Counter

from gpucache.contract import KEY_BYTES
from gpucache.errors import Cause
from gpucache.store.types import Holder
from gpucache.testing.simulation.shard import SimulatedShard
from gpucache.testing.simulation.world import World
from gpucache.transport.wire import messages

_ROUTED = (
    messages.Lookup | messages.Locate | messages.Get | messages.ReservePut | messages.Invalidate
)


class SendChecker:
    """Checks that a client asks only keepers and the holders they name, and repeats little.

    The client's network calls `sent` for each request, on the task that sends it.
    """

    def __init__(self, world: World, *, retries: bool, reads_through: bool) -> None:
        self._world = world
        self._retries = retries
        self._sent: Counter[tuple[object, ...]] = Counter()
        self._reads_through = reads_through
        self._named: set[str] = set()  # the holders that keepers have named to this client
        self._client_ids: dict[str, bytes] = {}  # by shard; a new one numbers its leases anew
        self._copying: set[object] = set()  # the calls that copied blocks to a local server

    def received(self, reply: messages.Message) -> None:
        if isinstance(reply, messages.Located):
            self._named.update(reply.members.decode().split())

    def sent(self, shard: str, request: messages.Message) -> None:
        world, client_call = self._world, self._world.clock.task.client_call
        if isinstance(request, _ROUTED) and request.epoch:
            world.require(
                self._may_ask(shard, request), "a shard was asked for a key that it does not own"
            )
        if isinstance(request, messages.Hello):
            self._client_ids[shard] = request.client
        if isinstance(request, messages.ReservePut) and request.is_copy:
            self._copying.add(client_call)  # A member is taken for an outsider until it greets.
        # A get that reads through a local server asks that twice, and the fleet again if it must.
        reads_through = self._reads_through or client_call in self._copying
        if isinstance(request, messages.Get) and not reads_through:
            # The leases of one transfer do not overlap, so the first key identifies a Get.
            get = (client_call, shard, request.held, request.keys[:KEY_BYTES])
            self._once(get, "a Get was sent again")
        if isinstance(request, messages.Commit | messages.Invalidate):
            if not self._retries:
                mutation = (client_call, shard, self._client_ids.get(shard), request)
                self._once(mutation, "a mutation was sent again by default")
            world.require(bool(request.mutation) == self._retries, "a retry could apply twice")

    def _may_ask(self, shard: str, request: _ROUTED) -> bool:
        world = self._world
        if world.members and isinstance(request, messages.ReservePut):
            return True
        is_check = (
            isinstance(request, messages.Locate) and request.purpose is messages.Purpose.CHECK
        )
        if shard in self._named and (is_check or isinstance(request, messages.Get)):
            return True
        owners, standbys = (world.owners(request.epoch, request.keys, rank) for rank in (0, 1))
        pairs = zip(owners, standbys if world.members else owners, strict=True)
        return all(shard in pair for pair in pairs)

    def _once(self, what: tuple[object, ...], otherwise: str) -> None:
        self._sent[what] += 1
        self._world.require(self._sent[what] == 1, otherwise)


class EpochChecker:
    """A `Checker` of the epochs that a shard serves, and that it applies each mutation once."""

    def __init__(self, shard: SimulatedShard) -> None:
        self._shard = shard
        self._world = shard.world
        self._mutations = self._epoch = 0
        self._stale: list[messages.Request] = []  # under an epoch that was over when they came
        self._applied: set[tuple[object, int]] = set()

    def asked(self, holder: Holder, request: messages.Request) -> None:
        self._mutations, self._epoch = self._shard.store.mutations, self._shard.ownership.epoch

    def begun(self, holder: Holder, request: messages.Request) -> None:
        world, is_applied = self._world, self._shard.store.mutations > self._mutations
        if (
            isinstance(request, messages.Get | messages.Lookup | messages.Locate)
            and 0 < request.epoch < self._epoch
        ):
            self._stale.append(request)
        if isinstance(request, messages.Commit | messages.Invalidate) and request.mutation:
            mutation: tuple[object, int] = (holder.name, request.mutation)
        elif isinstance(request, messages.Forget):
            mutation = (request.generation, request.sequence)
        else:
            return
        if is_applied:
            world.require(mutation not in self._applied, "a retried mutation applied twice")
            self._applied.add(mutation)
        elif mutation in self._applied:
            world.note("mutation_recalled")

    def answered(self, holder: Holder, request: messages.Request, reply: messages.Reply) -> None:
        world, own = self._world, self._shard.ownership.epoch
        is_refused = isinstance(reply, messages.Refused)
        if (
            isinstance(request, _ROUTED)
            and is_refused
            and getattr(reply, "cause", None) is Cause.STALE_EPOCH
        ):
            world.require(request.epoch < own, "an epoch was refused before a newer was published")
        if self._stale and self._stale.pop() is request:
            world.require(is_refused, "an epoch that is over was served")

    def settled(self) -> None:
        snapshot = self._shard.ownership.snapshot
        is_published = snapshot is None or snapshot in self._world.published
        self._world.require(is_published, "a shard took up a snapshot that was never published")
