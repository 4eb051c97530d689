"""Gathers the saves of several steps into one batch. The scheduler's thread runs it. No I/O.

A batch costs the engine about the same whatever its size, and nobody waits for a save.
"""

from gpucache.engines.vllm.messages import BlockRun

HOLD_S = 0.1


class HeldSaves:
    """Runs of computed blocks that no worker has been told to save yet.

    Only the scheduler's thread calls it. Before any step that overwrites a page for which `reads`
    is true, the owner must `take` the runs and have them saved first.
    """

    def __init__(self) -> None:
        self._runs: list[BlockRun] = []
        self._page_ids: set[int] = set()
        self._since = 0.0

    def __bool__(self) -> bool:
        return bool(self._runs)

    def add(self, runs: list[BlockRun], now: float) -> None:
        if not self._runs:
            self._since = now
        self._runs += runs
        for run in runs:
            self._page_ids.update(run.page_ids)

    def reads(self, page_ids: set[int]) -> bool:
        return not self._page_ids.isdisjoint(page_ids)

    def is_due(self, now: float) -> bool:
        return now >= self._since + HOLD_S

    def take(self) -> list[BlockRun]:
        runs, self._runs, self._page_ids = self._runs, [], set()
        return runs
