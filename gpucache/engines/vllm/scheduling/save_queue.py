"""Keeps each save from its planning to its end. It runs on the thread of vLLM's scheduler.

A batch of saves costs the engine about the same whatever its size, and nobody waits for a save. So
a busy engine gathers its saves for a moment, and sends those of several steps together.
"""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gpucache.engines.vllm.messages import BlockRun, Save, SaveTerms

GATHER_S = 0.1


class PageHolds:
    """The pages that vLLM may not reuse, because a save needs them.

    Only the scheduler's thread calls it. Holds are counted, and each needs one release.
    """

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._counts: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def hold(self, page_ids: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[each] for each in page_ids if each not in self._counts])
        self._counts.update(page_ids)

    def release(self, page_ids: Sequence[int]) -> None:
        self._counts.subtract(page_ids)
        last = [each for each in reversed(page_ids) if not self._counts[each]]
        for each in last:
            del self._counts[each]
        self._pool.free_blocks([self._pool.blocks[each] for each in last])  # The tail goes first.

    def withheld(self) -> set[int]:
        """The pages that would be free without their holds."""
        return {each for each in self._counts if self._pool.blocks[each].ref_cnt == 1}


@dataclass(slots=True)
class _Entry:
    save: Save
    held_page_ids: Sequence[int]
    added_at: float
    awaited_ranks: int = 0


class SaveQueue:
    """The saves that are gathered, and those that a worker has yet to report as ended.

    Only the scheduler's thread calls it. A save that holds its pages releases them when every rank
    has reported it, whether or not it stored anything.
    """

    def __init__(self, holds: PageHolds) -> None:
        self.ranks = 0
        self.step = 0  # the number of the latest plan
        self.gathered_page_ids: set[int] = set()  # without those that are held
        self._holds = holds
        self._added = 0
        self._gathered: list[_Entry] = []
        self._sent: dict[int, _Entry] = {}

    @property
    def is_empty(self) -> bool:
        return not (self._gathered or self._sent)

    @property
    def has_gathered(self) -> bool:
        return bool(self._gathered)

    @property
    def last_sent(self) -> int:
        """The number of the latest save that is no longer gathered."""
        return self._added - len(self._gathered)

    @property
    def is_due(self) -> bool:
        return self.has_gathered and time.monotonic() >= self._gathered[0].added_at + GATHER_S

    def add(
        self, run: BlockRun, terms: SaveTerms, *, holds_pages: bool, is_hand_over: bool
    ) -> None:
        holds_pages |= is_hand_over
        if holds_pages:
            self._holds.hold(run.page_ids)
        else:
            self.gathered_page_ids.update(run.page_ids)
        self._added += 1
        save = Save(self._added, run, self.step, is_hand_over, terms)
        self._gathered.append(_Entry(save, run.page_ids if holds_pages else (), time.monotonic()))

    def take(self) -> list[Save]:
        """The gathered saves, which the caller must give to every worker."""
        entries, self._gathered, self.gathered_page_ids = self._gathered, [], set()
        for entry in entries:
            entry.awaited_ranks, self._sent[entry.save.number] = self.ranks, entry
        return [entry.save for entry in entries]

    def drop_gathered(self) -> None:
        for save in self.take():
            self._release(self._sent.pop(save.number))

    def on_ended(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if entry := self._sent.get(number):
                entry.awaited_ranks -= 1
                if not entry.awaited_ranks:
                    self._release(self._sent.pop(number))

    def forget_sent(self) -> None:
        """Call this when every worker has ended them, but has had no step to report that in."""
        while self._sent:
            self._release(self._sent.popitem()[1])

    def withheld_page_ids(self) -> set[int]:
        """The pages that would be free if the saves that may be ended for them were."""
        entries = (
            each for each in (*self._gathered, *self._sent.values()) if each.save.is_hand_over
        )
        return self._holds.withheld().difference(*(each.held_page_ids for each in entries))

    def held_before(self, moment: float) -> set[int]:
        """The pages that are held by saves which were planned before `moment`, and were sent."""
        old = (entry for entry in self._sent.values() if entry.added_at < moment)
        return {page_id for entry in old for page_id in entry.held_page_ids}

    def _release(self, entry: _Entry) -> None:
        if entry.held_page_ids:
            self._holds.release(entry.held_page_ids)
