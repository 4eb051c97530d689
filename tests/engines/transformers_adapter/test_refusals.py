"""Models whose KV cannot be restored are refused, each with its reason."""

import pytest
import torch
import transformers
from transformers.cache_utils import DynamicLayer

import gpucache
from tests.engines.transformers_adapter.tiny import SMOL, prompt, restored, tiny

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
LONG = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
HRM = {"H_cycles": 1, "L_cycles": 1, "head_dim": 16}


def without(field, model):
    """As if a new version of transformers had renamed a field of the layers."""
    for module in model.modules():
        vars(module).pop(field, None)
    return model


def t5():
    config = transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, num_layers=1)
    return transformers.T5ForConditionalGeneration(config)


def recurrent_gemma():
    return tiny("recurrent_gemma", block_types=["attention", "recurrent"], lru_width=64)


def summing_within_each_call():
    """Its KV depends on how the prompt was cut into calls."""
    model = tiny()
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: output.cumsum(1))
    return model


@pytest.mark.parametrize(
    ("reason", "build"),
    [
        ("not causal", lambda: tiny("bert")),
        ("not causal", lambda: tiny("gemma3_text", use_bidirectional_attention=True)),
        ("depends on later ones", lambda: tiny(is_causal=False)),
        ("depends on later ones", lambda: tiny(is_causal=False).bfloat16()),
        ("depends on later ones", lambda: tiny("hrm_text", **HRM)),
        ("depends on later ones", lambda: tiny("paligemma")),
        ("dynamic RoPE", lambda: tiny(rope_parameters=dict(DYNAMIC))),
        ("dynamic RoPE", lambda: without("rope_type", tiny(rope_parameters=dict(DYNAMIC)))),
        ("LongRoPE", lambda: tiny(rope_parameters=dict(LONG))),
        ("outside its cache", recurrent_gemma),
        ("does not go on from its cache", summing_within_each_call),
        ("window that its attention ignores", lambda: tiny(sliding_window=24)),
        ("cache class of its own", lambda: tiny("rwkv")),
        ("meta", lambda: tiny().to("meta")),
        ("not str", lambda: SMOL),
        ("encoder-decoder", t5),
    ],
)
def test_a_model_that_cannot_be_restored_is_refused_with_the_reason(wrap, reason, build):
    with pytest.raises(gpucache.InvalidArgument, match=reason):
        wrap(build())


def test_hrm_text_is_taken_when_it_is_not_a_prefix_lm(wrap):
    prefixes = wrap(tiny("hrm_text", prefix_lm=False, **HRM))
    assert [restored(prefixes), restored(prefixes)] == [0, 32]


def test_a_decoder_with_one_token_type_is_not_tried_with_another(wrap):
    prefixes = wrap(tiny("roberta", is_decoder=True, pad_token_id=1, type_vocab_size=1))
    assert [restored(prefixes), restored(prefixes)] == [0, 32]


def test_rope_that_neither_layers_nor_config_describe_is_refused(wrap):
    model = without("rope_type", tiny(rope_parameters=dict(DYNAMIC)))
    del model.config.rope_parameters["rope_type"]
    with pytest.raises(gpucache.InvalidArgument, match="may rescale its RoPE"):
        wrap(model)


def test_a_field_of_the_cache_that_fits_no_rule_is_refused(wrap, monkeypatch):
    update = DynamicLayer.update

    def update_and_remember(layer, keys, values, *rest, **options):
        layer.largest = keys.abs().sum().item()
        return update(layer, keys, values, *rest, **options)

    monkeypatch.setattr(DynamicLayer, "update", update_and_remember)
    with pytest.raises(gpucache.InvalidArgument, match="`largest` in an unknown form"):
        wrap(tiny())


def test_a_block_that_would_split_a_compressed_group_is_refused(wrap):
    with pytest.raises(gpucache.InvalidArgument, match="block_tokens is not a multiple"):
        wrap(tiny("deepseek_v4"), block_tokens=12)


def test_a_model_that_stops_being_causal_is_refused_at_every_later_call(wrap):
    prefixes = wrap(model := tiny())
    model.config.is_causal = False
    for _ in range(2):
        with pytest.raises(gpucache.InvalidArgument, match="not causal"):
            restored(prefixes)


def test_a_model_in_training_mode_is_checked_without_dropout_and_left_in_that_mode(wrap):
    prefixes = wrap(model := tiny(attention_dropout=0.5).train())
    assert all(module.training for module in model.modules())
    model.eval()
    assert [restored(prefixes, prompt(20)), restored(prefixes, prompt(20))] == [0, 16]


def test_a_model_whose_logits_are_not_numbers_is_refused(wrap):
    model = tiny()
    model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(gpucache.InvalidArgument, match="not finite"):
        wrap(model)
