"""One whole lookup call, which asks the local server if there is one, and then the owners."""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES, EngineBlockContract
from gpucache.errors import Error, Fault
from gpucache.routing.fan_out import FanOut
from gpucache.routing.lookup import Lookup
from gpucache.routing.owners import Flags, OneServer, Owners, PartGroups
from gpucache.transport.stats import StatsRecorder

_PROMPT_SHARE = 0.01  # A reply within this share of the timeout took no noticeable time.


class Search:
    """Asks each source in turn until all keys are found. Call either `run` or `start`, once.

    `run` blocks the caller's thread. After `start`, the search passes from the caller to the
    threads that read the replies, or to a fan-out thread, but only one has it at a time. A source
    that fails is counted and finds nothing, and the next is still asked. A lookup that meets a new
    epoch is made once more.
    """

    def __init__(
        self,
        sources: list[tuple[Owners, Deadline]],
        fan_out: FanOut,
        recorder: StatsRecorder,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
    ) -> None:
        self._sources = sources
        self._prompt_until = sources[-1][1].share(_PROMPT_SHARE).at
        self._fan_out = fan_out
        self._recorder = recorder
        self._contracts = contracts
        self._keys = keys
        self._refill = False
        self._present: Flags = np.zeros(len(keys) // KEY_BYTES, np.bool_)

    def run(self) -> Flags:
        while self._unfinished():
            source, deadline = self._sources.pop(0)
            source.await_refresh(deadline)
            epoch = source.epoch
            self._ask(source, deadline)
            # A lookup pins nothing, so it is safe to repeat under the new epoch.
            if source.refreshing or source.epoch != epoch:
                source.await_refresh(deadline)
                self._ask(source, deadline)
        return self._present

    def start(self) -> Future[Flags]:
        """Begin the search without waiting. It takes a thread only for a step that must block."""
        result: Future[Flags] = Future()
        result.set_running_or_notify_cancel()
        self._refill = True  # An engine's scheduler asks this way, and will load the blocks next.
        self._advance(result)
        return result

    def _unfinished(self) -> bool:
        return bool(self._sources) and not self._present.all()

    def _ask(self, source: Owners, deadline: Deadline) -> None:
        with contextlib.closing(source.part_groups(self._keys)) as part_groups:
            for parts in part_groups:
                lookup = Lookup(self._contracts, parts, self._present, refill=self._refill)
                lookup.ask_early()
                lookup.finish(self._fan_out, deadline)

    def _advance(self, result: Future[Flags]) -> None:
        if not self._unfinished():
            result.set_result(self._present)
            return
        source = self._sources[0][0]
        part_groups = source.part_groups(self._keys)
        parts = next(part_groups, [])
        needs_no_thread = isinstance(source, OneServer) or (
            not source.refreshing
            and sum(part.size for part in parts) == len(self._present)
            and all(part.shard.connected or part.shard.is_down for part in parts)
        )
        if needs_no_thread:
            lookup = Lookup(self._contracts, parts, self._present, refill=True, calls_back=True)
            lookup.ask_early()
            lookup.when_answered(functools.partial(self._answered, lookup, part_groups, result))
        else:
            part_groups.close()
            self._run_on_thread(result)

    def _answered(self, lookup: Lookup, part_groups: PartGroups, result: Future[Flags]) -> None:
        source, deadline = self._sources[0]
        try:
            with contextlib.closing(part_groups):
                lookup.collect(deadline)
        except Error as mistake:
            result.set_exception(mistake)
            return
        if source.refreshing:
            self._run_on_thread(result)
            return
        del self._sources[0]
        # Without a waiting thread, the next request would get a whole timeout of its own. Once
        # noticeable time has passed, only a thread can keep the call within its deadline.
        if self._unfinished() and deadline.scheduler.now() > self._prompt_until:
            self._run_on_thread(result)
        else:
            self._advance(result)

    def _run_on_thread(self, result: Future[Flags]) -> None:
        def run() -> None:
            try:
                present = self.run()
            except Exception as error:  # noqa: BLE001 - the future carries the error
                result.set_exception(error)
            else:
                result.set_result(present)

        try:
            self._fan_out.start(run)
        except Fault as fault:
            self._recorder.fault(fault)
            result.set_result(self._present)
