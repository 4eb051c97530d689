"""The entry to routing, which sends each request to the shards that own its keys. Any thread."""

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

from gpucache.base.deadline import Deadline
from gpucache.base.threads import JobQueue
from gpucache.contract import KEY_BYTES, EngineBlockContract, encode
from gpucache.errors import Cause, Fault, InvalidArgument, Unavailable
from gpucache.routing.backfill import Backfills
from gpucache.routing.executor import Executor
from gpucache.routing.lookup import MAX_LOOKUP_THREADS, MAX_QUEUED_LOOKUPS, Lookup, Sources, batches
from gpucache.routing.mutation import Mutation
from gpucache.routing.owners import OneServer, Owners, ShardPart, counted
from gpucache.routing.plan import Call, plan
from gpucache.routing.shard_connection import ClientContext
from gpucache.transport.stats import ClientIoStats
from gpucache.transport.wire import messages

T = TypeVar("T")
_Tell = Callable[[ShardPart, EngineBlockContract, Deadline], int]  # It counts the confirmed keys.
# Of the local server and the fleet, the one that is asked first gets this share of the timeout.
_FIRST_SHARE = 0.6


class ShardedClient:
    """One client's access to a server or a fleet, with an optional local server in front.

    Any thread may call. The constructor waits up to the timeout for the first connections, and
    closes everything if it raises. In lookups, transfers and invalidations a Fault is counted, and
    the caller gets a shorter result. An operator's calls raise `Unavailable` instead. After a fork,
    the child's copy becomes a client of its own.
    """

    def __init__(
        self, owners: Owners, context: ClientContext, local: OneServer | None = None
    ) -> None:
        self.recorder = context.recorder
        self.network = context.network
        self.pool = context.pool
        self._context = context
        self._owners = owners
        self._local = local
        self._sources: list[Owners] = [local, owners] if local else [owners]
        self._lookups = JobQueue(self.pool, MAX_LOOKUP_THREADS, MAX_QUEUED_LOOKUPS)
        self._backfills = Backfills(local, owners, context) if local else None
        _open_clients.add(self)
        try:
            for source, deadline in zip(self._sources, self._source_deadlines(), strict=True):
                source.connect(deadline)
            if local:
                local.check_in_no_fleet()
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
        backfills = self._backfills
        backfill = functools.partial(backfills.request, call.contract) if backfills else None
        return Executor(plan(call, self._owners, self._local), call, keys, self.pool, backfill)

    def credit_bytes(self) -> int:
        """How much this client's leases may surely hold at once on each connected server."""
        shards = (shard for source in self._sources for shard in source.open_shards())
        return min((shard.credit_bytes for shard in shards), default=sys.maxsize)

    def invalidate(self, contract: EngineBlockContract, keys: bytes) -> int:
        """Return how many keys were confirmed by their owner, and by the local server if any."""
        return self._tell_everywhere(_invalidate, contract, keys)

    def touch(self, contract: EngineBlockContract, keys: bytes) -> None:
        """Record a use of the chain with its keys' owners, and with the local server if any."""
        self._tell_everywhere(_touch, contract, keys)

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
        if self._backfills:
            self._backfills.close()
        for source in self._sources:
            source.close()
        self.pool.close()

    def _tell_everywhere(self, tell: _Tell, contract: EngineBlockContract, keys: bytes) -> int:
        """Return how many keys every source confirmed."""
        everywhere = np.ones(len(keys) // KEY_BYTES, np.bool_)
        # The fleet comes first, or a backfill could copy a block to the local server again.
        for source, deadline in zip(reversed(self._sources), self._source_deadlines(), strict=True):
            confirmed = np.zeros_like(everywhere)
            source.await_refresh(deadline)
            with contextlib.closing(source.part_groups(keys)) as part_groups:
                for parts in part_groups:
                    jobs = [functools.partial(tell, part, contract, deadline) for part in parts]
                    for part, count in zip(parts, self.pool.run(jobs), strict=True):
                        confirmed[part.first(count)] = True
            everywhere &= confirmed
        return int(everywhere.sum())

    def _source_deadlines(self) -> list[Deadline]:
        """Give the first of two sources an earlier deadline, so that its hang leaves some time."""
        deadline = self.deadline()
        return [deadline.share(_FIRST_SHARE), deadline] if self._local else [deadline]

    def _lookup(self, contracts: Sequence[EngineBlockContract], keys: bytes) -> Lookup:
        sources = list(zip(self._sources, self._source_deadlines(), strict=True))
        return Lookup(sources, self._context, contracts, keys)

    def _after_fork(self) -> None:
        context = self._context
        parts = (self.recorder, *self._sources, context.network, context.ledger, self._backfills)
        for part in (*parts, self._lookups, self.pool):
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
