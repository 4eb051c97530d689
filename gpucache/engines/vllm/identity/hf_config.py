"""Reduces a transformers config to what describes the model. A worker's thread runs it.

The result is equal for a model that was moved, renamed, saved again, or read by another version of
transformers. Such versions add, rename and drop fields that have defaults, so a field counts only
if it differs from its default. Where two versions still disagree, the cost is a miss.
"""

from typing import Any

from transformers import PreTrainedConfig

_IGNORED = {
    *("transformers_version", "_commit_hash", "auto_map", "use_cache"),
    "max_model_len",  # Some of vLLM's models copy the setting into their config.
}
# These count even at their defaults, so that a version that changes such a default misses.
_ALWAYS = {"rope_parameters", "sliding_window", "hidden_act", "rms_norm_eps", "layer_norm_eps"}


def essentials(config: Any) -> dict[str, Any]:
    """The fields of `config` and of the configs inside it that may decide the model's KV."""
    fields, defaults = config.to_dict(), _defaults(type(config))
    fields.pop("dtype", None)  # This is the checkpoint's. vLLM has a setting of its own.
    rope = fields.get("rope_parameters") or {}
    kept: dict[str, Any] = {"class": type(config).__name__}
    for name, value in without_names(fields).items():
        is_default = name in defaults and value == defaults[name]
        # Some versions repeat a rotary parameter, such as partial_rotary_factor, as a field.
        is_repeated = name in rope and value == rope[name]
        if isinstance(inner := vars(config).get(name), PreTrainedConfig):
            kept[name] = essentials(inner)
        elif not (is_default or is_repeated) or (name in _ALWAYS and value is not None):
            kept[name] = value
    return kept


def without_names(value: Any) -> Any:
    """A copy of JSON-like data without the fields that say where it is from or what wrote it."""
    if not isinstance(value, dict):
        return value
    return {
        name: without_names(inner)
        for name, inner in zip(map(str, value), value.values(), strict=True)
        if name not in _IGNORED and not name.endswith("name_or_path")
    }


def _defaults(config_class: type) -> dict[str, Any]:
    """Only transformers' own defaults are left out. Those of a checkpoint's code count."""
    own: Any = next(c for c in config_class.__mro__ if c.__module__.startswith("transformers."))
    try:
        defaults: dict[str, Any] = without_names(own().to_dict())
    except Exception:  # noqa: BLE001 - a class that needs arguments may raise anything
        defaults = without_names(PreTrainedConfig().to_dict())
    return defaults
