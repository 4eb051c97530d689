"""Derives the contract of a host pool, or refuses the pool. Any of SGLang's threads runs it."""

import dataclasses
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span
from sglang.srt.runtime_context import published_quantization

from gpucache import ConfigError, EngineBlockContract

_NO_REVISION = "named by content"
_POOL_NAMES = ("kv", "swa", "indexer", "mamba", "draft")
# Classes are matched by exact name, because a subclass may keep state outside its parent's pages.
_SPLIT_OVER_RANKS = ("MHATokenToKVPoolHost", "AsymmetricMHATokenToKVPoolHost", "MambaPoolHost")
_POOL_CLASSES = (*_SPLIT_OVER_RANKS, "MLATokenToKVPoolHost", "DSAIndexerPoolHost")
_LAYOUTS = ("page_first", "page_first_direct", "page_head", "layer_first")
# These attributes decide a page's bytes. Each kind of pool has only some of them.
_ATTRIBUTES = (
    *("layout", "storage_format_tag", "dtype", "layer_num", "start_layer", "end_layer"),
    *("v_head_dim", "kv_lora_rank", "qk_rope_head_dim", "dsa_kv_cache_store_fp8"),
    *("num_mamba_layers", "temporal_dtype", "temporal_state_elem_size", "conv_state_elem_sizes"),
)


def contract_for(config: Any, name: str, pool: Any, model: str | None) -> EngineBlockContract:
    """A block is one page, stored as one layer, as few layouts keep a layer's bytes together.

    The contract does not yet say which weights made the pages; `with_weights` adds that.
    """
    kind = type(pool).__name__
    if name not in _POOL_NAMES or kind not in _POOL_CLASSES:
        raise _refusal(name, kind, "this kind of pool is not supported")
    if pool.layout not in _LAYOUTS:
        raise _refusal(name, kind, f"the layout {pool.layout!r} is not supported")
    if config.dcp_size > 1 or config.unified_suffixes or config.unified_pool_plans:
        raise _refusal(name, kind, "decode context parallelism and unified keys are not supported")
    span = l3_page_span(pool)
    try:
        _, sizes = pool.get_page_buffer_meta(torch.arange(span))
    except (ValueError, NotImplementedError, AttributeError) as why:
        raise _refusal(name, kind, f"it gives no zero-copy pages ({why})") from None
    # The pool shows every FP8 type as uint8, so the dtype comes from the end of the model's name.
    served_name, _, dtype = (config.model_name or "").rpartition("-dtype_")
    if not served_name:
        raise ConfigError("SGLang gave no model name and KV dtype; set --served-model-name")
    attributes = {each: getattr(pool, each, None) for each in _ATTRIBUTES}
    stored_once = config.is_rank_replicated and kind not in _SPLIT_OVER_RANKS
    return EngineBlockContract(
        model=model or served_name,
        revision=config.extra_config.get("revision") or _NO_REVISION,
        namespace=config.extra_config.get("namespace", "default"),
        dtype=dtype,
        layers=1,
        layer_bytes=[sum(sizes)],
        kv_heads=getattr(pool, "head_num", 1),
        head_dim=getattr(pool, "head_dim", None) or getattr(pool, "kv_cache_dim", 1),
        block_tokens=span,
        tp_rank=0 if stored_once else config.tp_rank,
        tp_size=1 if stored_once else config.tp_size,
        pp_rank=config.pp_rank,
        pp_size=config.pp_size,
        cp_rank=config.attn_cp_rank,
        cp_size=config.attn_cp_size,
        extra={
            "engine": "sglang",
            "quantization": published_quantization() or "none",
            "pool": name,
            "pool_class": kind,
            **{each: str(value) for each, value in attributes.items() if value is not None},
        },
    )


def with_weights(contract: EngineBlockContract, weights: str) -> EngineBlockContract:
    return dataclasses.replace(contract, extra={**contract.extra, "weights": weights})


def _refusal(name: str, kind: str, why: str) -> ConfigError:
    return ConfigError(
        f"gpucache cannot store SGLang's {name!r} pool ({kind}): {why}; "
        "change that, or start without this storage backend"
    )
