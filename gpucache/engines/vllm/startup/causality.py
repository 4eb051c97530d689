"""Refuses the models in which a token's KV depends on what follows it. Each process runs it.

A block's key covers only the tokens up to its end, so such a block would hit in a prompt with
another ending. vLLM's `enable_prefix_caching` does not tell, since it is off for other reasons too.

Attention in both directions inside one image is no such case. vLLM's hash of a block covers the
whole of each image that the block touches, so a hit may end anywhere in an image.
"""

from typing import Any

from gpucache import ConfigError

# These read a prompt in both directions. The layers of the last two do not show it, because vLLM
# gives them a mask for each request.
_NOT_CAUSAL = {
    "HrmTextForCausalLM",
    "NemotronForDecision",
    "Gemma4ForSlotDecision",
    "Qwen3_5ForSlotDecision",
}


def check_causal(config: Any) -> None:
    """Only a worker has the model's layers, so a worker can refuse more than the scheduler."""
    if why := _why_by_config(config) or _why_by_layers(config):
        raise ConfigError(
            f"gpucache cannot store the KV of a model that is not causal: {why}; "
            "run this model without the connector"
        )
    model = config.model_config
    if model.runner_type == "pooling" and not model.is_prefix_caching_supported:
        raise ConfigError(
            "gpucache cannot serve a model that pools every token, since a hit would skip some; "
            "run this model without the connector"
        )


def _why_by_config(config: Any) -> str | None:
    model = config.model_config
    if named := _NOT_CAUSAL.intersection([model.architecture, *model.architectures]):
        return f"{min(named)} reads its prompt in both directions"
    if model.is_diffusion:
        return "it generates by diffusion"
    if model.is_encoder_decoder:
        return "its decoder reads an encoder's output"
    if model.rswa_window is not None:
        return "its window depends on where the prompt ends"
    if config.attention_config.use_non_causal:
        return "--attention-config has use_non_causal"
    # A checkpoint states this field only to turn it off.
    if any(not vars(c).get("is_causal", True) for c in (model.hf_config, model.hf_text_config)):
        return "its config turns is_causal off"
    return None


def _why_by_layers(config: Any) -> str | None:
    if not (layers := config.compilation_config.static_forward_context):
        return None
    # These take seconds to import, and a process that has layers has done that.
    from vllm.model_executor.layers.attention import Attention, PrefillPrefixLMAttention
    from vllm.v1.attention.backend import AttentionType

    for name, layer in layers.items():
        if isinstance(layer, PrefillPrefixLMAttention):
            return f"its layer {name} reads the prompt in both directions"
        if isinstance(layer, Attention) and layer.attn_type != AttentionType.DECODER:
            return f"its layer {name} has {AttentionType(layer.attn_type).value} attention"
    return None
