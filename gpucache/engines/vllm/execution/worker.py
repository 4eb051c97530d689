"""Runs the scheduler's plans in a worker. It runs on the model runner's thread.

A save must not starve the engine. The plan names the pages that the engine needs, and a save that
still reads one is cancelled.
"""

import contextlib
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.utils.import_utils import resolve_obj_by_qualname

from gpucache import EngineBlockContract, Error, PagedKV, Source, Transfer
from gpucache.engines.vllm.execution.step_timer import StepTimer
from gpucache.engines.vllm.execution.updates import watch_updates
from gpucache.engines.vllm.identity.contract import contract_of
from gpucache.engines.vllm.identity.released import released_contract
from gpucache.engines.vllm.messages import (
    BlockRun,
    Handshake,
    Load,
    Save,
    StepPlan,
    WorkerReport,
)
from gpucache.engines.vllm.options import connect_with, count_error
from gpucache.engines.vllm.pages import gains_by_packing, page_views
from gpucache.engines.vllm.startup.caches import layer_specs
from gpucache.engines.vllm.startup.one_cache import describe_cache
from gpucache.engines.vllm.stats import ClientCounts
from gpucache.engines.vllm.wait_budget import WaitBudget

T = TypeVar("T")
SAVE_GRACE_S = 0.05  # the longest that one step waits for the saves whose pages it reuses
# New saves are shed while one is this many seconds and steps old. In a longer queue, pages would
# be reused in the middle of their saves. The steps allow for those still queued on the GPU.
SAVE_BACKLOG_S, _SAVE_BACKLOG_STEPS = 1.0, 4
RESET_GRACE_S = 1.0  # the longest that a reset waits for the saves under way

connector_workers: "weakref.WeakSet[ConnectorWorker]" = weakref.WeakSet()  # those in this process


@dataclass(frozen=True, slots=True)
class _RunTransfer:
    """The load or save of one run of blocks."""

    run: BlockRun
    transfer: Transfer | None  # None if it never started
    queued_at: float = 0.0
    passes: int = 0  # the number of forward passes before it was queued

    def done(self) -> bool:
        return self.transfer is None or self.transfer.done()

    def was_shed(self) -> bool:
        """Whether a save that is done never began, or was cancelled for its pages."""
        return self.transfer is None or self.transfer.timing() is None

    def cancel(self) -> None:
        if self.transfer is not None:
            self.transfer.cancel()


class ConnectorWorker:
    """The connector's state in one worker: its registered pages and its transfers in flight.

    `GpucacheConnector` calls it on the model runner's thread, and the client's threads do the
    copying. A transfer that fails raises nothing: a load reports its missing pages, which vLLM
    recomputes, and a save reports that it has ended. After an update of weights, no transfer
    starts and no loaded block is used until the weights have been named again.
    """

    def __init__(self, config: Any, kv_cache_config: Any) -> None:
        self.config = config
        self._kv_cache_config = kv_cache_config
        options = config.kv_transfer_config.kv_connector_extra_config
        self._client = connect_with(options)
        self._packs: bool | None = options.get("packed")
        self._packed_groups: set[int] = set()
        self._is_first_replica = config.parallel_config.rank % kv_cache_config.kv_tp_replicas == 0
        self._layers: dict[int, tuple[EngineBlockContract, list[torch.Tensor]]] = {}  # by group
        self._released_contracts: dict[int, EngineBlockContract] = {}
        self._pages: dict[tuple[int, bool], PagedKV] = {}  # by group, and whether they are released
        self._loads: dict[str, tuple[Load, list[_RunTransfer]]] = {}
        self._saves: dict[int, _RunTransfer] = {}  # by number
        self._failed_page_ids: set[int] = set()
        self._dropped_loads: set[str] = set()
        self._weights: bytes | None = None
        self._outdated = False  # whether the weights were updated since they were named
        self._replaced_adapter_ids: set[int] = set()
        self._has_greeted = False
        self._last_save = 0
        self._passes = 0
        self._plan_number = self._closed_after = 0  # What the pages held until that plan is lost.
        self._counts, self._has_loaded = ClientCounts(self._client), False
        self._grace = WaitBudget(SAVE_GRACE_S)
        self._load_times: dict[Source, tuple[int, float]] = {}  # bytes and seconds, to report
        self._last_load_ends: dict[Source, float] = defaultdict(float)
        on_gpu = config.device_config.device_type == "cuda"
        self._timer = StepTimer(on_gpu=on_gpu)
        if on_gpu:
            self._client.prepare_gpu(torch.cuda.current_device())
        watch_updates(resolve_obj_by_qualname(config.parallel_config.worker_cls), self)
        connector_workers.add(self)

    def register(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        self.close_pages()
        kv_config = self._kv_cache_config
        # A layer that owns no tensor is on another pipeline stage, or reads another layer's KV.
        owners = {name for tensor in kv_config.kv_cache_tensors for name in tensor.layers}
        for index, group in enumerate(kv_config.kv_cache_groups):
            if specs := {name: spec for name, spec in layer_specs(group).items() if name in owners}:
                tensors = [kv_caches[name] for name in specs]
                views = page_views(tensors, [spec.num_states for spec in specs.values()])
                contract = contract_of(self.config, index, specs, views, kv_config.kv_tp_replicas)
                self._layers[index] = contract, views.layers
                if gains_by_packing(tensors) if self._packs is None else self._packs:
                    self._packed_groups.add(index)
                # The first release refused the models whose pages vLLM zeroes.
                released = released_contract(self.config, contract)
                if released and not kv_config.needs_kv_cache_zeroing:
                    self._released_contracts[index] = released
        self.open_pages()

    def open_pages(self) -> None:
        for group, (contract, layers) in self._layers.items():
            contracts = {False: contract, True: self._released_contracts.get(group)}
            for is_released, each in contracts.items():
                if each and (group, is_released) not in self._pages:
                    cache = self._client.cache(each, packed=group in self._packed_groups)
                    self._pages[group, is_released] = cache.register(layers, page_axis=0)

    def close_pages(self) -> None:
        """When this returns, nothing touches the engine's memory."""
        self._closed_after = self._plan_number
        while self._pages:
            self._pages.popitem()[1].close()

    def handshake(self) -> Handshake:
        contracts = {group: contract for group, (contract, _) in self._layers.items()}
        marker = None if self._has_greeted else describe_cache(self._client, self.config)
        self._has_greeted = True
        return Handshake(contracts, self._released_contracts, marker)

    def before_update(self, adapter_id: int | None) -> None:
        self._outdated = True
        if adapter_id is not None:
            self._replaced_adapter_ids.add(adapter_id)

    def take_updates(self) -> set[int]:
        """Call this when the weights are named. Returns the ids of the replaced adapters."""
        replaced, self._replaced_adapter_ids, self._outdated = (
            self._replaced_adapter_ids,
            set(),
            False,
        )
        return replaced

    def before_step(self, plan: StepPlan) -> None:
        if plan.weights != self._weights:
            self._cancel_loads()
            self._weights = plan.weights
        self._passes += plan.computes
        if plan.number > self._plan_number + 1:
            self._fail_dropped(plan)
        self._plan_number = plan.number
        self.save(plan.saves)
        self._last_save = plan.last_save
        if plan.needed_page_ids:
            self._end_saves_of(plan.needed_page_ids)
        # A load follows the work that is on the stream now, so it need not wait for this step.
        if plan.loads:
            self._load(plan.loads)
        self._timer.begin(plan.timed_tokens)

    def after_step(self) -> None:
        self._timer.end()

    def save(self, saves: list[Save]) -> None:
        """A save that is shed or left to a replica is reported too, as the scheduler awaits all."""
        self._saves.update((each.number, _RunTransfer(each.run, None)) for each in saves)
        self._last_save = max([self._last_save, *(each.number for each in saves)])
        batches: dict[tuple[bool, float | None, bool], list[Save]] = defaultdict(list)
        for each in saves if self._is_first_replica else ():
            if each.step > self._closed_after:
                batches[each.is_hand_over, each.terms.ttl_s, each.terms.keep].append(each)
        for alike in sorted(batches.values(), key=lambda alike: not alike[0].is_hand_over):
            if alike[0].is_hand_over or self._has_room_for_saves():
                started = self._start(_save_batch, alike, [each.run for each in alike])
                self._saves.update(zip((each.number for each in alike), started, strict=True))

    def end_saves(self) -> None:
        self._end_saves(list(self._saves), RESET_GRACE_S)

    def ended_loads(self, finished_request_ids: Iterable[str]) -> Any:
        for aborted in self._loads.keys() & finished_request_ids:
            for part in self._loads[aborted][1]:
                part.cancel()
        dropped, self._dropped_loads = self._dropped_loads, set()
        results = KVConnectorTransferResults(finished_recving=dropped, failed_recving=set(dropped))
        ended = [each for each in self._loads.values() if all(part.done() for part in each[1])]
        for load, parts in ended:
            del self._loads[load.request_id]
            self._has_loaded = True
            results.finished_recving.add(load.request_id)
            missing = [
                page for each in parts for page in each.run.page_ids[self._usable_blocks(each) :]
            ]
            if load.keeps_prefix:
                self._failed_page_ids.update(missing)
            elif missing:
                results.failed_recving.add(load.request_id)
            if self.config.parallel_config.rank == 0:  # Other ranks would repeat its figures.
                self._note_time(load, parts, len(missing))
        return results

    def take_failed_page_ids(self) -> set[int]:
        failed, self._failed_page_ids = self._failed_page_ids, set()
        return failed

    def report(self) -> WorkerReport | None:
        ended = [number for number, save in self._saves.items() if save.done()]
        shed = self._is_first_replica and sum(self._saves[number].was_shed() for number in ended)
        for number in ended:
            self._usable_blocks(self._saves.pop(number))
        step_times = self._timer.take()
        if not (ended or self._outdated or self._has_loaded or step_times):
            return None
        load_times = [(source, *sums) for source, sums in self._load_times.items()]
        self._load_times, self._has_loaded = {}, False
        counts = self._counts.take() + Counter(shed_saves=shed)
        outdated = frozenset([self._weights] if self._outdated else [])
        return WorkerReport(ended, outdated, load_times, step_times, counts)

    def close(self) -> None:
        self._client.close()
        self._pages.clear()
        self._layers.clear()

    def _fail_dropped(self, plan: StepPlan) -> None:
        """Has the transfers of the plans that never came reported as ended, with nothing moved."""
        nothing = _RunTransfer(BlockRun(0, [], []), None)
        numbers = range(self._last_save + 1, plan.last_save - len(plan.saves) + 1)
        self._saves.update(dict.fromkeys(numbers, nothing))
        for request_id, number in plan.plans_by_load.items():
            if self._plan_number < number < plan.number:
                self._dropped_loads.add(request_id)

    def _load(self, loads: list[Load]) -> None:
        runs = [[run for run in load.runs if run.group in self._layers] for load in loads]
        joined = [run for each in runs for run in each]
        started = iter(self._start(_load_batch, joined, joined))
        for load, own in zip(loads, runs, strict=True):
            self._loads[load.request_id] = load, [next(started) for _ in own]

    def _has_room_for_saves(self) -> bool:
        oldest = next((save for save in self._saves.values() if not save.done()), None)
        if (
            oldest is None
            or self._passes - oldest.passes < _SAVE_BACKLOG_STEPS
            or time.monotonic() - oldest.queued_at < SAVE_BACKLOG_S
        ):
            return True
        self._client.count_fault("busy", "the engine computes blocks faster than they are saved")
        return False

    def _start(
        self,
        move: Callable[[PagedKV, list[T]], list[Transfer]],
        items: Sequence[T],
        runs: Sequence[BlockRun],
    ) -> list[_RunTransfer]:
        """Starts the items, each with its run, as a batch for each group. Keeps their order."""
        transfers: dict[int, Transfer] = {}
        for place, pages in () if self._outdated else self._pages.items():
            own = [n for n, run in enumerate(runs) if (run.group, run.is_released) == place]
            try:
                started = move(pages, [items[n] for n in own]) if own else ()
                transfers.update(zip(own, started, strict=True))
            except Error as error:
                count_error(self._client, error)
        now = time.monotonic()
        return [
            _RunTransfer(run, transfers.get(n), now, self._passes) for n, run in enumerate(runs)
        ]

    def _note_time(self, load: Load, parts: list[_RunTransfer], missing_blocks: int) -> None:
        """Charges a load's source for its time, but only once for the time that loads overlap."""
        timings = [timing for part in parts if part.transfer and (timing := part.transfer.timing())]
        if not timings:
            return
        began_at = max(min(began for began, _ in timings), self._last_load_ends[load.source])
        ended_at = max(began_at, *(ended for _, ended in timings))
        self._last_load_ends[load.source] = ended_at
        share = 1 - missing_blocks / max(1, sum(len(part.run.keys) for part in parts))
        size_bytes, seconds = self._load_times.get(load.source, (0, 0.0))
        size_bytes += int(share * load.size_bytes)
        self._load_times[load.source] = size_bytes, seconds + ended_at - began_at

    def _usable_blocks(self, part: _RunTransfer) -> int:
        """How many leading blocks of a finished transfer can be used."""
        if part.transfer is not None and not self._outdated:
            try:
                return part.transfer.result()
            except Error as error:
                count_error(self._client, error)
        return 0

    def _end_saves_of(self, page_ids: set[int]) -> None:
        """Gives the saves that read these pages a moment to finish, and then cancels them."""
        reading = [
            number
            for number, save in self._saves.items()
            if not save.done() and not page_ids.isdisjoint(save.run.page_ids)
        ]
        if not reading:
            return
        began_at = time.monotonic()
        self._end_saves(reading, self._grace.left_s(began_at))
        self._grace.spend(time.monotonic() - began_at)

    def _end_saves(self, numbers: list[int], wait_s: float) -> None:
        """A cancelled save counts as ended at once, since it stores nothing that it reads later."""
        until = time.monotonic() + wait_s
        for number in numbers:
            if transfer := (save := self._saves[number]).transfer:
                with contextlib.suppress(TimeoutError, Error):
                    transfer.result(max(0, until - time.monotonic()))
                if not transfer.done():
                    transfer.cancel()
                    self._saves[number] = _RunTransfer(save.run, None)

    def _cancel_loads(self) -> None:
        for _, parts in self._loads.values():
            for part in parts:
                part.cancel()


def _load_batch(pages: PagedKV, runs: list[BlockRun]) -> list[Transfer]:
    return pages.load_batch([(each.keys, each.page_ids) for each in runs])


def _save_batch(pages: PagedKV, saves: list[Save]) -> list[Transfer]:
    """The saves may differ only in their runs and their labels."""
    first = saves[0]
    return pages.save_batch(
        [(each.run.keys, each.run.page_ids) for each in saves],
        may_shed=not first.is_hand_over,
        label=[each.terms.label for each in saves],
        ttl_s=first.terms.ttl_s,
        keep=first.terms.keep,
    )
