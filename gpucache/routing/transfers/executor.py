"""Runs the plan of one get or put, on the caller's thread and the pool's."""

import contextlib
import dataclasses
import functools

import numpy as np

from gpucache.base.threads import ThreadPool
from gpucache.contract import KEY_BYTES, prefix_length
from gpucache.routing.owners import PartGroups, ShardPart
from gpucache.routing.transfers.leases import LeasePipeline
from gpucache.routing.transfers.plan import Branch, Call

# A shard that has granted nothing after this share of the time is left out, so that the others'
# blocks can still move. The share exceeds the half for which a shard may let a request wait.
_GRANT_SHARE = 0.6


class Executor:
    """A get or a put whose leases are yet to be taken. Whoever makes one must close it.

    One thread at a time may call it. The keys are routed by the first `ask_early` or `run`, so a
    transfer that waited in a queue uses the epoch of that moment. Branches fail independently.
    """

    def __init__(self, branches: list[Branch], call: Call, keys: bytes, pool: ThreadPool) -> None:
        self._branches = [_BranchRun(branch, call, keys, pool) for branch in branches]
        self._pool = pool

    def ask_early(self) -> None:
        """Send the first requests now, if that needs no waiting. Any failure is left for `run`."""
        for branch in self._branches:
            branch.ask_early()

    def run(self) -> int:
        """Move the blocks, and return the length of the prefix that was read or is stored.

        Nothing is still moving when this returns or raises.
        """
        return max(self._pool.run([branch.run for branch in self._branches]))

    def close(self) -> None:
        """Release the remaining leases. `run` leaves that out, so that its result comes sooner."""
        for branch in self._branches:
            branch.close()


class _BranchRun:
    """One branch under way: a source at a time, and a `LeasePipeline` for each of its shards.

    One thread at a time calls it. A shard that fails ends the source's prefix at its first key that
    did not move. A get skips the blocks after a miss that it knows of, while a put stores them.

    A put learns that a block does not fit its form only once it has a slot. It skips such blocks,
    and stops after that lease. It then puts the chain as far as them in the other form, which
    stores just them. Then it begins again, since they may have evicted the blocks behind them.
    """

    def __init__(self, sources: Branch, call: Call, keys: bytes, pool: ThreadPool) -> None:
        self._sources = sources
        self._first_call, self._chain = call, keys
        self._pool = pool
        self._part_groups: PartGroups | None = None
        self._pipelines: list[LeasePipeline] = []
        self._begin_pass(len(keys) // KEY_BYTES, call.is_packed)

    def ask_early(self) -> None:
        if not self._source.searches:
            self._next_group()

    def run(self) -> int:
        is_packed, total, stored = self._first_call.is_packed, len(self._chain) // KEY_BYTES, 0
        while True:
            count, skipped = self._run_pass()
            if not skipped or skipped[0] < stored:
                return max(stored, min([count, *skipped]))
            self._begin_pass(end := skipped[-1] + 1, not is_packed)
            count, skipped_again = self._run_pass()
            stored = max(skipped[0], min([count, *skipped_again]))
            if stored < end or stored == total:
                return stored
            self._begin_pass(total, is_packed)

    def _begin_pass(self, blocks: int, is_packed: bool) -> None:
        self.close()
        self._whole_call, self._all_keys = self._first_call, self._chain[: blocks * KEY_BYTES]
        if self._first_call.is_fill:
            self._whole_call = dataclasses.replace(
                self._first_call, is_packed=is_packed, skipped=[]
            )
        self._turn_to(0, 0)

    def _run_pass(self) -> tuple[int, list[int]]:
        """Return the length of the prefix, and the positions in it that were only skipped."""
        done = self._run_source()
        for index in range(1, len(self._sources)):
            # After `wait_layer`, an engine may have read a damaged block that no copy can mend.
            if done * KEY_BYTES == len(self._all_keys) or self._call.may_have_damage:
                break
            if self._sources[index].takes_over(after := self._call.fell_short, done):
                self.close()
                self._turn_to(index, done)
                self._call.after = after
                done += self._run_source()
        return done, sorted(each for each in self._whole_call.skipped if each < done)

    def close(self) -> None:
        self._close_pipelines()
        part_groups, self._part_groups = self._part_groups, None
        if part_groups is not None:
            part_groups.close()

    def _turn_to(self, index: int, done: int) -> None:
        self._source, self._keys = self._sources[index], self._all_keys[done * KEY_BYTES :]
        self._call = self._whole_call
        if len(self._sources) > 1:
            is_final = index + 1 == len(self._sources)
            self._call = dataclasses.replace(self._call, start=done, is_final=is_final)

    def _run_source(self) -> int:
        if self._part_groups is None:
            self._next_group()
        count, is_fill = len(self._keys) // KEY_BYTES, self._call.is_fill
        if self._pipelines and self._pipelines[0].part.positions is None:
            (only,) = self._pipelines
            wanted = is_fill or self._call.is_final or self._first_miss(count) > 0
            return only.run() if wanted else 0
        good, end = np.zeros(count, np.bool_), count
        while pipelines := self._pipelines:
            if not is_fill:
                end = self._first_miss(end)
                pipelines = [pipeline for pipeline in pipelines if pipeline.stop_at(end)]
            counts = self._pool.run([pipeline.run for pipeline in pipelines])
            for pipeline, moved in zip(pipelines, counts, strict=True):
                good[pipeline.part.first(moved)] = True
                if not is_fill and moved < pipeline.part.size:
                    end = min(end, pipeline.part.position(moved))
            self._next_group(end)
        return prefix_length(good)

    def _next_group(self, end: int | None = None) -> None:
        self._close_pipelines()
        self._part_groups = self._part_groups or self._source.parts(self._call, self._keys)
        parts: list[ShardPart] = next(self._part_groups, [])
        self._pipelines = [
            LeasePipeline(part, self._call)
            for part in parts
            if end is None or part.position(0) < end
        ]
        for pipeline in self._pipelines:
            pipeline.ask_early()

    def _first_miss(self, end: int) -> int:
        """Wait for each shard's first grant, and return where the prefix ends at the latest.

        This comes before any bytes move, because no block after a miss is worth moving.
        """
        deadline = self._call.deadline.share(_GRANT_SHARE)
        unasked = [each for each in self._pipelines if not each.has_asked]
        self._pool.run([functools.partial(each.ask, deadline) for each in unasked])
        for each in self._pipelines:
            if each.part.position(0) < end and (miss := each.first_miss(deadline)) is not None:
                end = min(end, miss)
        return end

    def _close_pipelines(self) -> None:
        pipelines, self._pipelines = self._pipelines, []
        with contextlib.ExitStack() as closing:
            for pipeline in reversed(pipelines):
                closing.callback(pipeline.close)
