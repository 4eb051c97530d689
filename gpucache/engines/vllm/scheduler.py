"""Decides what each step loads and saves. It runs on the thread of vLLM's scheduler."""

import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from gpucache import ConfigError, EngineBlockContract, Error
from gpucache.engines.vllm.cache_client import CacheClient
from gpucache.engines.vllm.groups import Group, StoredFlags, longest_hit
from gpucache.engines.vllm.lora import Adapters
from gpucache.engines.vllm.messages import (
    FIRST_ERA,
    BlockRun,
    Handshake,
    Load,
    StepPlan,
    WorkerReport,
)
from gpucache.engines.vllm.support import check_manager

LOOKUP_TIMEOUT_S = 1.0  # After this a request is computed, whatever the client's timeout is.

_log = logging.getLogger("gpucache")


@dataclass(frozen=True, slots=True)
class _Lookup:
    """One request's lookup in flight, with an answer for each cache group."""

    keys: list[list[bytes]]  # by group
    answers: list[Future[StoredFlags]]
    give_up_at: float


@dataclass(slots=True)
class _RequestState:
    """What the connector knows of a request since its arrival or its latest preemption."""

    request: Any
    preemptions: int
    adapter_stamp: bytes
    lookup: _Lookup | None = None
    local_tokens: int = 0
    admitted: bool = False  # Once this is set, a failed load is recomputed and not retried.
    saved_tokens: int = 0
    # These are the keys derived so far in this era. Groups of one block size share them.
    keys_by_block_tokens: dict[int, list[bytes]] = field(default_factory=dict)


class ConnectorScheduler:
    """The connector's state in vLLM's scheduler: lookups, the era, and the saves in flight.

    `GpucacheConnector` calls it on the scheduler's thread. It waits for the server only in the
    first `set_workers`. A lookup that fails or is late counts as a miss. After a change of weights
    or a failed reset, it plans no load or save until a reset succeeds.
    """

    def __init__(self, config: Any) -> None:
        transfer, media = config.kv_transfer_config, config.model_config.multimodal_config
        self._cache = CacheClient(transfer.kv_connector_extra_config)
        self._reads, self._writes = transfer.is_kv_consumer, transfer.is_kv_producer
        # With both of its own caches off, vLLM numbers images instead of hashing them.
        self._hashes_media = config.cache_config.enable_prefix_caching or bool(
            media and media.mm_processor_cache_gb
        )
        self._adapters = Adapters()
        self._engine_cache: Any = None
        self._groups: list[Group] = []
        self._ranks = 0
        self._era: bytes | None = FIRST_ERA
        self._states: dict[str, _RequestState] = {}
        self._loads: list[Load] = []
        self._admitted_page_ids: set[int] = set()
        self._awaited_save_reports = 0

    @property
    def is_saving(self) -> bool:
        return self._awaited_save_reports > 0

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
                self._cache.client.lookup_async(contracts, [bytes(32)]).result()

    def tokens_to_load(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens after `local_tokens` can be loaded, or None while the lookup is open."""
        state = self._state_of(request)
        state.local_tokens = local_tokens
        may_load = self._reads and not state.admitted and self._is_cacheable(request)
        if not may_load or _must_recompute(request):
            return 0
        # The engine needs the last token's logits, so that token is always computed.
        most_tokens = self._whole_block_tokens(request, request.num_tokens - 1)
        if most_tokens <= local_tokens:
            return 0
        try:
            lookup = state.lookup = state.lookup or self._look_up(state, most_tokens)
            if not all(answer.done() for answer in lookup.answers):
                return None if time.monotonic() < lookup.give_up_at else 0
            stored = [answer.result() for answer in lookup.answers]
        except Error as error:
            self._cache.count_fault(error)
            return 0
        return longest_hit(self._groups, stored, local_tokens) - local_tokens

    def admit(self, request: Any, blocks: Any, load_tokens: int) -> None:
        """Notes the pages that vLLM gave a request, and queues its load for the next plan."""
        state = self._state_of(request)
        tables, lookup = blocks.get_block_ids(), state.lookup
        state.admitted, state.lookup = True, None
        held_tokens = request.num_computed_tokens or state.local_tokens
        for group in self._groups:
            self._admitted_page_ids.update(tables[group.index][held_tokens // group.block_tokens :])
        if load_tokens:
            assert lookup is not None
            runs = []
            for group, keys, table in zip(self._groups, lookup.keys, tables, strict=True):
                needed = group.needed(state.local_tokens, state.local_tokens + load_tokens)
                runs.append(BlockRun(group.index, keys[needed], table[needed]))
            # vLLM can resume in the middle of a load only if it has every block before that.
            keeps_prefix = len(runs) == 1 and not self._groups[0].has_window
            self._loads.append(Load(request.request_id, runs, keeps_prefix))

    def plan(self, step: Any) -> StepPlan:
        reused, self._admitted_page_ids = self._admitted_page_ids, set()
        loads, self._loads = self._loads, []
        if self.is_saving:
            reused.update(_added_page_ids(step))
            reused.discard(self._engine_cache.block_pool.null_block.block_id)
        else:
            reused.clear()
        saves = [
            run
            for request_id, tokens in step.num_scheduled_tokens.items()
            for run in self._saves_for(self._states[request_id], tokens)
        ]
        self._awaited_save_reports += len(saves) * self._ranks
        return StepPlan(self._era, step.total_num_scheduled_tokens > 0, reused, loads, saves)

    def on_report(self, report: WorkerReport) -> None:
        self._awaited_save_reports -= report.saves_ended
        if self._era is not None and self._era in report.outdated_eras:
            self._disable("vLLM's weights changed")

    def forget(self, request: Any) -> None:
        self._states.pop(request.request_id, None)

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
        self._cache.client.close()

    def _disable(self, why: str) -> None:
        self._start_era(None)
        _log.warning(
            "gpucache: %s; nothing is loaded or saved until "
            "reset_prefix_cache(reset_connector=True) succeeds",
            why,
        )

    def _start_era(self, era: bytes | None) -> None:
        self._era = era
        for state in self._states.values():
            state.lookup, state.keys_by_block_tokens = None, {}

    def _state_of(self, request: Any) -> _RequestState:
        state = self._states.get(request.request_id)
        if state is None or state.preemptions != request.num_preemptions:
            stamp = self._adapters.stamp(request.lora_request)
            state = self._states[request.request_id] = _RequestState(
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
        unit = math.lcm(*(group.block_tokens for group in self._groups))
        return int(min(tokens, hashed) // unit * unit)

    def _keys(self, state: _RequestState, tokens: int) -> list[list[bytes]]:
        assert self._era is not None
        prefix, hashes = self._era + state.adapter_stamp, state.request.block_hashes
        by_group = []
        for group in self._groups:
            keys = state.keys_by_block_tokens.setdefault(group.block_tokens, [])
            group.extend_keys(keys, prefix, hashes, tokens)
            by_group.append(keys[: tokens // group.block_tokens])
        return by_group

    def _look_up(self, state: _RequestState, tokens: int) -> _Lookup:
        keys = self._keys(state, tokens)
        answers = [
            self._cache.contains_async(group.contracts, keys[group.index]) for group in self._groups
        ]
        return _Lookup(keys, answers, time.monotonic() + LOOKUP_TIMEOUT_S)

    def _saves_for(self, state: _RequestState, scheduled_tokens: int) -> Iterator[BlockRun]:
        """The request's saves, if this step completes a block of it."""
        request = state.request
        if not self._writes or not self._is_cacheable(request):
            return
        # Only known tokens have hashes, so no draft token that may yet be rejected is saved.
        tokens = self._whole_block_tokens(request, request.num_computed_tokens + scheduled_tokens)
        if tokens <= state.saved_tokens:
            return
        tables = self._engine_cache.get_block_ids(request.request_id)
        null_id = self._engine_cache.block_pool.null_block.block_id
        for group, keys, table in zip(self._groups, self._keys(state, tokens), tables, strict=True):
            worth = group.worth_saving(state.saved_tokens, tokens, table, null_id)
            if keys[worth]:
                yield BlockRun(group.index, keys[worth], table[worth])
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
