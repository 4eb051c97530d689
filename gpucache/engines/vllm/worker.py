"""Runs the scheduler's plans in a worker. It runs on the model runner's thread.

A save does not hold its pages, so it can neither starve the engine nor make a reset fail. The
plan names the pages that a step reuses instead, and a save that still reads one is cancelled.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.utils.import_utils import resolve_obj_by_qualname

from gpucache import EngineBlockContract, Error, PagedKV, Transfer
from gpucache.engines.vllm.cache_client import CacheClient
from gpucache.engines.vllm.contract import contract_of, weights_of
from gpucache.engines.vllm.messages import (
    FIRST_ERA,
    BlockRun,
    Handshake,
    Load,
    StepPlan,
    WorkerReport,
)
from gpucache.engines.vllm.pages import page_views
from gpucache.engines.vllm.support import layer_specs
from gpucache.engines.vllm.weights import watch_weights

SAVE_GRACE_S = 0.05  # the longest that one step waits for the saves whose pages it reuses


@dataclass(frozen=True, slots=True)
class _RunTransfer:
    """The load or save of one run of blocks."""

    run: BlockRun
    transfer: Transfer | None  # None if it never started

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
        self._cache = CacheClient(config.kv_transfer_config.kv_connector_extra_config)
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
        if config.device_config.device_type == "cuda":
            self._cache.client.prepare_gpu(torch.cuda.current_device())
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
                blocks = self._cache.client.cache(contract)
                self._pages[group] = blocks.register(layers, page_axis=0)

    def close_pages(self) -> None:
        """When this returns, nothing touches the engine's memory."""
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
        if plan.reused_page_ids:
            self._end_saves_of(plan.reused_page_ids)

    def start_loads(self, plan: StepPlan) -> None:
        for load in plan.loads:
            runs = [run for run in load.runs if run.group in self._layers]
            self._loads[load.request_id] = load, [self._start(PagedKV.load, run) for run in runs]

    def start_saves(self, plan: StepPlan) -> None:
        """A rank that leaves a save to a replica still reports it, as the scheduler counts all."""
        for run in plan.saves:
            if self._is_first_replica:
                self._saves.append(self._start(PagedKV.save, run))
            else:
                self._saves.append(_RunTransfer(run, None))

    def ended_loads(self, finished_request_ids: Iterable[str]) -> Any:
        for aborted in self._loads.keys() & finished_request_ids:
            for part in self._loads[aborted][1]:
                part.cancel()
        results = KVConnectorTransferResults()
        for request_id, (load, parts) in list(self._loads.items()):
            if all(part.done() for part in parts):
                del self._loads[request_id]
                results.finished_recving.add(request_id)
                missing = [
                    page
                    for each in parts
                    for page in each.run.page_ids[self._usable_blocks(each) :]
                ]
                if load.keeps_prefix:
                    self._failed_page_ids.update(missing)
                elif missing:
                    results.failed_recving.add(request_id)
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
        if not ended and not self._outdated:
            return None
        return WorkerReport(ended, frozenset([self._era] if self._outdated else []))

    def close(self) -> None:
        self._cache.client.close()
        self._pages.clear()
        self._layers.clear()

    def _start(
        self, move: Callable[[PagedKV, list[bytes], Any], Transfer], run: BlockRun
    ) -> _RunTransfer:
        if run.group in self._pages and not self._outdated:
            try:
                return _RunTransfer(run, move(self._pages[run.group], run.keys, run.page_ids))
            except Error as error:
                self._cache.count_fault(error)
        return _RunTransfer(run, None)

    def _usable_blocks(self, part: _RunTransfer) -> int:
        """How many leading blocks of a finished transfer can be used."""
        if part.transfer is not None and not self._outdated:
            try:
                return part.transfer.result()
            except Error as error:
                self._cache.count_fault(error)
        return 0

    def _end_saves_of(self, page_ids: set[int]) -> None:
        """Gives the saves that read these pages a moment to finish, and then cancels them."""
        until = time.monotonic() + SAVE_GRACE_S
        for save in self._saves:
            if save.transfer is not None and not page_ids.isdisjoint(save.run.page_ids):
                with contextlib.suppress(TimeoutError, Error):
                    save.transfer.result(max(0, until - time.monotonic()))
                save.cancel()

    def _cancel_all(self) -> None:
        for part in [
            *self._saves,
            *(each for _, parts in self._loads.values() for each in parts),
        ]:
            part.cancel()
