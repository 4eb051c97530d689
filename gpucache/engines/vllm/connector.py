"""The hooks that vLLM calls, on its scheduler's thread or on a worker's model runner thread.

Loads and saves start before a step. No hook does anything inside a forward pass, so the engine
keeps its full CUDA graphs.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)

from gpucache.engines.vllm.execution.worker import ConnectorWorker
from gpucache.engines.vllm.identity.media import mark_chosen_ids
from gpucache.engines.vllm.options import check_options
from gpucache.engines.vllm.scheduling.scheduler import ConnectorScheduler
from gpucache.engines.vllm.startup.caches import check_caches
from gpucache.engines.vllm.startup.cautions import warn_of_side_effects
from gpucache.engines.vllm.startup.support import check_engine
from gpucache.engines.vllm.stats import ConnectorMetrics, ConnectorStats

# vLLM's front end makes no connector, but it imports this module to check its config.
mark_chosen_ids()


class GpucacheConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """The class that `--kv-transfer-config` names.

    vLLM makes one for its scheduler and one for each worker, and calls only the hooks of that role.
    What cannot work raises a `gpucache.Error` during start-up. After that, a failure of the cache
    makes vLLM recompute the blocks.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_through_vllm()
        check_options(vllm_config.kv_transfer_config.kv_connector_extra_config)
        check_engine(vllm_config)
        check_caches(vllm_config, kv_cache_config)
        if role is KVConnectorRole.SCHEDULER:
            warn_of_side_effects(vllm_config)
            self._scheduler = ConnectorScheduler(vllm_config, kv_cache_config)
        else:
            self._worker = ConnectorWorker(vllm_config, kv_cache_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        """The workers' counts come with their reports, so only the scheduler has any."""
        figures = self._scheduler.take_figures() if self.role is KVConnectorRole.SCHEDULER else None
        return ConnectorStats(figures) if figures else None

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> ConnectorMetrics:
        return ConnectorMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    def shutdown(self) -> None:
        (self._scheduler if self.role is KVConnectorRole.SCHEDULER else self._worker).close()

    # vLLM's scheduler calls the following hooks.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[tuple[int, int], Any]) -> None:
        self._scheduler.set_workers(list(metadata.values()))

    def on_new_request(self, request: Any) -> None:
        self._scheduler.on_arrival(request)

    def may_load_async(self, request: Any) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.finished_recving or ():
            self._scheduler.loads.on_loaded(request_id)
        if report := connector_output.kv_connector_worker_meta:
            self._scheduler.on_report(report)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        return False, self._scheduler.on_finished(request)

    def has_pending_push_work(self) -> bool:
        """While this is true vLLM keeps stepping, and does not go to sleep."""
        return not self._scheduler.saves.queue.is_empty

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.saves.will_free_pages()

    def take_events(self) -> Iterable[Any]:
        """This is the one hook that vLLM calls each time that it has taken a step's output."""
        self._scheduler.on_accepted()
        return ()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # vLLM's workers call the following hooks.

    def register_kv_caches(self, kv_caches: Mapping[str, Any]) -> None:
        self._worker.register(kv_caches)

    def get_handshake_metadata(self) -> Any:
        return self._worker.handshake()

    def unregister_kv_caches(self) -> None:
        self._worker.close_pages()

    def restore_kv_caches(self) -> None:
        self._worker.open_pages()

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        self._worker.before_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """vLLM calls this after the forward pass, so `handle_preemptions` has started the loads."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """No wait is needed, because vLLM runs a request only after its whole load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """No layer is saved by itself: `handle_preemptions` starts the saves of whole blocks."""

    def wait_for_save(self) -> None:
        self._worker.after_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.ended_loads(finished_req_ids)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_page_ids()

    def build_connector_worker_meta(self) -> Any:
        return self._worker.report()


def _log_through_vllm() -> None:
    """vLLM sets up only its own logger, so ours takes that one's level, format and stream."""
    ours = logging.getLogger("gpucache")
    if not ours.handlers:
        ours.parent = logging.getLogger("vllm")
        ours.setLevel(ours.level)  # This makes it forget which levels were off.
