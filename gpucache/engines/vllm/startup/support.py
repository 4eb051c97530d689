"""Refuses the engines that the connector cannot serve. Each vLLM process runs it at start-up.

A guard reads vLLM's fields with no default, so that it raises if a later vLLM drops one.
"""

import os
from typing import Any

from gpucache import ConfigError
from gpucache.engines.vllm.startup.causality import check_causal
from gpucache.engines.vllm.startup.failure_policy import check_failure_policy


def check_engine(config: Any) -> None:
    """The connector calls this from its `__init__`."""
    check_causal(config)
    check_failure_policy(config.kv_transfer_config)
    _check_parallelism(config.parallel_config)
    _check_hash(config.cache_config)


def _check_parallelism(parallel: Any) -> None:
    if parallel.prefill_context_parallel_size > 1:
        raise ConfigError("gpucache does not support --prefill-context-parallel-size; drop it")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise ConfigError(
            "under external_launcher each rank has a scheduler, and their lookups could disagree; "
            "use another --distributed-executor-backend"
        )


def _check_hash(cache: Any) -> None:
    if cache.prefix_caching_hash_algo.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ:
        raise ConfigError(
            "vLLM seeds xxhash at random, so no other process could hit; give every engine the "
            "same PYTHONHASHSEED, or use --prefix-caching-hash-algo sha256"
        )
