"""One get or put on one shard, as a pipeline of leases. The caller's thread.

The next lease is asked for while the present one's bytes move, and no commit is waited for until
the end.
"""

import contextlib
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.contract import KEY_BYTES, EngineBlockContract, encode
from gpucache.errors import Cause, Fault, InvalidArgument
from gpucache.routing.session import HeldLease
from gpucache.routing.shard import Shard
from gpucache.transport import messages
from gpucache.transport.control import wait
from gpucache.transport.deadline import Deadline
from gpucache.transport.grant import Grant

Mover = Callable[[HeldLease], int]
"""Moves a lease's blocks, returns how many from the first are good, and then touches none again.

If that is not all of them, it has counted the fault.
"""

_FIRST_FILL_BYTES = 64 << 20  # small, so that copying starts soon
_FILL_BYTES = 256 << 20
_LANE_PIN_BYTES = 1 << 30  # little enough to cross a slow network before the lease expires


@dataclass(slots=True)
class _Batch:
    start: int
    count: int
    number: int
    granted: Future[messages.Granted]
    ended: bool = False  # the server has been, or need not be, told that we are done


class Transfer:
    def __init__(
        self,
        shard: Shard,
        contract: EngineBlockContract,
        keys: bytes,
        deadline: Deadline,
        *,
        is_fill: bool,
    ) -> None:
        self.done = 0  # the prefix that was read or stored; right even after a Fault
        self._shard = shard
        self._contract = contract
        self._keys = keys
        self._deadline = deadline
        self._is_fill = is_fill
        self._session = shard.session(deadline)

    def get(self, mover: Mover) -> None:
        with contextlib.closing(self._leases()) as leases:
            for _, count, lease in leases:
                moved = mover(lease) if count else 0
                self.done += moved
                if moved < count:
                    return

    def put(self, mover: Mover) -> None:
        outcomes: list[tuple[_Batch, Future[messages.Counted] | int]] = []
        counted = False  # a call counts only its first fault
        try:
            with contextlib.closing(self._leases()) as leases:
                for batch, count, lease in leases:
                    wanted = len(lease.grant.positions)
                    moved = mover(lease) if wanted else 0
                    if self._deadline.cancelled:  # the engine may have reused the pages
                        break
                    counted = moved < wanted
                    outcomes.append((batch, self._commit(batch, moved) if wanted else count))
                    if moved < wanted:
                        break
        except Fault as fault:
            if not counted:
                self._session.tally.fault(fault)
            counted = True
        try:
            for batch, outcome in outcomes:
                stored = outcome if isinstance(outcome, int) else self._committed(outcome)
                self.done += min(stored, batch.count)
                if stored < batch.count:
                    break
        except Fault:
            if not counted:
                raise

    def _leases(self) -> Generator[tuple[_Batch, int, HeldLease], None, None]:
        """Each lease, with the number of keys that it covers. All are ended, whatever happens."""
        following: _Batch | None = self._ask(0, 0)
        batch = None
        try:
            while following is not None:
                batch, following = following, None
                reply = wait(batch.granted, self._deadline)
                grant = self._grant(batch, reply)
                batch.ended = not len(grant.positions)
                if reply.cause is not None:
                    detail = f"{self._session.control.address} granted less than was asked"
                    self._session.tally.fault(Fault(reply.cause, detail))
                end = batch.start + batch.count
                if reply.count == batch.count and end * KEY_BYTES < len(self._keys):
                    following = self._ask(end, batch.number)
                yield (
                    batch,
                    reply.count,
                    HeldLease(self._session, grant, self._deadline, not following),
                )
                self._release(batch)
        finally:
            self._release(batch)
            self._release(following)

    def _ask(self, start: int, follows: int) -> _Batch:
        session, left_s = self._session, self._deadline.left_s()
        shared = session.attachment is not None
        most_bytes = session.welcome.max_lease_bytes
        if self._is_fill:
            most_bytes = min(most_bytes, _FILL_BYTES if start else _FIRST_FILL_BYTES)
        elif not shared:
            most_bytes = min(most_bytes, _LANE_PIN_BYTES)
        count = max(1, min(most_bytes // self._contract.block_bytes, messages.MAX_KEYS))
        keys = self._keys[start * KEY_BYTES : (start + count) * KEY_BYTES]

        def request(number: int) -> messages.Message:
            common = (number, encode(self._contract), keys, shared, follows)
            wait_ms = min(int(left_s * 1000 / 2), messages.MAX_WAIT_MS)
            return messages.ReservePut(*common, wait_ms) if self._is_fill else messages.Get(*common)

        return _Batch(start, len(keys) // KEY_BYTES, *self._shard.take_lease(session, request))

    def _grant(self, batch: _Batch, reply: messages.Granted) -> Grant:
        segments, offsets = map(messages.unpack_numbers, (reply.segments, reply.offsets))
        count = min(reply.count, batch.count)
        positions = messages.unpack_numbers(reply.positions) if self._is_fill else np.arange(count)
        fits = count == reply.count and bool(((positions >= 0) & (positions < count)).all())
        if not fits or len(segments) != len(offsets) or len(segments) not in (0, len(positions)):
            raise Fault(Cause.CORRUPT, "the server granted what was not asked for")
        size = self._contract.block_bytes
        return Grant(batch.number, self._is_fill, size, positions + batch.start, segments, offsets)

    def _commit(self, batch: _Batch, count: int) -> Future[messages.Counted]:
        session = self._session
        request = messages.Commit(session.welcome.generation, batch.number, count)
        answer = session.control.ask(request, messages.Counted)
        batch.ended = True

        def release_if_unsure(answer: Future[Any]) -> None:
            if answer.exception():
                self._shard.release(session, batch.number)

        answer.add_done_callback(release_if_unsure)
        return answer

    def _committed(self, answer: Future[messages.Counted]) -> int:
        try:
            return wait(answer, self._deadline).count
        except InvalidArgument as refusal:  # it overtook a broken lane's end: no caller's mistake
            raise Fault(Cause.LEASE_LOST, str(refusal)) from None

    def _release(self, batch: _Batch | None) -> None:
        if batch is not None and not batch.ended:
            batch.ended = True
            self._shard.release(self._session, batch.number)
