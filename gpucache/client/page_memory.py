"""An engine's pages as the caller's end of a transfer, on the threads that run that transfer.

Blocks that are mapped are copied straight between their segments and the pages. Those that travel
by lane pass through bounce buffers.
"""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.client.pages.interface import BOUNCE_BYTES, PageCopy, Pages
from gpucache.client.transfer import Mark
from gpucache.cuda.device import Device
from gpucache.memory.spans import Addresses, Spans
from gpucache.routing.sharded_client import ShardedClient
from gpucache.transport.data_path import Grant, Places, Stream
from gpucache.transport.parts import lanes_per_shard, move_in_parts

# A batch's load is queued in slices with this much host memory each, which take about 6 ms over
# PCIe. Its transfers can end after any slice, and another load can come in between two.
SLICE_BYTES = 256 << 20
_LAST_COPY_S = 0.1


class PageMemory:
    """The `Memory` of one `Batch`. Several threads may copy at once, each for its own grant.

    No copy begins before the engine's marked work is done. After a copy has failed, its pages may
    hold anything, and neither callback has heard that they are loaded.

    A load may have one of two callbacks. `on_layers` is that of `PageCopy`, and speaks for the
    whole load. `on_blocks` gets the positions of blocks whose pages are complete and verified.
    """

    def __init__(
        self,
        pages: Pages,
        page_ids: Addresses,
        mark: Mark,
        shards: ShardedClient,
        *,
        is_background: bool,
        on_layers: Callable[[int, list[int]], None] | None = None,
        on_blocks: Callable[[Addresses], None] | None = None,
    ) -> None:
        self.is_background = is_background
        self._pages = pages
        self._page_ids = page_ids
        self._mark = mark
        self._shards = shards
        self._on_layers = on_layers
        self._on_blocks = on_blocks
        self._awaited = np.ones(len(page_ids), np.bool_)  # the blocks with no copy queued yet
        self._latest_copies: dict[int, contextlib.ExitStack] = {}  # by thread

    @property
    def device(self) -> Device | None:
        return self._pages.device

    def end_at(self, position: int) -> None:
        self._awaited[position:] = False

    @contextlib.contextmanager
    def copying(self, grant: Grant, places: Places, deadline: Deadline) -> Iterator[int]:
        self._mark.wait(deadline)
        with contextlib.ExitStack() as copies:
            for chosen in self._slices(grant, places):
                latest = copies.enter_context(contextlib.ExitStack())
                latest.enter_context(self._copying(grant, chosen, places, deadline))
                if self._on_blocks:
                    self._end_the_one_before(latest)
            yield len(grant.positions)

    def stream(self, grant: Grant, move: Stream, deadline: Deadline) -> int:
        """Move the blocks in parallel parts, so that the lanes never wait for a copy."""
        self._mark.wait(deadline)
        size, is_load = grant.block_bytes, not grant.is_fill
        # A slow link uses up all the time, and the blocks that it has brought must still be copied.
        copy_by = dataclasses.replace(deadline, at=deadline.at + _LAST_COPY_S * is_load)

        def copy(address: int, first: int, count: int) -> None:
            places = Places(address + np.arange(count) * size, np.zeros(count, np.bool_))
            chosen, device = slice(first, first + count), self.device
            page_ids = self._page_ids[grant.positions[chosen]]
            checks = (grant.checks if device else grant.checks.without_crcs())[chosen]
            job = PageCopy(places, page_ids, is_load, copy_by, None, grant.is_packed, checks)
            with device.current() if device else contextlib.nullcontext(), self._pages.copying(job):
                pass
            self._note_loaded(grant, chosen)

        def move_part(first: int, count: int) -> int:
            with self._pages.bounce(max(size, BOUNCE_BYTES), deadline, to_pages=is_load) as address:
                if not is_load:
                    copy(address, first, count)
                moved = move(first, Spans.at(address, count * size))
                if is_load and moved:
                    copy(address, first, moved)
                return moved

        total, step, pool = len(grant.positions), max(1, BOUNCE_BYTES // size), self._shards.pool
        # Two parts are copied while the others travel.
        good, fault = move_in_parts(total, lambda: step, move_part, pool, lanes_per_shard() + 2)
        if fault:
            self._shards.recorder.fault(fault)
        self._awaited[grant.positions[:good]] = False
        return good

    def _end_the_one_before(self, latest: contextlib.ExitStack) -> None:
        """Report the blocks of this thread's last copy, which may be those of an earlier grant."""
        thread = threading.get_ident()
        earlier, self._latest_copies[thread] = self._latest_copies.get(thread), latest
        if earlier is not None:
            try:
                earlier.close()
            except BaseException as error:
                earlier.callback(_raise, error)  # Its own grant must fail too.
                raise

    def _slices(self, grant: Grant, places: Places) -> list[slice]:
        count, step = len(grant.positions), max(1, SLICE_BYTES // grant.block_bytes)
        if self._on_blocks is None or count <= step:
            return [slice(None)]
        starts = np.flatnonzero(~places.on_gpu)[step::step].tolist()
        return [slice(*each) for each in itertools.pairwise([0, *starts, count])]

    @contextlib.contextmanager
    def _copying(
        self, grant: Grant, chosen: slice, places: Places, deadline: Deadline
    ) -> Iterator[None]:
        positions = grant.positions[chosen]
        # A layer's events follow all that was queued before them, so only the last copy has any.
        on_layers = self._on_layers if self._on_layers and self._is_last(positions) else None
        job = PageCopy(
            Places(places.addresses[chosen], places.on_gpu[chosen]),
            self._page_ids[positions],
            not grant.is_fill,
            deadline,
            on_layers,
            grant.is_packed,
            grant.checks[chosen],
        )
        try:
            with self._pages.copying(job):
                self._awaited[positions] = False
                yield
        except BaseException:
            self._awaited[positions] = True  # Another source may yet be asked for them.
            raise
        self._note_loaded(grant, chosen)

    def _note_loaded(self, grant: Grant, chosen: slice) -> None:
        if self._on_blocks:
            self._on_blocks(grant.positions[chosen][~grant.checks.rejected[chosen]])

    def _is_last(self, positions: Addresses) -> bool:
        others = self._awaited.copy()
        others[positions] = False
        return not others.any()


def _raise(error: BaseException) -> None:
    raise error
