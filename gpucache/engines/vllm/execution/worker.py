"""Runs the scheduler's plans in a worker. It runs on the model runner's thread.

A save does not hold its pages, so it can neither starve the engine nor make a reset fail. The
plan names the pages that a step reuses instead, and a save that still reads one is cancelled.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.utils.import_utils import resolve_obj_by_qualname

from gpucache import EngineBlockContract, Error, PagedKV, Source, Transfer
from gpucache.engines.vllm.execution.step_timer import StepTimer
from gpucache.engines.vllm.identity.contract import contract_of, weights_of
from gpucache.engines.vllm.identity.weights import watch_weights
from gpucache.engines.vllm.messages import (
    FIRST_ERA,
    BlockRun,
    Handshake,
    Load,
    StepPlan,
    WorkerReport,
)
from gpucache.engines.vllm.options import connect_with, count_error
from gpucache.engines.vllm.pages import page_views
from gpucache.engines.vllm.startup.support import layer_specs
from gpucache.engines.vllm.wait_budget import WaitBudget

SAVE_GRACE_S = 0.05  # the longest that one step waits for the saves whose pages it reuses
# New saves are shed while one is this many seconds and steps old. In a longer queue, pages would
# be reused in the middle of their saves. The steps allow for those still queued on the GPU.
SAVE_BACKLOG_S, _SAVE_BACKLOG_STEPS = 1.0, 4


@dataclass(frozen=True, slots=True)
class _RunTransfer:
    """The load or save of one run of blocks."""

    run: BlockRun
    transfer: Transfer | None  # None if it never started
    queued_at: float = 0.0
    passes: int = 0  # the number of forward passes before it was queued

    def done(self) -> bool:
        return self.transfer is None or self.transfer.done()

    def cancel(self) -> None:
        if self.transfer is not None:
            self.transfer.cancel()


class ConnectorWorker:
    """The connector's state in one worker: its registered pages and its transfers in flight.

    `GpucacheConnector` calls it on the model runner's thread, and the client's threads do the
    copying. A transfer that fails raises nothing: a load reports its missing pages, which vLLM
    recomputes, and a save reports that it has ended. After a change of weights, no transfer starts
    and no loaded block is used until the scheduler's plan has another era.
    """

    def __init__(self, config: Any, kv_cache_config: Any) -> None:
        weights_of(config)  # An unknown revision must raise before vLLM spends minutes on graphs.
        self._config = config
        self._kv_cache_config = kv_cache_config
        self._client = connect_with(config.kv_transfer_config.kv_connector_extra_config)
        self._is_first_replica = config.parallel_config.rank % kv_cache_config.kv_tp_replicas == 0
        self._layers: dict[int, tuple[EngineBlockContract, list[torch.Tensor]]] = {}  # by group
        self._pages: dict[int, PagedKV] = {}
        self._loads: dict[str, tuple[Load, list[_RunTransfer]]] = {}
        self._saves: list[_RunTransfer] = []
        self._failed_page_ids: set[int] = set()
        self._era: bytes | None = FIRST_ERA
        # A new era is tied to the weights at its first forward pass, so they may change until then.
        self._era_has_weights = True
        self._outdated = False  # whether the weights have changed during this era
        self._passes = 0
        self._plan_number = self._closed_after = 0  # What the pages held until that plan is lost.
        self._grace = WaitBudget(SAVE_GRACE_S)
        self._load_times: dict[Source, tuple[int, float]] = {}  # bytes and seconds, to report
        self._last_load_ends: dict[Source, float] = defaultdict(float)
        on_gpu = config.device_config.device_type == "cuda"
        self._timer = StepTimer(on_gpu=on_gpu)
        if on_gpu:
            self._client.prepare_gpu(torch.cuda.current_device())
        watch_weights(resolve_obj_by_qualname(config.parallel_config.worker_cls), self)

    def register(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        self.close_pages()
        kv_config = self._kv_cache_config
        # A layer that owns no tensor is on another pipeline stage, or reads another layer's KV.
        owners = {name for tensor in kv_config.kv_cache_tensors for name in tensor.layers}
        for index, group in enumerate(kv_config.kv_cache_groups):
            if specs := {name: spec for name, spec in layer_specs(group).items() if name in owners}:
                views = page_views(
                    [kv_caches[name] for name in specs], [s.num_states for s in specs.values()]
                )
                contract = contract_of(self._config, index, specs, views, kv_config.kv_tp_replicas)
                self._layers[index] = contract, views.layers
        self.open_pages()

    def open_pages(self) -> None:
        for group, (contract, layers) in self._layers.items():
            if group not in self._pages:
                blocks = self._client.cache(contract)
                self._pages[group] = blocks.register(layers, page_axis=0)

    def close_pages(self) -> None:
        """When this returns, nothing touches the engine's memory."""
        self._closed_after = self._plan_number
        while self._pages:
            self._pages.popitem()[1].close()

    def handshake(self) -> Handshake:
        return Handshake({group: contract for group, (contract, _) in self._layers.items()})

    def before_weights_change(self) -> None:
        if self._era_has_weights:
            self._outdated = True
            self._cancel_all()

    def before_step(self, plan: StepPlan) -> None:
        if plan.era != self._era:
            self._cancel_all()
            self._era, self._era_has_weights, self._outdated = plan.era, False, False
        self._era_has_weights |= plan.computes
        self._passes += plan.computes
        self._plan_number = plan.number
        self._save(plan.earlier_saves)
        if plan.reused_page_ids:
            self._end_saves_of(plan.reused_page_ids)
        # A load follows the work that is on the stream now, so it need not wait for this step.
        if plan.loads:
            self._load(plan.loads)
        self._timer.begin(plan.timed_tokens)

    def after_step(self, plan: StepPlan) -> None:
        self._timer.end()
        self._save(plan.saves)

    def ended_loads(self, finished_request_ids: Iterable[str]) -> Any:
        for aborted in self._loads.keys() & finished_request_ids:
            for part in self._loads[aborted][1]:
                part.cancel()
        results = KVConnectorTransferResults()
        ended = [each for each in self._loads.values() if all(part.done() for part in each[1])]
        for load, parts in ended:
            del self._loads[load.request_id]
            results.finished_recving.add(load.request_id)
            missing = [
                page for each in parts for page in each.run.page_ids[self._usable_blocks(each) :]
            ]
            if load.keeps_prefix:
                self._failed_page_ids.update(missing)
            elif missing:
                results.failed_recving.add(load.request_id)
            if self._config.parallel_config.rank == 0:  # Other ranks would repeat its figures.
                self._note_time(load, parts, len(missing))
        return results

    def take_failed_page_ids(self) -> set[int]:
        failed, self._failed_page_ids = self._failed_page_ids, set()
        return failed

    def report(self) -> WorkerReport | None:
        saves, self._saves = self._saves, []
        for save in saves:
            if save.done():
                self._usable_blocks(save)
            else:
                self._saves.append(save)
        ended = len(saves) - len(self._saves)
        step_times = self._timer.take()
        if not (ended or self._outdated or self._load_times or step_times):
            return None
        load_times = [(source, *sums) for source, sums in self._load_times.items()]
        self._load_times = {}
        eras = frozenset([self._era] if self._outdated else [])
        return WorkerReport(ended, eras, load_times, step_times)

    def close(self) -> None:
        self._client.close()
        self._pages.clear()
        self._layers.clear()

    def _load(self, loads: list[Load]) -> None:
        runs = [[run for run in load.runs if run.group in self._layers] for load in loads]
        started = iter(self._start(PagedKV.load_batch, [run for each in runs for run in each]))
        for load, own in zip(loads, runs, strict=True):
            self._loads[load.request_id] = load, [next(started) for _ in own]

    def _save(self, runs: list[BlockRun]) -> None:
        """A save that is shed or left to a replica is reported too, as the scheduler counts all."""
        intact = [run for run in runs if run.step > self._closed_after]
        if intact and self._is_first_replica and self._has_room_for_saves():
            self._saves += self._start(PagedKV.save_batch, intact)
            runs = [run for run in runs if run.step <= self._closed_after]
        self._saves += [_RunTransfer(run, None) for run in runs]

    def _has_room_for_saves(self) -> bool:
        oldest = next((save for save in self._saves if not save.done()), None)
        if (
            oldest is None
            or self._passes - oldest.passes < _SAVE_BACKLOG_STEPS
            or time.monotonic() - oldest.queued_at < SAVE_BACKLOG_S
        ):
            return True
        self._client.count_fault("busy", "the engine computes blocks faster than they are saved")
        return False

    def _start(
        self, move: Callable[[PagedKV, Any], list[Transfer]], runs: Sequence[BlockRun]
    ) -> list[_RunTransfer]:
        """Starts the runs as one batch for each cache group, and returns them in their order."""
        transfers: dict[int, Transfer] = {}
        for group, pages in () if self._outdated else self._pages.items():
            own = {n: (run.keys, run.page_ids) for n, run in enumerate(runs) if run.group == group}
            try:
                transfers.update(zip(own, move(pages, own.values()), strict=True))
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
            save.transfer
            for save in self._saves
            if save.transfer and not save.done() and not page_ids.isdisjoint(save.run.page_ids)
        ]
        if not reading:
            return
        began_at = time.monotonic()
        until = began_at + self._grace.left_s(began_at)
        for transfer in reading:
            with contextlib.suppress(TimeoutError, Error):
                transfer.result(max(0, until - time.monotonic()))
            transfer.cancel()
        self._grace.spend(time.monotonic() - began_at)

    def _cancel_all(self) -> None:
        for part in [
            *self._saves,
            *(each for _, parts in self._loads.values() for each in parts),
        ]:
            part.cancel()
