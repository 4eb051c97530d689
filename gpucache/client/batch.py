"""Runs several loads, or several saves, as one get or put.

The transfers' keys are laid end to end, so a shard gets one request for all of them. A get or put
gives one prefix. The transfers that lie wholly within it are complete, and each of the others then
runs again by itself, so that one transfer's miss, fault or cancel costs the others only time.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.client.page_memory import PageMemory
from gpucache.client.pages.interface import Pages
from gpucache.client.transfer import TransferState
from gpucache.contract import KEY_BYTES, EngineBlockContract, prefix_length
from gpucache.errors import Fault
from gpucache.memory.spans import Addresses
from gpucache.routing.sharded_client import ShardedClient
from gpucache.routing.transfers.executor import Executor
from gpucache.routing.transfers.plan import Call, Coding
from gpucache.routing.transfers.terms import MixedTerms

_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True, slots=True)
class Ends:
    """The two ends of all the transfers of one `PagedKV`."""

    shards: ShardedClient
    contract: EngineBlockContract
    pages: Pages
    coding: Coding


@dataclass(frozen=True, slots=True)
class _Member:
    """A transfer's place in its batch. Its blocks from `skipped` on are at `start` to `stop`."""

    state: TransferState
    start: int
    stop: int
    skipped: int


class Batch:
    """Transfers in one direction that were queued together, with one mark and one deadline.

    One thread at a time calls `begin` and then `run`, or else `drop`. After either of those two,
    each transfer is finished, unless it is in one of the batches that `run` returns.

    With `is_alone`, the batch has one transfer, whose result is final. A load then also waits for
    the cold tier. `is_urgent` marks a lone `load` or `save`, whose caller is likely to be waiting:
    it spins for replies beside a GPU, and a load reports its layers.
    """

    def __init__(
        self,
        owner: object,
        ends: Ends,
        states: list[TransferState],
        deadline: Deadline,
        *,
        is_load: bool,
        is_alone: bool,
        is_urgent: bool = False,
        may_shed: bool = True,
    ) -> None:
        self.states = states
        self.deadline = deadline.cancellable()
        self.is_load = is_load
        self.size_bytes = sum(len(each.page_ids) for each in states) * ends.contract.block_bytes
        self._owner = owner  # While this `PagedKV` lives, its client waits for it before it closes.
        self._ends = ends
        self.is_alone = is_alone
        self.may_shed = may_shed
        self._is_urgent = is_urgent
        self._members: list[_Member] = []
        self._executor: Executor | None = None
        self._lock = threading.Lock()
        self._stops = self._blocks_left = _NONE  # for each member

    @property
    def is_over(self) -> bool:
        return all(state.done for state in self.states)

    def begin(self) -> None:
        """Take the transfers that have not been cancelled, and send their first requests."""
        states = [each for each in self.states if each.start(self.deadline)]
        if not states:
            return
        ends, members = self._ends, list(_laid_out(states, is_load=self.is_load))
        self._members = members
        chains = [each.state.keys[each.skipped * KEY_BYTES :] for each in members]
        page_ids = np.concatenate([each.state.page_ids[each.skipped :] for each in members])
        is_provisional = self.is_load and not self.is_alone
        if self.is_load and len(members) > 1:
            self._stops = np.array([each.stop for each in members])
            self._blocks_left = np.array([each.stop - each.start for each in members])
        memory = PageMemory(
            ends.pages,
            page_ids,
            states[0].mark,
            ends.shards,
            is_background=not self._is_urgent,
            on_layers=states[0].layers_arrived if self.is_load and self._is_urgent else None,
            on_blocks=self._loaded if self.is_load and not self._is_urgent else None,
        )
        spin = self._is_urgent and ends.pages.device is not None
        call = Call(ends.contract, not self.is_load, memory, self.deadline, spin, is_provisional)
        terms = [each.state.terms for each in members]
        call.terms = terms[0] if len(set(terms)) == 1 else MixedTerms(chains, terms)
        call.coding = ends.coding
        self._executor = ends.shards.transfer(call, b"".join(chains))
        self._executor.ask_early()

    def run(self) -> list["Batch"]:
        """Move the blocks, and return a batch for each transfer that is to run again."""
        try:
            if not self._members:
                self.begin()
            if self._executor is None:
                return []
            with contextlib.ExitStack() as using:
                if device := self._ends.pages.device:
                    with contextlib.suppress(Fault):  # Each copy then meets the fault itself.
                        using.enter_context(device.current())
                return self._conclude(self._executor.run())
        except BaseException as error:  # noqa: BLE001 - `Transfer.result` raises it
            for state in self.states:
                state.finish(error)
            return []
        finally:
            self._close()

    def drop(self, why: Fault | None) -> None:
        """Finish each transfer with the blocks that it has, and count `why` for it."""
        for state in self.states:
            if why and not state.done:
                self._ends.shards.recorder.fault(why)
            state.finish(state.good)
        self._close()

    def _close(self) -> None:
        executor, self._executor = self._executor, None  # It refers to this batch.
        if executor is not None:
            executor.close()

    def _loaded(self, positions: Addresses) -> None:
        if len(self._members) == 1:
            return
        counts = np.bincount(self._stops.searchsorted(positions, "right"), None, len(self._stops))
        with self._lock:
            self._blocks_left -= counts
            # The last ones end with the batch, so that the client's stats include their blocks.
            complete = (counts > 0) & (self._blocks_left == 0) & self._blocks_left.any()
        for index in np.flatnonzero(complete).tolist():
            state = self._members[index].state
            state.finish(len(state.page_ids))

    def _conclude(self, count: int) -> list["Batch"]:
        is_final = self.is_alone or (not self.is_load and len(self._members) == 1)
        is_final = is_final or self.deadline.scheduler.now() >= self.deadline.at
        again = []
        for member in self._members:
            state, blocks = member.state, len(member.state.page_ids)
            if count >= member.start:
                state.good = max(state.good, min(blocks, member.skipped + count - member.start))
            if state.done or state.good == blocks or is_final or not state.pause():
                state.finish(state.good)
            else:
                # Only the transfer in which the prefix ended is known to lack a block.
                kind = {"is_load": self.is_load, "is_alone": count >= member.start}
                kind["may_shed"] = self.may_shed
                again.append(Batch(self._owner, self._ends, [state], self.deadline, **kind))
        return again


def _laid_out(states: list[TransferState], *, is_load: bool) -> Iterator[_Member]:
    """Put short loads first, without what they have already.

    Of saves, leave out each head that an earlier one has too. Every block then follows the blocks
    before it in its chain, which is all that a server needs to evict tails first.
    """
    position, before = 0, b""
    for state in sorted(states, key=lambda each: len(each.keys) if is_load else each.keys):
        skipped = state.good if is_load else _common_blocks(before, state.keys)
        start, position = position, position + len(state.page_ids) - skipped
        yield _Member(state, start, position, skipped)
        before = state.keys


def _common_blocks(one: bytes, other: bytes) -> int:
    if not one or one[:KEY_BYTES] != other[:KEY_BYTES]:
        return 0
    words = min(len(one), len(other)) // 8
    equal = np.frombuffer(one, np.uint64, words) == np.frombuffer(other, np.uint64, words)
    return prefix_length(equal) * 8 // KEY_BYTES
