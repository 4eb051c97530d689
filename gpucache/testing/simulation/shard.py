"""One start of a simulated shard: the real store, security, ownership, peers and dispatch."""

import functools
import math
from collections.abc import Callable, Set
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpucache.base.attributes import Attributes
from gpucache.base.index import Rows
from gpucache.base.threads import ThreadPool
from gpucache.contract import EngineBlockContract
from gpucache.membership.snapshot import Snapshot
from gpucache.memory.checksums import read_crcs
from gpucache.memory.spans import Addresses, Spans
from gpucache.routing.shard_connection import ClientContext
from gpucache.security.acl import AclEntry, Permission, TenantLimits
from gpucache.security.hot_security import HotSecurity
from gpucache.server.access.sessions import Sessions
from gpucache.server.peers.links import Links, Loop
from gpucache.server.peers.member import Member
from gpucache.server.requests.dispatch import Dispatcher, Peer
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.pending import PendingReply
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import (
    HOST,
    Credit,
    Holder,
    Lease,
    LeaseLimits,
    Move,
    OnVerdicts,
    Placement,
    SegmentId,
    Suspects,
    TierSize,
)
from gpucache.testing.simulation.controls import NoControls
from gpucache.testing.simulation.world import BLOCK_BYTES, LEASE_TTL_S, TIMEOUT_S, World
from gpucache.transport.network import Network
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.wire import messages

TENANTS = ("red", "blue")  # Each tenant has one identity, of the same name.
ACL = [AclEntry(name, name, frozenset(Permission)) for name in TENANTS]
_RESUME_S = 0.05
FETCHES = "fetches/"  # begins the name of the holder of a fetch's fills


class Checker(Protocol):
    """Watches one start of one shard, which calls it before and after each request.

    A checker reports to `World.require`, and changes nothing in the shard.
    """

    def asked(self, holder: Holder, request: messages.Request) -> None: ...

    def begun(self, holder: Holder, request: messages.Request) -> None:
        """The request has had its first effects, though its reply may still be pending."""

    def answered(
        self, holder: Holder, request: messages.Request, reply: messages.Reply
    ) -> None: ...

    def settled(self) -> None:
        """The shard has done something, and is at rest again."""


class _WatchedStore(MemoryStore):
    """Counts clients' commits and invalidations, and tells checkers of each one that is applied."""

    def __init__(
        self,
        size: TierSize,
        limits: LeaseLimits,
        on_work: Callable[[], None],
        on_progress: Callable[[], None],
        now: Callable[[], float],
    ) -> None:
        super().__init__({HOST: size}, limits, lambda _: on_work(), on_work, on_progress, now)
        self.blocks = self._blocks  # The checkers look inside.
        self.mutations = 0
        self.on_commit: Callable[[Lease, int], None] = lambda lease, count: None
        self.on_invalidate: list[Callable[[str, EngineBlockContract, bytes], None]] = []

    def commit(
        self,
        holder: Holder,
        number: int,
        count: int,
        attributes: Attributes | None = None,
        voided: Set[bytes] = frozenset(),
    ) -> int:
        lease = holder.leases.get(number)
        stored = super().commit(holder, number, count, attributes, voided)
        assert lease is not None
        self.mutations += not holder.name.startswith(FETCHES)
        self.on_commit(lease, count)
        return stored

    def invalidate(self, tenant: str, contract: EngineBlockContract, keys: bytes) -> None:
        super().invalidate(tenant, contract, keys)
        self.mutations += 1
        for listener in self.on_invalidate:
            listener(tenant, contract, keys)


class _Controls(NoControls):
    """Lets a shard's dispatcher have that shard's blocks read. It keeps nothing of its own."""

    def __init__(self, shard: "SimulatedShard") -> None:
        self._shard = shard

    def find_damage(self, suspects: Suspects, then: OnVerdicts) -> None:
        self._shard.find_damage(suspects, then)


class SimulatedShard:
    """A shard from its start until its crash, with NumPy arrays for its segments.

    The clock's events call it, in place of a server's connections and background tasks. After
    `crash` it serves nothing, and a restart makes a new SimulatedShard with a new generation.
    """

    def __init__(
        self,
        world: World,
        name: str,
        *,
        in_fleet: bool,
        network: tuple[Network, StatsRecorder] | None = None,
    ) -> None:
        """With a `network` by which to reach the others, the shard is a member."""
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
        self._waiting: list[Callable[[], None]] = []
        self._step_at = math.inf
        # The room and the limits are small, so that a short run reaches them all.
        blocks, lease_blocks = rng.choice((16, 16, 32)), rng.choice((3, 6, 20))
        holder_blocks = lease_blocks + rng.choice((0, 4))
        holder, tenant = (Credit(8, n, n * BLOCK_BYTES) for n in (holder_blocks, holder_blocks + 4))
        self.limits = LeaseLimits(LEASE_TTL_S, lease_blocks * BLOCK_BYTES, holder, tenant)
        size = TierSize(blocks * BLOCK_BYTES, blocks)
        self.store = _WatchedStore(
            size, self.limits, self._segments_changed, self._progressed, world.clock.now
        )
        self.tier = self.store.blocks.tiers[HOST]
        self.ownership = Ownership(
            name if in_fleet else "",
            self.store,
            lambda: world.read_directory(self.adopt),
            is_member=network is not None,
        )
        generation, self.has_small_table = world.clock.token(), rng.random() < 0.1
        rates = {TENANTS[0]: TenantLimits(items_per_second=rng.choice((60, None, None)))}
        self.security = security = HotSecurity(ACL, rates)
        self.member = self._join(generation, *network) if network else None
        self.dispatcher = Dispatcher(
            self.store,
            security,
            Sessions(self.store, security),
            _Controls(self),
            b"",
            seal_lanes=True,
            ownership=self.ownership,
            peers=self.member,
            generation=generation,
        )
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
                once = functools.cache(lambda: resume(reply))
                self._waiting.append(once)
                clock.at(min(clock.time_s + _RESUME_S, reply.until), once)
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
        reply = self.dispatcher.handle(peer, request, clock.time_s)
        if holder is not None:
            for checker in self.checkers:
                checker.begun(holder, request)
        conclude(reply)

    def adopt(self, snapshot: Snapshot) -> None:
        if self.up:
            self.ownership.adopt(snapshot)
            self.settle()

    def _join(self, generation: bytes, network: Network, recorder: StatsRecorder) -> Member:
        clock = self.world.clock
        context = ClientContext(network, TIMEOUT_S, "tcp", recorder, ThreadPool(clock), None, clock)
        loop = Loop(lambda work: clock.after(0, work), clock.now)
        links = Links(context, loop, self.ownership.on_behind)
        self.on_crash.append(links.close)
        return Member(
            generation,
            self.store,
            self.ownership,
            None,
            links,
            self.security,
            capacity=8 if self.has_small_table else 256,
            spans=self.spans,
            wake=lambda: self._step_by(clock.time_s),
            on_progress=self._progressed,
        )

    def _step_by(self, time_s: float) -> None:
        if time_s < self._step_at:
            self._step_at = time_s
            self.world.clock.at(time_s, functools.partial(self._step, time_s))

    def _step(self, time_s: float) -> None:
        if self.up and self.member and time_s == self._step_at:
            self._step_at = math.inf
            self._step_by(self.member.step(self.world.clock.time_s))

    def _progressed(self) -> None:
        waiting, self._waiting = self._waiting, []
        for resume in waiting:
            self.world.clock.after(0, resume)

    def addresses(self, rows: Rows) -> Addresses:
        slots = self.store.blocks.slots
        return self.locate(slots.segment[rows], slots.offset[rows])

    def spans(self, placement: Placement) -> Spans:
        return Spans.of(self.locate(placement.segments, placement.offsets), placement.block_bytes)

    def locate(self, segments: Addresses, offsets: Addresses) -> Addresses:
        bases = [self.memory[each].ctypes.data for each in segments.tolist()]
        return np.array(bases, np.int64) + offsets

    def flip_a_bit(self) -> None:
        """Damage a stored block. A released client would not notice that in a packed one."""
        slots, rng = self.store.blocks.slots, self.world.rng
        is_noticed = ~slots.is_packed | (not self.world.has_released_client)
        if len(rows := np.flatnonzero((slots.keyspace != 0) & is_noticed)):
            row, self.world.has_damage = rng.choice(rows.tolist()), True
            at = slots.offset[row] + rng.randrange(
                self.store.blocks.stored_bytes(rows[rows == row])[0]
            )
            self.memory[slots.segment[row]][at] ^= 1 << rng.randrange(8)

    def find_damage(self, suspects: Suspects, then: OnVerdicts) -> None:
        clock, placement = self.world.clock, suspects.placement

        def read() -> None:
            del self.touched[then]
            if self.up:
                crcs = read_crcs(self.spans(placement), placement.sizes, Spans.copy_to)
                then(crcs != suspects.crcs, clock.time_s)
                self._progressed()

        self.touched[then] = self.locate(placement.segments, placement.offsets).tolist()
        clock.after(self.world.rng.uniform(0, 0.03), read)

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
        clock = self.world.clock
        for listener in self.on_segments:
            listener()
        for segment in self.tier.disposable():
            self._destroy(segment.id)
            self.tier.destroyed(segment)
        while order := self.tier.next_order():
            self.memory[order.id] = np.zeros(order.size_bytes, np.uint8)
            self.tier.made(order)
        self._segment_work_due = False
        if self.store.moves.under_way is None and (move := self.store.moves.plan(clock.time_s)):
            self.touched[move] = self.locate(move.source.segments, move.source.offsets).tolist()
            clock.after(self.world.rng.uniform(0, 0.03), functools.partial(self._move, move))
        self.settle()

    def _move(self, move: Move) -> None:
        if self.up:
            self.spans(move.source).copy_to(self.spans(move.target))
            del self.touched[move]
            self.store.moves.finish(move, self.world.clock.time_s, copied=True)
            self.world.note("compaction")
            self._segments_changed()

    def _destroy(self, segment: SegmentId) -> None:
        memory = self.memory.pop(segment)
        # The array is kept, so that a copy which a faulty store allows cannot touch freed memory.
        self._destroyed.append(memory)
        span = range(memory.ctypes.data, memory.ctypes.data + memory.size)
        is_touched = any(address in span for each in self.touched.values() for address in each)
        self.world.require(not is_touched, "a segment was destroyed under a copy")
        self.world.note("segment_destroyed")
