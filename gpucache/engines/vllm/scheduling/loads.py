"""Decides what each request loads. It runs on the thread of vLLM's scheduler."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpucache import Client, Error, Source
from gpucache.engines.vllm.messages import BlockRun, Load, WorkerReport
from gpucache.engines.vllm.options import count_error
from gpucache.engines.vllm.scheduling.costs import Costs, Hit, whole_hit
from gpucache.engines.vllm.scheduling.figures import Figures
from gpucache.engines.vllm.scheduling.groups import FullGroup, fork_tokens
from gpucache.engines.vllm.scheduling.hand_over import HandOvers
from gpucache.engines.vllm.scheduling.lookups import Lookups
from gpucache.engines.vllm.scheduling.request_state import Query, Requests, RequestState

LOOKUP_TIMEOUT_S = 1.0  # After this a request is computed, whatever the client's timeout is.
_LOOKUP_LIFE_S = 0.5  # A lookup from a request's arrival is repeated if its turn comes later.
_LEAST_TIMED_TOKENS = 32  # A step that has no more of any request is a decode.


class LoadPlanner:
    """The loads for the next step, and what earlier ones cost. The scheduler's thread calls it.

    It waits only briefly, and only for a lookup. One that fails or is late counts as a miss.
    """

    def __init__(
        self,
        config: Any,
        client: Client,
        requests: Requests,
        hand_overs: HandOvers,
        figures: Figures,
    ) -> None:
        transfer = config.kv_transfer_config
        self._reads = transfer.is_kv_consumer
        self._always_load = transfer.kv_connector_extra_config.get("always_load", False)
        # A draft's KV depends on the token that follows. Beside outputs such as routed experts,
        # vLLM drops a hit that includes the last token.
        self._may_load_last = not (config.speculative_config or config.aux_output_config.enabled)
        self._stages = config.parallel_config.pipeline_parallel_size
        self._client = client
        self._requests = requests
        self._hand_overs = hand_overs
        self.lookups = Lookups(client, requests, self._loadable_tokens)
        self._costs = Costs()
        self._figures = figures
        self._loads: list[Load] = []
        self.plans_by_load: dict[str, int] = {}  # the number of the plan of each load under way

    def tokens_to_load(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens after `local_tokens` to load, or None while that is not known."""
        state, now = self._requests.state_of(request), time.monotonic()
        state.local_tokens, state.loaded_head_tokens, state.choice = local_tokens, 0, None
        self._requests.check_adapter(state)
        most_tokens = self._loadable_tokens(state)
        # The block of the last token is worth loading only together with others.
        if most_tokens <= local_tokens or (
            request.num_tokens - local_tokens <= self._requests.unit_tokens
        ):
            return 0
        self.lookups.ask_gathered()
        lookup = state.lookup
        if lookup is None or (not state.was_considered and now > lookup.asked_at + _LOOKUP_LIFE_S):
            self.lookups.ask([state])
        lookup, state.was_considered = state.lookup, True
        try:
            if lookup is None or not self.lookups.is_answered(lookup):
                return None if lookup and now < lookup.asked_at + LOOKUP_TIMEOUT_S else 0
            if (last := lookup.queries[-1]).is_probe and any(map(any, self.lookups.read(last))):
                self.lookups.fallback.found_blocks()
                self.lookups.ask([state])
                return None
            choices = [(query, self._choose(state, query, now)) for query in lookup.queries]
        except Error as error:
            count_error(self._client, error)
            return 0
        state.choice = max(choices, key=lambda each: (each[1].tokens, each[1].offered_tokens))
        tokens, awaited = state.choice[1].tokens, state.hand_over
        is_short = awaited and tokens < min(awaited.tokens, most_tokens)
        if awaited and is_short and (pause_s := self._hand_overs.pause_s(awaited, now)):
            if now >= lookup.asked_at + pause_s:
                self.lookups.ask([state])
            state.choice = None
            return None
        return tokens - local_tokens

    def admit(self, state: RequestState, tables: Sequence[list[int]], load_tokens: int) -> None:
        """Queues the request's load, if it has one, into the pages that vLLM gave it."""
        request, (query, hit) = state.request, state.choice or (None, None)
        loadable_tokens = self._loadable_tokens(state) if state.hand_over else 0
        state.admitted, state.lookup, state.choice = True, None, None
        self.lookups.forget(request.request_id)
        if hit and state.hand_over:
            missing = min(state.hand_over.tokens, loadable_tokens) - hit.tokens
            self._figures.counts.update(hand_overs=1, hand_over_missing_tokens=max(0, missing))
        if hit and hit.tokens < hit.offered_tokens:
            self._figures.counts.update(
                declined_hits=1, declined_tokens=hit.offered_tokens - hit.tokens
            )
        if not load_tokens:
            self._costs.will_compute(request.num_tokens - state.held_tokens)
            return
        assert query is not None
        assert hit is not None
        state.loaded_head_tokens = 0 if state.local_tokens else load_tokens
        runs = []
        for group, keys, table in zip(self._requests.groups, query.keys, tables, strict=True):
            needed = group.needed(state.local_tokens, state.local_tokens + load_tokens)
            runs.append(BlockRun(group.index, keys[needed], table[needed], query.is_released))
        # vLLM can resume in the middle of a load only if it has every block before that.
        keeps_prefix = len(runs) == 1 and isinstance(self._requests.groups[0], FullGroup)
        slowest, size_bytes = max(hit.size_bytes, default=Source.SHARED), hit.size_bytes.values()
        self._loads.append(Load(request.request_id, runs, keeps_prefix, slowest, sum(size_bytes)))
        self._costs.will_load(request.request_id, hit.size_bytes, time.monotonic())
        self._figures.on_load(request.request_id, slowest, load_tokens)

    def plan(self, number: int, step: Any) -> tuple[list[Load], int]:
        """The step's loads, and its tokens if the workers are to time it, or else 0."""
        loads, self._loads = self._loads, []
        self.plans_by_load.update((load.request_id, number) for load in loads)
        self._costs.next_step()
        self.lookups.next_step()
        is_prefill = max(step.num_scheduled_tokens.values(), default=0) > _LEAST_TIMED_TOKENS
        return loads, step.total_num_scheduled_tokens if is_prefill and not self._always_load else 0

    def on_report(self, report: WorkerReport) -> None:
        self._figures.counts.update(report.counts)
        for source, size_bytes, seconds in report.load_times:
            self._costs.loaded(source, size_bytes, seconds, time.monotonic())
        for tokens, seconds in report.step_times:
            self._costs.computed(tokens, seconds * self._stages)

    def on_loaded(self, request_id: str) -> None:
        self.plans_by_load.pop(request_id, None)
        self._figures.on_loaded(request_id)
        self.forget(request_id)

    def forget(self, request_id: str) -> None:
        """Call this when the request has ended. Its load may not have."""
        self.lookups.forget(request_id)
        self._costs.load_ended(request_id)

    def _loadable_tokens(self, state: RequestState) -> int:
        request = state.request
        may_load = self._reads and not state.admitted and self._requests.is_cacheable(request)
        if not (may_load and state.controls.may_load) or _must_recompute(request):
            return 0
        # vLLM computes the last token for its logits, even after loading it. Only full attention
        # can step back by one token.
        is_full = all(isinstance(each, FullGroup) for each in self._requests.groups)
        steps_back = is_full and self._may_load_last
        return self._requests.whole_block_tokens(state, request.num_tokens - (not steps_back))

    def _choose(self, state: RequestState, query: Query, now: float) -> Hit:
        groups, local_tokens = self._requests.groups, state.local_tokens
        if not any(map(any, found := self.lookups.read(query))):
            return Hit(local_tokens, local_tokens, {})
        sources = [np.frombuffer(each, np.uint8) for each in found]
        if self._always_load or state.hand_over:
            hit = whole_hit(groups, sources, local_tokens)
        else:
            hit = self._costs.choose(groups, sources, local_tokens, now)
        if query.is_released:
            if hit.offered_tokens > local_tokens:
                self.lookups.fallback.found_blocks()
        elif len(groups) > 1:
            fork = fork_tokens(groups, [each != 0 for each in sources], local_tokens)
            if fork > hit.offered_tokens:
                request, state.fork_tokens = state.request, fork
                # vLLM ends a chunk there, and offers the recurrent state.
                request.shared_prefix_boundary = max(fork, request.shared_prefix_boundary)
        return hit


def _must_recompute(request: Any) -> bool:
    """Whether the request needs its prompt computed again, as for the prompt's logprobs."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)
