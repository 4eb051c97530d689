"""Runs a transformers model, and refuses one by what it is made of. The caller's thread runs it."""

import inspect
import re
import sys
from typing import Any

import torch
from transformers import DynamicCache, cache_utils

from gpucache import InvalidArgument

CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")


def unwrapped(model: Any) -> Any:
    """The transformers model inside the wrappers of `torch.compile` and PEFT."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def unwrapped_path(path: str) -> str:
    """PEFT and `torch.compile` put names of their own into the path of a module that they wrap."""
    return re.sub(r"\b(base_layer|original_module|token_adapter|_orig_mod)\.", "", path)


def cache_keyword(model: Any) -> str:
    """What this model, in this version of transformers, calls the cache argument."""
    return next((each for each in CACHE_KEYWORDS if takes(model, each)), CACHE_KEYWORDS[-1])


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(unwrapped(model).forward).parameters


def is_multimodal(model: Any) -> bool:
    modalities = unwrapped(model).input_modalities
    names = {modalities} if isinstance(modalities, str) else set(modalities)
    return names != {"text"} or model.config.get_text_config(decoder=True) is not model.config


def positions(model: Any, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    """The `position_ids` argument that `generate` makes for a prompt when it has no cache.

    Given a cache, models such as Qwen-VL would add the offset that the last call's image left.
    """
    if not takes(model, "position_ids"):
        return {}
    known = {"attention_mask": torch.ones_like(tokens)}
    return {"position_ids": unwrapped(model)._prepare_position_ids_for_generation(tokens, known)}


@torch.no_grad()
def prefill(
    model: Any, kv: Any, tokens: torch.Tensor, start: int, *, logits: bool = True, **arguments: Any
) -> Any:
    """Adds the tokens from `start` on to a cache that holds those before.

    Returns their logits. Without `logits`, the model computes as few of them as it can.
    """
    inputs = unwrapped(model).prepare_inputs_for_generation(
        tokens,
        next_sequence_length=tokens.shape[1] - start,
        is_first_iteration=True,
        use_cache=True,
        **{cache_keyword(model): kv, **positions(model, tokens), **arguments},
    )
    if takes(model, "logits_to_keep"):
        inputs["logits_to_keep"] = 0 if logits else 1
    return model(**inputs, return_dict=True).logits


def refusal(model: Any, reason: str) -> InvalidArgument:
    return InvalidArgument(
        f"cannot restore the KV of {type(model).__name__}: {reason}; use its own generate"
    )


def check_model(model: Any) -> None:
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "generate")):
        raise InvalidArgument(f"expected a model that can generate, not {type(model).__name__}")
    if reason := _why_unsupported(model):
        raise refusal(model, reason)


def _why_unsupported(model: Any) -> str | None:
    inner = unwrapped(model)
    if inner.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    devices = sorted({str(weight.device) for weight in model.parameters()})
    if len(devices) != 1 or inner.device.type not in ("cpu", "cuda"):
        return f"its weights are on {' and '.join(devices)}, not on the CPU or one NVIDIA GPU"
    if any(each.is_prompt_learning for each in getattr(model, "peft_config", {}).values()):
        return "its PEFT adapter adds tokens of its own to the prompt"
    if not inner._supports_default_dynamic_cache():
        return "it has a cache class of its own"
    kv = DynamicCache(config=inner.config)
    for kind in {type(layer) for layer in kv.layers}:
        if kind.__module__ != cache_utils.__name__:
            return f"its cache has layers of its own, {kind.__name__}"
    # The encoders of images and sound are not causal, and a text prompt does not run them.
    modules = list(inner.get_decoder().modules())
    # A model whose layers lack this field is judged by the probe alone.
    flags = [each.is_causal for each in modules if hasattr(each, "is_causal")]
    if flags and not any(flags):
        return "its attention is not causal"
    if any(kv.is_sliding) and not _masks_a_window(modules):
        return "its config has a window that its attention ignores within a prompt"
    return _why_rope_is_unsupported(inner.config.get_text_config(decoder=True), modules)


def _masks_a_window(modules: list[Any]) -> bool:
    """Whether the layers' code has a mask for windows or chunks. The probe is too short to tell.

    The cache obeys a config's window even if the model does not, and KV then depends on where one
    call ended and the next began.
    """
    sources = {sys.modules[type(each).__module__] for each in modules}
    return any(re.search("(sliding|chunked).*mask", name) for e in sources for name in vars(e))


def _why_rope_is_unsupported(config: Any, modules: list[Any]) -> str | None:
    """Only long sequences show this, so the probe cannot. The layers and the config both tell."""
    kinds = rope_types(config) | {str(getattr(each, "rope_type", "")) for each in modules}
    if any("dynamic" in kind or "longrope" in kind for kind in kinds):
        return "under dynamic RoPE or LongRoPE, a token's KV depends on the sequence's length"
    if not any(kinds) and any("original_inv_freq" in each._buffers for each in modules):
        return "it may rescale its RoPE, and neither its layers nor its config say how"
    return None


def rope_types(config: Any) -> set[str]:
    """A config has one set of rotary parameters, one for each kind of layer, or none."""
    parameters = vars(config).get("rope_parameters") or {}
    sets = [each for each in (parameters, *parameters.values()) if isinstance(each, dict)]
    return {each["rope_type"] for each in sets if "rope_type" in each}
