"""Makes each step's plan for the workers. It runs on the thread of vLLM's scheduler."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

from gpucache import KEY_BYTES, ConfigError, EngineBlockContract
from gpucache.engines.vllm.messages import Handshake, StepPlan, WorkerReport
from gpucache.engines.vllm.options import connect_with
from gpucache.engines.vllm.scheduling.groups import Group
from gpucache.engines.vllm.scheduling.loads import LoadPlanner
from gpucache.engines.vllm.scheduling.request_state import Requests
from gpucache.engines.vllm.scheduling.saves import SavePlanner
from gpucache.engines.vllm.startup.support import check_manager

_log = logging.getLogger("gpucache")


class ConnectorScheduler:
    """The connector's state in vLLM's scheduler: the era, the reused pages and the saves in flight.

    `GpucacheConnector` calls it on the scheduler's thread, `bind` first. It waits for the server in
    the first `set_workers`. After a change of weights or a failed reset, it plans no load or save
    until a reset succeeds.
    """

    def __init__(self, config: Any) -> None:
        self._config = config
        self._client = connect_with(config.kv_transfer_config.kv_connector_extra_config)
        self._requests = Requests(config)
        self.loads = LoadPlanner(config, self._client, self._requests)
        self._ranks = self._steps = 0
        self._admitted_page_ids: set[int] = set()
        self._awaited_save_reports = 0

    @property
    def is_saving(self) -> bool:
        return self._awaited_save_reports > 0 or self._saves.holds_any

    def bind(self, kv_cache_manager: Any) -> None:
        self._engine_cache = kv_cache_manager
        self._saves = SavePlanner(self._config, kv_cache_manager, self._requests)
        for manager in kv_cache_manager.coordinator.single_type_managers:
            check_manager(manager)

    def set_workers(self, workers: Sequence[Handshake]) -> None:
        """Takes the workers' contracts. vLLM sends them at start-up and again after each sleep."""
        is_start, self._ranks, groups = not self._ranks, len(workers), []
        hash_tokens = self._engine_cache.block_pool.hash_block_size
        for index, manager in enumerate(self._engine_cache.coordinator.single_type_managers):
            found = (each.contracts[index] for each in workers if index in each.contracts)
            contracts = list(dict.fromkeys(found))
            _check_ranks_agree(contracts, manager.block_size)
            groups.append(Group(index, contracts, hash_tokens, manager.get_num_skipped_tokens))
            if is_start:  # A denied namespace must stop the start, since later it is only a miss.
                self._client.lookup_async(contracts, [bytes(KEY_BYTES)]).result()
        self._requests.set_groups(groups)

    def admit(self, request: Any, blocks: Any, load_tokens: int) -> None:
        """Notes the pages that vLLM gave a request, and queues its load for the next plan."""
        state, tables = self._requests.state_of(request), blocks.get_block_ids()
        for group, table in zip(self._requests.groups, tables, strict=False):
            self._admitted_page_ids.update(table[state.held_tokens // group.block_tokens :])
        self.loads.admit(state, tables, load_tokens)

    def plan(self, step: Any) -> StepPlan:
        self._steps += 1
        reused, self._admitted_page_ids = self._admitted_page_ids, set()
        if self.is_saving:
            reused.update(_added_page_ids(step))
            reused.discard(self._engine_cache.block_pool.null_block.block_id)
        else:
            reused.clear()
        loads, timed_tokens = self.loads.plan(step)
        before, after = self._saves.plan(self._steps, step.num_scheduled_tokens, reused)
        self._awaited_save_reports += (len(before) + len(after)) * self._ranks
        era, computes = self._requests.era, step.total_num_scheduled_tokens > 0
        return StepPlan(self._steps, era, computes, reused, loads, before, after, timed_tokens)

    def on_report(self, report: WorkerReport) -> None:
        self._awaited_save_reports -= report.saves_ended
        self.loads.on_report(report)
        if self._requests.era is not None and self._requests.era in report.outdated_eras:
            self._disable("vLLM's weights changed")

    def on_finished(self, request: Any) -> None:
        """Queues a save of the request's last blocks. vLLM frees its pages after this call."""
        state = self._requests.states.pop(request.request_id, None)
        self.loads.forget(request.request_id)
        if state and state.preemptions == request.num_preemptions:
            self._saves.hold(state, may_defer=False)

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
        self._requests.start_era(era)
        self._saves.take()  # These have the old era's keys.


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
