"""Finds where a fleet has some blocks. It blocks the thread that runs it.

A search asks each key's owner, then the standby of an owner that failed or is still filling its
table, and then the holders that they name. So a block counts as found only on the word of a shard
that has it, and no other shard is asked.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES, EngineBlockContract, encode
from gpucache.errors import Cause, Error, Fault, without_traceback
from gpucache.memory.spans import Addresses
from gpucache.routing.fleet import Fleet
from gpucache.routing.owners import ShardPart, batches
from gpucache.routing.routes import NOBODY, Places, Routes, Share, split
from gpucache.transport.control.requests import Requests
from gpucache.transport.wire import messages
from gpucache.transport.wire.messages import MAX_HOLDERS, Here, Purpose

# A round of questions to members gets this share of the time left, so that one which hangs leaves
# time to ask another.
_ROUND_SHARE = 0.4
_LOOKUPS = (Purpose.LOOKUP, Purpose.PREFETCH)


@dataclass(frozen=True, slots=True)
class Query:
    """What to search for, and why. Only a member names a `tenant`."""

    contracts: Sequence[EngineBlockContract]
    keys: bytes
    purpose: Purpose
    wait_ms: int  # how long a Get would wait for the cold tier
    tenant: str = ""


@dataclass(slots=True)
class _Question:
    """The requests to one shard, or why they could not be sent."""

    part: ShardPart
    positions: Addresses
    control: Requests | None = None
    answers: list[Future[Any]] = field(default_factory=list)
    failure: Exception | None = None


class Search:
    """One search by one epoch's routes. One thread calls `run`, once, and then reads the arrays.

    `holders` and `is_cold` have a row for each contract and a column for each key. An owner that is
    no member keeps its own keys' blocks. For a get or a put it is taken for their holder unasked.
    A shard that fails is counted and finds nothing. `fell_short` then has the cause, if that may
    have hidden a block.
    """

    def __init__(self, fleet: Fleet, routes: Routes, query: Query) -> None:
        shape = (len(query.contracts), len(query.keys) // KEY_BYTES)
        self.routes = routes
        self.holders: Places = np.full(shape, NOBODY, np.int16)
        self.is_cold = np.zeros(shape, np.bool_)
        self.is_announced = np.zeros(shape[1], np.bool_)  # A keeper would hear of a new block.
        self.mapped: set[int] = set()  # the holders whose memory this client maps
        self.fell_short: Cause | None = None
        self._fleet = fleet
        self._query = query
        self._contracts = [encode(contract) for contract in query.contracts]
        self._step = min(messages.MAX_KEYS, messages.MAX_LOOKUP_PAIRS // len(query.contracts))
        self._named: Places = np.full((*shape, 2 * MAX_HOLDERS), NOBODY, np.int16)
        self._cold: Places = np.full(shape, NOBODY, np.int16)
        self._is_settled = np.zeros(shape[1], np.bool_)  # The standby could add nothing.
        self._failures: list[tuple[Cause, Addresses]] = []
        self._failed: dict[int, Cause] = {}  # by place

    def run(self, deadline: Deadline) -> None:
        query, (owners, standbys) = self._query, self.routes.keepers(self._query.keys)
        self._round(split(owners), query.purpose, deadline, rank=0)
        if not self._is_settled.all():
            asked = ~self._is_settled & (self.holders == NOBODY).any(axis=0) & (standbys != owners)
            self._round(split(np.where(asked, standbys, NOBODY)), query.purpose, deadline, rank=1)
        self._failures = [(why, at[~self.is_announced[at]]) for why, at in self._failures]
        while (is_named := (self._named != NOBODY) & (self.holders == NOBODY)[..., None]).any():
            self._round(list(self._next_to_check(is_named)), Purpose.CHECK, deadline, rank=None)
        if query.purpose is not Purpose.PUT:
            self.is_cold = (self.holders == NOBODY) & (self._cold != NOBODY)
            self.holders[self.is_cold] = self._cold[self.is_cold]
        for cause, positions in self._failures:
            if (self.holders[:, positions] == NOBODY).any():
                self.fell_short = cause

    def _next_to_check(self, is_named: NDArray[np.bool_]) -> Iterator[Share]:
        """Take for each block that is not found yet the first holder that has not been asked."""
        first = np.take_along_axis(self._named, is_named.argmax(axis=2)[..., None], 2)[..., 0]
        first[~is_named.any(axis=2)] = NOBODY
        for place in sorted(set(first.ravel().tolist()) - {NOBODY}):
            positions = np.flatnonzero((first == place).any(axis=0))
            self._strike(place, positions)
            if cause := self._failed.get(place):  # A shard that hangs must not cost a second wait.
                self._failures.append((cause, positions))
            else:
                yield place, positions

    def _strike(self, place: int, positions: Addresses) -> None:
        named = self._named[:, positions]
        self._named[:, positions] = np.where(named == place, NOBODY, named)

    def _round(
        self, shares: Iterable[Share], purpose: Purpose, deadline: Deadline, rank: int | None
    ) -> None:
        """`rank` is 0 for owners, 1 for standbys and None for holders."""
        fleet = self._fleet
        if fleet.has_members:
            deadline = deadline.share(_ROUND_SHARE)
        send = functools.partial(self._send, purpose, rank)
        with contextlib.closing(fleet.part_groups(self.routes, self._query.keys, shares)) as groups:
            for parts in groups:
                questions = [_Question(part, part.all_positions) for part in parts]
                for question in questions:
                    send(question, None)
                if unsent := [each for each in questions if each.failure]:
                    # Each shard gets a thread, so that one that is slow to connect delays no other.
                    fleet.pool.run([functools.partial(send, each, deadline) for each in unsent])
                if (last := questions[-1]).control and last.answers:
                    last.control.read_inline(last.answers[-1])  # Listeners read the other replies.
                for question in questions:
                    self._collect(question, rank, deadline)

    def _send(
        self, purpose: Purpose, rank: int | None, question: _Question, deadline: Deadline | None
    ) -> None:
        part, query = question.part, self._query
        try:
            control = part.shard.session(deadline).control
            pieces = batches(part.keys, self._step)
            if part.shard.is_member:
                self._fleet.has_members = True
                terms = (part.epoch, purpose, query.wait_ms, query.tenant)
                question.answers = [
                    control.ask(messages.Locate(self._contracts, keys, *terms), messages.Located)
                    for keys in pieces
                ]
            elif rank == 0 and purpose in _LOOKUPS:
                refill = (part.epoch, query.wait_ms, purpose is Purpose.PREFETCH)
                question.answers = [
                    control.ask(messages.Lookup(self._contracts, keys, *refill), messages.Found)
                    for keys in pieces
                ]
            question.control, question.failure = control, None
        except (Fault, Error) as why:
            question.failure = without_traceback(why)

    def _collect(self, question: _Question, rank: int | None, deadline: Deadline) -> None:
        part, positions = question.part, question.positions
        if rank == 0 and part.shard.welcome and not part.shard.is_member:
            self._is_settled[positions] = True
            if question.control and not question.answers:
                self.holders[:, positions] = part.place
        if part.shard.attached:
            self.mapped.add(part.place)
        try:
            if question.failure:
                raise without_traceback(question.failure)
            for index, answer in enumerate(question.answers):
                reply, at = deadline.wait(answer), positions[index * self._step :][: self._step]
                if isinstance(reply, messages.Located):
                    self._take_located(part.place, at, reply, rank)
                else:
                    self._take_found(part.place, at, reply)
                if reply.cause is not None:
                    raise Fault(reply.cause, "the server looked up fewer keys than asked")
        except Fault as fault:
            part.on_fault(fault)
            self._failed[part.place] = fault.cause
            self._failures.append((fault.cause, positions))
            if fault.cause is Cause.RATE_LIMITED:  # The standby must not be a way round the rate.
                self._is_settled[positions] = True
        except Error:
            if not self._query.tenant:
                raise
            self._failures.append((Cause.NOT_OWNER, positions))  # That shard admits no member.

    def _take_found(self, place: int, positions: Addresses, reply: messages.Found) -> None:
        present, cold = (
            messages.unpack_bits(bits, len(positions)) != 0 for bits in (reply.present, reply.cold)
        )
        self.holders[:, positions[present & ~cold]] = place
        self._cold[:, positions[present & cold]] = place

    def _take_located(
        self, place: int, positions: Addresses, reply: messages.Located, rank: int | None
    ) -> None:
        count, rest = divmod(len(reply.here), len(self._contracts))
        fits = len(reply.holders) in (0, 2 * MAX_HOLDERS * len(reply.here))
        if rest or count > len(positions) or not fits:
            raise Fault(Cause.CORRUPT, "the server located what was not asked for")
        positions = positions[:count]
        here = np.frombuffer(reply.here, np.uint8).reshape(len(self._contracts), count)
        for known, where in ((self.holders, Here.MEMORY), (self._cold, Here.COLD)):
            before = known[:, positions]
            known[:, positions] = np.where((here == where) & (before == NOBODY), place, before)
        if rank is None:
            return
        self.is_announced[positions] = True
        self._is_settled[positions] = not reply.partial
        if reply.holders:
            names = reply.members.decode(errors="replace").split()
            places = np.array([NOBODY, *(self.routes.places.get(name, NOBODY) for name in names)])
            listed = np.frombuffer(reply.holders, "<u2").reshape(*here.shape, MAX_HOLDERS)
            columns = slice(rank * MAX_HOLDERS, (rank + 1) * MAX_HOLDERS)
            self._named[:, positions, columns] = places.take(listed, mode="clip")
        if rank:  # Each keeper has answered for its own memory, and may be named by the other.
            self._strike(place, positions)
