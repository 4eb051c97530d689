import gzip
import json
import sys
from pathlib import Path

import pytest

from tests.cli.commands import command, complaint, output, report
from tests.support.manual import snippets

LLAMA_8B = json.loads(snippets("docs/sizing.md#a-model", "json")[0].text)
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "hidden_size": 7168,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "quantization_config": {"quant_method": "fp8"},
}
SPARSE = DEEPSEEK | {"model_type": "deepseek_v32", "index_head_dim": 128}
GEMMA_4B = {
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024},
}
QWEN_NEXT = {
    "model_type": "qwen3_next",
    "num_hidden_layers": 48,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
NEMOTRON = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M*E",
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
}
FP8_KV = {"quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}}


@pytest.fixture
def size(tmp_path):
    def size(config, *flags):
        data = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / "config.json").write_bytes(data)
        return command("size", tmp_path, *flags)

    return size


# Each has the bytes of a token, and those of windows and of state at the end of a long prompt.
SIZES = {
    "grouped heads": (LLAMA_8B, 131_072, 0, 0),
    "float32, served in 16 bits": (LLAMA_8B | {"torch_dtype": "float32"}, 131_072, 0, 0),
    "KV quantised": (LLAMA_8B | FP8_KV, 65_536, 0, 0),
    "a head's own size": (LLAMA_8B | {"head_dim": 64}, 65_536, 0, 0),
    "MLA": (DEEPSEEK, 70_272, 0, 0),
    "MLA in FP8": (DEEPSEEK | FP8_KV, 35_136, 0, 0),
    "an indexer": (SPARSE, 61 * (1152 + 132), 0, 0),
    "an indexer beside FP8": (SPARSE | FP8_KV, 61 * (656 + 132), 0, 0),
    "shared indexers": (SPARSE | {"index_topk_freq": 4}, 70_272 + 16 * 132, 0, 0),
    "windows in a text_config": (GEMMA_4B, 5 * 4096, 29 * 4096 * 1024, 0),
    "windows alone": (LLAMA_8B | {"model_type": "mistral", "sliding_window": 4096}, 131_072, 0, 0),
    "chunks": (LLAMA_8B | {"model_type": "llama4_text"}, 8 * 4096, 24 * 4096 * 8192, 0),
    "a delta net": (QWEN_NEXT, 12 * 2048, 0, 36 * 2 * (3 * 8192 + 32 * 128 * 128)),
    "Mamba": (NEMOTRON, 4096, 0, 2 * (2 * 3 * 10_240 + 4 * 8192 * 128)),
}


@pytest.mark.parametrize("kind", SIZES)
def test_each_kind_of_cache_has_its_own_size(size, kind):
    config, *expected = SIZES[kind]
    found = report(size(config, "--json", "--prompt-tokens", 10_000, "--memory", "1TiB"))
    assert [found["bytes_per_token"], found["window_bytes"], found["state_bytes"]] == expected
    prompt_bytes = 10_000 * expected[0] + sum(expected[1:])
    assert found["memory_tokens"] == 10_000 * 2**40 // prompt_bytes
    assert f"{expected[0]:,} bytes" in output(size(config))


@pytest.mark.parametrize(("name", "kib"), [("auto", 128), ("fp8_e4m3", 64), ("fp8_e5m2", 64)])
def test_the_flag_takes_the_names_that_engines_use(size, name, kib):
    assert report(size(LLAMA_8B, "--json", "--kv-dtype", name))["bytes_per_token"] == kib << 10


def test_float32_counts_only_where_the_flag_asks_for_it(size):
    assert report(size(LLAMA_8B, "--json", "--kv-dtype", "float32"))["bytes_per_token"] == 262_144
    assert output(size(QWEN_NEXT | {"dtype": "float32"})) == output(size(QWEN_NEXT))


def test_a_prompt_shorter_than_a_window_stores_only_its_own_tokens(size):
    assert report(size(GEMMA_4B, "--json", "--prompt-tokens", 10))["prompt_bytes"] == 340 * 4096


@pytest.mark.parametrize(("tokens", "measured_s"), [(8192, 0.257), (32_768, 1.329)])
def test_the_estimate_of_prefill_is_near_what_an_h200_took(size, tokens, measured_s):
    found = report(size(LLAMA_8B, "--json", "--prompt-tokens", tokens))
    assert found["prefill_tokens_per_s"] == pytest.approx(tokens / measured_s, rel=0.15)
    assert found["break_even_bytes_per_s"] == 131_072 * found["prefill_tokens_per_s"]


def test_a_config_that_does_not_show_its_work_needs_a_measured_rate(size):
    assert "give --prefill-rate" in output(size(DEEPSEEK))
    flags = ["--prefill-rate", 10_000, "--kv-dtype", "fp8", "--json"]
    assert report(size(DEEPSEEK, *flags))["break_even_bytes_per_s"] == 351_360_000


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(LLAMA_8B, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(LLAMA_8B).encode("utf-16"),
        gzip.compress(
            json.dumps(LLAMA_8B | {"time_step_limit": [0, float("inf")]}).encode(), mtime=0
        ),
        json.dumps(LLAMA_8B | {"num_hidden_layers": "32", "num_key_value_heads": 8.0}).encode(),
    ],
    ids=["windows", "utf-16", "gzip", "numbers as text"],
)
def test_a_config_gives_the_same_however_it_was_saved(size, data):
    assert output(size(data)) == output(size(LLAMA_8B))


@pytest.mark.parametrize(
    ("config", "why"),
    [
        (b'{"model_type": "llama",}', "not JSON"),
        (b"[]", "not a JSON object"),
        ({"peft_type": "LORA"}, "no model_type"),
        (LLAMA_8B | {"model_type": "t5\x1b"}, r"'t5\x1b' is not known"),
        ({"model_type": "mllama", "text_config": {"model_type": "mllama_text_model"}}, "not known"),
        ({"model_type": "llama"}, "num_hidden_layers"),
        (LLAMA_8B | {"num_hidden_layers": 10**6}, "from 1 to 1024"),
        (LLAMA_8B | {"num_key_value_heads": -8}, "num_key_value_heads is -8"),
        (LLAMA_8B | {"num_key_value_heads": [8, 4]}, "num_key_value_heads is [8, 4]"),
        (LLAMA_8B | {"hidden_size": "\ud800"}, r"hidden_size is '\ud800'"),
        (LLAMA_8B | {"torch_dtype": "int4"}, "'int4' is none of"),
        (LLAMA_8B | {"layer_types": ["full_attention"]}, "1 layers, but has 32"),
        (LLAMA_8B | {"layer_types": ["cross_attention"] * 32}, "'cross_attention' layers"),
        (LLAMA_8B | {"layer_types": ["linear_attention"] * 32}, "recurrent layers in llama"),
        (LLAMA_8B | {"model_type": "qwen2", "use_sliding_window": True}, "needs layer_types"),
        (LLAMA_8B | {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "--kv-dtype"),
        (QWEN_NEXT | {"linear_key_head_dim": None}, "linear_key_head_dim"),
    ],
)
def test_what_is_not_known_is_refused(size, config, why):
    assert why in complaint(size(config))


def test_a_name_is_looked_for_on_the_hub(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--org--model", "0" * 40
    for name, text in [("refs/main", commit), (f"snapshots/{commit}/config.json", DEEPSEEK)]:
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text if text is commit else json.dumps(text))
    assert report(command("size", "org/model", "--json"))["bytes_per_token"] == 70_272
    assert "the hub did not give" in complaint(command("size", "org/other"))
    assert "No such file" in complaint(command("size", "org/config.json"))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "needs pip install 'gpucache[hub]'" in complaint(command("size", "org/model"))


def test_the_manual_shows_what_the_command_prints(reader):
    Path("config.json").write_text(json.dumps(LLAMA_8B))
    reader.follow("docs/sizing.md#a-model")
    assert (
        output(command("size", "config.json")) == snippets("docs/sizing.md#a-model", "text")[0].text
    )
