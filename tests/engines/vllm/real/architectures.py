"""The configs of the tiny models. `architecture` names a class of transformers."""

WIDTH, VOCABULARY = 256, 1024

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 256,
    "max_position_embeddings": 4096,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
_WINDOWS = {
    "sliding_window": 48,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
}

ARCHITECTURES = {
    "llama": {"architecture": "LlamaForCausalLM", **_TEXT},
    "gemma3": {"architecture": "Gemma3ForCausalLM", **_TEXT, **_WINDOWS, "head_dim": 64},
    "lfm2": {
        "architecture": "Lfm2ForCausalLM",
        **_TEXT,
        "layer_types": ["conv", "full_attention", "conv"],
    },
}
