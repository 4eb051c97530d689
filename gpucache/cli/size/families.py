"""The kinds of model whose caches are known, by `model_type`. Any other kind is refused.

A new kind may cache what no field of its config shows, so it is listed only once its code has been
read. Each has the values that transformers takes for fields that a config leaves out. Other fields
are derived, or else must be given.
"""

from typing import Any

Defaults = dict[str, Any]


def _heads(kv_heads: int | None = None, head_dim: int | None = None, **others: Any) -> Defaults:
    return {"num_key_value_heads": kv_heads, "head_dim": head_dim, **others}


def _shape(layers: int, width: int, heads: int, mlp_width: int) -> Defaults:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": mlp_width,
    }


_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
_INDEXED = {**_LATENT, "index_head_dim": 128}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096}
_DELTA_NET = {"recurrence": "delta_net", "full_attention_interval": 4}

# Two fields are not transformers' own. `recurrence` is the kind of the layers that keep a state,
# and `every_layer` is the type of all the layers of a model whose config does not list them.
FAMILIES: dict[str, Defaults] = {
    # Full attention, or a window in every layer
    **{
        name: {}
        for name in (
            *("cohere", "gpt2", "gpt_neox", "granite", "granitemoe", "llama", "olmo2", "olmoe"),
            *("opt", "phi", "phi3"),
        )
    },
    "gemma": _heads(16, 256),
    "glm": _heads(2, 128),
    "glm4": _heads(2, 128),
    "glm4_moe": _heads(8),
    "minimax_m2": _heads(8, 128),
    "ministral": _heads(8, sliding_window=4096),
    "ministral3": _heads(8, 128),
    "mistral": _heads(8, sliding_window=4096),
    "mixtral": _heads(8),
    "phimoe": _heads(8),
    "qwen2": _heads(32, **_QWEN),
    "qwen2_5_vl": _heads(8, **_QWEN),
    "qwen2_moe": _heads(16, **_QWEN),
    "qwen2_vl": _heads(8, **_QWEN),
    "qwen3": _heads(32, 128, **_QWEN),
    "qwen3_moe": _heads(4, **_QWEN),
    "qwen3_vl": _heads(32, 128),
    "qwen3_vl_moe": _heads(16),
    "seed_oss": _heads(8, 128),
    "smollm3": _heads(4, use_sliding_window=False),
    "starcoder2": _heads(2),
    # Windows or chunks beside full attention
    "cohere2": _heads(sliding_window=4096, sliding_window_pattern=4),
    "gemma2": _heads(4, 256, sliding_window=4096, sliding_window_pattern=2),
    "gemma3": _heads(4, 256, sliding_window=4096, sliding_window_pattern=6),
    "gemma4": _heads(4, 256, sliding_window=512, global_head_dim=512),
    "gpt_oss": _heads(8, 64, sliding_window=128, sliding_window_pattern=2),
    "llama4": _heads(8, 128, attention_chunk_size=8192, no_rope_layer_interval=4),
    "olmo3": _heads(sliding_window=4096, sliding_window_pattern=4),
    # MLA
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "deepseek_v32": _INDEXED,
    "glm4_moe_lite": _LATENT,
    "glm_moe_dsa": _INDEXED,
    "kimi_k2": _LATENT,
    "mistral4": _LATENT | {"kv_lora_rank": 256},
    # Recurrent state
    "falcon_h1": _heads(8, recurrence="mamba2", every_layer="hybrid", mamba_d_ssm=1024),
    "granitemoehybrid": _heads(recurrence="mamba2"),
    "lfm2": _heads(8, recurrence="convolution"),
    "lfm2_moe": _heads(8, recurrence="convolution"),
    "mamba2": {"recurrence": "mamba2", "every_layer": "mamba"},
    "nemotron_h": _heads(8, 128, recurrence="mamba2", mamba_ssm_cache_dtype="float32"),
    "qwen3_5": _heads(4, 256, **_DELTA_NET),
    "qwen3_5_moe": _heads(2, 256, **_DELTA_NET),
    "qwen3_next": _heads(2, 256, **_DELTA_NET),
}

# A `text_config` that an older transformers wrote leaves out even these, where they are the usual.
NESTED_SHAPES: dict[str, Defaults] = {
    "gemma2": _shape(26, 2304, 8, 9216),
    "gemma3": _shape(26, 2304, 8, 9216),
    "llama": _shape(32, 4096, 32, 11008),
    "mistral": _shape(32, 4096, 32, 14336),
    "qwen2": _shape(32, 4096, 32, 22016),
}
