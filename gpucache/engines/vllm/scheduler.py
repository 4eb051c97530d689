"""Decides what each step loads and saves. It runs on the thread of vLLM's scheduler."""

import logging
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from vllm import envs

from gpucache import KEY_BYTES, ConfigError, EngineBlockContract, Error, Source
from gpucache.engines.vllm.costs import Costs, whole_hit
from gpucache.engines.vllm.groups import Group
from gpucache.engines.vllm.held_saves import HeldSaves
from gpucache.engines.vllm.lora import Adapters
from gpucache.engines.vllm.messages import (
    FIRST_ERA,
    BlockRun,
    Handshake,
    Load,
    StepPlan,
    WorkerReport,
)
from gpucache.engines.vllm.options import connect_with, count_error
from gpucache.engines.vllm.request_state import Lookup, RequestState
from gpucache.engines.vllm.support import check_manager
from gpucache.engines.vllm.wait_budget import WaitBudget

LOOKUP_TIMEOUT_S = 1.0  # After this a request is computed, whatever the client's timeout is.
LOOKUP_WAIT_S = 0.005  # A step waits for a lookup until it is this old, rather than skip a request.
_LOOKUP_LIFE_S = 0.5  # A lookup from a request's arrival is repeated if its turn comes later.
MAX_EARLY_LOOKUPS = 256  # Requests further back in the queue are looked up at their turn.
# A save names its whole chain, so generated blocks are saved this many at a time, or as this share
# of the chain if that is more. The cost for each block then does not grow with the chain.
_LEAST_SAVED_BLOCKS, _LEAST_SAVED_SHARE = 16, 1 / 64
_MOST_HELD_TOKENS = 2048  # The saves of a step with this many tokens start right after it.
_LEAST_TIMED_TOKENS = 32  # A step that has no more of any request is a decode.

_log = logging.getLogger("gpucache")


class ConnectorScheduler:
    """The connector's state in vLLM's scheduler: lookups, the era, and the saves in flight.

    `GpucacheConnector` calls it on the scheduler's thread. It waits for the server in the first
    `set_workers`, and after that only briefly for a lookup. One that fails or is late counts as a
    miss. After a change of weights or a failed reset, it plans no load or save until a reset
    succeeds.
    """

    def __init__(self, config: Any) -> None:
        transfer, media = config.kv_transfer_config, config.model_config.multimodal_config
        self._client = connect_with(transfer.kv_connector_extra_config)
        self._always_load = transfer.kv_connector_extra_config.get("always_load", False)
        self._reads, self._writes = transfer.is_kv_consumer, transfer.is_kv_producer
        # With both of its own caches off, vLLM numbers images instead of hashing them.
        self._hashes_media = config.cache_config.enable_prefix_caching or bool(
            media and media.mm_processor_cache_gb
        )
        # Saves can wait if vLLM keeps a finished request's pages for a while, and goes on
        # stepping. An engine in the caller's process does not.
        self._defers_saves = (
            config.cache_config.enable_prefix_caching and envs.VLLM_ENABLE_V1_MULTIPROCESSING
        )
        self._stages = config.parallel_config.pipeline_parallel_size
        self._costs = Costs()
        self._counts: Counter[str] = Counter()
        self._lookup_waits = WaitBudget(4 * LOOKUP_WAIT_S)
        self._adapters = Adapters()
        self._engine_cache: Any = None
        self._groups: list[Group] = []
        self._unit_tokens = 1  # This many tokens fill whole blocks in every group.
        self._ranks = 0
        self._era: bytes | None = FIRST_ERA
        self._states: dict[str, RequestState] = {}
        self._looked_up_early: set[str] = set()
        self._loads: list[Load] = []
        self._held = HeldSaves()
        self._steps = 0
        self._admitted_page_ids: set[int] = set()
        self._awaited_save_reports = 0

    @property
    def is_saving(self) -> bool:
        return self._awaited_save_reports > 0 or bool(self._held)

    def bind(self, kv_cache_manager: Any) -> None:
        self._engine_cache = kv_cache_manager
        for manager in kv_cache_manager.coordinator.single_type_managers:
            check_manager(manager)

    def set_workers(self, workers: Sequence[Handshake]) -> None:
        """Takes the workers' contracts. vLLM sends them at start-up and again after each sleep."""
        is_start, self._ranks, self._groups = not self._ranks, len(workers), []
        hash_tokens = self._engine_cache.block_pool.hash_block_size
        for index, manager in enumerate(self._engine_cache.coordinator.single_type_managers):
            found = (each.contracts[index] for each in workers if index in each.contracts)
            contracts = list(dict.fromkeys(found))
            _check_ranks_agree(contracts, manager.block_size)
            self._groups.append(
                Group(index, contracts, hash_tokens, manager.get_num_skipped_tokens)
            )
            if is_start:  # A denied namespace must stop the start, since later it is only a miss.
                self._client.lookup_async(contracts, [bytes(KEY_BYTES)]).result()
        self._unit_tokens = math.lcm(*(group.block_tokens for group in self._groups))

    def on_arrival(self, request: Any) -> None:
        """Starts the request's lookup, so that its answer is there at the request's turn."""
        if len(self._looked_up_early) < MAX_EARLY_LOOKUPS:
            state = self._state_of(request)
            if tokens := self._loadable_tokens(state):
                self._looked_up_early.add(request.request_id)
                state.lookup = self._look_up(state, tokens)

    def tokens_to_load(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens after `local_tokens` to load, or None while the lookup is open."""
        state, now = self._state_of(request), time.monotonic()
        state.local_tokens, state.hit = local_tokens, None
        if (most_tokens := self._loadable_tokens(state)) <= local_tokens:
            return 0
        lookup = state.lookup
        if lookup is None or (not state.was_considered and now > lookup.asked_at + _LOOKUP_LIFE_S):
            lookup = state.lookup = self._look_up(state, most_tokens)
        state.was_considered = True
        try:
            if lookup is None or not self._is_answered(lookup):
                return None if lookup and now < lookup.asked_at + LOOKUP_TIMEOUT_S else 0
            sources = [np.frombuffer(answer.result(), np.uint8) for answer in lookup.answers]
        except Error as error:
            count_error(self._client, error)
            return 0
        if self._always_load:
            state.hit = whole_hit(self._groups, sources, local_tokens)
        else:
            state.hit = self._costs.choose(self._groups, sources, local_tokens, now)
        return state.hit.tokens - local_tokens

    def admit(self, request: Any, blocks: Any, load_tokens: int) -> None:
        """Notes the pages that vLLM gave a request, and queues its load for the next plan."""
        state = self._state_of(request)
        tables, lookup, hit = blocks.get_block_ids(), state.lookup, state.hit
        state.admitted, state.lookup, state.hit = True, None, None
        self._looked_up_early.discard(request.request_id)
        held_tokens = request.num_computed_tokens or state.local_tokens
        for group in self._groups:
            self._admitted_page_ids.update(tables[group.index][held_tokens // group.block_tokens :])
        if hit and hit.tokens < hit.offered_tokens:
            self._counts.update(declined_hits=1, declined_tokens=hit.offered_tokens - hit.tokens)
        if not load_tokens:
            self._costs.will_compute(request.num_tokens - held_tokens)
            return
        assert lookup is not None
        assert hit is not None
        runs = []
        for group, keys, table in zip(self._groups, lookup.keys, tables, strict=True):
            needed = group.needed(state.local_tokens, state.local_tokens + load_tokens)
            runs.append(BlockRun(group.index, keys[needed], table[needed], self._steps + 1))
        # vLLM can resume in the middle of a load only if it has every block before that.
        keeps_prefix = len(runs) == 1 and not self._groups[0].has_window
        slowest = max(hit.size_bytes.items(), default=(Source.SHARED, 0))
        self._loads.append(Load(request.request_id, runs, keeps_prefix, *slowest))
        self._costs.will_load(request.request_id, hit.size_bytes)

    def plan(self, step: Any) -> StepPlan:
        self._steps += 1
        reused, self._admitted_page_ids = self._admitted_page_ids, set()
        if self.is_saving:
            reused.update(_added_page_ids(step))
            reused.discard(self._engine_cache.block_pool.null_block.block_id)
        else:
            reused.clear()
        loads, self._loads = self._loads, []
        earlier_saves = self._held.take() if self._held.reads(reused) else []
        scheduled, tokens = step.num_scheduled_tokens, step.total_num_scheduled_tokens
        saves = self._plan_saves(scheduled) if self._writes else []
        self._awaited_save_reports += (len(earlier_saves) + len(saves)) * self._ranks
        self._costs.next_step()
        is_prefill = max(scheduled.values(), default=0) > _LEAST_TIMED_TOKENS
        timed_tokens = tokens if is_prefill and not self._always_load else 0
        return StepPlan(
            self._steps, self._era, tokens > 0, reused, loads, earlier_saves, saves, timed_tokens
        )

    def on_loads_ended(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._costs.load_ended(request_id)

    def on_report(self, report: WorkerReport) -> None:
        self._awaited_save_reports -= report.saves_ended
        for source, size_bytes, seconds in report.load_times:
            self._costs.loaded(source, size_bytes, seconds, time.monotonic())
        for tokens, seconds in report.step_times:
            self._costs.computed(tokens, seconds * self._stages)
        if self._era is not None and self._era in report.outdated_eras:
            self._disable("vLLM's weights changed")

    def on_finished(self, request: Any) -> None:
        """Queues a save of the request's last blocks. vLLM frees its pages after this call."""
        state = self._states.pop(request.request_id, None)
        self._looked_up_early.discard(request.request_id)
        self._costs.load_ended(request.request_id)
        if state and state.preemptions == request.num_preemptions:
            self._held.add([*self._saves_for(state, may_defer=False)], time.monotonic())

    def take_counts(self) -> dict[str, int]:
        counts, self._counts = self._counts, Counter()
        return dict(counts)

    def reset(self) -> bool:
        """Starts a private era if vLLM has emptied its own cache. Returns whether it has."""
        pool = self._engine_cache.block_pool
        if pool.get_num_free_blocks() < pool.num_gpu_blocks - 1:  # The null block is never free.
            self._disable("vLLM could not reset its own cache, which still holds old KV")
            return False
        self._start_era(os.urandom(16))
        _log.warning("gpucache: vLLM reset its cache, so from now on it hits only what it saves")
        return True

    def close(self) -> None:
        self._client.close()

    def _disable(self, why: str) -> None:
        self._start_era(None)
        _log.warning(
            "gpucache: %s; nothing is loaded or saved until "
            "reset_prefix_cache(reset_connector=True) succeeds",
            why,
        )

    def _start_era(self, era: bytes | None) -> None:
        self._era, self._held = era, HeldSaves()
        for state in self._states.values():
            state.lookup, state.keys_by_block_tokens = None, {}
            state.computed_tokens = 0  # What it has computed so far belongs to the old era.

    def _state_of(self, request: Any) -> RequestState:
        state = self._states.get(request.request_id)
        if state is None or state.preemptions != request.num_preemptions:
            stamp = self._adapters.stamp(request.lora_request)
            state = self._states[request.request_id] = RequestState(
                request, request.num_preemptions, stamp
            )
        return state

    def _is_cacheable(self, request: Any) -> bool:
        """Whether the request may use the cache, which needs hashes that fully identify its KV."""
        return (
            bool(self._groups)
            and self._era is not None
            and not request.resumable  # A streaming session rewrites its last token in place.
            and (self._hashes_media or not request.mm_features)
            and not self._adapters.was_replaced(request.lora_request)
        )

    def _whole_block_tokens(self, request: Any, tokens: int) -> int:
        """How many of the first `tokens` are hashed and fill whole blocks in every group."""
        hashed = len(request.block_hashes) * self._groups[0].hash_tokens
        return int(min(tokens, hashed) // self._unit_tokens * self._unit_tokens)

    def _loadable_tokens(self, state: RequestState) -> int:
        request = state.request
        may_load = self._reads and not state.admitted and self._is_cacheable(request)
        if not may_load or _must_recompute(request):
            return 0
        # The engine needs the last token's logits, so that token is always computed.
        return self._whole_block_tokens(request, request.num_tokens - 1)

    def _keys(self, state: RequestState, tokens: int) -> list[list[bytes]]:
        assert self._era is not None
        prefix, hashes = self._era + state.adapter_stamp, state.request.block_hashes
        by_group = []
        for group in self._groups:
            keys = state.keys_by_block_tokens.setdefault(group.block_tokens, [])
            group.extend_keys(keys, prefix, hashes, tokens)
            by_group.append(keys[: tokens // group.block_tokens])
        return by_group

    def _look_up(self, state: RequestState, tokens: int) -> Lookup | None:
        """Asks about each key, since a window can hit without its prefix."""
        keys = self._keys(state, tokens)
        try:
            answers = [
                self._client.locate_async(group.contracts, keys[group.index])
                for group in self._groups
            ]
        except Error as error:
            count_error(self._client, error)
            return None
        return Lookup(keys, answers, time.monotonic())

    def _is_answered(self, lookup: Lookup) -> bool:
        """Waits a moment for a young lookup. Only the waits that are in vain are rationed."""
        for answer in lookup.answers:
            if not answer.done():
                now = time.monotonic()
                wait_s = min(lookup.asked_at + LOOKUP_WAIT_S - now, self._lookup_waits.left_s(now))
                try:
                    answer.exception(max(0.0, wait_s))
                except TimeoutError:
                    self._lookup_waits.spend(max(0.0, wait_s))
                    return False
        return True

    def _plan_saves(self, scheduled: Mapping[str, int]) -> list[BlockRun]:
        """Notes what this step computes, and returns the saves that are to start after it."""
        # With so few free pages a preemption may be next, and would lose the unsaved blocks.
        free_pages, now = self._engine_cache.block_pool.get_num_free_blocks(), time.monotonic()
        may_defer = self._defers_saves and free_pages > 2 * len(scheduled)
        for request_id, tokens in scheduled.items():
            state = self._states[request_id]
            request = state.request
            # A draft token is not known, and may yet be rejected.
            state.computed_tokens = min(request.num_computed_tokens + tokens, request.num_tokens)
            if state.computed_tokens >= state.next_block_tokens or not may_defer:
                is_decode = request.num_computed_tokens >= request.num_prompt_tokens
                self._held.add([*self._saves_for(state, may_defer=may_defer and is_decode)], now)
        is_short = 0 < sum(scheduled.values()) < _MOST_HELD_TOKENS
        may_hold = may_defer and is_short and not any(each.has_window for each in self._groups)
        return [] if may_hold and not self._held.is_due(now) else self._held.take()

    def _saves_for(self, state: RequestState, *, may_defer: bool) -> Iterator[BlockRun]:
        """The request's blocks that are computed and not saved yet, unless they can wait."""
        request, unit = state.request, self._unit_tokens
        if state.computed_tokens < state.saved_tokens + unit or not self._is_cacheable(request):
            return
        tokens = self._whole_block_tokens(request, state.computed_tokens)
        state.next_block_tokens = tokens + unit
        least_tokens = max(_LEAST_SAVED_BLOCKS * unit, _LEAST_SAVED_SHARE * tokens)
        is_due = tokens - state.saved_tokens >= (least_tokens if may_defer else unit)
        # vLLM reuses a window's pages while their request runs, so those cannot wait.
        has_news = tokens > state.window_saved_tokens
        groups = [each for each in self._groups if (has_news if each.has_window else is_due)]
        if groups:
            tables = self._engine_cache.get_block_ids(request.request_id)
            null_id, keys = (
                self._engine_cache.block_pool.null_block.block_id,
                self._keys(state, tokens),
            )
            for group in groups:
                table = tables[group.index]
                worth = group.worth_saving(state.window_saved_tokens, tokens, table, null_id)
                if run_keys := keys[group.index][worth]:
                    yield BlockRun(group.index, run_keys, table[worth], self._steps)
        state.window_saved_tokens = max(tokens, state.window_saved_tokens)
        if is_due:
            state.saved_tokens = tokens


def _must_recompute(request: Any) -> bool:
    """Whether the request needs its prompt computed again, as for the prompt's logprobs."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def _added_page_ids(step: Any) -> Iterable[int]:
    """The pages that running requests gained in this step."""
    cached = step.scheduled_cached_reqs
    # A resumed request lists all its pages, including hits, which the step does not overwrite.
    resumed = getattr(cached, "resumed_req_ids", ())
    for request_id, tables in zip(cached.req_ids, cached.new_block_ids, strict=True):
        if tables and request_id not in resumed:
            for table in tables:
                yield from table


def _check_ranks_agree(contracts: Sequence[EngineBlockContract], block_tokens: int) -> None:
    """All ranks get one list of keys, so they must agree on what it is made from."""
    found = {(each.model, each.revision, each.block_tokens) for each in contracts}
    if len(found) != 1 or contracts[0].block_tokens != block_tokens:
        raise ConfigError(
            f"vLLM's ranks have the (model, revision, block_tokens) {sorted(found)}, and its "
            f"scheduler has blocks of {block_tokens}; give every node the same weights"
        )
