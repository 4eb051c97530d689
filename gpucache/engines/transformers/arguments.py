"""Decides whether a call of `generate` can use the cache. The caller's thread runs it."""

from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig

from gpucache import InvalidArgument
from gpucache.engines.transformers.layout import fields_of, is_data
from gpucache.engines.transformers.model import CACHE_KEYWORDS, is_multimodal

# These arguments are known to leave the KV a function of the tokens alone.
_KNOWN_ARGUMENTS = {
    "assistant_model",
    "assistant_tokenizer",
    "attention_mask",
    "generation_config",
    "logits_processor",
    "logits_to_keep",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
    "tokenizer",
    *vars(GenerationConfig()),
}
# With any of these settings, `generate` does more than continue from one sequence's KV.
_UNCACHED_SETTINGS = (
    "assistant_early_exit",
    "assistant_model",
    "dola_layers",
    "output_attentions",
    "output_hidden_states",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
# A multimodal model's processor gives these for plain text too, and then they are all 0.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


def has_media(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether a multimodal model is given anything but text. Each model has its own names."""
    names = _unknown(arguments)
    return (
        bool(names)
        and is_multimodal(model)
        and any(
            name not in _TOKEN_TYPES or torch.as_tensor(arguments[name]).any() for name in names
        )
    )


def check_call(model: Any, input_ids: object, arguments: dict[str, Any]) -> None:
    """Checks a call that has no media, and takes out token types that only say so."""
    if any(name in arguments for name in _TOKEN_TYPES) and is_multimodal(model):
        for name in _TOKEN_TYPES:
            arguments.pop(name, None)
    if unknown := _unknown(arguments):
        raise InvalidArgument(
            f"{', '.join(unknown)} may change the KV, but blocks are named by tokens alone; "
            "use the model's own generate"
        )
    if not (isinstance(input_ids, torch.Tensor) and input_ids.ndim == 2 and input_ids.numel()):
        raise InvalidArgument("input_ids must be a tensor of the shape [batch, tokens]")
    if model.training:
        raise InvalidArgument("the model is in training mode; call model.eval()")


def take_cache(model: Any, arguments: dict[str, Any]) -> Any:
    """Takes out the caller's own cache object, if there is one, under any of its names."""
    given = [arguments.pop(name, None) for name in CACHE_KEYWORDS]
    kv = next((each for each in given if each is not None), None)
    kind = setting(model, "cache_implementation", arguments)
    # `generate` ignores "hybrid", which older checkpoints of models with windows ask for.
    if kind not in (None, "dynamic", "hybrid"):
        refused = f"cache_implementation={kind!r}"
    elif kv is None:
        return None
    elif type(kv) is not DynamicCache:
        refused = f"a {type(kv).__name__}"
    elif kv.offloading:
        refused = "a DynamicCache that offloads"
    elif any(map(is_data, fields_of(kv).values())):
        refused = "a cache that already holds KV"
    elif kv.layers and _kinds(kv) != _kinds(DynamicCache(config=model.config)):
        refused = "a DynamicCache that was made for another model"
    else:
        return kv
    raise InvalidArgument(f"cannot restore into {refused}; pass an empty DynamicCache, or none")


def why_uncached(model: Any, input_ids: torch.Tensor, arguments: dict[str, Any]) -> str | None:
    if len(input_ids) > 1:
        return "a batch of prompts"
    for name in ("num_beams", "num_return_sequences"):
        if (setting(model, name, arguments) or 1) > 1:
            return name
    for name in _UNCACHED_SETTINGS:
        if setting(model, name, arguments):
            return name
    if setting(model, "use_cache", arguments) is False:
        return "use_cache=False"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast"
    return "padding" if _is_padded(model, input_ids, arguments) else None


def setting(model: Any, name: str, arguments: dict[str, Any]) -> Any:
    if name in arguments:
        return arguments[name]
    configs = (arguments.get("generation_config"), model.generation_config)
    values = (getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _unknown(arguments: dict[str, Any]) -> list[str]:
    given = {name for name, value in arguments.items() if value is not None}
    return sorted(given.difference(_KNOWN_ARGUMENTS, CACHE_KEYWORDS))


def _kinds(kv: Any) -> list[tuple[type, int]]:
    return [(type(layer), getattr(layer, "sliding_window", 0)) for layer in kv.layers]


def _is_padded(model: Any, input_ids: torch.Tensor, arguments: dict[str, Any]) -> bool:
    if (mask := arguments.get("attention_mask")) is not None:
        return mask.shape != input_ids.shape or not bool((mask == 1).all())
    # Given no mask, `generate` masks the pad token, unless that also ends a sequence.
    pad, ends = (setting(model, name, arguments) for name in ("pad_token_id", "eos_token_id"))
    if pad is None or (ends is not None and int(pad) in torch.as_tensor(ends)):
        return False
    return int(pad) in input_ids
