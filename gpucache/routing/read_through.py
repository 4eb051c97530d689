"""Fills a local server that is no member from the fleet, on the thread of the get that missed."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpucache.base.attributes import ATTRIBUTES, Attributes, are_set
from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES, EngineBlockContract, prefix_length, select_keys
from gpucache.errors import Cause, Error
from gpucache.memory.spans import Addresses, Spans
from gpucache.routing.local import LocalServer
from gpucache.routing.owners import Owners, PartGroups
from gpucache.routing.shard_connection import ClientContext
from gpucache.routing.transfers.executor import Executor
from gpucache.routing.transfers.plan import Call, Coding, PartSource
from gpucache.transport.data_path import Grant, Places, Stream
from gpucache.transport.host_memory import HostMemory

_FILL_SHARE = 0.8  # Filling the local server leaves the rest of a get's time for reading from it.

CountStored = Callable[[EngineBlockContract, bytes, Deadline], int]


class ReadThrough:
    """The `PartSource` that copies a get's next blocks to a local server, and reads them there.

    It serves one get, on that get's thread. The blocks thus cross the network once. `rest` is the
    source for those that the local server did not take.

    A copy cannot bring back an invalidated block. The local fill is reserved before the fleet is
    read, and an invalidation reaches the fleet before the local server. So the invalidation either
    makes that read miss or voids that fill. The same holds for an erasure. A fill's form is
    therefore a guess: that in which this client would save.
    """

    searches = True

    def __init__(
        self,
        local: LocalServer,
        far: PartSource,
        owners: Owners,
        count_stored: CountStored,
        call: Call,
        keys: bytes,
        context: ClientContext,
    ) -> None:
        self._local = local
        self._count_stored = count_stored
        self._context = context
        attributes = np.zeros(len(keys) // KEY_BYTES, ATTRIBUTES)
        may_copy = functools.partial(local.can_copy_attributes, owners)
        self._blocks = _FarBlocks(
            far, call.contract, keys, context, attributes, may_copy, call.coding
        )
        self.rest = _Rest(far, self._blocks)

    def takes_over(self, after: Cause | None, done: int) -> bool:
        return after is None

    def parts(self, call: Call, keys: bytes) -> PartGroups:
        blocks, deadline = self._blocks, call.deadline.share(_FILL_SHARE)
        blocks.coding = Coding(call.coding.verifies, unpacks=self._local.stores_packed)
        blocks.end = call.start + self._count_stored(call.contract, keys, deadline)
        if blocks.end == call.start:
            return
        # The head is included, so that the local server evicts the chain's tail first.
        fill = Call(call.contract, True, blocks, deadline, attributes=blocks.attributes)
        fill.is_packed = call.coding.packs
        chain, stored, pool = blocks.keys[: blocks.end * KEY_BYTES], 0, self._context.pool
        try:
            with contextlib.closing(Executor([(self._local,)], fill, chain, pool)) as put:
                stored = put.run()
        except Error as mistake:
            self._context.recorder.log_once("fill", f"the local server is not filled: {mistake}")
        if stored > call.start:
            yield [self._local.part(keys[: (stored - call.start) * KEY_BYTES])]


@dataclass(slots=True)
class _FarBlocks:
    """The `Memory` of a local fill, which reads the fill's blocks from the fleet."""

    far: PartSource
    contract: EngineBlockContract
    keys: bytes
    context: ClientContext
    attributes: Attributes
    can_copy_attributes: Callable[[], bool]
    coding: Coding
    end: int | None = None  # where the fleet's prefix ends, once it has been asked
    device: None = None
    is_background: bool = False

    def copying(
        self, grant: Grant, places: Places, deadline: Deadline
    ) -> contextlib.AbstractContextManager[int]:
        return contextlib.nullcontext(self._read(grant, places.addresses, deadline))

    def stream(self, grant: Grant, move: Stream, deadline: Deadline) -> int:
        size = grant.block_bytes
        bounce = np.zeros(len(grant.positions) * size, np.uint8)  # Skipped blocks are sent too.
        address = bounce.ctypes.data
        count = self._read(grant, address + size * np.arange(len(grant.positions)), deadline)
        return move(0, Spans.at(address, count * size)) if count else 0

    def end_at(self, position: int) -> None:
        """Only a get has an early end."""

    def _read(self, fill: Grant, targets: Addresses, deadline: Deadline) -> int:
        keys, pool = select_keys(self.keys, fill.positions), self.context.pool
        slots = HostMemory(
            lambda at: Spans.of(targets[at], fill.block_bytes), pool, self.context.recorder.fault
        )
        found = np.zeros(len(fill.positions), ATTRIBUTES)
        memory = _SameForm(fill, slots)
        call = Call(self.contract, False, memory, deadline, attributes=found, coding=self.coding)
        with contextlib.closing(Executor([(self.far,)], call, keys, pool)) as get:
            count = get.run()
        if count < len(fill.positions):
            self.end = int(fill.positions[count])
        self.attributes[fill.positions] = found
        return count if self.can_copy_attributes() else prefix_length(~are_set(found[:count]))


@dataclass(frozen=True, slots=True)
class _SameForm:
    """The `Memory` of a get into a fill's slots. It skips the blocks that have the other form."""

    fill: Grant
    slots: HostMemory
    device: None = None
    is_background: bool = False

    def copying(
        self, grant: Grant, places: Places, deadline: Deadline
    ) -> contextlib.AbstractContextManager[int]:
        if opaque := self._taken(grant):
            return self.slots.copying(opaque, places, deadline)
        return contextlib.nullcontext(len(grant.positions))

    def stream(self, grant: Grant, move: Stream, deadline: Deadline) -> int:
        opaque = self._taken(grant)
        return self.slots.stream(opaque, move, deadline) if opaque else len(grant.positions)

    def end_at(self, position: int) -> None:
        """The fill is committed only after the get has returned."""

    def _taken(self, pin: Grant) -> Grant | None:
        """The pin, with its blocks as bytes that are not to be unpacked, if the fill takes them."""
        checks, is_other = self.fill.checks, pin.is_packed != self.fill.is_packed
        checks.checksums[pin.positions], checks.rejected[pin.positions] = (
            pin.checks.checksums,
            is_other,
        )
        return None if is_other else dataclasses.replace(pin, is_packed=False)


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
