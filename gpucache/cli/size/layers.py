"""What each layer of a model caches, over all ranks, in the form that vLLM gives it. No I/O."""

from dataclasses import dataclass
from typing import Any

from gpucache.cli.size.model_config import MissingField, ModelConfig
from gpucache.errors import ConfigError

MAX_LAYERS = 1024
VALUE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
_FULL, _WINDOW, _CHUNK = "full_attention", "sliding_attention", "chunked_attention"
_ATTENDING = (_FULL, _WINDOW, _CHUNK, "attention", "indexed_attention", "hybrid")
_RECURRENT = ("linear_attention", "mamba", "conv", "hybrid")
_NEMOTRON_LETTERS = {"M": "mamba", "*": _FULL, "-": "mlp", "E": "moe"}
_VALUES_PER_SCALE, _SCALE_BYTES = 128, 4  # of FP8 in an indexer, and in the latents beside one


@dataclass(frozen=True, slots=True)
class Attention:
    """One layer's attention. `window` is how far back it looks, if not to the start."""

    kind: str
    token_bytes: int
    window: int | None


@dataclass(frozen=True, slots=True)
class Recurrence:
    """One layer's recurrent state. It has `channels` inputs, and `width` outputs."""

    kind: str
    state_bytes: int
    channels: int
    width: int


@dataclass(frozen=True, slots=True)
class Layer:
    """`config` is the model's, with the fields that are this layer's own."""

    layer_type: str
    config: ModelConfig
    attention: Attention | None
    recurrence: Recurrence | None


def kv_dtype_of(config: ModelConfig) -> str:
    """A checkpoint that was quantised with its KV in FP8 is served so."""
    quantization = ModelConfig("", config.get(dict[str, Any], "quantization_config") or {})
    match quantization.get(Any, "kv_cache_scheme", "kv_cache_quant_algo"):
        case None:
            return _served_dtype(config)
        case {"num_bits": 8} | "FP8" | "fp8":
            return "fp8"
        case scheme:
            raise ConfigError(f"its KV's scheme {scheme!a:.80} is not known here; give --kv-dtype")


def layers_of(config: ModelConfig, kv_dtype: str) -> list[Layer]:
    types = _layer_types(config)
    # The last layers of Gemma 4 read the KV of earlier ones.
    caching = len(types) - config.count_or_zero("num_kv_shared_layers")
    per_layer = config.get(dict[str, dict[str, Any]], "per_layer_config")
    overrides = {number.lstrip("0"): fields for number, fields in (per_layer or {}).items()}
    layers = []
    for number, layer_type in enumerate(types):
        own, attention, recurrence = config, None, None
        if per_layer is not None:
            own = config.changed(overrides.get(str(number or ""), {}))
        elif layer_type == _FULL:
            own = _with_global_heads(config)
        if layer_type in _ATTENDING:
            kind, token_bytes = _attention(own, number, VALUE_BYTES[kv_dtype])
            attention = Attention(kind, token_bytes * (number < caching), _window(own, layer_type))
        if layer_type in _RECURRENT:
            recurrence = _recurrence(own, kv_dtype)
        if not (attention or recurrence or layer_type in ("mlp", "moe")):
            raise ConfigError(f"the cache of its {layer_type!a:.60} layers is not known here")
        layers.append(Layer(layer_type, own, attention, recurrence))
    return layers


def hidden_size(config: ModelConfig) -> int:
    return config.count("hidden_size", "n_embd")


def query_heads(config: ModelConfig) -> int:
    return config.count("num_attention_heads", "n_head")


def kv_heads(config: ModelConfig) -> int:
    return config.count_or_zero("num_key_value_heads") or query_heads(config)


def head_dim(config: ModelConfig) -> int:
    return config.count_or_zero("head_dim") or hidden_size(config) // query_heads(config)


def _layer_types(config: ModelConfig) -> list[str]:
    listed: list[str] | None = config.get(list[str], "layer_types", "layers_block_type")
    if listed is None and (letters := config.get(str, "hybrid_override_pattern")):
        listed = [_NEMOTRON_LETTERS.get(letter, letter) for letter in letters]
    count = config.count_or_zero("num_hidden_layers", "n_layer") or len(listed or ())
    if not 0 < count <= MAX_LAYERS:
        raise ConfigError(f"it needs a num_hidden_layers from 1 to {MAX_LAYERS}")
    if listed is not None and len(listed) != count:
        raise ConfigError(f"it lists the types of {len(listed)} layers, but has {count}")
    return listed or _implied_types(config, count)


def _implied_types(config: ModelConfig, count: int) -> list[str]:
    """The types of a config that is older than `layer_types`."""
    if every_layer := config.get(str, "every_layer"):
        return [every_layer] * count
    if (attending := config.get(set[int], "full_attn_idxs")) is not None:
        return [_FULL if number in attending else "conv" for number in range(count)]
    if config.count_or_zero("attention_chunk_size"):
        if has_rope := config.get(list[int], "no_rope_layers"):
            listed = [_CHUNK if each else _FULL for each in has_rope[:count]]
            return _layer_types(config.changed({"layer_types": listed}))
        return _every_nth_is_full(config.count("no_rope_layer_interval"), _CHUNK, count)
    if period := config.count_or_zero("full_attention_interval"):
        return _every_nth_is_full(period, "linear_attention", count)
    if period := config.count_or_zero("sliding_window_pattern"):
        return _every_nth_is_full(period, _WINDOW, count)
    uses_windows = config.get(bool, "use_sliding_window")
    if uses_windows or config.get(Any, "recurrence", "global_head_dim"):
        raise MissingField("it needs layer_types, to say which layers have full attention")
    has_windows = uses_windows is None and config.count_or_zero("sliding_window")
    return [_WINDOW if has_windows else _FULL] * count


def _every_nth_is_full(period: int, other: str, count: int) -> list[str]:
    return [other if number % period else _FULL for number in range(1, count + 1)]


def _with_global_heads(config: ModelConfig) -> ModelConfig:
    """Gemma 4 gives full attention heads of its own."""
    own = {"head_dim": config.count_or_zero("global_head_dim")}
    if config.get(bool, "attention_k_eq_v"):
        own["num_key_value_heads"] = config.count_or_zero("num_global_key_value_heads")
    return config.changed({name: count for name, count in own.items() if count})


def _window(config: ModelConfig, layer_type: str) -> int | None:
    field = {_WINDOW: "sliding_window", _CHUNK: "attention_chunk_size"}.get(layer_type)
    return config.count(field) if field else None


def _attention(config: ModelConfig, number: int, value_bytes: int) -> tuple[str, int]:
    """Its kind in words, and its bytes a token."""
    if not (latent := config.count_or_zero("kv_lora_rank")):
        heads, size = kv_heads(config), head_dim(config)
        return f"{heads} KV heads of {size}", 2 * heads * size * value_bytes
    rotary, indexed = config.count("qk_rope_head_dim"), config.count_or_zero("index_head_dim")
    kind, token_bytes = f"MLA of {latent + rotary}", (latent + rotary) * value_bytes
    if indexed and value_bytes == 1:  # Sparse attention keeps the rotary part in bfloat16.
        token_bytes = _scaled_fp8_bytes(latent) + 2 * rotary
    if indexed and _has_indexer(config, number):
        return f"{kind} and an indexer", token_bytes + _scaled_fp8_bytes(indexed)
    return kind, token_bytes


def _scaled_fp8_bytes(values: int) -> int:
    return values + values // _VALUES_PER_SCALE * _SCALE_BYTES


def _has_indexer(config: ModelConfig, number: int) -> bool:
    """A layer without one uses the tokens that an earlier layer's indexer chose."""
    if pattern := config.get(list[str] | str, "indexer_types", "index_topk_pattern"):
        return number >= len(pattern) or pattern[number] not in ("S", "shared")
    offset = config.get(int, "index_skip_topk_offset")
    after_first = number + 1 - (2 if offset is None else offset)
    return after_first <= 0 or not after_first % (config.count_or_zero("index_topk_freq") or 1)


def _recurrence(config: ModelConfig, kv_dtype: str) -> Recurrence:
    """A state has the last inputs of a short convolution, and in most kinds a matrix a head."""
    match config.get(str, "recurrence"):
        case "convolution":
            kind, matrices = "a short convolution", 0
            width = channels = hidden_size(config)
            kernel = config.count("conv_L_cache")
        case "delta_net":
            kind, key_dim = "a gated delta net", config.count("linear_key_head_dim")
            width = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
            channels = width + 2 * config.count("linear_num_key_heads") * key_dim
            matrices, kernel = width * key_dim, config.count("linear_conv_kernel_dim")
        case "mamba2":
            kind, width = "Mamba 2", _mamba_width(config)
            state_dim = config.count("mamba_d_state", "ssm_state_size", "state_size")
            channels = width + 2 * config.count("mamba_n_groups", "n_groups") * state_dim
            matrices, kernel = width * state_dim, config.count("mamba_d_conv", "conv_kernel")
        case _:
            raise ConfigError(f"recurrent layers in {config.model_type} are not known here")
    # KV is in float32 only if the whole model is, and then so is the state.
    dtype = kv_dtype if kv_dtype == "float32" else _served_dtype(config)
    matrix_dtype = _dtype(config, "mamba_ssm_cache_dtype", "mamba_ssm_dtype") or dtype
    input_bytes = (kernel - 1) * channels * VALUE_BYTES[dtype]
    return Recurrence(kind, input_bytes + matrices * VALUE_BYTES[matrix_dtype], channels, width)


def _mamba_width(config: ModelConfig) -> int:
    if config.model_type == "nemotron_h":
        return config.count("mamba_num_heads") * config.count("mamba_head_dim")
    stated = config.count_or_zero("mamba_d_ssm")
    return stated or config.count("mamba_expand", "expand") * hidden_size(config)


def _served_dtype(config: ModelConfig) -> str:
    """Unless it is told otherwise, vLLM serves a checkpoint of float32 in 16 bits."""
    return "float16" if _dtype(config, "dtype", "torch_dtype") == "float16" else "bfloat16"


def _dtype(config: ModelConfig, *names: str) -> str | None:
    dtype: str | None = config.get(str, *names)
    if dtype not in (None, "auto", *VALUE_BYTES):
        raise ConfigError(f"its dtype {dtype!a:.40} is none of {', '.join(VALUE_BYTES)}")
    return None if dtype == "auto" else dtype
