"""Decides when each computed block is saved. It runs on the thread of vLLM's scheduler.

vLLM can find a step corrupt after its forward pass, and discard it. So a block is saved only once
vLLM has accepted the output of the step that computed it.
"""

import math
import time
from dataclasses import dataclass
from typing import Any

import vllm

from gpucache.engines.vllm.messages import BlockRun, Save
from gpucache.engines.vllm.scheduling.groups import FullGroup
from gpucache.engines.vllm.scheduling.hand_over import HandOvers
from gpucache.engines.vllm.scheduling.old_kv import OldKv
from gpucache.engines.vllm.scheduling.request_state import Requests, RequestState
from gpucache.engines.vllm.scheduling.resume_points import ResumePoints
from gpucache.engines.vllm.scheduling.save_queue import PageHolds, SaveQueue

# A save names its whole chain, so generated blocks are saved this many at a time, or as this share
# of the chain if that is more. The cost for each block then does not grow with the chain.
_LEAST_SAVED_BLOCKS, _LEAST_SAVED_SHARE = 16, 1 / 64
_MOST_GATHERED_TOKENS = 2048  # The saves of a step with this many tokens are not gathered.
MOST_WITHHELD_S = 0.25  # A save keeps pages from a request that waits for room only this long.


@dataclass(slots=True)
class _Progress:
    """How far a request has been computed and saved since vLLM first ran it."""

    state: RequestState
    first_tokens: int  # It came with these. They count once a step of its own has been accepted.
    resume_points: ResumePoints | None
    is_hand_over: bool
    planned_tokens: int = 0
    next_block_tokens: int = 0  # Below this, a step completes no block.
    saved_tokens: int = 0  # under full attention


class SavePlanner:
    """Turns accepted steps into saves. Only the scheduler's thread calls it, `plan` once a step.

    A save is handed out no later than just before the step that overwrites one of its pages. Where
    a worker could not stop it in time, it holds its pages, and is ended once vLLM lacks them.
    """

    def __init__(
        self,
        config: Any,
        kv_cache_config: Any,
        engine_cache: Any,
        requests: Requests,
        hand_overs: HandOvers,
        old_kv: OldKv,
        *,
        keeps_stepping: bool,
    ) -> None:
        self._writes = config.kv_transfer_config.is_kv_producer
        # Saves can wait if vLLM keeps a finished request's pages for a while, and goes on stepping.
        self._defers_saves = config.cache_config.enable_prefix_caching and keeps_stepping
        self._most_step_tokens = config.scheduler_config.max_num_batched_tokens
        version = vllm.__version_tuple__[:2]
        # Such a vLLM zeroes a reused page before it lets a connector stop the save that reads it.
        self._holds_chains = kv_cache_config.needs_kv_cache_zeroing and version < (0, 36)
        # A drafter reads later tokens. 0.32 computes the last ones again, and later ones hash them.
        is_old = version < (0, 35)
        self._unsettled_tokens = engine_cache.coordinator.num_reprefillable_tokens if is_old else 0
        self._lookahead_tokens = 0 if is_old else config.num_hash_lookahead_tokens
        self._engine_cache = engine_cache
        self._requests = requests
        self._hand_overs = hand_overs
        self._old_kv = old_kv
        self._holds = PageHolds(engine_cache.block_pool)
        self.queue = SaveQueue(self._holds)
        self._progress: dict[str, _Progress] = {}
        self._awaited: dict[str, _Progress] = {}  # those with news in a step that is under way
        self._may_defer = False
        self._is_urgent = False  # whether the next plan must hand out what is gathered
        self._engine_is_blocked = False

    @property
    def holds_pages(self) -> bool:
        return bool(self._holds)

    def plan(
        self, number: int, step: Any, reused_page_ids: set[int]
    ) -> tuple[list[Save], set[int]]:
        """Returns the saves to start before a step, and the held pages that vLLM needs."""
        self.queue.step, scheduled = number, step.num_scheduled_tokens
        for request_id in step.preempted_req_ids or ():
            self._forget(request_id)
        # With so few free pages a preemption may be next, and would lose the unsaved blocks.
        free_pages = self._engine_cache.block_pool.get_num_free_blocks()
        self._may_defer = self._defers_saves and free_pages > 2 * len(scheduled)
        if self._writes:
            self._note_planned(step)
        # The gathered pages may be among the free ones, and the next step must not need them.
        spare_pages = free_pages - len(self.queue.gathered_page_ids)
        may_gather = (
            self._may_defer
            and scheduled
            and not (self._is_urgent or self._engine_is_blocked or self.queue.is_due)
            and spare_pages * self._requests.unit_tokens > self._most_step_tokens
            and self.queue.gathered_page_ids.isdisjoint(reused_page_ids)
        )
        saves = [] if may_gather else self.queue.take()
        needed = self._needed_page_ids(free_pages) if self._holds else set()
        self._is_urgent = self._engine_is_blocked = False
        return saves, needed

    def on_accepted(self) -> None:
        """Call this after vLLM has taken a step's output, and before it plans another."""
        for request_id, progress in list(self._awaited.items()):
            request, points = progress.state.request, progress.resume_points
            if progress.state.preemptions != request.num_preemptions:
                self._forget(request_id)
                continue
            self._collect(progress, is_finished=False)
            has_news = progress.planned_tokens >= progress.next_block_tokens
            if not (has_news or (points and points.is_waiting)):
                del self._awaited[request_id]

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        """Queues the request's last blocks, and returns the parameters of any hand-over.

        vLLM frees the request's pages after this call.
        """
        progress, parameters = self._progress.get(request.request_id), None
        if progress and progress.state.preemptions == request.num_preemptions:
            self._collect(progress, is_finished=True)
            if progress.is_hand_over:
                parameters = self._hand_overs.parameters(progress.saved_tokens)
        self._forget(request.request_id)
        return parameters

    def will_free_pages(self) -> bool:
        """vLLM asks this before it preempts. If true, it tries again after the next plan."""
        self._engine_is_blocked = bool(self._holds and self.queue.withheld_page_ids())
        return self._engine_is_blocked

    def release_resume_points(self) -> None:
        for progress in self._progress.values():
            if progress.resume_points:
                progress.resume_points.release()

    def _note_planned(self, step: Any) -> None:
        unit = self._requests.unit_tokens
        for request_id, tokens in step.num_scheduled_tokens.items():
            progress = self._progress_of(request_id)
            request = progress.state.request
            progress.planned_tokens = request.num_computed_tokens + tokens
            if progress.planned_tokens >= progress.next_block_tokens or not self._may_defer:
                self._awaited[request_id] = progress
                if progress.resume_points:
                    # A draft token is not known, and may yet be rejected.
                    limits = progress.planned_tokens, request.num_tokens, progress.state.most_tokens
                    progress.resume_points.on_planned(min(limits) // unit * unit)
        for request_id, offers in step.kv_connector_block_state.boundary_state_offloads.items():
            # A request that does not run yet is offered only the state that it has loaded.
            if (known := self._progress.get(request_id)) and known.resume_points:
                self._awaited[request_id] = known
                for index, page_id, tokens in offers:
                    if not tokens % unit and tokens <= known.state.most_tokens:
                        known.resume_points.on_offered(
                            self._requests.groups[index], page_id, tokens
                        )

    def _progress_of(self, request_id: str) -> _Progress:
        state, progress = self._requests.states[request_id], self._progress.get(request_id)
        if progress is None or progress.state is not state:
            self._forget(request_id)
            request, points = state.request, self._points_of(state)
            state.has_old_kv |= self._old_kv.is_under(state)
            is_hand_over = self._hand_overs.gives(request)
            progress = _Progress(state, request.num_computed_tokens, points, is_hand_over)
            self._progress[request_id] = progress
        return progress

    def _points_of(self, state: RequestState) -> ResumePoints | None:
        groups, unit, request = self._requests.groups, self._requests.unit_tokens, state.request
        if all(isinstance(each, FullGroup) for each in groups):
            return None
        prompt_tokens = request.num_prompt_tokens
        # The same prompt again must compute its last token, so it resumes before that.
        resent_tokens = max(0, prompt_tokens - max(1, self._lookahead_tokens))
        points = prompt_tokens, resent_tokens, state.fork_tokens, request.shared_prefix_boundary
        whole = [each // unit * unit for each in points]
        return ResumePoints(state, groups, self._engine_cache, self._holds, whole)

    def _collect(self, progress: _Progress, *, is_finished: bool) -> None:
        state, points, unit = progress.state, progress.resume_points, self._requests.unit_tokens
        request = state.request
        accepted = min(
            progress.planned_tokens, request.num_computed_tokens - request.num_in_flight_tokens
        )
        if accepted <= progress.first_tokens:
            return
        may_save = state.controls.may_save and not state.has_old_kv
        if not (may_save and self._requests.is_cacheable(request)):
            progress.next_block_tokens = request.num_prompt_tokens + request.max_tokens
            if points:
                points.release()
            return
        tokens = self._requests.whole_block_tokens(state, accepted - self._unsettled_tokens)
        has_new_block = tokens + unit > progress.next_block_tokens
        progress.next_block_tokens = tokens + unit
        may_defer = self._may_defer and not is_finished and accepted > request.num_prompt_tokens
        least_tokens = max(_LEAST_SAVED_BLOCKS * unit, _LEAST_SAVED_SHARE * tokens)
        if tokens - progress.saved_tokens >= (least_tokens if may_defer else unit):
            self._queue_chains(progress, tokens)
        if points:
            if is_finished:
                points.on_finished(tokens)
            elif has_new_block:
                points.on_answered(tokens, tokens + unit)
            self._queue_points(progress, points, tokens)

    def _queue_chains(self, progress: _Progress, tokens: int) -> None:
        """The server needs the whole chain, to evict its tail first and to get back a lost head."""
        new_tokens = tokens - max(progress.saved_tokens, progress.first_tokens)
        self._is_urgent |= new_tokens >= _MOST_GATHERED_TOKENS or progress.is_hand_over
        progress.saved_tokens, keys = tokens, self._requests.keys(progress.state, tokens)
        tables = self._engine_cache.get_block_ids(progress.state.request.request_id)
        for group in self._requests.groups:
            if isinstance(group, FullGroup):
                own = keys[group.index]
                run = BlockRun(group.index, own, tables[group.index][: len(own)])
                self._queue_run(progress, run, holds_pages=self._holds_chains)

    def _queue_points(self, progress: _Progress, points: ResumePoints, tokens: int) -> None:
        for pages in points.take(tokens):
            keys = self._requests.keys(progress.state, pages.tokens)[pages.group.index]
            run = BlockRun(pages.group.index, keys[-len(pages.page_ids) :], pages.page_ids)
            self._queue_run(progress, run, holds_pages=True)
            self._holds.release(pages.page_ids)

    def _queue_run(self, progress: _Progress, run: BlockRun, *, holds_pages: bool) -> None:
        terms = progress.state.controls.terms
        self.queue.add(run, terms, holds_pages=holds_pages, is_hand_over=progress.is_hand_over)

    def _needed_page_ids(self, free_pages: int) -> set[int]:
        if self._engine_is_blocked:
            self.release_resume_points()
            return self.queue.withheld_page_ids()
        if not (old := self.queue.held_before(time.monotonic() - MOST_WITHHELD_S)):
            return set()
        states = self._requests.states.values()
        waiting = (s.request for s in states if s.request.request_id not in self._progress)
        tokens = max((request.num_tokens for request in waiting), default=0)
        pages = sum(math.ceil(tokens / group.block_tokens) for group in self._requests.groups)
        return old & self.queue.withheld_page_ids() if pages > free_pages else set()

    def _forget(self, request_id: str) -> None:
        self._awaited.pop(request_id, None)
        if (progress := self._progress.pop(request_id, None)) and progress.resume_points:
            progress.resume_points.release()
