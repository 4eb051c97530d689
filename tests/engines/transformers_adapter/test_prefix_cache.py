"""PrefixCache around models with full attention: tiny ones of random weights, and a real one."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache

import gpucache
from gpucache.engines.transformers import PrefixCache
from tests.engines.transformers_adapter.tiny import GREEDY, LATENT, SMOL, go_on, prompt, run, tiny


def chat(tokenizer, *turns):
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def in_place(model, tokens, kv, kept):
    kv = copy.deepcopy(kv)
    kv.crop(kept - kv.get_seq_length())
    return go_on(model, tokens, kv)


@pytest.fixture(scope="module")
def smol():
    try:
        model = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32", local_files_only=True)
        return model, transformers.AutoTokenizer.from_pretrained(SMOL, local_files_only=True)
    except OSError:
        pytest.skip(f"{SMOL} is not on disk; `gpucache demo` downloads it")


@pytest.mark.release
def test_real_weights_go_on_as_in_place_unless_the_blocks_are_altered(client, wrap, smol):
    model, tokenizer = smol
    tokens = chat(tokenizer, "My cat is called Biscuit. What is my cat called?")["input_ids"]
    kv, prefixes = DynamicCache(), wrap(model)
    run(prefixes, tokens, past_key_values=kv)
    output, restored = run(prefixes, tokens)
    assert restored == 32
    assert torch.equal(output, in_place(model, tokens, kv, restored))

    blocks, keys = client.cache(prefixes.contract), prefixes.contract.keys(tokens[0])
    negated = [-torch.frombuffer(block, dtype=torch.float32) for block in blocks.get(keys)]
    blocks.invalidate(keys)
    blocks.put(keys, negated)
    altered, restored = run(prefixes, tokens)
    assert restored == 32
    assert not torch.equal(altered, output)


def test_the_manuals_example_saves_and_then_restores(smol, reader, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    reader.places |= {"* 50": "* 4", "new_tokens=20": "new_tokens=1"}  # bfloat16 is slow on a CPU.
    reader.serve()
    reader.follow("docs/other-engines.md#transformers")
    assert reader.names["prefixes"].restored_tokens == 0
    with gpucache.connect(timeout=60) as client:
        prefixes = PrefixCache(client, reader.names["model"])
        prefixes.generate(**reader.names["inputs"], max_new_tokens=1)
        assert prefixes.restored_tokens == 16


def test_a_chats_next_turn_restores_the_models_own_answer(wrap):
    prefixes = wrap(model := tiny())
    first_turn, _ = run(prefixes, prompt(20), max_new_tokens=30)
    output, restored = run(prefixes, second_turn := torch.cat([first_turn, prompt(5)], dim=1))
    assert torch.equal(output, model.generate(second_turn, **GREEDY))
    assert restored == 48


@pytest.mark.release
def test_a_real_models_answer_is_restored_after_it_went_through_the_chat_template(wrap, smol):
    model, tokenizer = smol
    prefixes, question = wrap(model), "Describe the sea."
    first = chat(tokenizer, question)
    asked = first["input_ids"].shape[1]
    output = prefixes.generate(**first, do_sample=False, max_new_tokens=24)
    answer = tokenizer.decode(output[0, asked:], skip_special_tokens=True)
    second = chat(tokenizer, question, answer, "And the sky?")
    assert torch.equal(prefixes.generate(**second, **GREEDY), model.generate(**second, **GREEDY))
    assert prefixes.restored_tokens > asked


@pytest.mark.parametrize(
    ("kind", "dtype", "overrides"),
    [
        ("llama", torch.bfloat16, {}),
        ("qwen3", torch.float32, {"num_key_value_heads": 1}),
        ("gpt2", torch.float16, {}),
        ("gpt_neox", torch.float32, {}),
        ("deepseek_v3", torch.float32, LATENT),
    ],
)
def test_another_client_restores_bit_equal_kv(
    server, revision, data_path, device, kind, dtype, overrides
):
    model, tokens = tiny(kind, **overrides).to(device, dtype), prompt(70).to(device)
    saved, loaded = DynamicCache(), DynamicCache()
    for kv, expected in ((saved, 0), (loaded, 64)):
        with server.connect(data_path=data_path, timeout=60) as client:
            output, restored = run(PrefixCache(client, model, revision=revision), tokens, cache=kv)
        assert restored == expected
    for ours, theirs in zip(loaded.layers, saved.layers, strict=True):
        assert torch.equal(ours.keys[:, :, :64], theirs.keys[:, :, :64])
        assert torch.equal(ours.values[:, :, :64], theirs.values[:, :, :64])
    assert torch.equal(output, in_place(model, tokens, saved, 64))


def test_only_whole_blocks_are_restored_and_one_token_is_left_to_compute(wrap):
    model, tokens = tiny(), prompt(64)
    prefixes = wrap(model)
    run(prefixes, tokens)
    for length, expected in {1: 0, 16: 0, 17: 16, 32: 16, 33: 32, 64: 48}.items():
        output, restored = run(prefixes, tokens[:, :length], return_dict_in_generate=True)
        assert restored == expected
        assert torch.equal(output.sequences, model.generate(tokens[:, :length], **GREEDY))


@pytest.mark.parametrize("left", [0, 2])
def test_blocks_lost_between_lookup_and_load_are_recomputed(wrap, monkeypatch, device, left):
    prefixes = wrap(tiny().to(device))
    expected, _ = run(prefixes, tokens := prompt(70).to(device))
    lookup = gpucache.BlockCache.lookup

    def lookup_then_lose(blocks, keys):
        found = lookup(blocks, keys)
        blocks.invalidate(keys[left : left + 1])
        return found

    monkeypatch.setattr(gpucache.BlockCache, "lookup", lookup_then_lose)
    output, restored = run(prefixes, tokens)
    assert restored == 16 * left
    assert torch.equal(output, expected)


@pytest.mark.parametrize(
    ("rows", "arguments"),
    [
        (2, {}),
        (1, {"num_beams": 2}),
        (1, {"generation_config": transformers.GenerationConfig(num_beams=2)}),
        (1, {"do_sample": True, "top_k": 1, "num_return_sequences": 2}),
        (1, {"attention_mask": (torch.arange(40) > 2).long()[None]}),
        (1, {"pad_token_id": int(prompt(40)[0, 0])}),
        (1, {"use_cache": False}),
        (1, {"prefill_chunk_size": 8}),
        (1, {"prompt_lookup_num_tokens": 3}),
    ],
)
def test_batches_beams_and_padding_run_as_usual_without_the_cache(client, wrap, rows, arguments):
    prefixes = wrap(model := tiny())
    run(prefixes, prompt(20))
    output, restored = run(prefixes, tokens := prompt(40, rows), **arguments)
    assert torch.equal(output, model.generate(tokens, **{**GREEDY, **arguments}))
    assert restored == 0
    assert client.cache(prefixes.contract).lookup(prefixes.contract.keys(tokens[0])) == 1


def test_inputs_and_caches_that_it_cannot_restore_are_refused_by_name(wrap):
    prefixes, used = wrap(model := tiny()), DynamicCache()
    run(prefixes, prompt(20), past_key_values=used)
    for name, arguments in {
        "pixel_values": {"pixel_values": torch.zeros(1)},
        "inputs_embeds": {"inputs_embeds": torch.zeros(1, 20, 64)},
        "position_ids": {"position_ids": torch.arange(20)[None] + 5},
        "StaticCache": {"past_key_values": transformers.StaticCache(model.config, 64)},
        "quantized": {"cache_implementation": "quantized"},
        "another model": {"cache": DynamicCache(config=tiny("mistral").config)},
        "already holds": {"cache": used},
        "no PEFT adapter": {"adapter": "a"},
        "salt": {"salt": 7},
    }.items():
        with pytest.raises(gpucache.InvalidArgument, match=name):
            run(prefixes, prompt(20), **arguments)
    assert run(prefixes, prompt(20), cache_implementation="dynamic")[1] == 16
    with pytest.raises(gpucache.InvalidArgument, match="input_ids"):
        run(prefixes, [1, 2, 3])
    model.train()
    with pytest.raises(gpucache.InvalidArgument, match="training"):
        run(prefixes, prompt(20))


@pytest.mark.parametrize("gone", ["server", "client"])
def test_losing_the_cache_costs_only_recomputation(start_server, gone):
    server = start_server("16MiB")
    with server.connect(timeout=60) as client:
        prefixes = PrefixCache(client, tiny(), revision="weights")
        expected, _ = run(prefixes, prompt(40))
        {"server": server, "client": client}[gone].close()
        output, restored = run(prefixes, prompt(40))
    assert restored == 0
    assert torch.equal(output, expected)
