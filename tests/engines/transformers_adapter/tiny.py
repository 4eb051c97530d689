"""Real architectures with tiny random weights, and ways to run them."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from gpucache.engines.transformers.model import cache_keyword

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"do_sample": False, "max_new_tokens": 8}
TINY = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 24, "q_lora_rank": 16, "v_head_dim": 8}
IMAGE = 199

_WINDOW = {"sliding_window": 24, "head_dim": 16}
_SLIDING = {**_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_INDEXER = {"index_topk": 16, "index_head_dim": 16, "index_n_heads": 8, "qk_rope_head_dim": 8}
_VISION = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 8}
_SIGLIP = {**_VISION, "num_attention_heads": 2, "image_size": 16}
_SETTINGS = {
    "bamba": {**_MAMBA_2, "attn_layer_indices": [1]},
    "deepseek_v32": {**LATENT, **_INDEXER, "qk_nope_head_dim": 8},
    "deepseek_v4": {
        **_WINDOW,
        **_EXPERTS,
        **_INDEXER,
        "num_key_value_heads": 1,
        "n_routed_experts": 4,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    "falcon_h1": {**_MAMBA_2, "mamba_d_ssm": 128},
    "gemma3_text": _SLIDING,
    "gemma4_text": {
        **_SLIDING,
        "num_hidden_layers": 4,
        "layer_types": 2 * _SLIDING["layer_types"],
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 200,
        "hidden_size_per_layer_input": 8,
    },
    "glm_moe_dsa": {**LATENT, **_INDEXER, "qk_nope_head_dim": 8},
    "gpt_oss": {**_SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {
        "attention_chunk_size": 28,
        "no_rope_layers": [1, 0],
        "num_local_experts": 2,
        "intermediate_size_mlp": 32,
    },
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    "mistral": _WINDOW,
    "nemotron_h": {
        "layers_block_type": ["mamba", "mlp", "attention"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": {**_DELTA_NET, **_EXPERTS, "num_experts": 4},
}
_MULTIMODAL = {
    "gemma3": {
        "text_config": {**TINY, **_SLIDING},
        "vision_config": _SIGLIP,
        "mm_tokens_per_image": 4,
    },
    "llava": {"text_config": {**TINY, "model_type": "llama"}, "vision_config": _SIGLIP},
    "paligemma": {
        "text_config": {**TINY, "model_type": "gemma", "use_bidirectional_attention": False},
        "vision_config": _SIGLIP,
    },
    "qwen3_5": {
        "text_config": {**TINY, **_DELTA_NET},
        "vision_config": {**_VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 64},
    },
}


def tiny(kind="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    if kind in _MULTIMODAL:
        settings = copy.deepcopy(_MULTIMODAL[kind])
        config = AutoConfig.for_model(kind, image_token_id=IMAGE, **settings)
        return AutoModelForImageTextToText.from_config(config).eval()
    settings = copy.deepcopy({**TINY, **_SETTINGS.get(kind, {}), **overrides})
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings)).eval()


def prompt(length, rows=1, seed=1):
    return torch.randint(5, IMAGE, (rows, length), generator=torch.Generator().manual_seed(seed))


def run(prefixes, tokens, **arguments):
    """The output, and how many tokens were restored for it."""
    before = prefixes.restored_tokens
    output = prefixes.generate(tokens, **{**GREEDY, **arguments})
    return output, prefixes.restored_tokens - before


def restored(prefixes, tokens=None, **arguments):
    return run(prefixes, prompt(40) if tokens is None else tokens, max_new_tokens=1, **arguments)[1]


def go_on(model, tokens, kv, **arguments):
    """The model's own `generate`, from a cache that stays in place."""
    arguments = {**GREEDY, cache_keyword(model): kv, **arguments}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **arguments)
