"""Makes each step's plan for the workers. It runs on the thread of vLLM's scheduler."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gpucache import KEY_BYTES, ConfigError, EngineBlockContract
from gpucache.engines.start_line import log_start
from gpucache.engines.vllm.execution import calls
from gpucache.engines.vllm.messages import Handshake, StepPlan, WorkerReport
from gpucache.engines.vllm.options import connect_with
from gpucache.engines.vllm.scheduling.engine_core import intercept
from gpucache.engines.vllm.scheduling.figures import Figures
from gpucache.engines.vllm.scheduling.groups import KINDS_BY_MANAGER, Group
from gpucache.engines.vllm.scheduling.hand_over import HandOvers
from gpucache.engines.vllm.scheduling.loads import LoadPlanner
from gpucache.engines.vllm.scheduling.naming import WeightsNamer
from gpucache.engines.vllm.scheduling.old_kv import OldKv
from gpucache.engines.vllm.scheduling.request_state import Requests
from gpucache.engines.vllm.scheduling.routers import Routers
from gpucache.engines.vllm.scheduling.saves import SavePlanner
from gpucache.engines.vllm.startup.caches import cannot_store
from gpucache.engines.vllm.startup.failure_policy import is_beside_others
from gpucache.engines.vllm.startup.one_cache import check_one_cache

_log = logging.getLogger("gpucache")


class ConnectorScheduler:
    """The connector's state in vLLM's scheduler: the weights' name, and the reused pages.

    `GpucacheConnector` calls it on the scheduler's thread, `bind` first. It waits for the server in
    the first `set_workers`, and for the workers whenever they name the weights. While the weights
    have no name, it plans no load or save.
    """

    def __init__(self, config: Any, kv_cache_config: Any) -> None:
        self._config = config
        self._kv_cache_config = kv_cache_config
        self._namer = WeightsNamer(config)
        self._core = self._namer.core
        self._is_in_callers_process = bool(self._core and self._core.is_in_callers_process)
        self._client = connect_with(config.kv_transfer_config.kv_connector_extra_config)
        self._figures = Figures(self._client)
        self._requests = Requests(config, self._figures.counts)
        transfer = config.kv_transfer_config
        has_others = is_beside_others(transfer)
        self._hand_overs = HandOvers(transfer, self._client, has_other_connectors=has_others)
        self._old_kv = OldKv(has_other_connectors=has_others)
        self.loads = LoadPlanner(
            config, self._client, self._requests, self._hand_overs, self._figures
        )
        self._routers = Routers(config, self._requests)
        self._steps = 0
        self._admitted_page_ids: set[int] = set()

    def bind(self, kv_cache_manager: Any) -> None:
        self._engine_cache = kv_cache_manager
        self.saves = SavePlanner(
            self._config,
            self._kv_cache_config,
            kv_cache_manager,
            self._requests,
            self._hand_overs,
            self._old_kv,
            keeps_stepping=not self._is_in_callers_process,
        )
        intercept(kv_cache_manager, "reset_prefix_cache", self._reset_engine_cache)
        for manager in kv_cache_manager.coordinator.single_type_managers:
            if type(manager).__name__ not in KINDS_BY_MANAGER:
                raise cannot_store(f"a cache under {type(manager).__name__}")

    def set_workers(self, workers: Sequence[Handshake]) -> None:
        """Takes the workers' contracts. vLLM sends them again after each sleep, unchanged."""
        if self._requests.groups:
            return
        if not all(isinstance(each, Handshake) for each in workers):
            raise ConfigError(
                "this vLLM lets only one of a MultiConnector's connectors exchange a handshake; "
                "drop the other, or use vLLM 0.35 or newer"
            )
        check_one_cache(self._client, [each.marker for each in workers])
        self.saves.queue.ranks = len(workers)
        self._requests.set_groups(self._groups([each.contracts for each in workers]))
        for group in self._requests.groups:
            # A denied namespace must stop the start, since later it is only a miss.
            self._client.lookup_async(group.contracts, [bytes(KEY_BYTES)]).result()
        log_start(self._client, [e for group in self._requests.groups for e in group.contracts])
        self._name_weights(at_start=True)
        self._routers.start(self._client, self._core)
        if all(each.released_contracts.keys() == each.contracts.keys() for each in workers):
            fallback = self.loads.lookups.fallback
            fallback.groups = self._groups([each.released_contracts for each in workers])
            fallback.weights = self._requests.weights

    def on_arrival(self, request: Any) -> None:
        if not self._namer.is_in_doubt:  # The engine may be asleep, so they cannot be named yet.
            self.loads.lookups.on_arrival(self._requests.state_of(request))

    def tokens_to_load(self, request: Any, local_tokens: int) -> int | None:
        if self._namer.is_in_doubt:
            self._name_weights()
        return self.loads.tokens_to_load(request, local_tokens)

    def admit(self, request: Any, blocks: Any, load_tokens: int) -> None:
        """Notes the pages that vLLM gave a request, and queues its load for the next plan."""
        state, tables = self._requests.state_of(request), blocks.get_block_ids()
        for group, table in zip(self._requests.groups, tables, strict=False):
            self._admitted_page_ids.update(table[state.held_tokens // group.block_tokens :])
        self._old_kv.on_admitted(state)
        self.loads.admit(state, tables, load_tokens)

    def plan(self, step: Any) -> StepPlan:
        computes = step.total_num_scheduled_tokens > 0
        if computes and self._namer.is_in_doubt:
            self._name_weights()
        self._steps += 1
        reused, self._admitted_page_ids = self._admitted_page_ids, set()
        if self.saves.queue.is_empty:
            reused.clear()
        else:
            reused.update(_added_page_ids(step))
            reused.discard(self._engine_cache.block_pool.null_block.block_id)
        loads, timed_tokens = self.loads.plan(self._steps, step)
        saves, withheld = self.saves.plan(self._steps, step, reused)
        may_drop_plans = self._config.parallel_config.enable_fault_tolerance
        return StepPlan(
            self._steps,
            self._requests.weights,
            computes,
            reused | withheld,
            loads,
            saves,
            self.saves.queue.last_sent,
            dict(self.loads.plans_by_load) if may_drop_plans else {},
            timed_tokens,
        )

    def on_accepted(self) -> None:
        """Call this each time that vLLM has taken a step's output."""
        self.saves.on_accepted()
        is_idle = not self._requests.states
        if self._is_in_callers_process and is_idle and self.saves.queue.has_gathered:
            assert self._core is not None
            # The program may never step the engine again.
            self._core.call_workers(calls.start_saves, self.saves.queue.take())

    def on_report(self, report: WorkerReport) -> None:
        self.saves.queue.on_ended(report.ended_saves)
        self.loads.on_report(report)
        if self._requests.weights is not None and self._requests.weights in report.outdated_weights:
            self._set_weights(None)
            self._namer.note_update()

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of the request's answer."""
        parameters = self.saves.on_finished(request)
        self._routers.on_finished(request)
        self._requests.states.pop(request.request_id, None)
        self.loads.forget(request.request_id)
        return parameters

    def take_figures(self) -> dict[str, Any]:
        return self._figures.take(is_idle=not self._requests.states)

    def reset(self) -> None:
        """vLLM calls this after a reset of its own cache, if the caller asked for it."""
        self._old_kv.on_connectors_reset()
        if not self._core:  # Only then does the name not follow from the weights.
            self._name_weights()

    def close(self) -> None:
        self._routers.close()
        self._client.close()

    def _groups(self, by_rank: Sequence[Mapping[int, EngineBlockContract]]) -> list[Group]:
        groups, hash_tokens = [], self._engine_cache.block_pool.hash_block_size
        for index, manager in enumerate(self._engine_cache.coordinator.single_type_managers):
            contracts = list(dict.fromkeys(each[index] for each in by_rank if index in each))
            _check_ranks_agree(contracts, manager.block_size)
            kind = KINDS_BY_MANAGER[type(manager).__name__]
            groups.append(kind(index, contracts, hash_tokens, manager.get_num_skipped_tokens))
        return groups

    def _reset_engine_cache(self, usual: Callable[[], bool]) -> bool:
        """A program resets vLLM's cache after it has written to the weights."""
        self.saves.release_resume_points()
        is_paused = self._core and self._core.is_paused
        # A held page would make the reset fail, and a pause may be the start of a sleep.
        if self._core and (self.saves.holds_pages or (is_paused and not self.saves.queue.is_empty)):
            self._core.call_workers(calls.end_saves, self.saves.queue.take())
            self.saves.queue.forget_sent()
        if is_empty := usual():
            self._old_kv.on_pages_emptied()
        if is_paused:
            self._namer.doubt()
        elif self._core:
            self._name_weights(is_early=True)
        return is_empty

    def _name_weights(self, *, at_start: bool = False, is_early: bool = False) -> None:
        """`is_early` says that no request is waiting for the name."""
        name, replaced_adapter_ids = self._namer.name(at_start=at_start)
        self._requests.adapters.after_update(replaced_adapter_ids)
        if name != self._requests.weights:
            self._set_weights(name)
        # A reset of the prefix cache leaves the images' embeddings, which the old weights made.
        if self._core and self._old_kv.take_old_embeddings():
            self._core.reset_encoder_cache()
        # While vLLM's cache is empty, a program with the tensors may write to them with no reset.
        if self._is_in_callers_process and (at_start or is_early):
            self._namer.doubt()

    def _set_weights(self, name: bytes | None) -> None:
        self._requests.set_weights(name)
        self.saves.release_resume_points()
        self.saves.queue.drop_gathered()
        self._old_kv.on_new_weights()
        self._routers.set_weights(name)
        if name is None:
            _log.warning(
                "gpucache: vLLM's weights changed, and nothing is cached until they are named"
            )
        elif self._old_kv.pages_have_old:
            _log.warning(
                "gpucache: vLLM's weights changed to %s, but it has KV of the old ones; requests "
                "that use that are not saved until reset_prefix_cache(reset_connector=True)",
                name.hex(),
            )
        else:
            _log.info("gpucache: vLLM's weights are %s", name.hex())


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
