"""Copies the fleet's hits to the local server, on one background thread."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES, EngineBlockContract
from gpucache.errors import Error, Fault
from gpucache.memory.spans import Spans
from gpucache.routing.fan_out import FanOut
from gpucache.routing.fleet_transfer import FleetTransfer
from gpucache.routing.leases import Call, ShardTransfer
from gpucache.routing.owners import OneServer, Owners
from gpucache.routing.shard_connection import ClientContext
from gpucache.transport.session import HeldLease

MAX_QUEUED_BACKFILLS = 64


class Backfills:
    """The queue of chains to copy to the local server. Any thread may add to it.

    The blocks are read from the fleet again, because the caller may already be reusing its pages. A
    copy that fails is counted like any transfer, and is not retried.

    A copy cannot bring back an invalidated block. The local fill is reserved before the fleet is
    read, and an invalidation reaches the fleet before the local server. So the invalidation either
    makes that read miss or voids that fill.
    """

    def __init__(
        self, local: OneServer, fleet: Owners, fan_out: FanOut, context: ClientContext
    ) -> None:
        self._local = local
        self._fleet = fleet
        self._fan_out = fan_out
        self._context = context
        self._worker = FanOut(context.scheduler, 1, MAX_QUEUED_BACKFILLS)
        self._closed = False
        self._under_way: Deadline | None = None

    def request(self, contract: EngineBlockContract, keys: bytes) -> None:
        """Queue a copy without waiting. A full queue drops it, and the next hit asks again."""
        with contextlib.suppress(Fault):
            self._worker.start(functools.partial(self._fill, contract, keys))

    def close(self) -> None:
        self._closed = True
        if deadline := self._under_way:
            deadline.cancel()
        self._worker.close()

    def after_fork(self) -> None:
        self._worker.after_fork()

    def _fill(self, contract: EngineBlockContract, keys: bytes) -> None:
        self._under_way = deadline = self._context.deadline().cancellable()
        if self._closed:
            return
        transfer = ShardTransfer(self._local.part(keys), Call(contract, True, deadline))
        try:
            with contextlib.closing(transfer):
                transfer.run(functools.partial(self._from_fleet, contract, keys))
        except Error as mistake:
            self._context.recorder.log_once(
                "backfill", f"the local server is not filled: {mistake}"
            )

    @contextlib.contextmanager
    def _from_fleet(
        self, contract: EngineBlockContract, keys: bytes, fill: HeldLease
    ) -> Iterator[int]:
        """The `Mover` of a local fill, which reads the fill's blocks from the fleet."""
        size, positions = contract.block_bytes, fill.grant.positions
        wanted = np.frombuffer(keys, np.uint8).reshape(-1, KEY_BYTES)[positions].tobytes()
        with fill.mapped(None) as places:
            bounce = np.empty(0 if places else len(positions) * size, np.uint8)
            targets = (
                places.addresses
                if places
                else bounce.ctypes.data + size * np.arange(len(positions))
            )

            def into_targets(pin: HeldLease) -> contextlib.AbstractContextManager[int]:
                return contextlib.nullcontext(
                    pin.move(Spans.of(targets[pin.grant.positions], size))
                )

            call = Call(contract, False, fill.deadline)
            with contextlib.closing(
                FleetTransfer(self._fleet, self._fan_out, call, wanted)
            ) as read:
                count = read.run(into_targets)
            if count and not places:
                count = fill.move_by_lane(0, Spans.at(bounce.ctypes.data, count * size))
        yield count
