"""Warns of what vLLM does differently beside a connector. The scheduler runs it once, at start."""

import logging
import os
from collections.abc import Iterator
from typing import Any

from vllm import envs

_log = logging.getLogger("gpucache")
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def warn_of_side_effects(config: Any) -> None:
    for text in _cautions(config):
        _log.warning("gpucache: %s", text)


def _cautions(config: Any) -> Iterator[str]:
    model, loads = config.model_config, config.kv_transfer_config.is_kv_consumer
    if loads and model.multimodal_config and model.multimodal_config.enable_mm_embeds:
        yield (
            "vLLM turns enable_mm_embeds on beside any connector that loads, so a request may "
            "carry embeddings in place of media, and malformed ones can crash the engine; serve "
            "only trusted callers, or reject *_embeds content in front of vLLM"
        )
    may_pause = (
        model.enable_sleep_mode or config.weight_transfer_config or envs.VLLM_SERVER_DEV_MODE
    )
    if loads and may_pause:
        yield (
            'vLLM\'s pause(mode="keep") raises if it clears the cache while a request waits for a '
            'load; use mode="wait" or "abort", or resume and pause again'
        )
    for name in _ALLOCATOR_VARIABLES:
        if "expandable_segments:True" in os.environ.get(name, ""):
            yield (
                f"{name} has expandable_segments:True, which vLLM supports beside a connector only "
                "with --enable-cumem-allocator, and which gpucache has not been tested with; "
                "remove it if loads or saves fail"
            )
            break
