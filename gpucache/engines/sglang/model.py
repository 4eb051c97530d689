"""Says what besides its weights decides a model's KV, or refuses the model. Scheduler thread.

Every field is read without a default, so one that SGLang drops stops the start.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.layers.rotary_embedding.rope_variant import Phi3LongRoPEScaledRotaryEmbedding
from sglang.srt.runtime_context import get_context, get_exec

from gpucache import ConfigError

# These settings change what a page holds or how it is arranged. Those that only choose among
# kernels for the same arithmetic are left out, but for attention, whose kernels write the pages.
SETTINGS = {
    "device": ("device",),
    "model": (
        *("model_impl", "quantization", "kv_cache_dtype", "indexer_kv_cache_dtype"),
        *("qsa_indexer_dtype", "modelopt_quant", "rl_quant_profile", "training_free_loop"),
        *("inkling2_loop_num_passes", "inkling2_loop_share_cache"),
    ),
    "exec.kernel": (
        *("attention_backend", "prefill_attention_backend", "decode_attention_backend"),
        *("prefill_kv_cache_dequant_dtype", "dsa_prefill_backend", "dsa_decode_backend"),
        *("enable_fp4_indexer", "enable_dsa_fp4_indexer", "enable_flashindexer"),
        "enable_precise_embedding_interpolation",
    ),
    "exec.mamba": (
        *("mamba_backend", "mamba_ssm_dtype", "enable_int8_mamba_checkpoint"),
        *("linear_attn_backend", "linear_attn_prefill_backend", "linear_attn_decode_backend"),
    ),
    "exec.features": (
        *("enable_encoder_swa_bounded_replay", "enable_decoder_swa_bounded_replay", "enable_mis"),
    ),
    "exec.moe": (
        *("enable_w4a4_mxfp4_megamoe", "flashinfer_mxfp4_moe_precision"),
        *("kt_method", "kt_max_deferred_experts_per_token"),
        *("deepep_dispatcher_output_dtype", "flashinfer_a2a_dispatch_type"),
    ),
    "exec.comm": ("enable_quant_communications",),
    # An engine that promises repeatable bits must not load the pages of one that does not.
    "exec.deterministic": ("enable_deterministic_inference", "rl_on_policy_target"),
    "memory": ("enable_page_major_kv_layout",),
    # An engine that trusts its callers' media hashes shares only with others that do.
    "mm": ("mm_process_config", "image_processor_backend", "trust_mm_content_hashes"),
    "spec": (
        *("speculative_algorithm", "enable_multi_layer_eagle", "speculative_draft_kv_cache_dtype"),
        *("speculative_draft_attention_backend", "speculative_draft_model_quantization"),
        *("speculative_draft_window_size", "speculative_draft_sink_size"),
    ),
}
_VARIABLES = (
    *("SGLANG_USE_HND_KVCACHE", "SGLANG_AITER_KV_CACHE_LAYOUT", "SGLANG_ROPE_CACHE_FP32"),
    *("SGLANG_ENABLE_MTP_BOUNDARY_KV_FIX", "SGLANG_SPEC_SKIP_ZERO_STEP_DRAFT_EXTEND"),
    # These decide which tokens attention skips.
    "SGLANG_SKIP_SOFTMAX_PREFILL_THRESHOLD_SCALE_FACTOR",
    "SGLANG_SKIP_SOFTMAX_DECODE_THRESHOLD_SCALE_FACTOR",
    *("SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD", "SGLANG_MINICPM_DENSE_AS_SPARSE"),
    # These quantise activations, and leave the weights as they are.
    *("SGLANG_MOE_NVFP4_DISPATCH", "SGLANG_ENABLE_DP_GATHER_FP8", "SGLANG_DEEPEP_BF16_DISPATCH"),
    *("SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION", "SGLANG_FLASHINFER_CUTEDSL_NVFP4_W4A16"),
    *("SGLANG_USE_AITER_FP8_PER_TOKEN", "SGLANG_HUMMING_INPUT_QUANT_CONFIG"),
    # These are for benchmarks, and store KV that the model would not compute for its tokens.
    *("SGLANG_SIMULATE_UNIFORM_EXPERTS", "SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS"),
    "SGLANG_SIMULATE_ACC_LEN",
)
_NOT_ABOUT_KV = (
    *("_name_or_path", "name_or_path", "_commit_hash", "transformers_version", "context_len"),
)


def describe_settings() -> str:
    """The settings that decide KV, as a text that is equal in every process with equal ones."""
    values = {name: getattr(envs, name).get() for name in _VARIABLES}
    for path, names in SETTINGS.items():
        first, *rest = path.split(".")
        group = functools.reduce(getattr, rest, get_context().config_bag(first))
        values |= {name: getattr(group, name) for name in names}
    return _describe(values)


def describe_config(model_config: Any) -> str:
    """The model's config with SGLang's overrides applied, without its path."""
    configs = [model_config.hf_config.to_dict(), model_config.hf_text_config.to_dict()]
    context = model_config.context_len if any(map(_may_scale_by_context, configs)) else None
    return _describe([*configs, context, model_config.dtype, model_config.quantization])


def check_causal(model_config: Any, model: Any) -> None:
    """Raises ConfigError if a token's KV can depend on the tokens after it."""
    if get_exec().dllm.dllm_algorithm is not None:
        raise _refusal("it is a diffusion model")
    if model_config.is_encoder_decoder:
        raise _refusal("it has an encoder that reads the whole prompt")
    # With "vision", only one image's tokens see each other, and their hashes cover that image.
    fields = model_config.hf_text_config.to_dict()
    if model_config.has_noncausal_attention and (
        fields.get("use_bidirectional_attention") != "vision" or fields.get("is_causal") is False
    ):
        raise _refusal("its config asks for attention in both directions")
    for name, layer in model.named_modules():
        if isinstance(layer, RadixAttention) and (
            layer.attn_type != AttentionType.DECODER or layer.is_cross_attention
        ):
            raise _refusal(f"its layer {name} is not causal self-attention")
        if isinstance(layer, Phi3LongRoPEScaledRotaryEmbedding):
            short_tokens = layer.original_max_position_embeddings
            if model_config.context_len > short_tokens:
                raise _refusal(
                    "LongRoPE encodes every position differently in a long prompt",
                    f"set --context-length {short_tokens}, or start",
                )


def _may_scale_by_context(fields: Mapping[str, Any]) -> bool:
    """Some models give their rotary scaling the context length, where it names no length itself."""
    kind = fields.get("rope_type", "default")
    is_fixed = kind in ("default", "linear", "llama3") or (
        kind in ("yarn", "deepseek_yarn") and "original_max_position_embeddings" in fields
    )
    inner = (each for each in fields.values() if isinstance(each, Mapping))
    return not is_fixed or any(map(_may_scale_by_context, inner))


def _refusal(why: str, cure: str = "start") -> ConfigError:
    return ConfigError(
        f"gpucache cannot store this model's KV, because a prefix's KV depends on what follows it: "
        f"{why}; {cure} without this storage backend"
    )


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        items = (item for item in value.items() if item[0] not in _NOT_ABOUT_KV)
        return "{" + ",".join(sorted(f"{key!r}:{_describe(each)}" for key, each in items)) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ",".join(sorted(map(_describe, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_describe, value)) + "]"
    return re.sub(r" at 0x[0-9a-f]+>", ">", repr(value))
