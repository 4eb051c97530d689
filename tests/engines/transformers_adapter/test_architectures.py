"""Sliding windows, recurrent states, indexers and multimodal models."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import DynamicCache

import gpucache
from gpucache.engines.transformers.model import cache_keyword
from tests.engines.transformers_adapter.tiny import (
    GREEDY,
    IMAGE,
    go_on,
    prompt,
    restored,
    run,
    tiny,
)

KINDS = [
    *("gemma3_text", "gemma4_text", "gpt_oss", "llama4_text", "mistral"),
    *("lfm2", "qwen3_5_text", "qwen3_next", "nemotron_h", "bamba", "falcon_h1", "mamba2"),
    *("jamba", "mamba", "deepseek_v32", "glm_moe_dsa", "deepseek_v4", "gemma3", "llava", "qwen3_5"),
]
WITHOUT_CHECKPOINTS = {"deepseek_v32", "glm_moe_dsa", "llava"}
IS_OLD = Version(transformers.__version__) < Version("5.27")
LOGITS = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 3}


def kinds(usual):
    """Every architecture, with all but `usual` left to the checks before a release."""
    marks = {kind: [] if kind in usual else [pytest.mark.release] for kind in KINDS}
    for kind in ("mamba", "mamba2", "deepseek_v4"):
        marks[kind].append(pytest.mark.skipif(IS_OLD, reason="this transformers cannot resume it"))
    return pytest.mark.parametrize("kind", [pytest.param(e, marks=marks[e]) for e in KINDS])


def joined(*parts):
    return torch.cat([part.to(parts[0].device) for part in parts], dim=1)


def logits(output):
    return torch.cat(output.logits)


def kept_in_place(model, tokens, stops):
    """The logits of the model's own `generate`, which has taken the prompt in these pieces."""
    kv = DynamicCache(config=model.config)
    if model.config.model_type in ("jamba", "mamba"):
        # transformers forgets the state of Mamba 1 unless it is given one token at a time.
        stops = range(stops[0], tokens.shape[1])
    for stop in stops:
        go_on(model, tokens[:, :stop], kv, max_new_tokens=1)
    return logits(go_on(model, tokens, kv, **LOGITS))


def assert_same(ours, theirs):
    if ours.is_cuda:  # Some of a GPU's kernels add in another order on each run.
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    else:
        assert torch.equal(ours, theirs)


@pytest.fixture
def saved(monkeypatch):
    """The contract and keys of each save from an engine's pages, in order."""
    saves, contracts = [], {}
    register, save = gpucache.BlockCache.register, gpucache.PagedKV.save

    def note_contract(cache, *arguments, **options):
        contracts[pages := register(cache, *arguments, **options)] = cache.contract
        return pages

    def note_keys(pages, keys, page_ids):
        saves.append((contracts[pages], keys))
        return save(pages, keys, page_ids)

    monkeypatch.setattr(gpucache.BlockCache, "register", note_contract)
    monkeypatch.setattr(gpucache.PagedKV, "save", note_keys)
    return saves


@kinds(usual=["gemma3_text", "mistral", "qwen3_5", "jamba", "deepseek_v32"])
def test_the_next_turn_goes_on_as_in_place_unless_a_part_is_altered(
    client, wrap, saved, device, kind
):
    model = tiny(kind).to(device)
    first_turn, _ = run(wrap(model), prompt(42).to(device))
    tokens, parts = joined(first_turn, prompt(5)), {}
    for contract, keys in saved:
        parts.setdefault(contract, {}).update(dict.fromkeys(keys))
    prefixes = wrap(tiny(kind).to(device))
    output, count = run(prefixes, tokens, **LOGITS)
    assert count == 48
    stops = range(42, 49) if kind in WITHOUT_CHECKPOINTS else [32, *range(42, 49)]
    assert_same(logits(output), kept_in_place(model, tokens, stops))

    for contract, keys in parts.items():
        cache = client.cache(contract)
        blocks = cache.get(keys)
        cache.invalidate(keys)
        cache.put(keys, [bytes(len(block)) for block in blocks])
        altered, count = run(prefixes, tokens, **LOGITS)
        assert count == 48
        assert not torch.allclose(logits(altered), logits(output), atol=1e-3), contract
        cache.invalidate(keys)
        cache.put(keys, blocks)


@kinds(usual=["gemma3_text", "mistral", "lfm2"])
def test_a_fork_behind_a_system_prompt_hits_once_it_has_been_seen(wrap, device, kind):
    model = tiny(kind).to(device)
    prompts = [joined(prompt(50).to(device), prompt(36, seed=seed)) for seed in (2, 3, 4)]
    prefixes, plain = wrap(model), kind in WITHOUT_CHECKPOINTS
    assert [restored(prefixes, tokens) for tokens in prompts[:2]] == [0, 48 if plain else 0]
    output, count = run(wrap(model), prompts[2], **LOGITS)
    assert count == 48
    expected = kept_in_place(model, prompts[2], [48] if plain else [48, 80])
    # Full attention's blocks come from one pass over the first prompt, which rounds in its own way.
    torch.testing.assert_close(logits(output), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.release
def test_a_fresh_process_hits_for_every_architecture(server, wrap, revision):
    answers = []
    for kind in KINDS:
        prefixes = wrap(tiny(kind))
        restored(prefixes, prompt(50))
        answers.append(f"48 {run(prefixes, prompt(50))[0].tolist()}")
    code = f"""if True:
        import gpucache
        from gpucache.engines.transformers import PrefixCache
        from tests.engines.transformers_adapter.tiny import prompt, run, tiny
        client = gpucache.connect({server.address!r}, {str(server.credentials)!r}, timeout=60)
        for kind in {KINDS}:
            prefixes = PrefixCache(client, tiny(kind), revision={revision!r})
            output, count = run(prefixes, prompt(50))
            print(count, output.tolist())
    """
    root = Path(__file__).parents[3]
    lines = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert lines.splitlines() == answers


@pytest.mark.parametrize(
    ("kind", "expected"), [("gemma3_text", {"window of 23": 4}), ("lfm2", {"state": 2})]
)
def test_only_the_ends_of_prompt_and_answer_are_stored_and_before_the_chain(
    wrap, saved, kind, expected
):
    run(wrap(tiny(kind)), prompt(200), max_new_tokens=44)
    counts = Counter(contract.extra["part"] for contract, keys in saved for _ in keys)
    assert counts == {"full": 15, **expected}
    assert saved[-1][0].extra["part"] == "full"


def test_a_prompt_that_ends_with_a_block_can_be_repeated_and_continued(wrap):
    prefixes = wrap(tiny("lfm2"))
    run(prefixes, prompt(48), max_new_tokens=20)
    assert restored(prefixes, prompt(48)) == 32
    assert restored(prefixes, joined(prompt(48), prompt(3))) == 48


@pytest.mark.parametrize("window", [8, 17, 33, 100])
def test_windows_of_any_size_restore_at_any_length(wrap, window):
    prefixes = wrap(model := tiny("mistral", sliding_window=window))
    for length, expected in ((20, 0), (40, 16), (72, 32), (72, 64), (40, 32), (20, 16)):
        output, count = run(prefixes, tokens := prompt(72)[:, :length], **LOGITS)
        assert count == expected
        torch.testing.assert_close(
            logits(output), logits(go_on(model, tokens, None, **LOGITS)), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
@pytest.mark.parametrize("lost", [0, -1])
def test_a_part_that_is_lost_before_its_load_is_recomputed(
    client, wrap, saved, monkeypatch, kind, lost
):
    prefixes = wrap(tiny(kind))
    expected, _ = run(prefixes, prompt(52))
    (contract, keys), load = saved[lost], gpucache.PagedKV.load

    def lose_then_load(pages, *arguments):
        client.cache(contract).invalidate(keys[-1:])
        return load(pages, *arguments)

    monkeypatch.setattr(gpucache.PagedKV, "load", lose_then_load)
    output, count = run(prefixes, prompt(52))
    assert count == 0
    assert torch.equal(output, expected)


def test_mamba_1_prefills_anew_rather_than_take_a_long_prompt_a_token_at_a_time(wrap):
    prefixes = wrap(model := tiny("jamba"))
    restored(prefixes, prompt(20))
    output, count = run(prefixes, tokens := joined(prompt(20), prompt(78)))
    assert count == 0
    assert torch.equal(output, model.generate(tokens, **GREEDY))
    assert restored(prefixes, tokens) == 96


def test_a_generate_that_computes_the_caches_tokens_again_is_refused(wrap, monkeypatch):
    """transformers 5.17 does so for a model of recurrent state alone, and its answer is wrong."""
    model = tiny("mamba2")
    generate = model.generate

    def forgetting(**arguments):
        vars(arguments[cache_keyword(model)]).update(vars(DynamicCache(config=model.config)))
        return generate(**arguments)

    monkeypatch.setattr(model, "generate", forgetting)
    with pytest.raises(gpucache.InvalidArgument, match="computes a cache's tokens again"):
        wrap(model)


@pytest.mark.skipif(IS_OLD, reason="this transformers cannot resume the model")
@pytest.mark.parametrize("setting", [{"stop_strings": ["x"]}, {"prompt_lookup_num_tokens": 3}])
def test_a_models_settings_for_generate_do_not_have_it_refused(wrap, setting):
    model = tiny("mamba2")
    (config := model.generation_config).update(**setting)
    wrap(model)
    assert model.generation_config is config


def test_a_cache_that_the_model_drops_midway_is_not_saved_beyond_that(wrap):
    model = tiny("phi3", original_max_position_embeddings=40, sliding_window=24)
    output, _ = run(prefixes := wrap(model), prompt(36), max_new_tokens=20)
    assert restored(prefixes, output) == 32


def test_a_call_with_an_image_is_not_cached_and_leaves_no_trace_in_the_next(wrap, saved):
    prefixes, tokens = wrap(model := tiny("qwen3_5")), prompt(40)
    text = {"mm_token_type_ids": torch.zeros_like(tokens), **LOGITS}
    expected, _ = run(prefixes, tokens, **text)
    with_image = joined(tokens, torch.full((1, 4), IMAGE), prompt(12))
    image = {
        "pixel_values": torch.randn(16, 3 * 2 * 8 * 8),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (with_image == IMAGE).int(),
    }
    saved.clear()
    output, count = run(prefixes, with_image, **image)
    assert (count, saved) == (0, [])
    assert torch.equal(output, model.generate(with_image, **image, **GREEDY))
    output, count = run(prefixes, tokens, **text)
    assert count == 32
    assert torch.equal(logits(output), logits(expected))


def test_the_hybrid_cache_that_gemmas_checkpoints_ask_for_is_the_dynamic_one(wrap):
    model = tiny("gemma3_text")
    model.generation_config.cache_implementation = "hybrid"
    prefixes = wrap(model)
    assert restored(prefixes) == 0
    output, count = run(prefixes, prompt(40))
    assert count == 32
    assert torch.equal(output, model.generate(prompt(40), **GREEDY))
