"""One get or put on one shard, as a pipeline of leases. One thread at a time runs it.

A long transfer is split into several leases, which overlap in three ways. The next lease is
requested while the present one's bytes move. Its copy is queued before the present one's copy is
awaited. Commits are sent as copies end, and their replies are awaited only at the end.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES, EngineBlockContract, encode
from gpucache.errors import Cause, Error, Fault
from gpucache.routing.mutation import Mutation
from gpucache.routing.owners import ShardPart
from gpucache.transport.data_path import Grant
from gpucache.transport.session import HeldLease, Session
from gpucache.transport.wire import messages

Mover = Callable[[HeldLease], AbstractContextManager[int]]
"""The caller's way to move one lease's blocks, as a context manager.

Entering it starts the copy, and yields how many blocks from the first will be good. If that is not
all of them, the mover has counted the fault. Leaving it waits until the copy is over. A call's
leases come in any order and on several threads, but each is entered and left on the same one.
"""

# These size the fills on the shared path. No copy overlaps the first fill's reservation or the last
# fill's commit, so both fills are short. The first lasts just long enough to overlap the second's
# request. The last is committed soon after the one before it, while the server is still awake.
_FIRST_FILL_BYTES = 128 << 20
_FILL_BYTES = 256 << 20
_LAST_FILL_BYTES = 48 << 20
_LANE_LEASE_BYTES = 1 << 30  # This much can cross a slow network before the lease expires.
_LEASES_AT_ONCE = 3


class LeasePipeline(Protocol):
    """A get or a put whose leases are yet to be taken. Whoever makes one must close it."""

    def ask_early(self) -> None:
        """Send the first requests now, if that needs no waiting. Any failure is left for `run`."""

    def run(self, mover: Mover) -> int:
        """Move the blocks, and return the length of the prefix that was read or is stored.

        Nothing is still moving when this returns or raises.
        """

    def close(self) -> None:
        """Release the remaining leases. `run` leaves that out, so that its result comes sooner."""


@dataclass(slots=True)
class Call:
    """What all the parts of one get or put have in common."""

    contract: EngineBlockContract
    is_fill: bool
    deadline: Deadline
    start: int = 0  # the number of the caller's keys before these, which are done already
    is_final: bool = True  # whether a miss ends the call
    spin: bool = False  # whether the caller polls briefly for a reply before it sleeps


@dataclass(slots=True)
class _Batch:
    """One lease of a transfer, for `count` of the part's keys from `start` on, and its progress."""

    session: Session
    start: int
    count: int
    number: int
    granted: Future[messages.Granted]
    moving: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    good: int = 0  # the prefix that was read, or that was stored already and needs no commit
    committed: Mutation | None = None
    ended: bool = False  # whether the lease was released, or needs no release


class ShardTransfer:
    """The `LeasePipeline` of one shard's part of a call. One thread at a time may call it.

    A Fault stops the pipeline. Only the first is counted, and `run` returns the prefix that was
    complete before it. No lease request is sent again. `close` releases every lease whose end the
    server has not confirmed, including one whose grant never arrived.
    """

    def __init__(self, part: ShardPart, call: Call) -> None:
        self.part = part
        self._call = call
        self._shard = part.shard
        self._contract = call.contract
        self._keys = part.keys
        self._deadline = call.deadline
        self._is_fill = call.is_fill
        self._batches: list[_Batch] = []
        self._faulted = False

    @property
    def has_asked(self) -> bool:
        return bool(self._batches)

    def ask_early(self) -> None:
        if self._keys:
            with contextlib.suppress(Fault, Error):
                self._ask(self._shard.session(None))

    def ask(self, deadline: Deadline) -> None:
        """Request the first lease, waiting until `deadline` for a connection."""
        with self._first_fault_counted():
            self._ask(self._shard.session(deadline))

    def first_miss(self, deadline: Deadline) -> int | None:
        """Wait for the first pin, and return the call's position of the first key that it lacks.

        None means that it has all the keys that it asked for. A failure is a miss at the first key.
        """
        with self._first_fault_counted():
            for batch in self._batches[:1]:
                count = self._reply(batch, deadline).count
                batch.ended = not count
                return self.part.position(count) if count < batch.count else None
        return self.part.position(0)

    def stop_at(self, position: int) -> bool:
        """Drop the keys from this position of the call on, and return whether any are left."""
        self._keys = self._keys[: self.part.count_before(position) * KEY_BYTES]
        return bool(self._keys)

    def run(self, mover: Mover) -> int:
        with self._first_fault_counted(), contextlib.ExitStack() as moving:
            if self._keys and not self._batches:
                self._ask(self._shard.session(self._deadline))
            for index, batch in enumerate(self._batches):  # `_start` appends to this list.
                moving.callback(batch.moving.close)
                whole = self._start(batch, mover)
                if index:
                    self._batches[index - 1].moving.close()
                    if not self._batches[index - 1].committed:
                        self._release(self._batches[index - 1])
                if not whole:
                    break
        done = 0
        with self._first_fault_counted():
            for batch in self._batches:
                good = batch.good
                if batch.committed:
                    good = batch.committed.result(self._deadline, spin=self._call.spin).count
                done += min(good, batch.count)
                if good < batch.count:
                    break
        return done

    def close(self) -> None:
        for batch in self._batches:
            if not (batch.committed and batch.committed.confirmed):
                self._release(batch)

    def _reply(self, batch: _Batch, deadline: Deadline) -> messages.Granted:
        batch.session.control.read_inline(batch.granted, spin=self._call.spin)
        reply = deadline.wait(batch.granted)
        self._shard.refusal = None
        if reply.cause is not None:
            address = batch.session.control.address
            self._count(Fault(reply.cause, f"{address} granted less than asked"))
        return reply

    def _start(self, batch: _Batch, mover: Mover) -> bool:
        """Start to move a batch's blocks, and return whether all of its grant is on the way."""
        session, reply = batch.session, self._reply(batch, self._deadline)
        grant = self._grant(batch, reply)
        if not len(grant.positions):
            batch.good, batch.ended = reply.count, True
        end = batch.start + batch.count
        more = reply.count == batch.count and end * KEY_BYTES < len(self._keys)
        moved = 0
        # A mover blocks while bytes cross lanes, so the next lease must be requested before it.
        if more and session.attachment is None:
            self._ask(session)
        if not batch.ended:
            ends_call = not more and (self._call.is_final or reply.count == batch.count)
            is_last = ends_call and self.part.positions is None
            lease = HeldLease(session, grant, self._deadline, is_last)
            moved = batch.moving.enter_context(self._moving(batch, mover(lease)))
        whole = moved == len(grant.positions)
        self._faulted |= not whole
        if more and whole and batch is self._batches[-1]:
            self._ask(session)
        return whole

    @contextlib.contextmanager
    def _moving(self, batch: _Batch, move: AbstractContextManager[int]) -> Iterator[int]:
        with move as moved:
            yield moved
        if not self._is_fill:
            batch.good = moved
        elif not self._deadline.cancelled:  # After a cancel, the engine may have reused the pages.
            self._commit(batch, moved)

    def _ask(self, session: Session) -> None:
        """Request a lease for the keys that follow the last batch."""
        left_s, last = self._deadline.left_s(), self._batches[-1] if self._batches else None
        start, follows = (last.start + last.count, last.number) if last else (0, 0)
        shared, size = session.attachment is not None, self._contract.block_bytes
        most_bytes = session.welcome.max_lease_bytes
        # One lease of the largest size may take all the client's credit, and then none overlap.
        if len(self._keys) // KEY_BYTES * size > most_bytes:
            most_bytes //= _LEASES_AT_ONCE
        if self._is_fill and (ledger := self._shard.context.ledger):
            # A full ledger would refuse the commit, after the bytes had moved.
            ledger.check_room(self._deadline.scheduler.now())
        if not shared:
            most_bytes = min(most_bytes, _LANE_LEASE_BYTES)
        elif self._is_fill:
            before_last = (len(self._keys) // KEY_BYTES - start) * size - _LAST_FILL_BYTES
            wanted = min(max(before_last, _LAST_FILL_BYTES), _FILL_BYTES)
            most_bytes = min(most_bytes, wanted if start else _FIRST_FILL_BYTES)
        count = max(1, min(most_bytes // size, messages.MAX_KEYS))
        keys = self._keys[start * KEY_BYTES : (start + count) * KEY_BYTES]

        def request(number: int) -> messages.Message:
            common = (number, encode(self._contract), keys, shared, follows)
            wait_ms = messages.wait_within(left_s)
            if self._is_fill:
                return messages.ReservePut(*common, wait_ms=wait_ms, epoch=self.part.epoch)
            return messages.Get(*common, epoch=self.part.epoch, wait_ms=wait_ms)

        lease = self._shard.take_lease(session, request)
        self._batches.append(_Batch(session, start, len(keys) // KEY_BYTES, *lease))

    def _grant(self, batch: _Batch, reply: messages.Granted) -> Grant:
        """Check a reply against its request, and give its blocks their positions in the call."""
        segments, offsets = map(messages.unpack_numbers, (reply.segments, reply.offsets))
        count = min(reply.count, batch.count)
        positions, fits = np.arange(count), count == reply.count
        if self._is_fill:
            positions = messages.unpack_numbers(reply.positions)
            fits = fits and not (positions.view(np.uint64) >= count).any()
        if not fits or len(segments) != len(offsets) or len(segments) not in (0, len(positions)):
            raise Fault(Cause.CORRUPT, "the server granted what was not asked for")
        wanted = len(self._keys) // KEY_BYTES - batch.start
        if wanted < count:  # Another shard's miss ends the prefix earlier.
            positions, segments, offsets = positions[:wanted], segments[:wanted], offsets[:wanted]
        if self.part.positions is None:
            positions = positions + (batch.start + self._call.start)
        else:
            positions = self.part.positions[positions + batch.start] + self._call.start
        size = self._contract.block_bytes
        return Grant(batch.number, self._is_fill, size, positions, segments, offsets)

    def _commit(self, batch: _Batch, count: int) -> None:
        generation = batch.session.welcome.generation
        request = functools.partial(messages.Commit, generation, batch.number, count)
        batch.committed = Mutation(self._shard, batch.session, request)

    def _release(self, batch: _Batch) -> None:
        if not batch.ended:
            batch.ended = True
            self._shard.release(batch.session, batch.number)

    @contextlib.contextmanager
    def _first_fault_counted(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            self._count(fault)

    def _count(self, fault: Fault) -> None:
        if not self._faulted:
            self._faulted = True
            self.part.on_fault(fault)
