"""The configs of the tiny models. `architecture` names a class of transformers.

The sizes of heads, states and latents are those that vLLM's kernels take, on a CPU and on an H100.
"""

WIDTH, VOCABULARY = 256, 1024
IMAGE_TOKEN, IMAGE_PIXELS, IMAGE_TOKENS = 1000, 32, 64

_ANY = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "tie_word_embeddings": False}
_TEXT = {
    **_ANY,
    "intermediate_size": 256,
    "max_position_embeddings": 4096,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
_WINDOWS = {
    "sliding_window": 48,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
}
_DELTA_NET = {
    **_TEXT,
    "head_dim": 256,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LATENT = {
    **_TEXT,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,  # So it has no experts.
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
}
# The indexer matters only in a prompt of more than `index_topk` tokens, which is a multiple of 128.
_INDEXER = {"index_topk": 128, "index_n_heads": 32}

ARCHITECTURES = {
    "llama": {"architecture": "LlamaForCausalLM", **_TEXT},
    "gemma3": {"architecture": "Gemma3ForCausalLM", **_TEXT, **_WINDOWS, "head_dim": 64},
    "lfm2": {
        "architecture": "Lfm2ForCausalLM",
        **_TEXT,
        "layer_types": ["conv", "conv", "full_attention"],
        "conv_dim": WIDTH,
        "block_dim": WIDTH,
        "tie_word_embeddings": True,
    },
    "nemotron_h": {
        "architecture": "NemotronHForCausalLM",
        **_TEXT,
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "attention", "mlp", "mamba"],
        "head_dim": 64,
        "mamba_num_heads": 8,
        "ssm_state_size": 16,
        "n_groups": 1,
        "chunk_size": 32,
    },
    "granite_hybrid": {
        "architecture": "GraniteMoeHybridForCausalLM",
        **_TEXT,
        **_MAMBA,
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 0,
        "shared_intermediate_size": 256,
        "attention_multiplier": 0.125,
    },
    "falcon_h1": {"architecture": "FalconH1ForCausalLM", **_TEXT, **_MAMBA, "mamba_d_ssm": 512},
    "mamba2": {
        "architecture": "Mamba2ForCausalLM",
        **_ANY,
        "num_hidden_layers": 2,
        "num_heads": 8,
        "state_size": 16,
        "n_groups": 1,
        "chunk_size": 32,
    },
    "qwen3_next": {
        "architecture": "Qwen3NextForCausalLM",
        **_DELTA_NET,
        **_EXPERTS,
        "shared_expert_intermediate_size": 128,
    },
    "qwen3_5": {"architecture": "Qwen3_5ForCausalLM", **_DELTA_NET, "mtp_num_hidden_layers": 1},
    "qwen3_moe": {"architecture": "Qwen3MoeForCausalLM", **_TEXT, **_EXPERTS, "head_dim": 64},
    "deepseek_v3": {"architecture": "DeepseekV3ForCausalLM", **_LATENT},
    "deepseek_v32": {"architecture": "DeepseekV32ForCausalLM", **_LATENT, **_INDEXER},
    "glm5": {"architecture": "GlmMoeDsaForCausalLM", **_LATENT, **_INDEXER},
    "llava": {
        "architecture": "LlavaForConditionalGeneration",
        "text_config": {"model_type": "llama", **_TEXT},
        "vision_config": {
            "model_type": "clip_vision_model",
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 1,
            "image_size": IMAGE_PIXELS,
            "patch_size": 4,
        },
        "image_token_index": IMAGE_TOKEN,
        "image_seq_length": IMAGE_TOKENS,
    },
}
