"""Estimates the operations that prefill takes, which are what a hit saves. No I/O.

It counts the large matrix products: two operations for each weight that a token passes through,
and for each value that it attends to.
"""

from collections.abc import Sequence

from gpucache.cli.size.layers import Attention, Layer, head_dim, hidden_size, kv_heads, query_heads
from gpucache.cli.size.model_config import ModelConfig

_UNGATED = ("gpt2", "gpt_neox", "nemotron_h", "opt", "phi", "starcoder2")


def operations_per_token(layers: Sequence[Layer], prompt_tokens: int) -> float:
    """The mean over a prompt. Raises MissingField if the config does not show it."""
    attending = (_attended(e.config, e.attention, prompt_tokens) for e in layers if e.attention)
    return 2 * (active_weights(layers) + sum(attending))


def active_weights(layers: Sequence[Layer]) -> int:
    """The weights that one token passes through, without the embeddings."""
    weights = 0
    for number, layer in enumerate(layers):
        config, width = layer.config, hidden_size(layer.config)
        if layer.attention:
            weights += _attention_weights(config)
        if recurrence := layer.recurrence:  # It projects its inputs, a gate and its outputs.
            weights += width * (recurrence.channels + 2 * recurrence.width)
        matrices = 2 if config.model_type in _UNGATED else 3
        weights += matrices * width * _mlp_width(layer, number)
    return weights


def _head_dims(config: ModelConfig) -> tuple[int, int]:
    """The sizes of a query and of a value."""
    if not config.count_or_zero("kv_lora_rank"):
        return head_dim(config), head_dim(config)
    query_dim = config.count("qk_nope_head_dim") + config.count("qk_rope_head_dim")
    return query_dim, config.count("v_head_dim")


def _attention_weights(config: ModelConfig) -> int:
    width, heads, (query_dim, value_dim) = (
        hidden_size(config),
        query_heads(config),
        _head_dims(config),
    )
    queries, output = heads * query_dim, heads * value_dim
    query_rank, latent = config.count_or_zero("q_lora_rank"), config.count_or_zero("kv_lora_rank")
    to_queries = query_rank * (width + queries) or width * queries
    to_kv = latent * (width + queries + output) or 2 * width * kv_heads(config) * value_dim
    return to_queries + to_kv + output * width


def _attended(config: ModelConfig, attention: Attention, prompt_tokens: int) -> float:
    reach = attention.window or config.count_or_zero("index_topk") or prompt_tokens
    reach = min(reach, prompt_tokens)
    mean_tokens = reach - reach * reach / (2 * prompt_tokens)
    return query_heads(config) * sum(_head_dims(config)) * mean_tokens


def _mlp_width(layer: Layer, number: int) -> int:
    config = layer.config
    is_alone = config.model_type in ("mamba2", "nemotron_h")  # Their MLPs are layers of their own.
    if is_alone and (layer.attention or layer.recurrence):
        return 0
    has_experts = (
        config.count_or_zero("n_routed_experts", "num_local_experts", "num_experts")
        and layer.layer_type != "mlp"
        and number >= config.count_or_zero("first_k_dense_replace", "num_dense_layers")
    )
    if not has_experts:
        if config.model_type == "gpt2":
            return config.count_or_zero("n_inner") or 4 * hidden_size(config)
        return config.count("intermediate_size", "block_ff_dim", "ffn_dim")
    expert = config.count("moe_intermediate_size", "intermediate_size")
    shared = config.count_or_zero(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
    )
    shared = shared or expert * config.count_or_zero("n_shared_experts")
    if config.model_type.startswith(("gemma4", "llama4")):  # A plain MLP runs beside the experts.
        shared = config.count("intermediate_size")
    return config.count("num_experts_per_tok", "top_k_experts") * expert + shared
