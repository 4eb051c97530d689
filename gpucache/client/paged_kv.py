"""PagedKV: loads blocks into an engine's pages and saves them from there.

The engine's thread checks the arguments, marks its stream and queues the transfer. One worker
thread runs the loads in order, and another the saves. For each lease, a transfer first waits for
any earlier transfer in the other direction that shares a page with it, and for the engine's work
before the mark. Then the blocks move in one of two ways:

- Where the lease's segments can be mapped, the blocks are copied between them and the pages.
- Otherwise they travel by lane and pass through bounce buffers, on a pool of threads.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np

from gpucache.base.threads import ThreadPool, hand_over
from gpucache.client.pages.cpu import CpuPages
from gpucache.client.pages.gpu import GpuPages
from gpucache.client.pages.interface import BOUNCE_BYTES, PageCopy, Pages
from gpucache.client.pages.layout import Layout
from gpucache.client.resources import Resources
from gpucache.client.transfer import Transfer, TransferState
from gpucache.contract import KEY_BYTES, EngineBlockContract, integers, pack_keys
from gpucache.errors import Cause, Fault, InvalidArgument, Unavailable
from gpucache.memory.spans import Addresses, Spans
from gpucache.routing.leases import LeasePipeline
from gpucache.transport.session import HeldLease
from gpucache.transport.shared.attachment import Places
from gpucache.transport.tcp.lanes import lanes_per_shard
from gpucache.transport.tcp.parts import move_in_parts

MAX_QUEUED_TRANSFERS = 4096


class PagedKV:
    """An engine's registered pages, made by `BlockCache.register`. Any thread may call.

    A load and a save of the same page run in the order asked. A fault of a server or of the GPU
    shortens that transfer's result and is counted in `Client.stats`; it raises nothing, and later
    transfers are tried as usual. A forked child must register its pages again.
    """

    def __init__(
        self, client: object, resources: Resources, contract: EngineBlockContract, layout: Layout
    ) -> None:
        self.pages_per_block = layout.pages_per_block
        self._client = client  # A Client closes once nothing refers to it.
        self._shards = resources.shards()
        self._contract = contract
        self._page_count = layout.page_count
        try:
            pages = (
                CpuPages(layout)
                if layout.gpu is None
                else GpuPages(layout, *resources.gpu(layout.gpu))
            )
        except Fault as fault:
            raise Unavailable(f"GPU {layout.gpu} cannot take these pages: {fault}") from None
        self._pages: Pages = pages
        self._tensors = layout.owners
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._closed = False
        # The key of these two is `is_load`. A transfer stays queued until its worker is through.
        self._queued: dict[bool, dict[TransferState, None]] = {True: {}, False: {}}
        self._workers = {
            True: ThreadPoolExecutor(1, "gpucache-load"),
            False: ThreadPoolExecutor(1, "gpucache-save"),
        }
        self._parts_at_once = lanes_per_shard() + 2  # Two are copied while the others travel.
        self._bounce_workers = ThreadPool(2 * (self._parts_at_once - 1), "gpucache-bounce")
        resources.add_pages(self)

    def load(self, keys: Iterable[bytes], page_ids: Any, *, stream: Any = None) -> Transfer:
        """Bring the stored prefix of `keys` into the pages, after the work now queued on `stream`.

        Returns at once. `page_ids` has `pages_per_block` ids for each key.
        """
        return self._queue(keys, page_ids, stream, is_load=True)

    def save(self, keys: Iterable[bytes], page_ids: Any, *, stream: Any = None) -> Transfer:
        """Store the pages of the keys that are not stored yet, after the work now on `stream`.

        Returns at once. Do not write to the pages until the transfer is done or cancelled.
        """
        return self._queue(keys, page_ids, stream, is_load=False)

    def close(self) -> None:
        """Wait for the transfers, and release the tensors."""
        if self._pid != os.getpid():
            return
        with self._lock:
            first, self._closed = not self._closed, True
        for worker in (*self._workers.values(), self._bounce_workers):
            worker.shutdown()
        if first:
            self._pages.close()
            self._tensors.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _queue(
        self, keys: Iterable[bytes], page_ids: Any, stream: Any, *, is_load: bool
    ) -> Transfer:
        if self._pid != os.getpid():
            raise InvalidArgument("these pages were registered before a fork; register them again")
        packed, deadline = pack_keys(keys), self._shards.deadline().cancellable()
        # A worker spins while it waits for the GPU, so it may as well spin for a reply too.
        spin = self._pages.device is not None
        leases = self._shards.transfer(
            self._contract, packed, is_fill=not is_load, deadline=deadline, spin=spin
        )
        with self._lock, contextlib.ExitStack() as undo:
            if self._closed:
                raise InvalidArgument("these pages are closed; register them again")
            queued = self._queued[is_load]
            undo.callback(leases.close)
            # The first request leaves from this thread, since a worker can wait long for the GIL.
            # A Get is sent before the page ids are checked, to save time. A ReservePut may evict
            # blocks, so it is sent only after they have passed.
            is_next = all(each.done for each in queued)
            if is_next and is_load:
                leases.ask_early()
            ids = self._checked(page_ids, len(packed) // KEY_BYTES, distinct=is_load)
            if is_next and not is_load:
                leases.ask_early()
            state = TransferState(
                self._pages, self._contract.layers, ids, deadline, is_load=is_load
            )
            undo.callback(state.finish, 0)
            try:
                if len(queued) >= MAX_QUEUED_TRANSFERS:
                    raise Fault(Cause.BUSY, f"{MAX_QUEUED_TRANSFERS} transfers are queued")
                state.mark(stream)
                self._hand_over(state, leases)
            except Fault as fault:
                self._shards.recorder.fault(fault)
            else:
                queued[state] = None
                undo.pop_all()
        return Transfer(state)

    def _hand_over(self, state: TransferState, leases: LeasePipeline) -> None:
        run = functools.partial(self._run, state, leases, [*self._queued[not state.is_load]])
        try:
            hand_over(self._workers[state.is_load], run)
        except RuntimeError as why:
            raise Fault(Cause.BUSY, f"there is no thread for a transfer: {why}") from None

    def _checked(self, page_ids: Any, blocks: int, *, distinct: bool) -> Addresses:
        ids = integers("page_ids", page_ids)
        if len(ids) != blocks * self.pages_per_block:
            raise InvalidArgument(
                f"{blocks} keys of {self.pages_per_block} page(s) each need "
                f"{blocks * self.pages_per_block} page ids, not {len(ids)}"
            )
        # Seen as unsigned, a negative id is too large, so one comparison checks both bounds.
        if len(wrong := ids[ids.view(np.uint64) >= self._page_count]):
            raise InvalidArgument(
                f"page ids must be from 0 to {self._page_count - 1}, not {wrong[0]}"
            )
        if distinct and len(set(ids.tolist())) < len(ids):
            raise InvalidArgument(f"page {np.bincount(ids).argmax()} is named twice in one load")
        return ids.reshape(blocks, self.pages_per_block)

    def _run(
        self, state: TransferState, leases: LeasePipeline, earlier: list[TransferState]
    ) -> None:
        """Run one transfer on its worker. `earlier` has those of the other direction before it."""

        def mover(lease: HeldLease) -> AbstractContextManager[int]:
            for other in earlier:
                if not other.done and np.isin(state.page_ids, other.page_ids).any():
                    state.deadline.wait_for(other.wait)
            state.wait_for_engine(state.deadline)
            return self._moving(state, lease)

        try:
            if state.start():
                state.poll_engine()  # This overlaps the first request's round trip.
                state.finish(leases.run(mover))
        except BaseException as error:  # noqa: BLE001 - `result` raises it
            state.finish(error)
        finally:
            leases.close()
            with self._lock:
                del self._queued[state.is_load][state]

    @contextlib.contextmanager
    def _moving(self, state: TransferState, lease: HeldLease) -> Iterator[int]:
        """Copy one lease's blocks, as a `Mover` does."""
        page_ids = state.page_ids[lease.grant.positions]
        with lease.mapped(self._pages.device) as places:
            if places is None:
                yield self._move_by_lane(lease, page_ids)
                return
            on_layers = state.layers_arrived if state.is_load and lease.is_last else None
            job = PageCopy(places, page_ids, state.is_load, lease.deadline, on_layers)
            with self._pages.copying(job):
                yield len(page_ids)

    def _move_by_lane(self, lease: HeldLease, page_ids: Addresses) -> int:
        """Move a lease's blocks in parallel parts, so that the lanes never wait for a copy."""
        size, is_load, deadline = lease.grant.block_bytes, not lease.grant.is_fill, lease.deadline

        def copy(address: int, first: int, count: int) -> None:
            places = Places(address + np.arange(count) * size, np.zeros(count, np.bool_))
            job = PageCopy(places, page_ids[first : first + count], is_load, deadline)
            with self._pages.copying(job):
                pass

        def move_part(first: int, count: int) -> int:
            with self._pages.bounce(max(size, BOUNCE_BYTES), deadline, to_pages=is_load) as address:
                if not is_load:
                    copy(address, first, count)
                moved = lease.move_by_lane(first, Spans.at(address, count * size))
                if is_load and moved:
                    copy(address, first, moved)
                return moved

        parts = range(0, len(page_ids), max(1, BOUNCE_BYTES // size))
        good, fault = move_in_parts(
            parts, move_part, self._bounce_workers, self._parts_at_once, deadline
        )
        if fault:
            self._shards.recorder.fault(fault)
        return good
