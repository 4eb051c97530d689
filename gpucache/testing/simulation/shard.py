"""One start of a simulated shard: the real store, security, ownership and dispatch."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import EngineBlockContract
from gpucache.membership.snapshot import Snapshot
from gpucache.memory.spans import Addresses
from gpucache.security.acl import AclEntry, Permission, TenantLimits
from gpucache.security.hot_security import HotSecurity
from gpucache.server.access.sessions import Sessions
from gpucache.server.requests.dispatch import Dispatcher, Peer
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.pending import PendingReply
from gpucache.store.leases import Credit, Holder, LeaseLimits
from gpucache.store.memory_store import MemoryStore
from gpucache.store.segments import HOST, TierSize
from gpucache.store.slots import Rows, SegmentId
from gpucache.testing.simulation.controls import NoControls
from gpucache.testing.simulation.world import BLOCK_BYTES, LEASE_TTL_S, World
from gpucache.transport.wire import messages

TENANTS = ("red", "blue")  # Each tenant has one identity, of the same name.
_ACL = [AclEntry(name, name, frozenset(Permission)) for name in TENANTS]
_RESUME_S = 0.05


class Checker(Protocol):
    """Watches one start of one shard, which calls it before and after each request.

    A checker reports to `World.require`, and changes nothing in the shard.
    """

    def asked(self, holder: Holder, request: messages.Request) -> None: ...

    def answered(
        self, holder: Holder, request: messages.Request, reply: messages.Reply
    ) -> None: ...

    def settled(self) -> None:
        """The shard has done something, and is at rest again."""


class _CountingStore(MemoryStore):
    """Counts commits and invalidations, so that a checker can tell when one was applied."""

    mutations = 0

    def commit(self, holder: Holder, number: int, count: int) -> int:
        stored = super().commit(holder, number, count)
        self.mutations += 1
        return stored

    def invalidate(self, tenant: str, contract: EngineBlockContract, keys: bytes) -> None:
        super().invalidate(tenant, contract, keys)
        self.mutations += 1


class SimulatedShard:
    """A shard from its start until its crash, with NumPy arrays for its segments.

    The clock's events call it, in place of a server's connections and background tasks. After
    `crash` it serves nothing, and a restart makes a new SimulatedShard with a new generation.
    """

    def __init__(self, world: World, name: str, *, in_fleet: bool) -> None:
        rng = world.rng
        self.world, self.name = world, name
        self.up = True
        self.checkers: list[Checker] = []
        self.on_crash: list[Callable[[], None]] = []
        self.on_segments: list[Callable[[], None]] = []
        self.memory: dict[int, NDArray[np.uint8]] = {}
        self.touched: dict[object, list[int]] = {}  # the blocks' addresses, for each copy under way
        self._destroyed: list[NDArray[np.uint8]] = []
        self._segment_work_due = False
        # The room and the limits are small, so that a short run reaches them all.
        blocks, lease_blocks = rng.choice((16, 16, 32)), rng.choice((3, 6, 20))
        holder_blocks = lease_blocks + rng.choice((2, 12))
        holder, tenant = (Credit(8, n, n * BLOCK_BYTES) for n in (holder_blocks, holder_blocks + 4))
        self.limits = LeaseLimits(LEASE_TTL_S, lease_blocks * BLOCK_BYTES, holder, tenant)
        size = TierSize(blocks * BLOCK_BYTES, blocks)
        self.store = _CountingStore({HOST: size}, self.limits, self._segments_changed)
        self.tier = self.store.blocks.tiers[HOST]
        self.ownership = Ownership(
            name if in_fleet else "", self.store, on_behind=lambda: world.read_directory(self.adopt)
        )
        rates = {TENANTS[0]: TenantLimits(items_per_second=rng.choice((60, None, None)))}
        security = HotSecurity(_ACL, rates)
        self.dispatcher = Dispatcher(
            self.store,
            security,
            Sessions(self.store, security),
            NoControls(),
            b"",
            seal_lanes=True,
            ownership=self.ownership,
        )
        self.dispatcher.generation = world.clock.token()
        if in_fleet:
            world.followers.append(self.adopt)
            world.read_directory(self.adopt)
        self._segments_changed()

    def handle(
        self, peer: Peer, request: messages.Request, answer: Callable[[messages.Reply], None]
    ) -> None:
        clock, holder = self.world.clock, peer.holder

        def conclude(reply: messages.Reply | PendingReply) -> None:
            if isinstance(reply, PendingReply):
                clock.after(_RESUME_S, lambda: resume(reply))
            else:
                self.world.note(type(request).__name__, self.name, getattr(reply, "count", None))
                if cause := getattr(reply, "cause", None):
                    self.world.note(cause.value)
                if holder is not None:
                    for checker in self.checkers:
                        checker.answered(holder, request, reply)
                answer(reply)
            self.settle()

        def resume(waiting: PendingReply) -> None:
            if self.up and peer.holder is None:
                self.dispatcher.give_up(waiting)
            elif self.up:
                conclude(self.dispatcher.resume(waiting, clock.time_s))

        if holder is not None:
            for checker in self.checkers:
                checker.asked(holder, request)
        if isinstance(request, messages.Get | messages.ReservePut):
            clock.after(LEASE_TTL_S + 0.01, self._expire)
        conclude(self.dispatcher.handle(peer, request, clock.time_s))

    def adopt(self, snapshot: Snapshot) -> None:
        if self.up:
            self.ownership.adopt(snapshot)
            self.settle()

    def addresses(self, rows: Rows) -> Addresses:
        slots = self.store.blocks.slots
        return self.locate(slots.segment[rows], slots.offset[rows])

    def locate(self, segments: Addresses, offsets: Addresses) -> Addresses:
        bases = [self.memory[each].ctypes.data for each in segments.tolist()]
        return np.array(bases, np.int64) + offsets

    def crash(self) -> None:
        self.up = False
        for listener in self.on_crash:
            listener()

    def settle(self) -> None:
        for checker in self.checkers:
            checker.settled()

    def _expire(self) -> None:
        if self.up and any(lease.active for lease in self.store.leases()):
            self.store.expire(self.world.clock.time_s)
            self.settle()

    def _segments_changed(self) -> None:
        if not self._segment_work_due:
            self._segment_work_due = True
            self.world.clock.after(self.world.rng.uniform(0, 0.02), self._keep_segments)

    def _keep_segments(self) -> None:
        if not self.up:
            return
        for listener in self.on_segments:
            listener()
        for segment in self.tier.disposable():
            self._destroy(segment.id)
            self.tier.destroyed(segment)
        while order := self.tier.next_order():
            self.memory[order.id] = np.zeros(order.size_bytes, np.uint8)
            self.tier.made(order)
        self._segment_work_due = False
        self.settle()

    def _destroy(self, segment: SegmentId) -> None:
        memory = self.memory.pop(segment)
        # The array is kept, so that a copy which a faulty store allows cannot touch freed memory.
        self._destroyed.append(memory)
        span = range(memory.ctypes.data, memory.ctypes.data + memory.size)
        is_touched = any(address in span for each in self.touched.values() for address in each)
        self.world.require(not is_touched, "a segment was destroyed under a copy")
        self.world.note("segment_destroyed")
