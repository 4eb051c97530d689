"""Settings of vLLM that change a layer's KV, although its spec and the block hashes stay equal."""

import dataclasses
import fnmatch
import json
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch
import transformers
import vllm.config
from toy_configs import BLOCK, VERSION, engine_config
from toy_engine import prompt
from vllm import envs
from vllm.config import LoRAConfig, MultiModalConfig, SpeculativeConfig

from gpucache.engines.vllm.identity import settings
from gpucache.engines.vllm.identity.hf_config import essentials

PROMPT = prompt(10 * BLOCK + 5)
WINDOW_DTYPE = pytest.param(
    "sliding_window_cache_dtype",
    "fp8",
    marks=pytest.mark.skipif(VERSION < (0, 36), reason="vLLM has this setting from 0.36 on"),
)


@pytest.mark.parametrize(("name", "value"), [("kv_cache_dtype_skip_layers", ["0"]), WINDOW_DTYPE])
def test_a_stage_shares_no_blocks_if_an_earlier_stage_may_differ_in_precision(start, name, value):
    usual, other = (
        start(("window", "full"), pp=2, changes=changes).contracts()
        for changes in ({}, {f"cache_config.{name}": value})
    )
    assert [each.pp_rank for each in usual] == [0, 1]
    assert set(usual).isdisjoint(other)


@pytest.mark.parametrize(
    "other", [{"video_pruning_method": "vidcom2"}, {"mm_encoder_attn_dtype": "fp8"}], ids=str
)
def test_an_engine_that_encodes_media_in_another_way_misses(start, other):
    def hit(settings):
        media = MultiModalConfig(video_pruning_rate=0.5, **settings)
        return start(changes={"model_config.multimodal_config": media}).generate(PROMPT).hit

    assert [hit(each) for each in ({}, other, other)] == [0, 0, 10 * BLOCK]


def settings_with(changes=()):
    return settings.settings_of(engine_config({}, dict(changes)))


def differing(first, second):
    """The names of the fields in which two engines differ. Each is given by its changes."""
    first, second = settings_with(first), settings_with(second)
    return {name for name, _ in first.items() ^ second.items()}


def with_config(hf_config, length=512):
    names = ("hf_config", "hf_text_config", "max_model_len")
    values = (hf_config, hf_config.get_text_config(), length)
    return {f"model_config.{name}": value for name, value in zip(names, values, strict=True)}


def with_draft(method, hf_config=None, name="org/draft"):
    draft = SpeculativeConfig(method="ngram", num_speculative_tokens=2)
    draft.method, draft.model = method, name
    draft.draft_model_config = engine_config({}, {"model_config.model": name}).model_config
    if hf_config:
        draft.draft_model_config.hf_config = hf_config
    return {"speculative_config": draft}


def test_every_setting_of_vllm_is_in_the_identity_or_known_to_be_harmless():
    audit = tomllib.loads(Path(__file__).with_name("audited_settings.toml").read_text())
    tables = ["_GENERAL", "_QUANTISED", "_MEDIA", "_VIDEO_PRUNING", "_LORA", "_DRAFT"]
    paths = [path for table in tables for path in getattr(settings, table)]
    paths += [
        f"envs.{name}" for table in tables for name in getattr(settings, f"{table}_VARIABLES", ())
    ]
    tabled = {tuple(f"vllm_config.{path}".split(".")[-2:]) for path in paths}
    unknown = []
    for owner, lists in audit.items():
        if owner == "envs":
            names = list(envs.environment_variables)
        else:
            names = [field.name for field in dataclasses.fields(getattr(vllm.config, owner))]
        patterns = " ".join(lists.values()).split()
        own = {name for holder, name in tabled if holder.replace("_", "") == owner.lower()}
        assert {name for name in own if settings._exists(name)} == own & set(names)
        unknown += [
            f"{owner}.{name}"
            for name in set(names) - own
            if not any(fnmatch.fnmatchcase(name.removeprefix("VLLM_"), each) for each in patterns)
        ]
    assert unknown == []


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"model_config.dtype": torch.float16}, "model_dtype"),
        ({"model_config.hf_config.rms_norm_eps": 0.1}, "model_config"),
        ({"model_config.hf_config.attention_bias": True}, "model_config"),
        ({"cache_config.mamba_ssm_cache_dtype": "float16"}, "mamba_ssm_cache_dtype"),
        ({"attention_config.indexer_kv_dtype": "mxfp4"}, "indexer_kv_dtype"),
        ({"lora_config": LoRAConfig(target_modules=["v_proj"])}, "target_modules"),
        ({"additional_config": {"sparsity": 2}}, "additional_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_changes_kv_changes_one_field(changes, field):
    assert differing({}, changes) == {field}


def test_what_leaves_kv_as_it_is_changes_no_field():
    changes = {
        "model_config.model": "/elsewhere",
        "model_config.hf_config._name_or_path": "/elsewhere",
        "model_config.hf_config.use_cache": False,
        "model_config.max_model_len": 256,
        "model_config.seed": 7,
        "load_config.load_format": "dummy",
        "lora_config": LoRAConfig(max_loras=4),
        "kernel_config.linear_backend": "marlin",
        "additional_config": {"gdn_prefill_backend": "triton"},
        **with_draft("ngram"),
    }
    assert differing({}, changes) == set()


def test_a_kernel_counts_for_quantised_weights_since_it_may_quantise_activations():
    fp8 = {"model_config.quantization": "fp8"}
    assert differing(fp8, fp8 | {"kernel_config.linear_backend": "marlin"}) == {"linear_backend"}


def test_simulated_expert_routing_counts(monkeypatch):
    usual, name = settings_with(), "VLLM_MOE_ROUTING_SIMULATION_STRATEGY"
    monkeypatch.setenv(name, "uniform_random")
    assert settings_with() == usual | {name: "uniform_random"}


def test_a_setting_that_vllm_has_dropped_raises(monkeypatch):
    monkeypatch.setitem(settings._GENERAL, "cache_config.dropped", None)
    with pytest.raises(AttributeError, match="dropped"):
        settings_with()


def test_the_config_is_equal_after_an_upgrade_of_transformers(monkeypatch):
    @dataclasses.dataclass(kw_only=True)
    class LlamaConfig(transformers.LlamaConfig):
        new_field: int = 3

    LlamaConfig.__module__ = transformers.LlamaConfig.__module__
    rope = {"rope_type": "default", "rope_theta": 5.0, "partial_rotary_factor": 0.5}
    old = essentials(transformers.LlamaConfig(rope_parameters=rope, partial_rotary_factor=0.5))
    monkeypatch.setattr("transformers.configuration_utils.__version__", "9.0.0")
    assert essentials(LlamaConfig(rope_parameters=rope)) == old
    assert essentials(LlamaConfig(rope_parameters=rope, new_field=4)) != old


def test_a_nested_config_counts_by_its_fields_and_not_by_its_name(tmp_path):
    def config(**text):
        return transformers.LlavaConfig(text_config={"model_type": "llama", **text})

    config(_name_or_path="org/base").save_pretrained(tmp_path)
    assert essentials(transformers.AutoConfig.from_pretrained(tmp_path)) == essentials(config())
    assert essentials(config(_name_or_path="org/base")) == essentials(config())
    assert essentials(config(attention_bias=True)) != essentials(config())


FACTORS = {"short_factor": [1.0] * 64, "long_factor": [2.0] * 64}


@pytest.mark.parametrize(
    ("rope", "field"),
    [
        ({"rope_type": "yarn"}, None),
        ({"rope_type": "longrope", **FACTORS}, "long_rope"),
        ({"rope_type": "dynamic"}, "max_model_len"),
    ],
    ids=["yarn", "longrope", "dynamic"],
)
def test_the_longest_context_counts_only_where_it_changes_the_rotary_scaling(rope, field):
    rope = {"factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 2048, **rope}
    hf_config = transformers.LlamaConfig(rope_parameters=rope, max_position_embeddings=2048)
    short, trained, long = (with_config(hf_config, length) for length in (512, 2048, 2049))
    assert differing(short, trained) == set()
    assert differing(trained, long) == {field} - {None}


def test_llama_4_scales_its_queries_by_the_longest_context_unless_it_is_told_not_to():
    hf_config = transformers.Llama4TextConfig()
    short, long = (with_config(hf_config, length) for length in (32768, 32769))
    told = {"model_config.override_generation_config": {"attn_temperature_tuning": False}}
    assert differing(short, long) == {"attn_temperature_tuning"}
    assert differing(short, long | told) == set()


def test_a_draft_that_writes_kv_counts_by_its_config_and_not_by_its_name():
    def draft(name="org/draft", **fields):
        return with_draft("eagle", transformers.LlamaConfig(_name_or_path=name, **fields), name)

    assert differing({}, draft()) == {"draft_method", "draft_config"}
    assert differing(draft(), draft("/elsewhere", max_position_embeddings=99)) == set()
    assert differing(draft(), draft(attention_bias=True)) == {"draft_config"}


def test_the_files_that_media_processing_reads_count_by_their_content(tmp_path):
    def engine(folder, size=224, scale=1.0):
        (path := tmp_path / folder).mkdir()
        processor = {"size": size, "_name_or_path": folder}
        (path / "preprocessor_config.json").write_text(json.dumps(processor))
        (path / "scales.json").write_text(json.dumps({"q": scale}))
        media = MultiModalConfig(
            mm_encoder_attn_dtype="fp8", mm_encoder_fp8_scale_path=str(path / "scales.json")
        )
        return {"model_config.model": str(path), "model_config.multimodal_config": media}

    usual = engine("usual")
    assert differing(usual, engine("moved")) == set()
    assert differing(usual, engine("larger", size=448)) == {"preprocessor_config"}
    assert differing(usual, engine("scaled", scale=2.0)) == {"mm_encoder_fp8_scales"}


def test_a_checkpoints_own_code_counts_by_its_content(tmp_path, monkeypatch):
    def engine(folder, code):
        module = types.ModuleType("processing")
        module.__file__ = str(tmp_path / f"{folder}.py")
        Path(module.__file__).write_text(code)
        changes = {"trust_remote_code": True, "multimodal_config": MultiModalConfig()}
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, f"transformers_modules.{folder}.processing", module)
            return settings_with({f"model_config.{k}": v for k, v in changes.items()})

    assert engine("a", "SIZE = 1") == engine("b", "SIZE = 1") != engine("c", "SIZE = 2")


@pytest.mark.parametrize("both_ways", [False, True])
def test_splitting_an_image_between_steps_counts_where_its_tokens_attend_both_ways(both_ways):
    split = {
        "model_config.multimodal_config": MultiModalConfig(),
        "model_config.model_arch_config.is_mm_prefix_lm": both_ways,
    }
    whole = split | {"scheduler_config.disable_chunked_mm_input": True}
    assert differing(split, whole) == ({"disable_chunked_mm_input"} if both_ways else set())
