"""Copies the fleet's hits to the local server, on one background thread."""

import contextlib
import functools
from dataclasses import dataclass

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.base.threads import JobQueue, ThreadPool
from gpucache.contract import KEY_BYTES, EngineBlockContract
from gpucache.errors import Error, Fault
from gpucache.memory.spans import Addresses, Spans
from gpucache.routing.executor import Executor
from gpucache.routing.owners import Owners
from gpucache.routing.plan import Call
from gpucache.routing.shard_connection import ClientContext
from gpucache.transport.data_path import Grant, Places, Stream
from gpucache.transport.host_memory import HostMemory

MAX_QUEUED_BACKFILLS = 64


class Backfills:
    """The queue of chains to copy to the local server. Any thread may add to it.

    The blocks are read from the fleet again, because the caller may already be reusing its pages. A
    copy that fails is counted like any transfer, and is not retried.

    A copy cannot bring back an invalidated block. The local fill is reserved before the fleet is
    read, and an invalidation reaches the fleet before the local server. So the invalidation either
    makes that read miss or voids that fill.
    """

    def __init__(self, local: Owners, fleet: Owners, context: ClientContext) -> None:
        self._local = local
        self._fleet = fleet
        self._context = context
        self._queue = JobQueue(context.pool, 1, MAX_QUEUED_BACKFILLS)
        self._closed = False
        self._under_way: Deadline | None = None

    def request(self, contract: EngineBlockContract, keys: bytes) -> None:
        """Queue a copy without waiting. A full queue drops it, and the next hit asks again."""
        with contextlib.suppress(Fault):
            self._queue.add(functools.partial(self._fill, contract, keys))

    def close(self) -> None:
        self._closed = True
        if deadline := self._under_way:
            deadline.cancel()

    def after_fork(self) -> None:
        self._queue.after_fork()

    def _fill(self, contract: EngineBlockContract, keys: bytes) -> None:
        self._under_way = deadline = self._context.deadline().cancellable()
        if self._closed:
            return
        pool = self._context.pool
        call = Call(contract, True, _FleetBlocks(self._fleet, contract, keys, pool), deadline)
        try:
            with contextlib.closing(Executor([(self._local,)], call, keys, pool)) as put:
                put.run()
        except Error as mistake:
            self._context.recorder.log_once(
                "backfill", f"the local server is not filled: {mistake}"
            )


@dataclass(frozen=True, slots=True)
class _FleetBlocks:
    """The `Memory` of a local fill, which reads the fill's blocks from the fleet."""

    fleet: Owners
    contract: EngineBlockContract
    keys: bytes
    pool: ThreadPool
    device: None = None
    is_background: bool = True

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
        keys = np.frombuffer(self.keys, np.uint8).reshape(-1, KEY_BYTES)[grant.positions].tobytes()
        memory = HostMemory(lambda at: Spans.of(targets[at], grant.block_bytes), self.pool)
        call = Call(self.contract, False, memory, deadline)
        with contextlib.closing(Executor([(self.fleet,)], call, keys, self.pool)) as get:
            return get.run()
