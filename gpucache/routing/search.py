"""One call's lookups: the local server if there is one, then the owners. Any thread."""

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

_PROMPT_SHARE = 0.01  # of the timeout


class Search:
    def __init__(
        self,
        turns: list[tuple[Owners, Deadline]],
        fan_out: FanOut,
        recorder: StatsRecorder,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
    ) -> None:
        self._turns = turns
        self._prompt_until = turns[-1][1].share(_PROMPT_SHARE).at
        self._fan_out = fan_out
        self._recorder = recorder
        self._contracts = contracts
        self._keys = keys
        self._refill = False
        self._present: Flags = np.zeros(len(keys) // KEY_BYTES, np.bool_)

    def run(self) -> Flags:
        while self._unfinished():
            source, deadline = self._turns.pop(0)
            source.await_refresh(deadline)
            epoch = source.epoch
            self._look(source, deadline)
            if source.refreshing or source.epoch != epoch:  # a lookup pins nothing: ask again
                source.await_refresh(deadline)
                self._look(source, deadline)
        return self._present

    def start(self) -> Future[Flags]:
        """Never waits. It takes a thread only to connect to a fleet's shard, or to refresh."""
        result: Future[Flags] = Future()
        result.set_running_or_notify_cancel()
        self._refill = True  # an engine's scheduler asks this way, and loads next
        self._go_on(result)
        return result

    def _unfinished(self) -> bool:
        return bool(self._turns) and not self._present.all()

    def _look(self, source: Owners, deadline: Deadline) -> None:
        with contextlib.closing(source.part_groups(self._keys)) as part_groups:
            for parts in part_groups:
                lookup = Lookup(self._contracts, parts, self._present, refill=self._refill)
                lookup.ask_early()
                lookup.finish(self._fan_out, deadline)

    def _go_on(self, result: Future[Flags]) -> None:
        if not self._unfinished():
            result.set_result(self._present)
            return
        source = self._turns[0][0]
        part_groups = source.part_groups(self._keys)
        parts = next(part_groups, [])
        at_once = isinstance(source, OneServer) or (
            not source.refreshing
            and sum(part.size for part in parts) == len(self._present)
            and all(part.shard.connected or part.shard.is_down for part in parts)
        )
        if at_once:
            lookup = Lookup(self._contracts, parts, self._present, refill=True, calls_back=True)
            lookup.ask_early()
            lookup.when_answered(functools.partial(self._answered, lookup, part_groups, result))
        else:
            part_groups.close()
            self._hand_over(result)

    def _answered(self, lookup: Lookup, part_groups: PartGroups, result: Future[Flags]) -> None:
        source, deadline = self._turns[0]
        try:
            with contextlib.closing(part_groups):
                lookup.collect(deadline)
        except Error as mistake:
            result.set_exception(mistake)
            return
        if source.refreshing:
            self._hand_over(result)
            return
        del self._turns[0]
        # With no thread to wait, only a request's own timeout ends it, and that begins afresh.
        if self._unfinished() and deadline.scheduler.now() > self._prompt_until:
            self._hand_over(result)
        else:
            self._go_on(result)

    def _hand_over(self, result: Future[Flags]) -> None:
        def run() -> None:
            try:
                present = self.run()
            except Exception as error:  # noqa: BLE001 - it goes to whoever waits for the result
                result.set_exception(error)
            else:
                result.set_result(present)

        try:
            self._fan_out.start(run)
        except Fault as fault:
            self._recorder.fault(fault)
            result.set_result(self._present)
