"""What decides KV besides the weights, judged on real configs and SGLang's own settings."""

import json

import pytest
import torch
import transformers
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.environ import envs
from sglang.srt.layers.rotary_embedding.rope_variant import Phi3LongRoPEScaledRotaryEmbedding

import gpucache
from gpucache.engines.sglang import model, tensors

NO_LAYERS = torch.nn.Module()


@pytest.fixture
def config_of(tmp_path_factory):
    def read(kind="llama", architecture="LlamaForCausalLM", fields=(), **options):
        path = tmp_path_factory.mktemp("config")
        config = transformers.AutoConfig.for_model(kind, **dict(fields))
        config.architectures = [architecture]
        config.save_pretrained(path)
        return ModelConfig(str(path), **options)

    return read


@pytest.mark.parametrize(
    ("kind", "architecture", "fields"),
    [
        ("hrm_text", "HrmTextForCausalLM", {}),
        ("gemma3_text", "Gemma3ForCausalLM", {"use_bidirectional_attention": True}),
        ("gemma4_text", "Gemma4ForCausalLM", {"use_bidirectional_attention": "all"}),
        ("llama", "LlamaForCausalLM", {"is_causal": False}),
        ("whisper", "WhisperForConditionalGeneration", {}),
    ],
)
def test_a_model_whose_prompt_is_not_causal_is_refused(config_of, kind, architecture, fields):
    with pytest.raises(gpucache.ConfigError, match="depends on what follows"):
        model.check_causal(config_of(kind, architecture, fields), NO_LAYERS)


def test_attention_in_both_directions_within_an_image_is_accepted(config_of):
    fields = {"use_bidirectional_attention": "vision"}
    config = config_of("gemma4_text", "Gemma4ForCausalLM", fields)
    assert config.has_noncausal_attention
    model.check_causal(config, NO_LAYERS)


def test_diffusion_is_refused(config_of, context):
    config = config_of()
    context.override("test", dllm_algorithm="LowConfidence")
    with pytest.raises(gpucache.ConfigError, match="diffusion"):
        model.check_causal(config, NO_LAYERS)


def test_longrope_is_accepted_only_within_its_short_range(config_of):
    factors = [1.0] * 4
    rope = Phi3LongRoPEScaledRotaryEmbedding(
        8, 8, 256, 64, 10000, True, torch.float32, factors, factors
    )
    model.check_causal(config_of(context_length=64), rope)
    with pytest.raises(gpucache.ConfigError, match="--context-length 64"):
        model.check_causal(config_of(context_length=128), rope)


@pytest.mark.parametrize("field", ["has_noncausal_attention", "is_encoder_decoder"])
def test_a_guard_whose_field_is_gone_stops_the_start(config_of, field):
    delattr(config := config_of(), field)
    with pytest.raises(AttributeError, match=field):
        model.check_causal(config, NO_LAYERS)


def test_the_path_and_context_length_do_not_count_but_overrides_do(config_of):
    plain = model.describe_config(config_of())
    assert model.describe_config(config_of(context_length=128)) == plain
    assert model.describe_config(config_of(dtype="bfloat16")) != plain
    rope = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}})
    assert model.describe_config(config_of(model_override_args=rope)) != plain


def test_the_context_length_counts_where_it_may_scale_the_rotation(config_of):
    fields = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    short, long = (config_of(fields=fields, context_length=each) for each in (128, 256))
    assert model.describe_config(short) != model.describe_config(long)


@pytest.mark.parametrize(
    "setting",
    [
        {"attention_backend": "fa3"},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"speculative_algorithm": "EAGLE"},
        {"mm_process_config": {"image": {"max_pixels": 64}}},
        {"trust_mm_content_hashes": True},
        {"deepep_dispatcher_output_dtype": "nvfp4"},
    ],
    ids=str,
)
def test_a_setting_that_changes_kv_counts(context, setting):
    before = model.describe_settings()
    context.override("test", max_running_requests=3)
    assert model.describe_settings() == before
    context.override("test", **setting)
    assert model.describe_settings() != before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SGLANG_USE_HND_KVCACHE", True),
        ("SGLANG_SKIP_SOFTMAX_PREFILL_THRESHOLD_SCALE_FACTOR", 100.0),
        ("SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD", 1 << 16),
        ("SGLANG_MOE_NVFP4_DISPATCH", True),
        ("SGLANG_SIMULATE_UNIFORM_EXPERTS", True),
        ("SGLANG_SIMULATE_ACC_LEN", 3.0),
    ],
)
def test_a_variable_that_changes_or_rearranges_pages_counts(name, value):
    before = model.describe_settings()
    with getattr(envs, name).override(value):
        assert model.describe_settings() != before


def test_a_setting_that_is_gone_stops_the_start(monkeypatch):
    monkeypatch.setitem(model.SETTINGS, "model", ("renamed",))
    with pytest.raises(AttributeError, match="renamed"):
        model.describe_settings()


@pytest.mark.parametrize(
    "setting",
    [
        {"kt_weight_path": "/experts"},
        {"enable_paged_experts": True},
        {"offload_group_size": 2},
        {"enable_hi_engram": True},
    ],
    ids=str,
)
def test_a_setting_that_keeps_weights_outside_the_model_is_noticed(context, setting):
    assert tensors.why_hidden([]) is None
    context.override("test", **setting)
    assert next(iter(setting)).replace("_", "-") in tensors.why_hidden([])
