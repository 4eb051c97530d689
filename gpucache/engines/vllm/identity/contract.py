"""Derives a rank's contract for each cache group from vLLM's config. A worker runs it at start.

A contract names neither the model nor its weights. The weights' name is part of every key instead,
so an engine keeps its contracts and its registered pages when its weights change.
"""

import platform
from collections.abc import Mapping
from typing import Any

import torch
import vllm

from gpucache import EngineBlockContract
from gpucache.engines.vllm.identity.settings import digest, settings_of
from gpucache.engines.vllm.pages import PageViews
from gpucache.engines.vllm.startup.caches import holds_state

_NO_REVISION = "by content"


def contract_of(
    config: Any, group: int, specs: Mapping[str, Any], views: PageViews, replicas: int
) -> EngineBlockContract:
    """`replicas` consecutive tensor-parallel ranks hold the same KV, and so share a contract."""
    parallel, model, first = config.parallel_config, config.model_config, next(iter(specs.values()))
    stage, tp_rank = divmod(parallel.rank, parallel.tensor_parallel_size)
    cp_size = parallel.decode_context_parallel_size if first.dcp_sharded else 1
    options, is_state = config.kv_transfer_config.kv_connector_extra_config, holds_state(first)
    kv_dtype = config.cache_config.cache_dtype
    return EngineBlockContract(
        model=model.architecture,
        revision=options.get("revision", _NO_REVISION),
        dtype=model.dtype if kv_dtype == "auto" else kv_dtype,
        layers=len(specs),
        kv_heads=1 if is_state else first.num_kv_heads,
        head_dim=1 if is_state else first.head_size,
        block_tokens=first.block_size * cp_size,
        layer_bytes=views.layer_bytes,
        tp_rank=tp_rank // replicas,
        tp_size=parallel.tensor_parallel_size // replicas,
        pp_rank=stage % parallel.pipeline_parallel_size,
        pp_size=parallel.pipeline_parallel_size,
        cp_rank=tp_rank % cp_size,
        cp_size=cp_size,
        namespace=options.get("namespace", "default"),
        extra={
            "engine": f"vllm {vllm.__version__}",
            "group": group,
            "spec": type(first).__name__,
            "layer_specs": digest([(name, repr(spec)) for name, spec in specs.items()]),
            "byte_order": views.byte_order,
            "attention": _backends(config, specs),
            "device": _device_kind(views.layers[0].device),
            "cp_interleave": parallel.cp_kv_cache_interleave_size if cp_size > 1 else 1,
            **settings_of(config),
        },
    )


def _backends(config: Any, specs: Mapping[str, Any]) -> str:
    layers = config.compilation_config.static_forward_context
    return " ".join(sorted({layers[name].get_attn_backend().get_name() for name in specs}))


def _device_kind(device: torch.device) -> str:
    """Names the instruction set, because an attention backend may pack pages by it."""
    if device.type == "cuda":
        return "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    amx = " AMX" if torch.cpu._is_amx_tile_supported() else ""
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{amx}"
