"""Chooses the windows and recurrent states to save. It runs on the thread of vLLM's scheduler.

A later request can resume only where all of them are stored, and each is large. They are saved
where one is likely to: at the end of a prompt, at the end of an answer, and at a fork, where a
request left the blocks of earlier ones. vLLM reuses their pages while their request runs, so those
are held from the plan of the step that computes them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id

from gpucache.engines.vllm.scheduling.groups import FullGroup, Group, WindowGroup
from gpucache.engines.vllm.scheduling.request_state import RequestState
from gpucache.engines.vllm.scheduling.save_queue import PageHolds


@dataclass(frozen=True, slots=True)
class Pages:
    """One group's held pages, for the blocks that end at `tokens`."""

    group: Group
    tokens: int
    page_ids: list[int]


class ResumePoints:
    """One request's windows and states that are held but not saved yet.

    Only the scheduler's thread calls it. Whoever takes `Pages` from it must release them, and
    `release` gives up the rest. A point whose pages vLLM has already freed is left out.
    """

    def __init__(
        self,
        state: RequestState,
        groups: Sequence[Group],
        engine_cache: Any,
        holds: PageHolds,
        points: Iterable[int],
    ) -> None:
        self._request = state.request
        self._engine_cache = engine_cache
        self._holds = holds
        self._null_id = engine_cache.block_pool.null_block.block_id
        self._groups = [each for each in groups if not isinstance(each, FullGroup)]
        # Without full attention nothing shows a fork, so every block of a window is saved.
        self._is_dense = len(self._groups) == len(groups)
        self._points = sorted({each for each in points if each}, reverse=True)
        self._prefill_tokens = self._request.num_tokens
        self._next_blocks = dict.fromkeys((each.index for each in groups), 0)
        self._waiting: list[Pages] = []  # for their step to be accepted
        self._answer_page_ids: dict[tuple[int, int], int] = {}  # by group and block

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def on_planned(self, tokens: int) -> None:
        """The steps planned so far compute `tokens`, which fill whole blocks."""
        points = []
        while self._points and self._points[-1] <= tokens:
            points.append(self._points.pop())
        windows = [each for each in self._groups if isinstance(each, WindowGroup)]
        for point in [tokens] if self._is_dense else points:
            self._hold(windows, point)

    def on_offered(self, group: Group, page_id: int, tokens: int) -> None:
        """vLLM offers a state once. The page may since have gone to another request."""
        own_hash = self._request.block_hashes[tokens // group.hash_tokens - 1]
        page = self._engine_cache.block_pool.blocks[page_id]
        if page.block_hash == make_block_hash_with_group_id(own_hash, group.index):
            self._wait(Pages(group, tokens, [page_id]))

    def on_answered(self, tokens: int, next_tokens: int) -> None:
        """The answer may end before `next_tokens`, so the pages for `tokens` stay until then."""
        if tokens < self._prefill_tokens:
            return
        tables = self._engine_cache.get_block_ids(self._request.request_id)
        leaving = {
            (group.index, block): page_id
            for group in self._groups
            for block in range(group.needed(0, tokens).start, group.needed(0, next_tokens).start)
            if block < tokens // group.block_tokens
            and (page_id := self._page_id(tables, group, block)) != self._null_id
        }
        self._hold_for_answer(leaving)

    def on_finished(self, tokens: int) -> None:
        # Inside a prefill, only a state that vLLM offers is known to be that of a block's end.
        in_answer = tokens >= self._prefill_tokens
        self._hold([g for g in self._groups if in_answer or isinstance(g, WindowGroup)], tokens)

    def take(self, accepted_tokens: int) -> Iterator[Pages]:
        waiting = self._waiting
        self._waiting = [each for each in waiting if each.tokens > accepted_tokens]
        return (each for each in waiting if each.tokens <= accepted_tokens)

    def release(self) -> None:
        self._hold_for_answer({})
        while self._waiting:
            pages = self._waiting.pop()
            self._holds.release(pages.page_ids)
            self._next_blocks[pages.group.index] = 0

    def _hold_for_answer(self, page_ids: dict[tuple[int, int], int]) -> None:
        self._holds.hold(list(page_ids.values()))
        self._holds.release(list(self._answer_page_ids.values()))
        self._answer_page_ids = page_ids

    def _hold(self, groups: Sequence[Group], tokens: int) -> None:
        tables = self._engine_cache.get_block_ids(self._request.request_id) if groups else ()
        for group in groups:
            needed, unsaved = group.needed(0, tokens), self._next_blocks[group.index]
            is_dense = self._is_dense and isinstance(group, WindowGroup)
            blocks = range(unsaved if is_dense else max(unsaved, needed.start), needed.stop)
            page_ids = [self._page_id(tables, group, block) for block in blocks]
            if is_dense:  # vLLM frees a window's pages from the oldest on.
                page_ids = page_ids[page_ids.count(self._null_id) :]
            if page_ids and self._null_id not in page_ids:
                self._wait(Pages(group, tokens, page_ids))

    def _wait(self, pages: Pages) -> None:
        self._holds.hold(pages.page_ids)
        self._waiting.append(pages)
        self._next_blocks[pages.group.index] = pages.tokens // pages.group.block_tokens

    def _page_id(self, tables: Sequence[list[int]], group: Group, block: int) -> int:
        return self._answer_page_ids.get((group.index, block), tables[group.index][block])
