"""Decides when each batch of one `PagedKV` runs. Any thread may add one.

A batch waits only for older ones, whose deadlines come first, and only for these reasons:

- It shares a page with one of their transfers, and one of the two is a load.
- Enough of them are running in its direction. Those that are far longer do not count, so a short
  batch passes a long one. Saves of like size run one at a time, since they may have the same keys.
- It is a load, and their leases and its own could exceed the client's credit.

A save that has waited so long that it would probably not finish is shed whole, if a newer one is
waiting and its caller allows that. The link thus stays busy with saves that will be kept.
"""

import functools
import itertools
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.client.batch import Batch
from gpucache.client.transfer import TransferState
from gpucache.errors import Cause, Fault, InvalidArgument
from gpucache.memory.spans import Addresses
from gpucache.routing.sharded_client import ShardedClient
from gpucache.routing.transfers.plan import CALL_CREDIT_SHARE

MAX_QUEUED_TRANSFERS = 4096
LOADS_AT_ONCE = 4
FAR_LONGER = 8  # A batch passes those that have more than this many times its bytes.
_SHORT_CREDIT_SHARE = 1 / 32  # Loads this short fit in the credit that longer ones leave.
_LOOK_AHEAD = 64  # The search for a batch that can run stops after this many misfits each way.
_SAVE_MARGIN = 2  # A save needs this many times as long as the last ones took, or is shed.


@dataclass(slots=True, eq=False)
class _Entry:
    """A batch in the queue. One that runs again keeps the `age` of the batch that it was in."""

    batch: Batch
    age: int  # lower for an older batch
    page_ids: Addresses
    blockers: list[TransferState]
    is_after_miss: bool = False  # Such a load may wait for the cold tier, so others pass it.


class TransferQueue:
    """The batches that are waiting or running, which it runs on the client's thread pool.

    `_lock` guards all its state. Every batch that is added ends, whatever happens: one that
    finds the queue full, or no thread, is dropped and counted as a fault.
    """

    def __init__(self, shards: ShardedClient, page_count: int) -> None:
        self._shards = shards
        self._lock = threading.RLock()  # Unlike a Condition's, its `with` cannot be interrupted.
        self._entry_left = threading.Condition(self._lock)
        self._closed = False
        self._ages = itertools.count()
        self._waiting: dict[_Entry, None] = {}  # oldest first
        self._running: dict[_Entry, float] = {}  # with the time at which each began
        self._entries_by_age: Counter[int] = Counter()  # Those of one age share a mark.
        self._transfers = 0
        self._last_saves = deque([(0.0, 1)] * 2, maxlen=2)  # the seconds and the bytes of each
        # For saves and then for loads, this has the number of entries that name each page.
        self._users = np.zeros((2, page_count), np.int32)

    def add(self, batch: Batch, page_ids: Addresses, stream: Any) -> None:
        """Queue a batch with these pages, after the work that is on the engine's stream now."""
        with self._lock:
            if self._closed:
                raise InvalidArgument("these pages are closed; register them again")
            if self._transfers + len(batch.states) > MAX_QUEUED_TRANSFERS:
                batch.drop(Fault(Cause.BUSY, f"{MAX_QUEUED_TRANSFERS} transfers are queued"))
                return
            entry = _Entry(batch, next(self._ages), page_ids, self._blockers(batch, page_ids))
            try:
                self._enter(entry)
                # The first request leaves from this thread, as another can wait long for the GIL.
                if runs_now := self._may_run(entry):
                    self._mark_running(entry)
                    batch.begin()
                batch.states[0].mark.record(stream)
                if runs_now:
                    self._shards.pool.start(functools.partial(self._work, entry))
            except Fault as fault:
                self._drop(entry, fault)
            except BaseException:
                self._drop(entry, None)
                raise

    def close(self) -> None:
        """Refuse new batches, and wait until the others have ended."""
        with self._lock:
            self._closed = True
            self._entry_left.wait_for(lambda: not self._waiting and not self._running)

    def _blockers(self, batch: Batch, page_ids: Addresses) -> list[TransferState]:
        if not self._transfers or not self._users[int(not batch.is_load) :, page_ids].any():
            return []
        named = np.zeros(self._users.shape[1], np.bool_)
        named[page_ids] = True
        return [
            state
            for other in (*self._running, *self._waiting)
            if batch.is_load or other.batch.is_load
            for state in other.batch.states
            if not state.done and named[state.page_ids].any()
        ]

    def _enter(self, entry: _Entry) -> None:
        batch = entry.batch
        self._users[int(batch.is_load), entry.page_ids] += 1
        self._transfers += len(batch.states)
        self._entries_by_age[entry.age] += 1
        self._waiting[entry] = None
        for state in batch.states:
            state.on_dropped = self._on_dropped

    def _leave(self, entry: _Entry) -> None:
        batch = entry.batch
        if entry not in self._waiting and entry not in self._running:  # `_enter` was interrupted.
            return
        self._waiting.pop(entry, None)
        self._running.pop(entry, None)
        self._users[int(batch.is_load), entry.page_ids] -= 1
        self._transfers -= len(batch.states)
        self._entries_by_age[entry.age] -= 1
        if not self._entries_by_age[entry.age]:
            del self._entries_by_age[entry.age]
            batch.states[0].mark.discard()
        self._entry_left.notify_all()

    def _drop(self, entry: _Entry, why: Fault | None) -> None:
        try:
            entry.batch.drop(why)
        finally:
            self._leave(entry)

    def _mark_running(self, entry: _Entry) -> None:
        self._running[entry] = time.monotonic()
        del self._waiting[entry]

    def _on_dropped(self) -> None:
        with self._lock:
            self._advance(takes_one=False)

    def _work(self, first: _Entry) -> None:
        with self._lock:  # An interrupted `add` drops its entry, even if this thread has started.
            entry = first if first in self._running else None
        while entry is not None:
            again = []
            try:
                again = entry.batch.run()
            finally:
                with self._lock:
                    self._end(entry, again)
                    entry = self._advance(takes_one=True)

    def _end(self, entry: _Entry, again: list[Batch]) -> None:
        batch = entry.batch
        if not batch.is_load:
            took_s = time.monotonic() - self._running[entry] - batch.states[0].mark.waited_s
            self._last_saves.append((took_s, max(batch.size_bytes, 1)))
        for each in again:
            self._enter(_Entry(each, entry.age, each.states[0].page_ids.ravel(), [], each.is_alone))
        if again:
            self._waiting = dict.fromkeys(sorted(self._waiting, key=lambda other: other.age))
        self._leave(entry)

    def _advance(self, *, takes_one: bool) -> _Entry | None:
        """Start what can run now. With `takes_one`, return the first for this thread to run."""
        own, misfits = None, [0, 0]  # for saves and for loads
        for entry in list(self._waiting):
            if misfits[entry.batch.is_load] == _LOOK_AHEAD:
                continue
            if entry.batch.is_over:
                self._drop(entry, None)
            elif not self._may_run(entry):
                misfits[entry.batch.is_load] += 1
            elif self._is_too_late(entry):
                self._drop(entry, Fault(Cause.BUSY, "saves come faster than the link takes them"))
            elif takes_one and own is None:
                self._mark_running(own := entry)
            else:
                try:
                    self._shards.pool.start(functools.partial(self._work, entry))
                    self._mark_running(entry)
                except Fault as fault:
                    if self._running:  # That thread comes back for this batch.
                        break
                    self._drop(entry, fault)
        return own

    def _may_run(self, entry: _Entry) -> bool:
        batch = entry.batch
        while entry.blockers and entry.blockers[-1].done:
            entry.blockers.pop()
        if entry.blockers:
            return False
        older = [
            other
            for other in self._running
            if other.age <= entry.age and other.batch.is_load == batch.is_load
        ]
        rivals = sum(
            other.batch.size_bytes <= FAR_LONGER * batch.size_bytes
            and other.is_after_miss <= entry.is_after_miss
            and not other.batch.is_over
            for other in older
        )
        if not batch.is_load:
            return not rivals
        return not older or (rivals < LOADS_AT_ONCE and self._has_credit(entry, older))

    def _has_credit(self, entry: _Entry, older: list[_Entry]) -> bool:
        credit_bytes = self._shards.credit_bytes()
        short_bytes = _SHORT_CREDIT_SHARE * credit_bytes
        most_bytes = CALL_CREDIT_SHARE * credit_bytes
        if entry.batch.size_bytes <= short_bytes:
            return True
        sizes = [each.batch.size_bytes for each in (entry, *older)]
        return sum(min(size, most_bytes) for size in sizes if size > short_bytes) <= most_bytes

    def _is_too_late(self, entry: _Entry) -> bool:
        batch = entry.batch
        if batch.is_load or not batch.may_shed:
            return False
        # One slow save may have met a pause of the server, so the quicker of two is the measure.
        needed_s = _SAVE_MARGIN * min(
            took_s * min(1, batch.size_bytes / size_bytes)
            for took_s, size_bytes in self._last_saves
        )
        if batch.deadline.at - time.monotonic() >= needed_s:
            return False
        saves = (other for other in reversed(self._waiting) if not other.batch.is_load)
        return next(saves) is not entry
