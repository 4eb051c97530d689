"""Which models share blocks: those with equal weights and settings, and no others."""

import copy
import dataclasses

import pytest
import torch
import transformers
from torch.testing._internal.two_tensor import TwoTensor
from transformers import AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import gpucache
from gpucache.engines.transformers import PrefixCache
from tests.engines.transformers_adapter.tiny import GREEDY, prompt, restored, run, tiny


def k_weight(model):
    return model.model.layers[0].self_attn.k_proj.weight


def train(model):
    model(prompt(8), labels=prompt(8)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def write_one_value(model):
    with torch.no_grad():
        k_weight(model)[0, 1] += 1


def test_equal_weights_share_blocks_at_any_path_with_no_revision(client, tmp_path):
    model = tiny(seed=7)
    assert restored(PrefixCache(client, model)) == 0
    for name in ("one", "another"):
        model.save_pretrained(tmp_path / name)
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert restored(PrefixCache(client, loaded)) == 32
    assert restored(PrefixCache(client, model, revision="given")) == 0


def test_whatever_changes_the_kv_misses(wrap):
    one_value, rotary = tiny(), tiny()
    k_weight(one_value).data[0, 1] += 1
    rotary.model.rotary_emb.inv_freq[3] *= 2
    assert [restored(wrap(tiny())), restored(wrap(tiny()))] == [0, 32]
    assert restored(wrap(tiny()), salt="another user") == 0
    assert restored(wrap(tiny(), revision="2")) == 0
    for model in (one_value, rotary, tiny().bfloat16(), tiny(rms_norm_eps=0.1)):
        assert restored(wrap(model)) == 0


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [("mixtral", "num_experts_per_tok", 1), ("llama", "hidden_act", "relu")],
)
def test_a_field_set_after_the_layers_copied_it_does_not_name_their_kv(wrap, kind, field, value):
    prefixes = wrap(model := tiny(kind))
    setattr(model.config, field, value)
    assert [restored(prefixes), restored(prefixes)] == [0, 32]
    assert restored(wrap(tiny(kind, **{field: value}))) == 0


@pytest.mark.parametrize("can_be_built", [True, False])
def test_a_setting_that_was_changed_in_a_layer_misses(wrap, monkeypatch, can_be_built):
    model, changed = tiny(), tiny()
    changed.model.layers[0].self_attn.scaling = 1.0
    if not can_be_built:
        monkeypatch.setattr(type(model), "__init__", None)
    assert [restored(wrap(each)) for each in (model, model, changed)] == [0, 32, 0]


def test_the_attention_kernel_counts_only_where_one_could_ignore_a_cap(wrap, monkeypatch):
    def ignore_the_cap(*arguments, softcap=None, **options):
        return sdpa_attention_forward(*arguments, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", ignore_the_cap)
    for model, expected in ((tiny(), [0, 32]), (tiny("gemma2", head_dim=16), [0, 0])):
        for kernel, count in zip(("eager", "sdpa"), expected, strict=True):
            model.config._attn_implementation = kernel
            assert restored(wrap(model)) == count


def test_what_cannot_change_the_kv_still_hits(wrap, monkeypatch):
    assert restored(wrap(tiny())) == 0
    harmless = {"eos_token_id": 3, "max_position_embeddings": 99, "attention_dropout": 0.1}
    model = tiny(**harmless)
    model.config.pad_token_id = 3
    assert restored(wrap(model)) == 32

    @dataclasses.dataclass(repr=False)
    class NextConfig(transformers.LlamaConfig):
        new_field: int = 5

    for module in (transformers, transformers.configuration_utils):
        monkeypatch.setattr(module, "__version__", "9.0.0")
    model.config.__class__ = NextConfig
    for value, expected in ((5, 32), (6, 0)):
        model.config.new_field = value
        assert restored(wrap(model)) == expected


def test_the_pad_token_counts_where_positions_start_from_it(wrap):
    first, second = (tiny("roberta", is_decoder=True, pad_token_id=each) for each in (0, 1))
    second.load_state_dict(first.state_dict())
    assert wrap(first).contract != wrap(second).contract


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantised_weights_are_named_by_their_content(wrap):
    def quantised(scale):
        model = tiny()
        model.lm_head.weight.data.mul_(scale)  # This changes the scale and not the integers.
        model.config.quantization_config = {"quant_method": "torch"}
        return torch.ao.quantization.quantize_dynamic(model, {"lm_head"})

    assert [restored(wrap(quantised(scale))) for scale in (1, 1, 2)] == [0, 32, 0]


def test_a_tensor_class_that_wraps_others_is_named_and_watched_through_them(wrap):
    model = tiny()
    model.register_buffer("packed", TwoTensor(torch.ones(4), torch.ones(4)))
    prefixes = wrap(model)
    assert [restored(prefixes), restored(prefixes)] == [0, 32]
    model.packed.b[2] = 5
    assert restored(prefixes) == 0


@pytest.mark.parametrize(
    "change",
    [
        train,
        write_one_value,
        lambda model: model.double(),
        lambda model: model.load_state_dict(tiny(seed=1).state_dict()),
        lambda model: k_weight(model).data.add_(0.1),
        lambda model: setattr(model.config, "num_hidden_layers", 1),
    ],
)
def test_a_changed_model_is_named_again_and_shares_with_its_equals(wrap, device, change):
    prefixes, tokens = wrap(model := tiny()), prompt(40).to(device)
    run(prefixes, prompt(40))
    change(model)
    output, count = run(wrap(copy.deepcopy(model).to(device)), tokens)
    assert count == 0
    model.to(device)
    again, count = run(prefixes, tokens)
    assert count == 32
    assert torch.equal(again, output)
    assert prefixes.contract == wrap(model).contract


def test_a_write_that_cannot_be_noticed_is_named_when_the_caller_says_so(wrap):
    prefixes = wrap(model := tiny())
    restored(prefixes)
    before = k_weight(model)[0, 1].item()
    for value, expected in ((before + 1, 0), (before, 32)):
        k_weight(model).data[0, 1] = value
        prefixes.name_weights()
        assert restored(prefixes) == expected


def run_during(prefixes, change):
    def process(_, scores):
        change()
        return scores

    run(prefixes, prompt(40), logits_processor=[process])


@pytest.mark.parametrize(
    "change",
    [
        write_one_value,
        lambda model: k_weight(model).data.add_(0.1),
        lambda model: model.load_state_dict(tiny(seed=1).state_dict(), assign=True),
        lambda model: setattr(model.config, "num_hidden_layers", 1),
    ],
)
def test_nothing_is_saved_from_a_call_during_which_the_model_changes(wrap, change):
    run_during(wrap(model := tiny()), lambda: change(model))
    assert restored(wrap(tiny())) == 0


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


@pytest.fixture
def adapted(peft):
    def build(seed=0, name="default", **settings):
        base = tiny()
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False, **settings)
        return peft.get_peft_model(base, config, adapter_name=name).eval()

    return build


def test_a_peft_adapter_is_named_by_its_weights_and_settings(wrap, adapted):
    prefixes = wrap(model := adapted())
    assert restored(prefixes) == 0
    output, count = run(wrap(adapted(name="other")), prompt(40))
    assert count == 32
    assert torch.equal(output, model.generate(prompt(40), **GREEDY))
    assert restored(wrap(adapted(seed=1))) == 0
    assert restored(wrap(adapted(lora_alpha=3))) == 0
    assert [restored(prefixes, adapter=label) for label in "aab"] == [0, 32, 0]
    layer = model.get_base_model().model.layers[0].self_attn.k_proj
    layer.scale_layer(0.5)
    assert restored(prefixes) == 0
    layer.lora_A["default"].weight.data.add_(0.1)
    assert restored(prefixes) == 0


def test_adapters_that_are_not_in_use_do_not_count(wrap, peft, adapted):
    prefixes = wrap(model := adapted())
    assert [restored(wrap(tiny())), restored(prefixes)] == [0, 0]
    second = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["input_layernorm"])
    model.add_adapter("second", second)
    model.eval()
    assert restored(prefixes) == 32
    with model.disable_adapter():
        assert restored(prefixes) == 32
    model.set_adapter("second")
    assert restored(prefixes) == 0


def test_nothing_is_saved_from_a_call_during_which_an_adapter_is_switched_off(wrap, adapted):
    run_during(wrap(model := adapted()), model.base_model.disable_adapter_layers)
    assert restored(wrap(adapted())) == 0


def test_a_merge_is_noticed_and_so_is_a_call_that_will_undo_it(wrap, adapted):
    prefixes = wrap(model := adapted())
    restored(prefixes)
    model.merge_adapter()
    assert [restored(prefixes), restored(prefixes)] == [0, 32]
    with model.disable_adapter():
        output, count = run(prefixes, prompt(40))
    assert count == 0
    assert torch.equal(output, tiny().generate(prompt(40), **GREEDY))


def test_adapters_that_make_kv_depend_on_more_than_the_prefix_are_not_cached(wrap, peft, adapted):
    prefixes = wrap(adapted(task_type="CAUSAL_LM", alora_invocation_tokens=[7]))
    assert [restored(prefixes), restored(prefixes)] == [0, 0]
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(gpucache.InvalidArgument, match="adds tokens"):
        wrap(peft.get_peft_model(tiny(), config))


def test_an_adapter_on_a_part_of_the_model_is_named_with_its_settings(wrap, peft):
    def build(**settings):
        model = tiny()
        config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False, **settings)
        peft.inject_adapter_in_model(config, model.model)
        return wrap(model.eval())

    models = [wrap(tiny()), build(), build(), build(lora_alpha=3)]
    assert [restored(each) for each in models] == [0, 0, 32, 0]


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("LoraConfig", {}, 32),
        ("LoraConfig", {"lora_dropout": 0.5}, 0),
        ("LoHaConfig", {"rank_dropout": 0.5}, 0),
    ],
)
def test_a_new_adapter_is_not_cached_while_its_dropout_is_on(wrap, peft, kind, settings, expected):
    prefixes = wrap(model := tiny())
    peft.inject_adapter_in_model(getattr(peft, kind)(target_modules=["k_proj"], **settings), model)
    assert [restored(prefixes), restored(prefixes)] == [0, expected]
    model.eval()
    assert restored(prefixes) == expected


def test_a_model_with_a_layer_in_training_mode_saves_nothing(wrap):
    model = tiny(attention_dropout=0.5)
    model.model.layers[0].train()
    restored(wrap(model))
    assert restored(wrap(tiny())) == 0
