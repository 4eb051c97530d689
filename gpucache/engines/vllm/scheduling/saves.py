"""Decides when each computed block is saved. It runs on the thread of vLLM's scheduler.

A batch of saves costs the engine about the same whatever its size, and nobody waits for a save. So
a busy engine holds its saves for a moment, and sends those of several steps together.
"""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from vllm import envs

from gpucache.engines.vllm.messages import BlockRun
from gpucache.engines.vllm.scheduling.request_state import Requests, RequestState

HOLD_S = 0.1
# A save names its whole chain, so generated blocks are saved this many at a time, or as this share
# of the chain if that is more. The cost for each block then does not grow with the chain.
_LEAST_SAVED_BLOCKS, _LEAST_SAVED_SHARE = 16, 1 / 64
_MOST_HELD_TOKENS = 2048  # The saves of a step with this many tokens start right after it.


class SavePlanner:
    """The runs of computed blocks that no worker has been told to save yet.

    Only the scheduler's thread calls it, and `plan` once for every step. A run is handed out no
    later than just before the step that overwrites one of its pages.
    """

    def __init__(self, config: Any, engine_cache: Any, requests: Requests) -> None:
        self._writes = config.kv_transfer_config.is_kv_producer
        # Saves can wait if vLLM keeps a finished request's pages for a while, and goes on
        # stepping. An engine in the caller's process does not.
        self._defers_saves = (
            config.cache_config.enable_prefix_caching and envs.VLLM_ENABLE_V1_MULTIPROCESSING
        )
        self._most_step_tokens = config.scheduler_config.max_num_batched_tokens
        self._engine_cache = engine_cache
        self._requests = requests
        self._step = 0
        self._held: list[BlockRun] = []
        self._held_page_ids: set[int] = set()
        self._held_since = 0.0

    @property
    def holds_any(self) -> bool:
        return bool(self._held)

    def plan(
        self, number: int, scheduled: Mapping[str, int], reused_page_ids: set[int]
    ) -> tuple[list[BlockRun], list[BlockRun]]:
        """Notes what a step computes, and returns the saves to start before it and after it."""
        self._step = number
        before = [] if self._held_page_ids.isdisjoint(reused_page_ids) else self.take()
        # With so few free pages a preemption may be next, and would lose the unsaved blocks.
        free_pages = self._engine_cache.block_pool.get_num_free_blocks()
        may_defer = self._defers_saves and free_pages > 2 * len(scheduled)
        for request_id, tokens in scheduled.items() if self._writes else ():
            state = self._requests.states[request_id]
            request = state.request
            # A draft token is not known, and may yet be rejected.
            state.computed_tokens = min(request.num_computed_tokens + tokens, request.num_tokens)
            if state.computed_tokens >= state.next_block_tokens or not may_defer:
                is_decode = request.num_computed_tokens >= request.num_prompt_tokens
                self.hold(state, may_defer=may_defer and is_decode)
        # The held pages may be among the free ones, and the next step must not need them.
        spare_tokens = (free_pages - len(self._held_page_ids)) * self._requests.unit_tokens
        may_hold = (
            may_defer
            and spare_tokens > self._most_step_tokens
            and 0 < sum(scheduled.values()) < _MOST_HELD_TOKENS
            and time.monotonic() < self._held_since + HOLD_S
            and not any(group.has_window for group in self._requests.groups)
        )
        return before, [] if may_hold else self.take()

    def hold(self, state: RequestState, *, may_defer: bool) -> None:
        """Adds the request's unsaved blocks. With `may_defer`, it leaves a few for later."""
        for run in self._runs_of(state, may_defer=may_defer):
            if not self._held:
                self._held_since = time.monotonic()
            self._held.append(run)
            self._held_page_ids.update(run.page_ids)

    def take(self) -> list[BlockRun]:
        runs, self._held, self._held_page_ids = self._held, [], set()
        return runs

    def _runs_of(self, state: RequestState, *, may_defer: bool) -> Iterator[BlockRun]:
        request, unit = state.request, self._requests.unit_tokens
        has_new_block = state.computed_tokens >= state.saved_tokens + unit
        if not has_new_block or not self._requests.is_cacheable(request):
            return
        tokens = self._requests.whole_block_tokens(request, state.computed_tokens)
        state.next_block_tokens = tokens + unit
        least_tokens = max(_LEAST_SAVED_BLOCKS * unit, _LEAST_SAVED_SHARE * tokens)
        is_due = tokens - state.saved_tokens >= (least_tokens if may_defer else unit)
        # vLLM reuses a window's pages while their request runs, so those cannot wait.
        has_news = tokens > state.window_saved_tokens
        groups = [
            each for each in self._requests.groups if (has_news if each.has_window else is_due)
        ]
        if groups:
            tables = self._engine_cache.get_block_ids(request.request_id)
            null_id = self._engine_cache.block_pool.null_block.block_id
            keys = self._requests.keys(state, tokens)
            for group in groups:
                table = tables[group.index]
                worth = group.worth_saving(state.window_saved_tokens, tokens, table, null_id)
                if run_keys := keys[group.index][worth]:
                    yield BlockRun(group.index, run_keys, table[worth], self._step)
        state.window_saved_tokens = max(tokens, state.window_saved_tokens)
        if is_due:
            state.saved_tokens = tokens
