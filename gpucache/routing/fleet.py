"""A client's view of a fleet: the newest snapshot that it knows, and its open shards."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES, select_keys
from gpucache.errors import Cause, Error, Fault, Unavailable
from gpucache.membership.snapshot import Snapshot
from gpucache.membership.snapshot_text import from_text
from gpucache.routing.connections import ConnectionPool
from gpucache.routing.owners import PartGroups, ShardPart, counted
from gpucache.routing.routes import Routes, Share
from gpucache.routing.shard_connection import ClientContext, ShardConnection
from gpucache.transport.addresses import Address
from gpucache.transport.wire import messages

MAX_PARTS_AT_ONCE = 32
_REFRESH_SHARE = 0.25  # A call waits for a new snapshot for this share of its time.


class SnapshotSource(Protocol):
    """Reads the directory in the background, as `membership.directory.Follower` does."""

    def read_soon(self) -> None: ...

    def close(self) -> None: ...


StartFollower = Callable[[Callable[[Snapshot | Error], None]], SnapshotSource]


class Fleet:
    """The `Owners` of a fleet. Any thread may call.

    Snapshots arrive on the follower's thread, and on a refresh thread that asks a shard which has
    refused the epoch. Only a newer epoch replaces the routes. While the directory is down or its
    snapshot is invalid, the last routes stay in use. Before the first snapshot, every call misses.
    """

    def __init__(self, follow: StartFollower, context: ClientContext, pool: ConnectionPool) -> None:
        self.pool = context.pool
        self.has_members = False  # whether any shard has been seen to be one
        self._follow = follow
        self._context = context
        self._pool = pool
        self._routes: Routes | None = None
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._first_read: Future[Snapshot | Error] = Future()
        self._next_read: Future[Snapshot | Error] = Future()
        self._refresh: Future[None] | None = None
        self._follower: SnapshotSource | None = None

    @property
    def epoch(self) -> int:
        return self._routes.epoch if self._routes else 0

    @property
    def size(self) -> int:
        return len(self._routes.addresses) if self._routes else 0

    def adopt(self, snapshot: Snapshot) -> None:
        """Route by this snapshot from now on, unless a newer one is known."""
        if snapshot.epoch > self.epoch:
            routes = Routes(snapshot)
            with self._lock:
                if snapshot.epoch > self.epoch:
                    self._pool.keep_only(routes.addresses)
                    self._routes = routes

    def lists(self, name: str) -> bool:
        return self._routes is not None and name in self._routes.places

    def await_refresh(self, deadline: Deadline) -> None:
        """If a shard has refused the epoch, wait a while for the newer snapshot that it has."""
        if refresh := self._refresh:
            with contextlib.suppress(Fault):
                deadline.share(_REFRESH_SHARE).wait(refresh)

    def published_epoch(self, deadline: Deadline) -> int:
        """The epoch in a read of the directory that begins after this call, or else a Fault."""
        for _ in range(2):  # The first read may be under way already.
            next_read = self._next_read
            self._ensure_follower().read_soon()
            if isinstance(outcome := deadline.wait(next_read), Error):
                raise Fault(Cause.UNREACHABLE, str(outcome))
        assert isinstance(outcome, Snapshot)
        return outcome.epoch

    def routes(self) -> Routes | None:
        """The newest routes. Before the first snapshot there are none, which counts as a fault."""
        self._ensure_follower()
        if self._routes is None:
            why = Fault(Cause.UNREACHABLE, "the fleet's snapshot is not known")
            self._context.recorder.fault(why)
        return self._routes

    def may_hold(self, routes: Routes) -> NDArray[np.bool_]:
        """For each shard, whether new blocks may go there, as far as this client knows."""
        shards = self._pool.by_address()
        return np.array(
            [
                shard is None or (not shard.is_down and (shard.is_member or not shard.welcome))
                for shard in map(shards.get, routes.addresses)
            ]
        )

    def part_groups(self, routes: Routes, keys: bytes, shares: Iterable[Share]) -> PartGroups:
        """Yield a part for each share of the keys, grouped as in `all_shards`."""
        group_size = max(1, min(MAX_PARTS_AT_ONCE, self._pool.capacity // 2))
        parts: list[ShardPart] = []
        held: list[Address] = []
        try:
            for place, positions in shares:
                if len(parts) == group_size:
                    yield parts
                    self._pool.let_go(held)
                    parts, held = [], []
                try:
                    shard = self._pool.hold(routes.addresses[place])
                except Fault as fault:
                    self._context.recorder.fault(fault)
                    continue
                held.append(routes.addresses[place])
                on_fault = functools.partial(self._on_fault, shard, routes.epoch)
                has_all = len(positions) * KEY_BYTES == len(keys)
                own, at = (keys, None) if has_all else (select_keys(keys, positions), positions)
                parts.append(ShardPart(shard, routes.epoch, own, at, on_fault, place))
            if parts:
                yield parts
        finally:
            self._pool.let_go(held)

    def all_shards(self) -> PartGroups:
        if routes := self.routes():
            shares = ((place, np.arange(0)) for place in range(len(routes.addresses)))
            yield from self.part_groups(routes, b"", shares)

    def connect(self, deadline: Deadline, *, dials: bool = True) -> None:
        """Wait for the first snapshot, and if it `dials`, connect to the first group of shards.

        A directory or a shard that is down is no error. A missing or invalid snapshot is one.
        """
        self._ensure_follower()
        with counted(self._context.recorder.fault):
            first = deadline.wait(self._first_read)
            if isinstance(first, Error) and not isinstance(first, Unavailable):
                raise first
        if not dials:
            return
        with contextlib.closing(self.all_shards()) as part_groups:
            parts = next(part_groups, [])
            for part in parts:
                part.shard.dial()
            for part in parts:
                with counted(part.on_fault):
                    part.shard.session(deadline)
                    self.has_members |= part.shard.is_member

    def open_shards(self) -> list[ShardConnection]:
        return self._pool.shards()

    def close(self) -> None:
        if self._follower is not None:
            self._follower.close()
        self._pool.close()

    def after_fork(self) -> None:
        self._pool.after_fork()
        self._reset()

    def _ensure_follower(self) -> SnapshotSource:
        """Start the follower at first use, so that an idle forked child has no thread."""
        if self._follower is None:
            with self._lock:
                self._follower = self._follower or self._follow(self._on_read)
        return self._follower

    def _on_read(self, outcome: Snapshot | Error) -> None:
        if isinstance(outcome, Snapshot):
            self.adopt(outcome)
        elif self._first_read.done() or isinstance(outcome, Unavailable):
            self._context.recorder.log_once("directory", f"{outcome}; routing as before meanwhile")
        if not self._first_read.done():
            self._first_read.set_result(outcome)
        read, self._next_read = self._next_read, Future()
        read.set_result(outcome)

    def _on_fault(self, shard: ShardConnection, epoch: int, fault: Fault) -> None:
        shard.count(fault)
        if fault.cause is not Cause.STALE_EPOCH:
            return
        self._ensure_follower().read_soon()
        with self._lock, contextlib.suppress(Fault, Error, RuntimeError):
            if self._refresh is None and epoch == self.epoch:
                # The shard that refused has the newer snapshot, even while the directory is down.
                control = shard.session(None).control
                answer = control.ask(messages.ReadSnapshot(), messages.Published)
                work = functools.partial(self._take_snapshot, answer, str(control.address))
                self._context.scheduler.start(work, "gpucache-refresh")
                self._refresh = Future()

    def _take_snapshot(self, answer: Future[messages.Published], source: str) -> None:
        """Adopt a shard's snapshot, on a thread of its own since a large table is slow to make."""
        deadline = self._context.deadline().share(_REFRESH_SHARE)
        try:
            with contextlib.suppress(Fault, Error):
                self.adopt(from_text(deadline.wait(answer).snapshot, source))
        finally:
            with self._lock:
                refresh, self._refresh = self._refresh, None
            if refresh is not None:
                refresh.set_result(None)
