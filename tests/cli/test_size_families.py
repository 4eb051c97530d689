"""Every kind of model that `gpucache size` knows, against transformers' own code at full size."""

import importlib
from collections import Counter

import pytest
from huggingface_hub.errors import StrictDataclassError

from gpucache import ConfigError
from gpucache.cli.size.families import FAMILIES, NESTED_SHAPES
from gpucache.cli.size.layers import layers_of
from gpucache.cli.size.model_config import language_model
from gpucache.cli.size.prefill import active_weights

pytestmark = pytest.mark.release
# Kimi K2 is DeepSeek-V3 under another name, which transformers does not have.
KINDS = sorted(FAMILIES.keys() - {"kimi_k2"})
TOKENS = 7
MIXED = ["linear_attention", "full_attention"] * 16
# The defaults of these make no model, or leave a kind of layer out.
CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "gemma4": {
        "num_kv_shared_layers": 12,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "glm4_moe": {"head_dim": 128},
    "glm_moe_dsa": {"index_topk_freq": 4},
    "granitemoehybrid": {"layer_types": MIXED},
    "lfm2": {"full_attn_idxs": [2, 5], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(params=KINDS)
def config(request, transformers):
    kinds, name = transformers.CONFIG_MAPPING, request.param
    return kinds[f"{name}_text" if f"{name}_text" in kinds else name](**CHANGES.get(name, {}))


def layers(fields):
    return layers_of(language_model(fields), "bfloat16")


def cached(fields):
    return [(each.attention, each.recurrence) for each in layers(fields)]


def model_without_memory(config):
    import torch

    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    kind = getattr(module, type(config).__name__.replace("Config", "Model"), None)
    kind = kind or getattr(module, type(config).__name__.replace("TextConfig", "Model"))
    with torch.device("meta"):
        return kind._from_config(config, dtype=torch.bfloat16)


def experts(config):
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    return next(filter(None, (getattr(config, name, 0) for name in names)), 0)


def test_the_bytes_are_those_of_the_cache_that_the_model_fills(config):
    import torch

    model, values = model_without_memory(config), Counter()
    if experts(config):
        model.set_experts_implementation("batched_mm")
    output = model(torch.zeros(1, TOKENS, dtype=torch.long, device="meta"), use_cache=True)
    for layer in (output.get("past_key_values") or output.cache_params).layers:
        for name, held in vars(layer).items():
            for tensor in held.values() if isinstance(held, dict) else [held]:
                if isinstance(tensor, torch.Tensor) and tensor.ndim > 1:
                    # vLLM leaves out a convolution's oldest input, which is not needed again.
                    values[name] += (tensor[..., 1:] if name == "conv_states" else tensor).numel()
    ours = layers(config.to_dict() | {"mamba_ssm_cache_dtype": "auto"})
    # vLLM keeps an indexer's keys in FP8, with four bytes of scale for each 128.
    indexer_bytes = values.pop("compressed_states", 0) * 132 // 128
    kv_bytes = 2 * (values.pop("keys", 0) + values.pop("values", 0)) + indexer_bytes
    assert TOKENS * sum(each.attention.token_bytes for each in ours if each.attention) == kv_bytes
    assert (
        sum(each.recurrence.state_bytes for each in ours if each.recurrence) == 2 * values.total()
    )


def test_the_active_weights_are_within_a_tenth_of_the_models(config):
    count = experts(config)
    weights = sum(
        each.numel() * (config.num_experts_per_tok / count if is_of_experts else 1)
        for name, each in model_without_memory(config).named_parameters()
        for is_of_experts in [each.ndim == 3 and len(each) == count]
        if "embed" not in name and "wte" not in name
    )
    assert active_weights(layers(config.to_dict())) == pytest.approx(weights, rel=0.1)


def test_a_field_that_is_left_out_gets_the_default_of_transformers_or_a_refusal(config):
    fields, checked = config.to_dict(), 0
    if "num_attention_heads" in fields:  # With other heads, a fixed default differs from a derived.
        fields["num_attention_heads"] *= 4
        fields["hidden_size"] *= 2
    for name in fields.keys() - {"model_type"}:
        fewer = {key: value for key, value in fields.items() if key != name}
        try:
            ours = cached(fewer)
            completed = type(config).from_dict(dict(fewer)).to_dict()
        except (ConfigError, StrictDataclassError):
            continue
        assert ours == cached(completed), name
        checked += 1
    assert checked


@pytest.mark.parametrize("family", NESTED_SHAPES)
def test_an_empty_text_config_is_the_default_model(transformers, family):
    kind = "gemma3_text" if family == "gemma3" else family
    ours = layers({"text_config": {"model_type": kind}})
    whole = layers(transformers.CONFIG_MAPPING[kind]().to_dict())
    assert [each.attention for each in ours] == [each.attention for each in whole]
    assert active_weights(ours) == active_weights(whole)
