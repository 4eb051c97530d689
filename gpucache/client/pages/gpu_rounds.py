"""The table that tells the kernels one round's blocks, and brings back what they found."""

import threading
from dataclasses import dataclass

import numpy as np

from gpucache.client.pages.gpu_plan import Band, Plan
from gpucache.client.pages.interface import PageCopy
from gpucache.cuda.device import Device
from gpucache.memory.spans import Addresses, array_at

TABLE_WORDS = 1 << 17


def round_blocks(pages_per_block: int) -> int:
    """A table has an address, a result and the page ids for each block."""
    return TABLE_WORDS // (2 + pages_per_block)


class Completion:
    """The end of a round that was queued whole. Any thread may wait, and may try again.

    The first to see the end copies `results` out of the table, which the next round may then use.
    """

    def __init__(self, events: list[int], results: Addresses, *, is_on_ring: bool) -> None:
        self.results = results
        self.is_on_ring = is_on_ring  # whether the round may still have work on a slot's stream
        self._events = events
        self._lock = threading.Lock()

    def wait(self, device: Device) -> None:
        # A table's events are recorded again only after they have happened.
        for event in self._events:
            device.wait_for(event)
        with self._lock:
            if self._events:
                self.results, self._events, self.is_on_ring = self.results.copy(), [], False


@dataclass(slots=True)
class Table:
    """Room for one round, which is reused once that is done. The copier's lock guards it."""

    on_device: int
    on_host: int
    events: list[int]  # There is one for each stream.
    latest: Completion | None = None


class Round:
    """Some blocks of a copy, which it writes to a free table. The copy's own thread calls it.

    They are in the table's order: first those on the GPU, and then those on the host.
    """

    def __init__(self, job: PageCopy, plan: Plan, chosen: slice, table: Table) -> None:
        self.job, self.plan, self.table = job, plan, table
        self._checks = checks = job.checks[chosen] if job.checks else None
        self._has_crcs = checks is not None and checks.wants_crcs
        self._may_overflow = job.is_packed and not job.to_pages
        addresses, page_ids = job.places.addresses[chosen], job.page_ids[chosen]
        count, on_gpu = len(addresses), job.places.on_gpu[chosen]
        self.on_gpu = int(np.count_nonzero(on_gpu))
        self._order: Addresses | slice = slice(None)
        if self.on_gpu < count:  # In address order, host blocks make the longest stretches.
            self._order = np.lexsort((addresses, ~on_gpu))
        self.addresses = addresses[self._order]
        self.table_bytes = 8 * (2 * count + page_ids.size)
        words = array_at(table.on_host, self.table_bytes).view(np.int64)
        words[:count], words[count : 2 * count] = 0, self.addresses
        words[2 * count :] = page_ids[self._order].ravel()
        self.results = words[:count]

    def job_fields(
        self, band: Band, first: int, count: int, staged: tuple[int, int] | None
    ) -> tuple[int, ...]:
        """The kernels' `Job`. `staged` is the first block's address and the pitch, in the ring."""
        table, total, per_block = self.table, len(self.addresses), self.job.page_ids.shape[1]
        return (
            *self.plan.layout_fields,
            self.plan.factors_at if self._has_crcs else 0,
            band.first_frame,
            band.frame_count,
            count,
            *((0, *staged) if staged else (table.on_device + 8 * (total + first), 0, 0)),
            table.on_device + 8 * (2 * total + first * per_block),
            per_block,
            table.on_device + 8 * first,
            table.on_host + 8 * first if self._has_crcs or self._may_overflow else 0,
        )

    def note(self, completion: Completion) -> None:
        """Fill in the copy's checks, once the round has been waited for."""
        if self._checks is None or not (self._has_crcs or self._may_overflow):
            return
        results = np.empty_like(completion.results)
        results[self._order] = completion.results
        crcs, frames = results.view(np.uint32).reshape(-1, 2).T
        if self._may_overflow:
            self._checks.rejected[:] = frames != self.plan.frames
        if self._has_crcs:
            self._checks.note_crcs(0, crcs ^ np.uint32(self.plan.crc_of_zeros))
