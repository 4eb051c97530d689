"""Derives a rank's contract for each cache group from vLLM's config. A worker runs it at start.

A contract names neither the model nor its weights. The weights' name is part of every key instead,
so an engine keeps its contracts and its registered pages when its weights change.
"""

import hashlib
import json
import os
import platform
from collections.abc import Mapping
from typing import Any

import torch
import vllm

from gpucache import EngineBlockContract
from gpucache.engines.vllm.pages import PageViews
from gpucache.engines.vllm.startup.caches import holds_state

_NO_REVISION = "by content"
_MEDIA_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")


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
            **_engine_identity(config),
        },
    )


def _engine_identity(config: Any) -> dict[str, str | int | bool]:
    model, draft = config.model_config, config.speculative_config
    # Every field is hashed, because one field too many costs a miss and one too few a wrong hit.
    hf_config = {k: v for k, v in model.hf_config.to_dict().items() if k != "_name_or_path"}
    media = [getattr(model.multimodal_config, name, None) for name in _MEDIA_FIELDS]
    identity = {
        "model_dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization or "none",
        "config": digest([hf_config, getattr(model, "quantization_config", None), media]),
        "max_model_len": model.max_model_len,  # LongRoPE picks its frequencies by this length.
        # Engines that hash differently miss anyway. These fields let `gpucache status` say why.
        "hash": config.cache_config.prefix_caching_hash_algo,
        "hash_seed": digest(os.environ.get("PYTHONHASHSEED")),
    }
    if settings := _upstream_settings(config):
        identity["upstream"] = digest(settings)
    if config.load_config.load_format == "dummy":
        identity["dummy_weights_seed"] = str(model.seed)
    if draft is not None:
        identity["draft"] = f"{draft.method} {draft.model} {draft.revision}"
    return identity


def _upstream_settings(config: Any) -> dict[str, object]:
    """The settings in use that change a layer's input, and so its KV, without changing its spec.

    One pipeline stage cannot see from its own layers in what precision another keeps its KV.
    """
    cache, media = config.cache_config, config.model_config.multimodal_config
    settings = {
        "unquantized_layers": sorted(cache.kv_cache_dtype_skip_layers),
        "window_dtype": getattr(cache, "sliding_window_cache_dtype", None),  # new in vLLM 0.36
        "encoder_dtype": media and media.mm_encoder_attn_dtype,
        "video_pruning": media and media.video_pruning_rate and media.video_pruning_method,
    }
    return {name: value for name, value in settings.items() if value}


def _backends(config: Any, specs: Mapping[str, Any]) -> str:
    layers = config.compilation_config.static_forward_context
    return " ".join(sorted({layers[name].get_attn_backend().get_name() for name in specs}))


def _device_kind(device: torch.device) -> str:
    """Names the instruction set, because an attention backend may pack pages by it."""
    if device.type == "cuda":
        return "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    amx = " AMX" if torch.cpu._is_amx_tile_supported() else ""
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{amx}"


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _plain(value: Any) -> object:
    """Gives JSON a stable text. A set is sorted, because its order differs between processes."""
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
