"""The server on the engine's own machine: a member of the fleet, or a cache in front of it.

A member fetches from the fleet by itself. Any other local server is filled by the client, on the
thread of the get that missed there.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpucache.base.attributes import ATTRIBUTES, Attributes, are_set
from gpucache.base.deadline import Deadline
from gpucache.base.threads import ThreadPool
from gpucache.contract import KEY_BYTES, EngineBlockContract, encode, prefix_length, select_keys
from gpucache.errors import Cause, ConfigError, Error, Fault
from gpucache.memory.spans import Addresses, Spans
from gpucache.routing.executor import Executor
from gpucache.routing.owners import OneServer, Owners, PartGroups, ShardPart
from gpucache.routing.plan import Call, PartSource
from gpucache.routing.shard_connection import ClientContext
from gpucache.transport.data_path import Grant, Places, Stream
from gpucache.transport.host_memory import HostMemory
from gpucache.transport.wire import messages

_FILL_SHARE = 0.8  # Filling the local server leaves the rest of a get's time for reading from it.

CountStored = Callable[[EngineBlockContract, bytes, Deadline], int]


class LocalServer(OneServer):
    """The connection to the local server. Any thread may call.

    What kind of server it is becomes known with the first connection. Until then it is taken for
    one outside the fleet.
    """

    @property
    def member_name(self) -> str | None:
        """Its name, if it is a member."""
        welcome = self._shard.welcome
        return welcome.shard if welcome and self._shard.is_member else None

    def is_outsider(self) -> bool:
        """Whether it is known to be no member."""
        return self._shard.welcome is not None and not self._shard.is_member

    def can_copy_attributes(self, owners: Owners) -> bool:
        """Whether a block from these shards would expire here too, and be erased by its label."""
        if (own := self._shard.welcome) is None or messages.LIFETIMES not in own.features:
            return False
        return all(e.welcome.tenant == own.tenant for e in owners.open_shards() if e.welcome)

    def part(self, keys: bytes) -> ShardPart:
        return ShardPart(self._shard, 0, keys, None, self._count, in_parts=self._shard.is_member)

    def check_kind(self, *, in_front_of_fleet: bool) -> None:
        """Refuse a shard that would accept only its own keys, or that belongs to no fleet here."""
        if not (welcome := self._shard.welcome) or not welcome.shard:
            return
        shard = f"local is the shard {welcome.shard!r:.70} of a fleet"
        if not in_front_of_fleet:
            raise ConfigError(f"{shard}; give that fleet's snapshot as the address")
        if not self._shard.is_member:
            raise ConfigError(
                f"{shard}, but has no member certificate or is of an earlier release; upgrade it, "
                "run gpucache credentials renew and restart it, or leave local out"
            )

    def register(self, contract: EngineBlockContract) -> None:
        """Tell a member, without waiting. If this is lost, the contract's first load tells it."""
        if self._shard.is_member:
            with contextlib.suppress(Fault, Error):
                request = messages.Register(encode(contract))
                self._shard.session(None).control.ask(request, messages.Counted)

    def _count(self, fault: Fault) -> None:
        if fault.cause is not Cause.NOT_OWNER:  # That only sends the call on to the fleet.
            self._shard.count(fault)


class ReadThrough:
    """The `PartSource` that copies a get's next blocks to a local server, and reads them there.

    It serves one get, on that get's thread. The blocks thus cross the network once. `rest` is the
    source for those that the local server did not take.

    A copy cannot bring back an invalidated block. The local fill is reserved before the fleet is
    read, and an invalidation reaches the fleet before the local server. So the invalidation either
    makes that read miss or voids that fill. The same holds for an erasure.
    """

    searches = True

    def __init__(
        self,
        local: LocalServer,
        far: PartSource,
        owners: Owners,
        count_stored: CountStored,
        keys: bytes,
        context: ClientContext,
    ) -> None:
        self._local = local
        self._count_stored = count_stored
        self._context = context
        attributes = np.zeros(len(keys) // KEY_BYTES, ATTRIBUTES)
        may_copy = functools.partial(local.can_copy_attributes, owners)
        self._blocks = _FarBlocks(far, keys, context.pool, attributes, may_copy)
        self.rest = _Rest(far, self._blocks)

    def takes_over(self, after: Cause | None, done: int) -> bool:
        return after is None

    def parts(self, call: Call, keys: bytes) -> PartGroups:
        blocks, deadline = self._blocks, call.deadline.share(_FILL_SHARE)
        blocks.contract = call.contract
        blocks.end = call.start + self._count_stored(call.contract, keys, deadline)
        if blocks.end == call.start:
            return
        # The head is included, so that the local server evicts the chain's tail first.
        fill = Call(call.contract, True, blocks, deadline, attributes=blocks.attributes)
        chain, stored = blocks.keys[: blocks.end * KEY_BYTES], 0
        try:
            with contextlib.closing(Executor([(self._local,)], fill, chain, blocks.pool)) as put:
                stored = put.run()
        except Error as mistake:
            self._context.recorder.log_once("fill", f"the local server is not filled: {mistake}")
        if stored > call.start:
            yield [self._local.part(keys[: (stored - call.start) * KEY_BYTES])]


@dataclass(slots=True)
class _FarBlocks:
    """The `Memory` of a local fill, which reads the fill's blocks from the fleet."""

    far: PartSource
    keys: bytes
    pool: ThreadPool
    attributes: Attributes
    can_copy_attributes: Callable[[], bool]
    contract: EngineBlockContract | None = None
    end: int | None = None  # where the fleet's prefix ends, once it has been asked
    device: None = None
    is_background: bool = False

    def copying(
        self, grant: Grant, places: Places, deadline: Deadline
    ) -> contextlib.AbstractContextManager[int]:
        return contextlib.nullcontext(self._read(grant, places.addresses, deadline))

    def stream(self, grant: Grant, move: Stream, deadline: Deadline) -> int:
        size = grant.block_bytes
        bounce = np.empty(len(grant.positions) * size, np.uint8)
        address = bounce.ctypes.data
        count = self._read(grant, address + size * np.arange(len(grant.positions)), deadline)
        return move(0, Spans.at(address, count * size)) if count else 0

    def end_at(self, position: int) -> None:
        """Only a get has an early end."""

    def _read(self, grant: Grant, targets: Addresses, deadline: Deadline) -> int:
        assert self.contract is not None
        keys = select_keys(self.keys, grant.positions)
        memory = HostMemory(lambda at: Spans.of(targets[at], grant.block_bytes), self.pool)
        found = np.zeros(len(grant.positions), ATTRIBUTES)
        call = Call(self.contract, False, memory, deadline, attributes=found)
        with contextlib.closing(Executor([(self.far,)], call, keys, self.pool)) as get:
            count = get.run()
        if count < len(grant.positions):
            self.end = int(grant.positions[count])
        self.attributes[grant.positions] = found
        return count if self.can_copy_attributes() else prefix_length(~are_set(found[:count]))


@dataclass(frozen=True, slots=True)
class _Rest:
    """The fleet itself, as the `PartSource` of what it has and the local server did not give."""

    far: PartSource
    blocks: _FarBlocks
    searches = True

    def takes_over(self, after: Cause | None, done: int) -> bool:
        return self.blocks.end is None or done < self.blocks.end

    def parts(self, call: Call, keys: bytes) -> PartGroups:
        return self.far.parts(call, keys)
