"""One get or put on one shard, as a pipeline of leases. One thread at a time runs it.

A long transfer is split into several leases, which overlap in three ways. The next lease is
requested while the present one's bytes move. Its copy is queued before the present one's copy is
awaited. Commits are sent as copies end, and their replies are awaited only at the end.
"""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from gpucache.base import packing
from gpucache.base.attributes import ATTRIBUTES, are_set
from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES, encode, prefix_length
from gpucache.errors import Cause, Error, Fault
from gpucache.routing.mutation import Mutation
from gpucache.routing.owners import ShardPart
from gpucache.routing.transfers.grants import Asked, LeaseBlocks
from gpucache.routing.transfers.plan import Call, lease_blocks
from gpucache.transport.checks import Checks
from gpucache.transport.data_path import Copy
from gpucache.transport.session import Session
from gpucache.transport.wire import messages


@dataclass(slots=True)
class _Lease:
    """One lease of a transfer, for `count` of the part's keys from `start` on, and its progress."""

    session: Session
    start: int
    count: int
    asked: Asked
    granted: Future[messages.Granted]
    most_blocks: int  # If `count` is more, the server ends a fill after this many new blocks.
    copy: Copy | None = None  # set while its blocks are on the way
    blocks: LeaseBlocks | None = None  # once it is granted
    is_all_new: bool = False  # whether none of a fill's keys was stored already
    good: int = 0  # the prefix that was read, or that was stored already and needs no commit
    committed: Mutation | None = None
    ended: bool = False  # whether the lease was released, or needs no release

    @property
    def has_rejects(self) -> bool:
        """Whether a block was damaged or did not fit, so that the prefix ends there for now."""
        return self.blocks is not None and bool(self.blocks.checks.rejected.any())


class LeasePipeline:
    """The leases of one shard's part of a call. One thread at a time may call it.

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
        self._leases: list[_Lease] = []
        self._faulted = self._came_in_parts = self._has_unkept = False

    @property
    def has_asked(self) -> bool:
        return bool(self._leases)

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
            for lease in self._leases[:1]:
                reply = self._reply(lease, deadline)
                count, lease.ended = reply.count, not reply.count
                return None if reply.more or count >= lease.count else self.part.position(count)
        return self.part.position(0)

    def stop_at(self, position: int) -> bool:
        """Drop the keys from this position of the call on, and return whether any are left."""
        self._keys = self._keys[: self.part.count_before(position) * KEY_BYTES]
        return bool(self._keys)

    def run(self) -> int:
        with self._first_fault_counted(), contextlib.ExitStack() as copies:
            if self._keys and not self._leases:
                self._ask(self._shard.session(self._deadline))
            for index, lease in enumerate(self._leases):  # `_start` appends to this list.
                copies.callback(self._finish, lease)
                whole = self._start(lease)
                if index:
                    self._finish(earlier := self._leases[index - 1])
                    if not earlier.committed:
                        self._release(earlier)
                # By lane the bytes have moved already, and a cancel must not lose them.
                if self._is_fill and lease.session.attachment is None:
                    self._finish(lease)
                if not whole or any(each.has_rejects for each in self._leases[max(0, index - 1) :]):
                    break
        done = 0
        with self._first_fault_counted():
            for lease in self._leases:
                good = lease.good
                if lease.committed:
                    reply = lease.committed.result(self._deadline, spin=self._call.spin)
                    good = reply.count
                    self._count_unkept(reply.unkept)
                    if reply.cause is not None:
                        self._count(Fault(reply.cause, "the blocks' owner has not heard of them"))
                done += min(good, lease.count)
                if good < lease.count:
                    break
        return done

    def close(self) -> None:
        for lease in self._leases:
            if not (lease.committed and lease.committed.confirmed):
                self._release(lease)

    def _reply(self, lease: _Lease, deadline: Deadline) -> messages.Granted:
        lease.session.control.read_inline(lease.granted, spin=self._call.spin)
        reply = deadline.wait(lease.granted)
        self._shard.refusal = None
        if reply.cause is not None:
            address = lease.session.control.address
            self._count(Fault(reply.cause, f"{address} granted less than asked"))
        return reply

    def _start(self, lease: _Lease) -> bool:
        """Start to move a lease's blocks, and return whether all of its grant is on the way."""
        session, reply, call = lease.session, self._reply(lease, self._deadline), self._call
        wanted = np.arange(
            lease.start, min(lease.start + lease.count, len(self._keys) // KEY_BYTES)
        )
        wanted = wanted if self.part.positions is None else self.part.positions[wanted]
        lease.blocks = blocks = LeaseBlocks.of(call, lease.asked, reply, wanted + call.start)
        self._count_unkept(reply.unkept)
        if call.attributes is not None and not self._is_fill:
            found = messages.unpack_records(reply.attributes, ATTRIBUTES, reply.count)
            call.attributes[blocks.positions] = (
                0 if found is None else found[: len(blocks.positions)]
            )
        lease.is_all_new = len(blocks.positions) == reply.count
        is_capped = self._is_fill and len(blocks.positions) == lease.most_blocks
        if (is_capped or (reply.more and reply.count)) and reply.cause is None:
            lease.count, self._came_in_parts = reply.count, reply.more
        elif reply.count < lease.count and call.is_final and not self._is_fill:
            call.memory.end_at(call.start + self.part.position(lease.start + reply.count))
        if not len(blocks.positions):
            lease.good, lease.ended = reply.count, True
        end = lease.start + lease.count
        more = reply.count == lease.count and end * KEY_BYTES < len(self._keys)
        # Bytes cross lanes before `start` returns, so the next lease must be requested before it.
        if more and session.attachment is None:
            self._ask(session)
        if not lease.ended:
            lease.copy = session.start(blocks.grants, call.memory, self._deadline)
        whole = lease.copy is None or lease.copy.count == len(blocks.positions)
        if not whole and not self._faulted:  # The data path has counted the fault.
            self._faulted, call.fell_short = True, Cause.UNREACHABLE
        if more and whole and lease is self._leases[-1]:
            self._ask(session)
        return whole

    def _finish(self, lease: _Lease) -> None:
        """Wait for a lease's copy, if it has one under way, and commit a fill."""
        copy, lease.copy = lease.copy, None
        if copy is None or lease.blocks is None:
            return
        copy.wait()
        if not self._is_fill:
            self._verify(lease, lease.blocks.checks[: copy.count])
        elif not self._deadline.cancelled:  # After a cancel, the engine may have reused the pages.
            self._commit(lease, lease.blocks, copy.count)

    def _ask(self, session: Session) -> None:
        """Request a lease for the keys that follow the last lease."""
        left_s, last = self._deadline.left_s(), self._leases[-1] if self._leases else None
        start, follows = (last.start + last.count, last.asked.number) if last else (0, 0)
        if self._is_fill and (ledger := self._shard.context.ledger):
            # A full ledger would refuse the commit, after the bytes had moved.
            ledger.check_room(self._deadline.scheduler.now())
        shared, epoch = session.attachment is not None, self.part.epoch
        count = blocks = lease_blocks(
            self._call,
            len(self._keys) // KEY_BYTES,
            start,
            server_bytes=session.welcome.max_lease_bytes,
            path_bytes=(session.attachment or session.lanes).lease_bytes(is_fill=self._is_fill),
            is_shared=shared,
        )
        # Stored blocks take no room in a fill, so one request can pass a whole stored head.
        if self._is_fill and session.welcome.limits_fills and not (last and last.is_all_new):
            count = messages.MAX_KEYS
        keys = self._keys[start * KEY_BYTES : (start + count) * KEY_BYTES]
        terms, is_copy = self._terms(session, keys), self._call.attributes is not None
        is_offered = messages.PACKING in session.welcome.features
        is_wanted = self._call.is_packed if self._is_fill else self._call.coding.unpacks
        version = packing.VERSION if is_offered and is_wanted else 0

        def request(number: int) -> messages.Message:
            common = (number, encode(self._contract), keys, shared, follows)
            wait_ms = messages.wait_within(left_s)
            if self._is_fill:
                return messages.ReservePut(*common, wait_ms, epoch, blocks, terms, is_copy, version)
            if tenant := self._call.tenant:
                return messages.Fetch(
                    *common,
                    epoch,
                    wait_ms,
                    held=True,
                    is_copy=is_copy,
                    packing=version,
                    tenant=tenant,
                )
            # A Get that was routed by an epoch goes to a shard that is known to have the blocks.
            flags = (self._call.is_provisional, epoch > 0, self.part.in_parts, is_copy)
            return messages.Get(*common, epoch, wait_ms, *flags, version)

        number, granted = self._shard.take_lease(session, request)
        asked = Asked(number, keys, version)
        self._leases.append(_Lease(session, start, len(keys) // KEY_BYTES, asked, granted, blocks))

    def _terms(self, session: Session, keys: bytes) -> bytes:
        if (terms := self._call.terms) is None:
            return b""
        if messages.LIFETIMES in session.welcome.features:
            return terms.packed(session.welcome.tenant, keys)
        why = f"{session.control.address} is too old for label, ttl_s and keep; upgrade it"
        if terms.ends_life:  # It would hold the blocks past their erasure or expiry.
            raise Fault(Cause.UNSUPPORTED, why)
        if terms.keep and not self._leases:
            self._shard.count(Fault(Cause.UNSUPPORTED, why))
        return b""

    def _count_unkept(self, blocks: int) -> None:
        if blocks and not self._has_unkept:
            self._has_unkept = True
            why = "some blocks are stored but not kept, since the tenant keeps all that it may"
            self._shard.count(Fault(Cause.FULL, why))

    def _verify(self, pin: _Lease, checks: Checks) -> None:
        """End a pin's prefix at its first damaged block, and wait for the server to drop those.

        A put that follows the miss then stores them again.
        """
        call, session = self._call, pin.session
        pin.good = prefix_length(~checks.rejected)
        if call.coding.verifies and not (checksums := checks.checksums[: pin.good]).all():
            session.recorder.add(unverified_blocks=int(np.count_nonzero(checksums == 0)))
        if not len(damaged := np.flatnonzero(checks.rejected)):
            return
        call.may_have_damage = True
        session.recorder.add(damaged_blocks=len(damaged))
        self._count(
            Fault(Cause.CORRUPT, f"a block from {session.control.address} failed its checksum")
        )
        blocks = messages.pack_numbers(damaged[: messages.MAX_RECHECKED])
        with contextlib.suppress(Fault):
            wait_ms = messages.wait_within(self._deadline.at - self._deadline.scheduler.now())
            request = messages.Recheck(
                session.welcome.generation, pin.asked.number, blocks, wait_ms
            )
            self._deadline.wait(session.control.ask(request, messages.Counted))

    def _commit(self, lease: _Lease, blocks: LeaseBlocks, count: int) -> None:
        call, positions, checks = self._call, blocks.positions[:count], blocks.checks[:count]
        generation, skipped = lease.session.welcome.generation, positions[checks.rejected].tolist()
        request = functools.partial(
            messages.Commit,
            generation,
            lease.asked.number,
            count,
            checksums=checks.checksums.tobytes() if checks.checksums.any() else b"",
            skipped=messages.pack_bits(checks.rejected) if skipped else b"",
        )
        call.skipped.extend(skipped)
        self._count_packed(lease, count, len(skipped))
        if call.attributes is not None:
            attributes = call.attributes[positions]
            packed = attributes.tobytes() if are_set(attributes).any() else b""
            request = functools.partial(request, attributes=packed)
        if self._shard.is_member:
            wait_ms = messages.wait_within(self._deadline.at - self._deadline.scheduler.now())
            request = functools.partial(request, wait_ms=wait_ms)
        lease.committed = Mutation(self._shard, lease.session, request)

    def _count_packed(self, fill: _Lease, count: int, overflowed: int) -> None:
        recorder, overflows = fill.session.recorder, self._call.coding.overflows
        if overflows is None:
            return
        if not fill.asked.packing:
            overflows.note_raw(count)
            return
        recorder.add(packed_blocks=count - overflowed, overflowed_blocks=overflowed)
        overflows.note_packed(count, overflowed)
        if not overflows.should_pack:
            why = "most blocks of this contract do not fit their packed form, so they are saved raw"
            recorder.log_once("overflow", why)

    def _release(self, lease: _Lease) -> None:
        if not lease.ended:
            lease.ended = True
            self._shard.release(lease.session, lease.asked.number)

    @contextlib.contextmanager
    def _first_fault_counted(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            self._call.may_have_damage |= fault.cause is Cause.GPU_FAILED
            self._count(fault)

    def _count(self, fault: Fault) -> None:
        if not self._faulted:
            # A fetch that is under way is only slow. Another source would share its link.
            is_slow = self._came_in_parts and fault.cause is Cause.TIMEOUT
            self._faulted, self._call.fell_short = True, None if is_slow else fault.cause
            self.part.on_fault(fault)
