"""Says what decides a model's KV besides its weights and tokens. The caller's thread runs it."""

import copy
import dataclasses
import hashlib
import inspect
import json
import sys
from typing import Any

import torch
from transformers import PreTrainedConfig

from gpucache.engines.transformers.model import rope_types, unwrapped, unwrapped_path

# Any other field counts, because one field too many costs a miss and one too few a wrong hit.
_HARMLESS_FIELDS = {
    "architectures",
    "auto_map",
    "bos_token_id",
    "dtype",  # The weights' name covers it.
    "id2label",
    "initializer_range",
    "label2id",
    "name_or_path",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "problem_type",
    "return_dict",
    "router_aux_loss_coef",
    "tie_word_embeddings",  # The weights' name covers it.
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "use_cache",
}
# Dropout is off outside training.
_HARMLESS_ENDINGS = ("_dropout", "_pdrop")
_HARMLESS_IN_LAYERS = {"gradient_checkpointing", "name_or_path", "padding_idx", "training"}


def config_name(model: Any) -> str:
    """A hash of the config's fields that can change KV, and of the code that came with a model."""
    inner = unwrapped(model)
    facts = _deciding_fields(inner.config)
    module = type(inner).__module__
    if module.startswith("transformers_modules."):
        facts["code"] = inspect.getsource(sys.modules[module])
    return digest_of(facts)


def departures_from_config(model: Any) -> dict[str, object]:
    """The settings in which the layers differ from those that the config would make now.

    Layers copy many fields when they are made, so a later change to either side leaves the config
    describing another model. Only differences count, since each version has its own attributes.
    """
    inner = unwrapped(model)
    actual = _layer_settings(inner)
    try:
        with torch.device("meta"):
            described = _layer_settings(type(inner)(copy.deepcopy(inner.config)))
    except Exception:  # noqa: BLE001
        # A class of the caller's may need more than a config. Then every setting counts.
        return actual
    return {name: value for name, value in actual.items() if described.get(name, value) != value}


def config_stamp(config: Any) -> str:
    """Changes when a field is assigned. It is quick enough to take for each call."""
    fields = vars(config).items()
    return repr([(k, config_stamp(v) if isinstance(v, PreTrainedConfig) else v) for k, v in fields])


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(_as_json(value), sort_keys=True).encode()).hexdigest()[:32]


def _layer_settings(model: Any) -> dict[str, object]:
    settings: dict[str, object] = {}
    # A wrapped layer comes after its wrapper, and takes its place.
    for name, layer in model.named_modules():
        path = unwrapped_path(f"{name}.")
        settings[path] = type(layer).__name__
        for field, value in vars(layer).items():
            if not field.startswith("_") and field not in _HARMLESS_IN_LAYERS and _is_plain(value):
                settings[path + field] = _as_json(value)
    return settings


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _deciding_fields(config: Any) -> dict[str, Any]:
    """Leaves out fields at their defaults, since a new version of transformers adds such fields."""
    values, own = config.to_dict(), vars(config)
    defaults = {each.name: _as_json(each.default) for each in dataclasses.fields(config)}
    harmless = _HARMLESS_FIELDS | _harmless_here(config, values)
    facts = {"model_type": config.model_type}
    for name, value in values.items():
        if name in harmless or name.startswith("_") or name.endswith(_HARMLESS_ENDINGS):
            continue
        if isinstance(own.get(name), PreTrainedConfig):
            facts[name] = _deciding_fields(own[name])
        elif _as_json(value) != defaults.get(name):
            facts[name] = value
    if values.get("attn_logit_softcapping"):
        # Some attention kernels apply the cap, and others ignore it.
        facts["attention"] = config._attn_implementation
    return facts


def _harmless_here(config: Any, values: dict[str, Any]) -> set[str]:
    """The fields that change KV only in some architectures."""
    harmless = set()
    # An embedding of n-grams starts again after the end of a sequence.
    if not any("gram" in name for name in values):
        harmless.add("eos_token_id")
    # Some models without RoPE count positions from the pad token's id.
    if kinds := rope_types(config):
        harmless.add("pad_token_id")
    if kinds and kinds <= {"default", "linear", "llama3"}:
        harmless.add("max_position_embeddings")
    return harmless


def _as_json(value: object) -> object:
    """Gives equal values one form, whether they came from a file or from code."""
    if isinstance(value, dict):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | float | str | None) else str(value)
