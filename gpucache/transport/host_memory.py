"""The `Memory` of a get or put whose blocks are in host memory. Any thread."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from gpucache.base.deadline import Deadline
from gpucache.base.threads import ThreadPool
from gpucache.memory.spans import Addresses, Spans
from gpucache.transport.data_path import Grant, Places, Stream
from gpucache.transport.parts import lanes_per_shard, move_in_parts

_PART_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class HostMemory:
    """Blocks that the CPU copies, on the calling thread and the pool's. A copy ends on entering."""

    locate: Callable[[Addresses], Spans]  # gives the memory of the blocks at these positions
    pool: ThreadPool
    device: None = None
    is_background: bool = False

    def copying(
        self, grant: Grant, places: Places, deadline: Deadline
    ) -> contextlib.AbstractContextManager[int]:
        own, slots = self.locate(grant.positions), Spans.of(places.addresses, grant.block_bytes)
        source, target = (own, slots) if grant.is_fill else (slots, own)

        def copy(start: int, size_bytes: int) -> int:
            deadline.left_s()
            stop = start + size_bytes
            source.window(start, stop).copy_to(target.window(start, stop))
            return size_bytes

        # Several threads copy, because one core reaches only a fraction of the memory's bandwidth.
        total, threads = own.size_bytes, lanes_per_shard()
        if fault := move_in_parts(total, lambda: _PART_BYTES, copy, self.pool, threads)[1]:
            raise fault
        return contextlib.nullcontext(len(grant.positions))

    def stream(self, grant: Grant, move: Stream, deadline: Deadline) -> int:
        return move(0, self.locate(grant.positions))

    def end_at(self, position: int) -> None:
        """Nobody uses these blocks before the call has returned."""
