"""A member's blocking calls to the others, as a client of its own fleet.

The trio thread starts each call, a thread of the pool makes it, and its outcome returns to the trio
thread. No decision is made here.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.base.threads import JobQueue
from gpucache.errors import Cause, Error, Fault, PermissionDenied, without_traceback
from gpucache.membership.snapshot import MAX_SHARDS, Snapshot
from gpucache.routing.connections import ConnectionPool
from gpucache.routing.fleet import Fleet
from gpucache.routing.locator import Locator
from gpucache.routing.search import Query, Search
from gpucache.routing.shard_connection import ClientContext, ShardConnection
from gpucache.routing.transfers.executor import Executor
from gpucache.routing.transfers.plan import Call
from gpucache.server.peers.fetches import Fetch, Fetches, Landing
from gpucache.server.peers.pieces import PieceSizer
from gpucache.store.types import UNMAP_WAIT_S
from gpucache.transport.addresses import Address
from gpucache.transport.data_path import Grant, Places, Stream, Unmappable
from gpucache.transport.parts import move_in_parts
from gpucache.transport.wire import messages as m

T = TypeVar("T")
FETCHES_AT_ONCE, MAX_QUEUED_FETCHES = 8, 1024
SEARCHES_AT_ONCE, MAX_QUEUED_SEARCHES = 32, 4096
FETCH_TIMEOUTS = 5  # A fetch may take this many times as long as one request.
_ROOM_PAUSE_S = 0.005


@dataclass(frozen=True, slots=True)
class Loop:
    """The thread that owns the server's state, and its clock. Any thread may call `soon`."""

    soon: Callable[[Callable[[], None]], None]
    now: Callable[[], float]


class _Snapshots:
    """The `SnapshotSource` of a member's `Fleet`, which is given the snapshots that it adopts."""

    def __init__(self, read_soon: Callable[[], None]) -> None:
        self.read_soon = read_soon

    def close(self) -> None:
        pass


class Links:
    """The connections to the other members, and the threads that use them.

    Only the trio thread calls it, and no call waits. Each callback runs on that thread, exactly
    once. A full queue raises a Fault, and the call is then not made. `busy` counts the fetches that
    may still write to the server's memory.
    """

    def __init__(self, context: ClientContext, loop: Loop, on_behind: Callable[[], None]) -> None:
        self.busy = 0
        self.loop = loop
        self._context = context = dataclasses.replace(context, hello=self._hello)
        self._pool = ConnectionPool(context, 2 * MAX_SHARDS)
        snapshots = _Snapshots(functools.partial(loop.soon, on_behind))
        self._fleet = Fleet(lambda _: snapshots, context, self._pool)
        self._fleet.has_members = True
        self._locator = Locator(self._fleet, context)
        self._searches = JobQueue(context.pool, SEARCHES_AT_ONCE, MAX_QUEUED_SEARCHES)
        self._fetches = JobQueue(context.pool, FETCHES_AT_ONCE, MAX_QUEUED_FETCHES)
        self._sizers = PieceSizer.for_lanes(), PieceSizer.for_rdma()
        self._open = Deadline(np.inf, context.scheduler).cancellable()

    @property
    def lane_bytes(self) -> int:
        """The bytes of blocks that have come by lanes."""
        return self._context.recorder.snapshot().payload_bytes_received

    def adopt(self, snapshot: Snapshot) -> None:
        self._fleet.adopt(snapshot)

    def close(self) -> None:
        """End every call soon."""
        self._open.cancel()
        self._pool.begin_to_close()

    def join(self) -> None:
        """Wait, after `close`, until the sockets are closed. Any thread may call."""
        self._fleet.close()
        self._context.pool.close()

    def send(
        self,
        address: Address,
        message: m.Announce | m.Forget,
        then: Callable[[m.Heard | Exception], None],
    ) -> None:
        """`then` gets the reply, a Fault, or `PermissionDenied` from a shard that is no member."""

        def conclude(outcome: m.Heard | Exception) -> None:
            self._pool.let_go([address])
            if isinstance(outcome, PermissionDenied):
                self._pool.drop(address)
            then(outcome)

        def answered(answer: Future[m.Heard]) -> None:
            error = answer.exception()
            outcome = without_traceback(error) if isinstance(error, Exception) else answer.result()
            self.loop.soon(functools.partial(conclude, outcome))

        def ask(shard: ShardConnection, deadline: Deadline | None) -> None:
            try:
                control = shard.session(deadline).control
                if not shard.is_member:
                    raise PermissionDenied(f"{address} is no member")
                control.ask(message, m.Heard).add_done_callback(answered)
            except (Fault, Error) as why:
                self.loop.soon(functools.partial(conclude, without_traceback(why)))

        try:
            shard = self._pool.hold(address)
        except Fault as fault:
            self.loop.soon(functools.partial(then, fault.without_traceback()))
            return
        try:
            if shard.connected:
                ask(shard, None)
            else:
                self._context.pool.start(functools.partial(ask, shard, self._context.deadline()))
        except Fault as fault:
            self.loop.soon(functools.partial(conclude, fault.without_traceback()))

    def search(self, query: Query, then: Callable[[Search | None], None]) -> None:
        """The search takes no longer than the query's `wait_ms`."""
        deadline = self._open.by(self._context.scheduler.now() + query.wait_ms / 1000)

        def work() -> None:
            found = None
            try:
                found = self._locator.search(query, deadline)
            finally:
                self.loop.soon(functools.partial(then, found))

        self._searches.add(work)

    def fetch(self, fetches: Fetches, fetch: Fetch, then: Callable[[], None]) -> None:
        def finish(cause: Cause | None) -> None:
            self.busy -= 1
            fetches.finish(fetch, cause)
            then()

        def work() -> None:
            context = self._context
            cause: Cause | None = Cause.UNREACHABLE
            deadline = self._open.by(context.scheduler.now() + FETCH_TIMEOUTS * context.timeout_s)
            memory, keyspace = (
                _Landings(fetches, fetch, context, self.loop, *self._sizers),
                fetch.keyspace,
            )
            call = Call(keyspace.contract, False, memory, deadline, tenant=keyspace.tenant)
            call.attributes = fetch.attributes
            try:
                get = Executor([(self._locator,)], call, fetch.keys, context.pool)
                with contextlib.suppress(Error), contextlib.closing(get):
                    get.run()
                    cause = memory.refusal or call.fell_short
            finally:
                self.loop.soon(functools.partial(finish, cause))

        self._fetches.add(work)
        self.busy += 1

    def _hello(self, client: bytes) -> m.Hello:
        return m.Hello(client, self._fleet.epoch)


@dataclass(slots=True)
class _Landings:
    """The `Memory` of one fetch, which is this server's segments. The fetch's threads call it."""

    fetches: Fetches
    fetch: Fetch
    context: ClientContext
    loop: Loop
    by_lanes: PieceSizer
    by_rdma: PieceSizer
    refusal: Cause | None = None  # why this server had no room for a piece
    device: None = None
    is_background: bool = False

    def copying(
        self, grant: Grant, places: Places, deadline: Deadline
    ) -> contextlib.AbstractContextManager[int]:
        raise Unmappable("a member maps no other's memory")

    def end_at(self, position: int) -> None:
        """Each piece is committed by itself."""

    def stream(self, grant: Grant, move: Stream, deadline: Deadline) -> int:
        size, clock = grant.block_bytes, self.context.scheduler.now
        total, sizer = len(grant.positions), self.by_rdma if grant.by_rdma else self.by_lanes
        lease_s = self.fetches.store.limits.ttl_s

        def move_piece(first: int, count: int) -> int:
            piece, moved = slice(first, first + count), 0
            landing = self._on_loop(lambda now: self.fetches.open(self.fetch, grant, piece, now))
            try:
                self._reserve(landing, deadline)
                began_at = clock()
                moved = _fill(landing, first, move)
                sizer.note(moved * size, clock() - began_at, lease_s)
            finally:
                self._on_loop(lambda _: self.fetches.land(landing, moved))
            new = landing.lease.positions
            return int(new[moved]) if moved < len(new) else landing.count

        blocks = functools.partial(sizer.blocks, total, size)
        good, fault = move_in_parts(total, blocks, move_piece, self.context.pool, sizer.at_once)
        if fault and not self.refusal:
            self.refusal = fault.cause
        return good

    def _reserve(self, landing: Landing, deadline: Deadline) -> None:
        scheduler = self.context.scheduler
        give_up_at = min(deadline.at, scheduler.now() + 2 * UNMAP_WAIT_S)

        def attempt(now: float) -> bool:
            return self.fetches.reserve(landing, now, may_wait=scheduler.now() < give_up_at)

        while not self._on_loop(attempt):
            with contextlib.suppress(TimeoutError):
                scheduler.result(Future(), _ROOM_PAUSE_S)

    def _on_loop(self, work: Callable[[float], T]) -> T:
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work(self.loop.now()))
            except Exception as error:  # noqa: BLE001 - the waiting thread raises it
                outcome.set_exception(error)

        self.loop.soon(run)
        return self.context.scheduler.result(outcome, None)


def _fill(landing: Landing, first: int, move: Stream) -> int:
    """Move the blocks that are not stored here yet, and return how many of them arrived."""
    if landing.memory is None:
        return 0
    new, size, moved = landing.lease.positions, landing.lease.filled_bytes, 0
    for run in np.split(new, np.flatnonzero(np.diff(new) != 1) + 1):
        count = move(
            first + int(run[0]), landing.memory.window(moved * size, (moved + len(run)) * size)
        )
        moved += count
        if count < len(run):
            break
    return moved
