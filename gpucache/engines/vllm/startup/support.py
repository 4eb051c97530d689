"""Refuses the engines that the connector cannot serve. Each vLLM process runs it at start-up."""

import os
from typing import Any

from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from gpucache import ConfigError


def check_engine(config: Any, kv_cache_config: Any) -> None:
    model = config.model_config
    pools_all = model.runner_type == "pooling" and not model.is_prefix_caching_supported
    if model.is_diffusion or pools_all:
        raise ConfigError("gpucache cannot store the KV of a model that is not causal")
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    if transfer.is_kv_consumer and transfer.kv_load_failure_policy != "recompute":
        raise ConfigError(
            "vLLM would fail a request whose blocks were evicted before they loaded; add "
            '"kv_load_failure_policy": "recompute" to --kv-transfer-config'
        )
    if parallel.prefill_context_parallel_size > 1:
        raise ConfigError("gpucache does not support --prefill-context-parallel-size; drop it")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise ConfigError(
            "under external_launcher each rank has a scheduler, and their lookups could disagree; "
            "use another --distributed-executor-backend"
        )
    drafts_in_a_pipeline = config.speculative_config and parallel.pipeline_parallel_size > 1
    if drafts_in_a_pipeline and not getattr(config, "use_v2_model_runner", True):
        # That runner leaves `wait_for_save` until after the draft, which only the last stage makes.
        raise ConfigError(
            "with speculative decoding, vLLM's V1 model runner would save only the last pipeline "
            "stage's KV; drop --pipeline-parallel-size, or use vLLM 0.35 or newer"
        )
    waits_for_saves = envs.VLLM_ENABLE_V1_MULTIPROCESSING or hasattr(
        KVConnectorBase_V1, "unregister_kv_caches"
    )
    if config.model_config.enable_sleep_mode and not waits_for_saves:
        raise ConfigError(
            "this vLLM could go to sleep in the middle of a save; "
            "unset VLLM_ENABLE_V1_MULTIPROCESSING, or use vLLM 0.35 or newer"
        )
    is_xxhash = config.cache_config.prefix_caching_hash_algo.startswith("xxhash")
    if is_xxhash and "PYTHONHASHSEED" not in os.environ:
        raise ConfigError(
            "vLLM seeds xxhash at random, so no other process could hit; give every engine the "
            "same PYTHONHASHSEED, or use --prefix-caching-hash-algo sha256"
        )
