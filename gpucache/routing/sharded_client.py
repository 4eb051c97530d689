"""The entry to routing, which sends each request to the shards that it concerns. Any thread."""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucache.base.deadline import Deadline
from gpucache.base.threads import JobQueue
from gpucache.contract import KEY_BYTES, EngineBlockContract, encode, prefix_length
from gpucache.errors import Cause, Fault, InvalidArgument, Unavailable
from gpucache.routing.erasure import Erasure
from gpucache.routing.fleet import Fleet
from gpucache.routing.local import LocalServer
from gpucache.routing.locator import Locator
from gpucache.routing.lookup import MAX_LOOKUP_THREADS, MAX_QUEUED_LOOKUPS, Lookup, Sources
from gpucache.routing.mutation import Mutation
from gpucache.routing.owners import OneServer, Owners, PartGroups, ShardPart, batches, counted
from gpucache.routing.read_through import ReadThrough
from gpucache.routing.routes import NOBODY, split
from gpucache.routing.search import Query
from gpucache.routing.shard_connection import ClientContext
from gpucache.routing.transfers.executor import Executor
from gpucache.routing.transfers.plan import SHARD_TROUBLES, Branch, Call, Fallback
from gpucache.routing.watch import Watch
from gpucache.transport.stats import ClientIoStats
from gpucache.transport.wire import messages
from gpucache.transport.wire.messages import Purpose

T = TypeVar("T")
CALLS_AT_ONCE, MAX_QUEUED_CALLS = 16, 4096
_Tell = Callable[[ShardPart, EngineBlockContract, Deadline], int]  # It counts the confirmed keys.
# Of the local server and the fleet, the one that is asked first gets this share of the timeout.
_FIRST_SHARE = 0.6
# After these, a get reads from the holders what its local member could not fetch.
_FETCH_TROUBLES = SHARD_TROUBLES | {Cause.FULL, Cause.LEASE_LOST, Cause.CORRUPT}


class ShardedClient:
    """One client's access to a server or a fleet, with an optional local server in front.

    Any thread may call. The constructor waits up to the timeout for the first connections, and
    closes everything if it raises. In lookups, transfers and invalidations a Fault is counted, and
    the caller gets a shorter result. An operator's calls raise `Unavailable` instead. After a fork,
    the child's copy becomes a client of its own.
    """

    def __init__(
        self, owners: Fleet | OneServer, context: ClientContext, local: LocalServer | None = None
    ) -> None:
        self.recorder = context.recorder
        self.network = context.network
        self.pool = context.pool
        self.calls = JobQueue(self.pool, CALLS_AT_ONCE, MAX_QUEUED_CALLS)  # for `Client.aio`
        self._context = context
        self._owners = owners
        self._local = local
        self._sources: list[Owners] = [local, owners] if local else [owners]
        self._lookups = JobQueue(self.pool, MAX_LOOKUP_THREADS, MAX_QUEUED_LOOKUPS)
        self._far = Locator(owners, context) if isinstance(owners, Fleet) else owners
        self._askers: list[OneServer | Locator] = [local, self._far] if local else [self._far]
        self._is_one_server = local is None and isinstance(owners, OneServer)
        _open_clients.add(self)
        try:
            self._connect()
        except BaseException:
            self.close()
            raise

    def deadline(self) -> Deadline:
        return self._context.deadline()

    def locate(self, contracts: Sequence[EngineBlockContract], keys: bytes) -> Sources:
        """Return each key's `Source`, which is `ABSENT` unless all the contracts have its block."""
        return self._lookup(contracts, keys).run()

    def locate_async(
        self, contracts: Sequence[EngineBlockContract], keys: bytes, convert: Callable[[Sources], T]
    ) -> Future[T]:
        """Start `locate` without waiting, even for a connection, and convert its result."""
        return self._lookup(contracts, keys).start(self._lookups, convert)

    def transfer(self, call: Call, keys: bytes) -> Executor:
        """Prepare a put of the missing blocks, or a get of the stored prefix."""
        call.is_packed = call.is_fill and call.coding.packs
        branches: list[Branch] = [(self._far,)] if self._is_one_server else self._plan(call, keys)
        return Executor(branches, call, keys, self.pool)

    def register(self, contract: EngineBlockContract) -> None:
        """Let a local member fetch this contract's blocks as soon as a lookup has found them."""
        if self._local:
            self._local.register(contract)

    def credit_bytes(self) -> int:
        """How much this client's leases may surely hold at once on each connected server."""
        shards = (shard for source in self._sources for shard in source.open_shards())
        return min((shard.credit_bytes for shard in shards), default=sys.maxsize)

    def invalidate(self, contract: EngineBlockContract, keys: bytes) -> int:
        """Return how many keys their owners confirmed, and a local server that is no member."""
        outsider = None if self._has_local_member() else self._local
        deadlines = self._source_deadlines() if outsider else [self.deadline()]
        # The fleet comes first, or a get could copy a block to the local server again.
        if isinstance(self._owners, Fleet):
            confirmed = self._invalidate_in(self._owners, contract, keys, deadlines[0])
        else:
            parts = self._owners.parts(None, keys)
            confirmed = self._tell(_invalidate, parts, contract, keys, deadlines[0])
        if outsider:
            parts = outsider.parts(None, keys)
            confirmed &= self._tell(_invalidate, parts, contract, keys, deadlines[1])
        return int(confirmed.sum())

    def erase(self, label: str, tenant: str = "") -> Erasure:
        """It is confirmed if it has no `faults`. Only an operator may name another tenant."""
        erasure = Erasure(self._context, label, tenant)
        erasure.run(self._owners, self._local)
        return erasure

    def touch(self, contract: EngineBlockContract, keys: bytes) -> None:
        """Record a use of the chain with a local member, or else wherever its blocks are."""
        for source, deadline in zip(self._askers, self._source_deadlines(), strict=True):
            if isinstance(source, OneServer):
                self._tell(_touch, source.parts(None, keys), contract, keys, deadline)
            elif not self._has_local_member() and (
                search := source.search(Query([contract], keys, Purpose.PUT, 0), deadline)
            ):
                parts = source.fleet.part_groups(search.routes, keys, split(search.holders[0]))
                self._tell(_touch, parts, contract, keys, deadline)

    def watch(self, contracts: Sequence[EngineBlockContract]) -> Watch:
        if not isinstance(server := self._sources[0], OneServer):
            raise InvalidArgument("a watch is of one server; in a fleet, connect with local")
        return Watch(server.open_shards()[0], contracts)

    def operate(self, request: messages.Message, expects: type[T]) -> T:
        """Send an operator's request to the one server, or raise `Unavailable`."""
        if not isinstance(self._owners, OneServer):
            raise InvalidArgument("this is for one server; give its HOST:PORT, not a snapshot")
        return self.ask_each(request, expects)[0]

    def ask_each(self, request: messages.Message, expects: type[T]) -> list[T]:
        """Return the replies of the shards that answer, or raise `Unavailable` if none does."""
        deadline = self.deadline()

        def ask(part: ShardPart) -> T | Fault:
            try:
                return deadline.wait(part.shard.session(deadline).control.ask(request, expects))
            except Fault as fault:
                return fault

        with contextlib.closing(self._owners.all_shards()) as part_groups:
            each = (
                self.pool.run([functools.partial(ask, part) for part in parts])
                for parts in part_groups
            )
            outcomes = list(itertools.chain.from_iterable(each))
        if replies := [outcome for outcome in outcomes if not isinstance(outcome, Fault)]:
            return replies
        if not outcomes:
            raise Unavailable("the fleet's snapshot cannot be read; is its directory up?")
        raise Unavailable(f"{outcomes[0]}; is gpucache-server running there?")

    def stats(self) -> ClientIoStats:
        shards = [shard for source in self._sources for shard in source.open_shards()]
        refusals, ledger = [shard.refusal for shard in shards], self._context.ledger
        return dataclasses.replace(
            self.recorder.snapshot(),
            epoch=self._owners.epoch,
            shards=sum(source.size for source in self._sources),
            shards_connected=sum(shard.connected for shard in shards),
            shards_down=sum(shard.is_down for shard in shards),
            shards_fenced=sum(each in (Cause.STALE_EPOCH, Cause.SHARD_BEHIND) for each in refusals),
            shards_draining=refusals.count(Cause.DRAINING),
            quarantined_leases=sum(shard.unreleased for shard in shards),
            ledger_entries=ledger.size(self._context.scheduler.now()) if ledger else 0,
        )

    def close(self) -> None:
        _open_clients.discard(self)
        for source in self._sources:
            source.close()
        self.pool.close()

    def _connect(self) -> None:
        deadlines, owners = self._source_deadlines(), self._owners
        if self._local:
            self._local.connect(deadlines[0])
            self._local.check_kind(in_front_of_fleet=isinstance(owners, Fleet))
        if isinstance(owners, Fleet) and self._local and self._local.member_name:
            owners.has_members = True
            owners.connect(deadlines[-1], dials=False)
        else:
            owners.connect(deadlines[-1])

    def _has_local_member(self) -> bool:
        name = self._local.member_name if self._local else None
        return name is not None and isinstance(self._owners, Fleet) and self._owners.lists(name)

    def _plan(self, call: Call, keys: bytes) -> list[Branch]:
        """Return the branches of a call. They run at once, and the longest prefix counts."""
        far, local = self._far, self._local
        stores: Branch = (far,)
        if call.is_fill and isinstance(far, Locator) and far.fleet.has_members:
            stores = (far, Fallback(far))  # Another member can take what one did not.
        if local is None or (local.member_name and not self._has_local_member()):
            return [stores]
        # The keys after a miss in a provisional get may be another chain's, and stored locally.
        if call.is_provisional and not call.is_fill:
            return [(local,)]
        if local.member_name:
            causes = SHARD_TROUBLES if call.is_fill else _FETCH_TROUBLES
            return [(local, Fallback(far, causes), *stores[1:])]
        if call.is_fill:
            return [(local,), stores]
        through = ReadThrough(local, far, self._owners, self._count_far, call, keys, self._context)
        return [(local, through, through.rest)]

    def _count_far(self, contract: EngineBlockContract, keys: bytes, deadline: Deadline) -> int:
        lookup = Lookup([(self._far, deadline)], self._context, [contract], keys)
        return prefix_length(lookup.run() != 0)

    def _invalidate_in(
        self, fleet: Fleet, contract: EngineBlockContract, keys: bytes, deadline: Deadline
    ) -> NDArray[np.bool_]:
        """An owner that is a member passes the invalidation on to all the others."""
        fleet.await_refresh(deadline)
        if (routes := fleet.routes()) is None:
            return np.zeros(len(keys) // KEY_BYTES, np.bool_)
        owners, standbys = routes.keepers(keys)
        parts = fleet.part_groups(routes, keys, split(owners))
        confirmed = self._tell(_invalidate, parts, contract, keys, deadline)
        if fleet.has_members and not confirmed.all():
            # The blocks of an owner that is down are still served. A standby can remove them, but
            # cannot confirm it.
            is_down = ~fleet.may_hold(routes)[owners] & ~confirmed & (standbys != owners)
            parts = fleet.part_groups(routes, keys, split(np.where(is_down, standbys, NOBODY)))
            self._tell(_invalidate, parts, contract, keys, deadline)
        return confirmed

    def _tell(
        self,
        tell: _Tell,
        part_groups: PartGroups,
        contract: EngineBlockContract,
        keys: bytes,
        deadline: Deadline,
    ) -> NDArray[np.bool_]:
        """Return which of the keys their parts' shards confirmed."""
        confirmed = np.zeros(len(keys) // KEY_BYTES, np.bool_)
        with contextlib.closing(part_groups):
            for parts in part_groups:
                jobs = [functools.partial(tell, part, contract, deadline) for part in parts]
                for part, count in zip(parts, self.pool.run(jobs), strict=True):
                    confirmed[part.first(count)] = True
        return confirmed

    def _source_deadlines(self) -> list[Deadline]:
        """Give the first of two sources an earlier deadline, so that its hang leaves some time."""
        deadline = self.deadline()
        return [deadline.share(_FIRST_SHARE), deadline] if self._local else [deadline]

    def _lookup(self, contracts: Sequence[EngineBlockContract], keys: bytes) -> Lookup:
        sources = list(zip(self._askers, self._source_deadlines(), strict=True))
        has_member = self._local is not None and self._has_local_member()
        return Lookup(sources, self._context, contracts, keys, has_member)

    def _after_fork(self) -> None:
        context = self._context
        parts = (self.recorder, *self._sources, context.network, context.ledger)
        locator = self._far if isinstance(self._far, Locator) else None
        for part in (*parts, locator, self._lookups, self.calls, self.pool):
            if part is not None:
                part.after_fork()


def _invalidate(part: ShardPart, contract: EngineBlockContract, deadline: Deadline) -> int:
    confirmed = 0
    with counted(part.on_fault):
        for batch in batches(part.keys, messages.MAX_KEYS):
            session = part.shard.session(deadline)
            request = functools.partial(
                messages.Invalidate,
                encode(contract),
                batch,
                part.epoch,
                wait_ms=messages.wait_within(deadline.left_s()),
            )
            reply = Mutation(part.shard, session, request).result(deadline)
            confirmed += reply.count
            if reply.cause is not None:
                raise Fault(reply.cause, "the server invalidated fewer keys than asked")
    return confirmed


def _touch(part: ShardPart, contract: EngineBlockContract, deadline: Deadline) -> int:
    with counted(part.on_fault):
        # A later request is a later use, so the chain's head goes last.
        for batch in reversed(list(batches(part.keys, messages.MAX_KEYS))):
            request = messages.Lookup([encode(contract)], batch, part.epoch, touch=True)
            reply = deadline.wait(part.shard.session(deadline).control.ask(request, messages.Found))
            if reply.cause is not None:
                raise Fault(reply.cause, "the server took fewer keys than were touched")
        return part.size
    return 0


def _after_fork() -> None:
    for client in _open_clients:
        client._after_fork()


_open_clients: "weakref.WeakSet[ShardedClient]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
