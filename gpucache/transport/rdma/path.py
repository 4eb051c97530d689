"""The data path by RDMA from one other member. A fetch's threads call it."""

import dataclasses

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.base.threads import SYSTEM
from gpucache.errors import Cause, Error, Fault
from gpucache.memory.spans import Addresses, Spans
from gpucache.transport.control.requests import Requests
from gpucache.transport.data_path import Copy, Grant, Memory
from gpucache.transport.rdma.pairs import Link, Pairs
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.tcp.lanes import Lanes
from gpucache.transport.wire import messages as m

_LEASE_BYTES = 4 << 30


class RdmaPath:
    """A `DataPath` for pins, which takes the place of a connection's lanes and falls back to them.

    Any thread may call. Blocks count as good only if the holder confirms, after they were read,
    that their pin is still live. A read that fails or stalls ends the reading process, since
    nothing else stops it from writing later. Its blocks are then asked for by lane.
    """

    def __init__(
        self, control: Requests, lanes: Lanes, pairs: Pairs, recorder: StatsRecorder
    ) -> None:
        self._control = control
        self._lanes = lanes
        self._pairs = pairs
        self._recorder = recorder
        self._has_link = False  # as of the last grant

    @property
    def closing(self) -> bool:
        return self._lanes.closing

    def lease_bytes(self, *, is_fill: bool) -> int:
        return _LEASE_BYTES if self._has_link else self._lanes.lease_bytes(is_fill=is_fill)

    def start(self, grant: Grant, memory: Memory, deadline: Deadline) -> Copy:
        """The blocks have moved when this returns."""
        link = self._pairs.link(self._control, grant.agent, deadline)
        self._has_link = link is not None
        if link is None:
            return self._lanes.start(grant, memory, deadline)

        def move(first: int, spans: Spans) -> int:
            count = spans.size_bytes // grant.block_bytes
            deadline.left_s()
            if not self._pairs.is_current(self._control.address, link) or not self._read(
                link, grant, first, spans, deadline
            ):
                return self._lanes.move(grant, first, spans, deadline)
            try:
                confirm = m.ConfirmRead(grant.number, grant.first + first, count)
                deadline.wait(self._control.ask(confirm, m.Counted))
            except Fault as fault:
                self._recorder.fault(fault)
                return 0
            return count

        return Copy(memory.stream(dataclasses.replace(grant, by_rdma=True), move, deadline))

    def close(self) -> None:
        self._lanes.close()

    def join(self, timeout_s: float) -> None:
        """A read is ended by its own transfer, so there is nothing to wait for."""

    def abandon(self) -> None:
        self._lanes.abandon()

    def _read(self, link: Link, grant: Grant, first: int, spans: Spans, deadline: Deadline) -> bool:
        """Return whether all has arrived. Either way, nothing writes to `spans` afterwards."""
        address, process = self._control.address, link.process
        # A read gets its whole time however late it begins, because giving it up is costly.
        by = dataclasses.replace(deadline, at=SYSTEM.now() + self._pairs.timeout_s)
        try:
            if (runs := self._runs(link, grant, first, spans, by)) is None:
                return False
        except (Fault, Error) as why:
            self._pairs.fail(address, link, why)
            return False
        has_arrived = False
        try:
            for read in [each for where in runs for each in process.read(link.agent, *where)]:
                by.wait(read)
            has_arrived = True
            self._pairs.note_read(address, spans.size_bytes)
        except Fault as fault:
            if not deadline.cancelled:
                self._pairs.fail(address, link, f"a read failed: {fault}")
        finally:
            if not has_arrived:
                process.kill()
                process.ended.result()
        return has_arrived

    def _runs(
        self, link: Link, grant: Grant, first: int, spans: Spans, by: Deadline
    ) -> list[tuple[Addresses, bool]] | None:
        """The runs to read from the holder's host memory and from its GPUs, if all can be."""
        size, address = grant.block_bytes, self._control.address
        starts = np.arange(0, spans.size_bytes, size)
        pieces = spans.bounds.searchsorted(starts, "right") - 1
        own = self._pairs.regions.locate(spans.addresses[pieces] + starts - spans.bounds[pieces])
        if own is None:
            return None
        ids, own_index = np.unique(own[0], return_inverse=True)
        registrations = list(map(link.process.register, ids.tolist()))
        chosen = slice(first, first + len(starts))
        segments, index = np.unique(grant.segments[chosen], return_inverse=True)
        keys = link.keys(self._control, segments.tolist(), by)
        try:
            here = np.array([by.wait(each).address for each in registrations])[own_index] + own[1]
        except Fault as fault:
            if link.process.is_alive:
                self._pairs.note_lanes(address, link, f"a segment here has no key: {fault}")
            return None
        if not all(key.metadata for key in keys):
            self._pairs.note_lanes(address, link, "it could not register some segments")
            return None
        bases, sizes, on_gpu = np.array([(k.address, k.size_bytes, k.on_gpu) for k in keys])[
            index
        ].T
        if (offsets := grant.offsets[chosen]).min() < 0 or (sizes - offsets).min() < size:
            raise Fault(Cause.CORRUPT, "it named a place outside its segment")
        return [
            (merged(here[on_gpu == kind], (bases + offsets)[on_gpu == kind], size), bool(kind))
            for kind in np.unique(on_gpu).tolist()
        ]


def merged(here: Addresses, there: Addresses, block_bytes: int) -> Addresses:
    """A row of both addresses and a size for each stretch that is contiguous at both ends."""
    follows = (np.diff(here) == block_bytes) & (np.diff(there) == block_bytes)
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    return np.stack(
        [here[firsts], there[firsts], np.diff(firsts, append=len(here)) * block_bytes], 1
    )
