"""Checks a server's grant against its request, and cuts it by form. No I/O. Any thread."""

import itertools
from dataclasses import dataclass

import numpy as np

from gpucache.base import packing
from gpucache.contract import KEY_BYTES, select_keys
from gpucache.errors import Cause, Fault
from gpucache.memory import checksums
from gpucache.memory.spans import Addresses
from gpucache.routing.transfers.plan import Call
from gpucache.transport.checks import Checks
from gpucache.transport.data_path import Grant
from gpucache.transport.wire import messages


@dataclass(frozen=True, slots=True)
class Asked:
    """The request for one lease."""

    number: int
    keys: bytes
    packing: int  # a fill's form, or the newest that a pin may have


@dataclass(frozen=True, slots=True)
class LeaseBlocks:
    """The blocks of one lease that are to move. Each of `grants` has a run of them."""

    positions: Addresses  # in the call
    checks: Checks
    grants: list[Grant]

    @classmethod
    def of(
        cls, call: Call, asked: Asked, reply: messages.Granted, wanted: Addresses
    ) -> "LeaseBlocks":
        """`wanted` has the call's position of each of the lease's keys that is still wanted."""
        segments, offsets = map(messages.unpack_numbers, (reply.segments, reply.offsets))
        count = min(reply.count, len(asked.keys) // KEY_BYTES)
        indices, fits = np.arange(count), count == reply.count
        if call.is_fill:
            indices = messages.unpack_numbers(reply.positions)
            fits = fits and not (indices.view(np.uint64) >= count).any()
            is_packed = np.full(len(indices), bool(asked.packing))
        else:
            is_packed = messages.unpack_bits(reply.packed, count) != 0
            fits = fits and (bool(asked.packing) or not reply.packed)
        if not fits or len(segments) != len(offsets) or len(segments) not in (0, len(indices)):
            raise Fault(Cause.CORRUPT, "the server granted what was not asked for")
        found = messages.unpack_checksums(reply.checksums, len(indices))
        if len(wanted) < count:  # Another shard's miss ends the prefix earlier.
            kept = slice(len(wanted))
            indices, is_packed, found = indices[kept], is_packed[kept], found[kept]
        salts = None
        if call.coding.verifies and len(indices) and (call.is_fill or reply.checksums):
            salts = checksums.salts(call.contract, select_keys(asked.keys, indices), is_packed)
        positions, checks = wanted[indices], Checks.of(call.is_fill, found, salts)

        agent = reply.agent if len(segments) else ""

        def grant(start: int, stop: int) -> Grant:
            run, form = slice(start, stop), bool(is_packed[start])
            size = packing.stored_bytes(call.contract.block_bytes, form)
            blocks = (positions[run], segments[run], offsets[run], checks[run])
            return Grant(asked.number, call.is_fill, size, *blocks, form, start, agent)

        changes = (np.flatnonzero(np.diff(is_packed)) + 1).tolist() if reply.packed else []
        runs = itertools.pairwise([0, *changes, len(indices)] if len(indices) else [])
        return cls(positions, checks, list(itertools.starmap(grant, runs)))
