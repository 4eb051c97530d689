"""The `Memory` of a get or put whose blocks are in host memory. Any thread."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gpucache.base import packing
from gpucache.base.deadline import Deadline
from gpucache.base.threads import ThreadPool
from gpucache.errors import Fault
from gpucache.memory.spans import Addresses, Spans, array_at
from gpucache.transport.data_path import Grant, Places, Stream
from gpucache.transport.parts import lanes_per_shard, move_in_parts

_PART_BYTES = 8 << 20
_CHECKED_STEP_BYTES = 1 << 20  # These are still in the CPU's cache when their CRC is computed.
_UNPACK_S = 0.1  # Blocks that arrived by the deadline may be unpacked for this long after it.


@dataclass(frozen=True, slots=True)
class HostMemory:
    """Blocks that the CPU copies, on the calling thread and the pool's. A copy ends on entering.

    The caller's memory has the blocks raw, whichever form they are stored in.
    """

    locate: Callable[[Addresses], Spans]  # gives the memory of the blocks at these positions
    pool: ThreadPool
    on_fault: Callable[[Fault], None]  # counts one that has cut a `stream` short
    device: None = None
    is_background: bool = False

    def copying(
        self, grant: Grant, places: Places, deadline: Deadline
    ) -> contextlib.AbstractContextManager[int]:
        own, size = self.locate(grant.positions), grant.block_bytes
        slots = Spans.of(places.addresses, size)
        step_bytes = _CHECKED_STEP_BYTES if grant.checks.wants_crcs else _PART_BYTES
        step = max(1, step_bytes // size)

        def copy(first: int, stored: Spans) -> int:
            """The CRC is of this process's bytes, which nobody else can change meanwhile."""
            for at in range(0, stored.size_bytes, step * size):
                deadline.left_s()
                mine = stored.window(at, min(at + step * size, stored.size_bytes))
                mapped = slots.window(first * size + at, first * size + at + mine.size_bytes)
                source, target = (mine, mapped) if grant.is_fill else (mapped, mine)
                source.copy_to(target)
                grant.checks.note_bytes(first + at // size, mine, size)
            return stored.size_bytes // size

        # Several threads copy, because one core reaches only a fraction of the memory's bandwidth.
        if fault := self._in_parts(grant, own, copy, lanes_per_shard(), deadline)[1]:
            raise fault
        return contextlib.nullcontext(len(grant.positions))

    def stream(self, grant: Grant, move: Stream, deadline: Deadline) -> int:
        own = self.locate(grant.positions)
        if not grant.is_packed:
            return move(0, own)
        if not grant.is_fill:
            deadline = replace(deadline, at=deadline.at + _UNPACK_S)
        good, fault = self._in_parts(grant, own, move, lanes_per_shard() + 1, deadline)
        if fault:
            self.on_fault(fault)
        return good

    def end_at(self, position: int) -> None:
        """Nobody uses these blocks before the call has returned."""

    def _in_parts(
        self, grant: Grant, own: Spans, move: Stream, threads: int, deadline: Deadline
    ) -> tuple[int, Fault | None]:
        total = len(grant.positions)
        size = own.size_bytes // total

        def move_part(first: int, count: int) -> int:
            raw = own.window(first * size, (first + count) * size)
            if grant.is_packed:
                return _move_packed(grant, first, raw, size, move, deadline)
            return move(first, raw)

        step = max(1, _PART_BYTES // size)
        return move_in_parts(total, lambda: step, move_part, self.pool, threads)


def _move_packed(
    grant: Grant, first: int, raw: Spans, raw_bytes: int, move: Stream, deadline: Deadline
) -> int:
    """Pack a fill's blocks before they move, or unpack a pin's afterwards."""
    packed = np.empty((raw.size_bytes // raw_bytes, grant.block_bytes), np.uint8)
    count = len(packed) if grant.is_fill else move(first, Spans.of_array(packed))
    for index in range(count):
        deadline.left_s()  # Beside a busy engine, each of NumPy's calls may wait for the GIL.
        pieces = raw.window(index * raw_bytes, (index + 1) * raw_bytes)
        is_whole = len(pieces.addresses) == 1
        block = array_at(*next(pieces.pieces())) if is_whole else np.empty(raw_bytes, np.uint8)
        if grant.is_fill:
            if not is_whole:
                pieces.copy_to(Spans.of_array(block))
            grant.checks.rejected[first + index] = not packing.pack(block, packed[index])
        else:
            packing.unpack(packed[index], block)
            if not is_whole:
                Spans.of_array(block).copy_to(pieces)
    return move(first, Spans.of_array(packed)) if grant.is_fill else count
