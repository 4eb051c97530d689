"""Derives a rank's contract for each cache group from vLLM's config. A worker runs it at start."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Mapping
from typing import Any

import torch
import vllm

from gpucache import ConfigError, EngineBlockContract
from gpucache.engines.vllm.pages import PageViews

# Offline, vLLM swaps a hub name for the path of its snapshot.
_SNAPSHOT = re.compile(r"/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?$")
_MEDIA_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")


def weights_of(config: Any) -> tuple[str, str]:
    """The model's name, and the revision of its weights."""
    model = config.model_config
    name, commit = model.model, getattr(model.revision, "resolved", None)
    if snapshot := _SNAPSHOT.search(name):
        name, commit = snapshot["name"].replace("--", "/"), snapshot["commit"]
    if model.model_weights:  # The weights are elsewhere, and `model` names only the config.
        name, commit = model.model_weights, None
    if config.load_config.load_format == "model_share":
        commit = None  # The weights are copied from a live engine, which may have updated them.
    revision = config.kv_transfer_config.get_from_extra_config("revision", commit)
    if revision is None:
        raise ConfigError(
            f"cannot tell which weights {name!r:.200} has; add "
            '"kv_connector_extra_config": {"revision": "NAME"} to --kv-transfer-config, '
            "with a new name whenever the weights change"
        )
    return name, revision


def contract_of(
    config: Any, group: int, specs: Mapping[str, Any], views: PageViews, replicas: int
) -> EngineBlockContract:
    """`replicas` consecutive tensor-parallel ranks hold the same KV, and so share a contract."""
    parallel, model, first = config.parallel_config, config.model_config, next(iter(specs.values()))
    stage, tp_rank = divmod(parallel.rank, parallel.tensor_parallel_size)
    cp_size = parallel.decode_context_parallel_size if first.dcp_sharded else 1
    name, revision = weights_of(config)
    kv_dtype = config.cache_config.cache_dtype
    return EngineBlockContract(
        model=name,
        revision=revision,
        dtype=model.dtype if kv_dtype == "auto" else kv_dtype,
        layers=len(specs),
        kv_heads=first.num_kv_heads,
        head_dim=first.head_size,
        block_tokens=first.block_size * cp_size,
        layer_bytes=views.layer_bytes,
        tp_rank=tp_rank // replicas,
        tp_size=parallel.tensor_parallel_size // replicas,
        pp_rank=stage % parallel.pipeline_parallel_size,
        pp_size=parallel.pipeline_parallel_size,
        cp_rank=tp_rank % cp_size,
        cp_size=cp_size,
        namespace=config.kv_transfer_config.get_from_extra_config("namespace", "default"),
        extra={
            "engine": f"vllm {vllm.__version__}",
            "group": group,
            "spec": type(first).__name__,
            "layer_specs": _digest([(name, repr(spec)) for name, spec in specs.items()]),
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
        "config": _digest([hf_config, getattr(model, "quantization_config", None), media]),
        "max_model_len": model.max_model_len,  # LongRoPE picks its frequencies by this length.
        # Engines that hash differently miss anyway. These fields let `gpucache status` say why.
        "hash": config.cache_config.prefix_caching_hash_algo,
        "hash_seed": _digest(os.environ.get("PYTHONHASHSEED")),
    }
    if settings := _upstream_settings(config):
        identity["upstream"] = _digest(settings)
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


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _plain(value: Any) -> object:
    """Gives JSON a stable text. A set is sorted, because its order differs between processes."""
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
