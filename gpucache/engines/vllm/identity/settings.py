"""The settings of vLLM that can change KV. A worker's thread runs it, after the model has loaded.

The weights, the layer specs, the byte order, the attention backend and the device are named
elsewhere. A setting that changes only the order of a sum is left out, and one that changes the
precision of a value counts. Most settings appear only when they are in use.
"""

import dataclasses
import hashlib
import json
import operator
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import vllm
from vllm import envs
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from gpucache.engines.vllm.identity.hf_config import essentials, without_names

# Each table maps a path in vLLM's config to its value when it is not in use. An environment
# variable is in use when it is set.
_GENERAL: dict[str, object] = {
    "model_config.model_class_overrides": {},
    # One pipeline stage cannot see from its own layers in what precision another keeps its state.
    "cache_config.cache_dtype": "auto",
    "cache_config.kv_cache_dtype_skip_layers": [],
    "cache_config.sliding_window_cache_dtype": None,
    "cache_config.mamba_cache_dtype": "auto",
    "cache_config.mamba_ssm_cache_dtype": "auto",
    "cache_config.mamba_cache_mode": "none",
    "cache_config.use_replayssm": False,
    "cache_config.replayssm_buffer_len": 16,
    "cache_config.use_kda_recoverssm": False,
    "cache_config.kv_sharing_fast_prefill": False,
    "cache_config.swa_bounded_replay": True,
    "attention_config.use_trtllm_attention": None,
    "attention_config.disable_flashinfer_q_quantization": False,
    "attention_config.use_prefill_query_quantization": False,
    "attention_config.indexer_kv_dtype": "auto",
    "attention_config.indexer_logits_dtype": "auto",
    "attention_config.indexer_sparse_logits": None,
}
_GENERAL_VARIABLES = (
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY",
    "VLLM_SSM_CONV_STATE_LAYOUT",
    "VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE",
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT",
    "VLLM_ROCM_FP8_MFMA_PAGE_ATTN",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION",
    "VLLM_ROCM_USE_AITER_FP4BMM",
    "VLLM_ROCM_USE_AITER_FP8BMM",
    "VLLM_ROCM_MUSE_MOE_ONLINE_QUANT",
    "VLLM_XPU_SUPPORT_FP8_QUERY",
)
# With quantised weights, the kernel decides whether the activations are quantised too, and how.
_QUANTISED: dict[str, object] = {
    "model_config.quantization": None,
    "model_config.quantization_config": None,
    "kernel_config.linear_backend": "auto",
    "kernel_config.linear_backend_per_quant": None,
    "kernel_config.moe_backend": "auto",
}
_QUANTISED_VARIABLES = (
    "VLLM_DISABLED_KERNELS",
    "VLLM_MARLIN_INPUT_DTYPE",
    "VLLM_HUMMING_INPUT_QUANT_CONFIG",
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG",
    "VLLM_B12X_MOE_FP4_FORCE_A16",
    "VLLM_DEEPEPLL_NVFP4_DISPATCH",
    "VLLM_USE_DEEP_GEMM",
    "VLLM_USE_DEEP_GEMM_E8M0",
    "VLLM_MOE_USE_DEEP_GEMM",
    "VLLM_STRICT_QUANT_SCHEME",
    "VLLM_FP8_MOE_REQUANT",
    "VLLM_FP8_MOE_REQUANT_ACT",
    "VLLM_CPU_INT4_W4A8",
    "VLLM_ROCM_USE_AITER",
    "VLLM_ROCM_USE_AITER_MOE",
    "VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4",
    "VLLM_ROCM_USE_AITER_MOE_SITUV2",
    "VLLM_XPU_INC_WNA16_BACKEND",
)
_MEDIA: dict[str, object] = {
    "model_config.tokenizer_mode": "auto",  # Mistral's tokenizer brings its own media processor.
    "model_config.multimodal_config.media_io_kwargs": {},
    "model_config.multimodal_config.mm_processor_kwargs": None,
    "model_config.multimodal_config.mm_encoder_attn_dtype": None,
}
_MEDIA_VARIABLES = ("VLLM_VIDEO_LOADER_BACKEND",)
_VIDEO_PRUNING: dict[str, object] = {
    "model_config.multimodal_config.video_pruning_rate": None,
    "model_config.multimodal_config.video_pruning_method": None,
}
# These decide which parts of an adapter are applied.
_LORA: dict[str, object] = {
    "lora_config.target_modules": None,
    "lora_config.enable_embedding_modules": False,
    "lora_config.enable_tower_connector_lora": False,
    "lora_config.enable_mixed_moe_lora_format": False,
    "lora_config.enable_moe_shared_loras": False,
}
_DRAFT: dict[str, object] = {
    "speculative_config.method": None,
    "speculative_config.custom_method": None,
    "speculative_config.speculator_options": None,
    "speculative_config.quantization": None,
    "speculative_config.kv_cache_dtype": None,
    "speculative_config.draft_tensor_parallel_size": None,
    "speculative_config.draft_decode_context_parallel_size": None,
    "speculative_config.index_share_for_mtp_iteration": None,
    "speculative_config.use_heterogeneous_vocab": False,
    "num_hash_lookahead_tokens": 0,
}
_DRAFT_VARIABLES = ("VLLM_KIMI_K3_AUX_ATTN_RES_STREAM",)

_ONLY_IN_0_32 = {"mamba_cache_mode", "use_heterogeneous_vocab", "VLLM_MARLIN_INPUT_DTYPE"}
_SINCE_0_35 = {
    *("indexer_logits_dtype", "enable_embedding_modules", "num_hash_lookahead_tokens"),
    *("custom_method", "speculator_options", "draft_decode_context_parallel_size"),
    *("VLLM_STRICT_QUANT_SCHEME", "VLLM_FP8_MOE_REQUANT", "VLLM_FP8_MOE_REQUANT_ACT"),
    *("VLLM_ROCM_MUSE_MOE_ONLINE_QUANT", "VLLM_XPU_SUPPORT_FP8_QUERY"),
}
_SINCE_0_36 = {"sliding_window_cache_dtype"}

_DRAFTS_WITHOUT_KV = {"ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator", "custom_class"}
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
# The processors of these architectures scale media down until it fits into --max-model-len.
_FITS_MEDIA_TO_LENGTH = ("NemotronH_", "Dots3Note")
_LLAMA_4_TUNES_ABOVE_TOKENS = 32768
_LONGEST_PLAIN_TEXT = 60


def settings_of(config: Any) -> dict[str, str | int | bool]:
    """The fields that this engine's settings add to the `extra` of its contracts."""
    model = config.model_config
    settings = {
        "model_dtype": str(model.dtype).removeprefix("torch."),
        "model_config": digest(essentials(model.hf_config)),
        **_code(model),
        **_length(model),
        **_in_use(config, _GENERAL, _GENERAL_VARIABLES),
        **(_in_use(config, _QUANTISED, _QUANTISED_VARIABLES) if model.quantization else {}),
        **(_in_use(config, _LORA) if config.lora_config else {}),
        **(_media(config) if model.multimodal_config else {}),
        **(_draft(config) if config.speculative_config else {}),
        **_platform_options(config.additional_config),
        # Engines that hash differently miss anyway. These fields let `gpucache status` say why.
        "hash": config.cache_config.prefix_caching_hash_algo,
        "hash_seed": digest(os.environ.get("PYTHONHASHSEED")),
    }
    return {name: _field(value) for name, value in settings.items()}


def _in_use(
    config: Any, table: Mapping[str, object], variables: Iterable[str] = ()
) -> dict[str, object]:
    """Raises `AttributeError` if vLLM no longer has one of the settings."""
    found = {name: getattr(envs, name) for name in variables if _exists(name) and envs.is_set(name)}
    for path, unused in table.items():
        name = path.rpartition(".")[2]
        if _exists(name) and (value := operator.attrgetter(path)(config)) != unused:
            found[name] = value
    return found


def _exists(name: str) -> bool:
    version = vllm.__version_tuple__[:2]
    if version < (0, 35):
        return name not in _SINCE_0_35 and name not in _SINCE_0_36
    return name not in _ONLY_IN_0_32 and (version >= (0, 36) or name not in _SINCE_0_36)


def _code(model: Any) -> dict[str, object]:
    """Whose code computes the KV. A checkpoint's own code is named by its content."""
    runs_transformers = model.using_transformers_backend()
    found: dict[str, object] = {
        "architecture": model.architecture,
        "model_impl": "transformers" if runs_transformers else "vllm",
    }
    if model.trust_remote_code and (runs_transformers or model.multimodal_config):
        files = [
            Path(module.__file__)
            for name, module in sys.modules.copy().items()
            if name.startswith("transformers_modules.") and module.__file__
        ]
        # The results of a config's and a tokenizer's code are already in the identity and the keys.
        others = ("__init__", "configuration", "tokenization")
        if code := {each.read_text() for each in files if not each.name.startswith(others)}:
            found["remote_code"] = digest(code)
    return found


def _length(model: Any) -> dict[str, object]:
    """What --max-model-len decides besides the length of the rotary tables."""
    text, length = model.hf_text_config, model.max_model_len
    found: dict[str, object] = {}
    for rope in _rotary_parameters(text.to_dict().get("rope_parameters")):
        if rope["rope_type"] == "longrope":
            found["long_rope"] = length > rope["original_max_position_embeddings"]
        # Some models, and transformers' code, scale the base for a length beyond the trained one.
        is_dynamic = rope["rope_type"] == "dynamic" and "alpha" not in rope
        if is_dynamic and (
            "max_trained_positions" in rope or length > text.max_position_embeddings
        ):
            found["max_model_len"] = length
    if text.model_type.startswith("llama4"):
        stated = model.try_get_generation_config() | model.override_generation_config
        name = "attn_temperature_tuning"
        found[name] = bool(stated.get(name, length > _LLAMA_4_TUNES_ABOVE_TOKENS))
    if model.architecture.startswith(_FITS_MEDIA_TO_LENGTH):
        found["max_model_len"] = length
    return found


def _rotary_parameters(value: object) -> Iterator[dict[str, Any]]:
    """A config has one set of these, or one for each type of layer."""
    if isinstance(value, dict):
        if "rope_type" in value:
            yield value
        for inner in value.values():
            yield from _rotary_parameters(inner)


def _media(config: Any) -> dict[str, object]:
    """vLLM hashes a media item as it arrives, and the engine's processing comes after that."""
    model, media = config.model_config, config.model_config.multimodal_config
    found = _in_use(config, _MEDIA, _MEDIA_VARIABLES)
    if media.video_pruning_rate:
        found |= _in_use(config, _VIDEO_PRUNING)
    if model.is_mm_prefix_lm:  # A token then sees the rest of its image only within one step.
        found["disable_chunked_mm_input"] = config.scheduler_config.disable_chunked_mm_input
    if scales := media.mm_encoder_fp8_scale_path:
        found["mm_encoder_fp8_scales"] = digest(json.loads(Path(scales).read_bytes()))
    for name in _PROCESSOR_FILES:
        if content := get_hf_file_to_dict(name, model.model, model.revision):
            found[name.removesuffix(".json")] = digest(without_names(content))
    return found


def _draft(config: Any) -> dict[str, object]:
    draft = config.speculative_config
    found = _in_use(config, _DRAFT, _DRAFT_VARIABLES)
    if draft.method in _DRAFTS_WITHOUT_KV and "custom_method" not in found:
        return {}
    if model := draft.draft_model_config:
        # vLLM raises this length to the target's --max-model-len.
        fields = _without(essentials(model.hf_config), "max_position_embeddings")
        found["config"] = digest([fields, str(model.dtype), model.quantization])
        found |= _length(model)
    if draft.use_multi_module_mtp():  # Each speculative token then has a layer of its own.
        found["tokens"] = draft.num_speculative_tokens
    return {f"draft_{name.removeprefix('draft_')}": value for name, value in found.items()}


def _without(fields: dict[str, Any], unwanted: str) -> dict[str, Any]:
    return {
        name: _without(value, unwanted) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name != unwanted
    }


def _platform_options(options: Any) -> dict[str, object]:
    """Any plug-in may read --additional-config, so all of it counts but the choices of kernels."""
    if not isinstance(options, dict):
        return {"additional_config": options.compute_hash()}
    others = {name: value for name, value in options.items() if not name.endswith("_backend")}
    return {"additional_config": others} if others else {}


def _field(value: object) -> str | int | bool:
    """A value stays readable if it is short."""
    if isinstance(value, str | int):
        return value
    text = _text(value)
    return text if len(text) <= _LONGEST_PLAIN_TEXT else digest(value)


def digest(value: object) -> str:
    return hashlib.sha256(_text(value).encode()).hexdigest()[:32]


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=_plain)


def _plain(value: Any) -> object:
    """Gives JSON a stable text. A set is sorted, because its order differs between processes."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
