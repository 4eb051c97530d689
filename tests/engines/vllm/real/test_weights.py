"""Real engines never get the KV of other weights, and share with every engine of the same ones."""

import json
import shutil

import pytest
from engine import BLOCK, Refused, prompt
from test_media import ARGUMENTS, show
from tiny_model import write_to_hub_cache

from tests.released.history import extract

WHOLE = 4 * BLOCK


def loaded(engine, *seeds):
    return [engine.ask(prompt(seed)).loaded_tokens for seed in seeds]


def change_one_value(folder, name):
    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    weights[name][3, 5] *= 1.01  # This is the least that bfloat16 shows.
    save_file(weights, folder / "model.safetensors")


def scale_norms(factor):
    def write(model):
        for name, weight in model.named_parameters():
            if "layernorm" in name:
                weight.data.mul_(factor)

    return write


def test_the_weights_decide_and_not_the_path_the_revision_or_the_length(
    start_engine, models, tmp_path
):
    options = {"revision": "typed"}
    with start_engine(models(), options=options) as first:
        first.generate(prompt(100))
        own = first.generate(prompt(100))
    copy = shutil.copytree(models(), tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text()) | {"transformers_version": "5.99.0"}
    (copy / "config.json").write_text(json.dumps(config))
    with start_engine(copy, options=options, max_model_len=512, enable_lora=True) as moved:
        assert moved.generate(prompt(100)) == own
        assert own.cached_tokens == WHOLE
    # On a CPU, vLLM hands this matrix to a kernel and keeps no tensor of it.
    change_one_value(copy, "model.layers.0.mlp.down_proj.weight")
    with start_engine(copy, options=options) as changed:
        assert loaded(changed, 100, 100) == [0, WHOLE]


@pytest.mark.parametrize("core_process", [False, True])
def test_after_a_direct_write_and_a_plain_reset_engines_share_by_their_new_weights(
    start_engine, models, core_process
):
    a, b, c = (110 + 10 * core_process + n for n in range(3))
    trained, other = start_engine(models(), core_process=core_process), start_engine(models())
    old = trained.generate(prompt(a))
    trained.apply_model(scale_norms(2))
    assert trained.call("reset_prefix_cache")
    new = trained.generate(prompt(a))
    assert (new.cached_tokens, loaded(trained, b)) == (0, [0])
    assert new.tokens != old.tokens
    assert loaded(other, b, c) == [0, 0]
    assert other.ask(prompt(a)).tokens == old.tokens

    other.with_llm(
        lambda llm: scale_norms(2)(llm.llm_engine.model_executor.driver_worker.get_model())
    )
    assert other.call("reset_prefix_cache")
    assert other.generate(prompt(a)) == trained.generate(prompt(a))
    trained.apply_model(scale_norms(0.5))
    assert trained.call("reset_prefix_cache")
    assert loaded(trained, c) == [WHOLE]


def test_an_engine_that_reloads_other_weights_shares_with_one_that_started_with_them(
    start_engine, models
):
    with start_engine(models(seed=1)) as second:
        second.generate(prompt(130))
        own = second.generate(prompt(130))
    engine = start_engine(models())
    assert loaded(engine, 130) == [0]
    engine.call("collective_rpc", "reload_weights", kwargs={"weights_path": str(models(seed=1))})
    assert engine.call("reset_prefix_cache")
    assert engine.generate(prompt(130)) == own


def test_a_step_whose_output_is_lost_is_not_saved(start_engine, models):
    def lose_a_step(llm):
        core = llm.llm_engine.engine_core.engine_core
        accept = core.scheduler.update_from_output
        core.scheduler.update_from_output = lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError):
            llm.generate([{"prompt_token_ids": prompt(140, 2 * BLOCK + 1)}], use_tqdm=False)
        core.scheduler.update_from_output = accept

    with start_engine(models()) as engine:
        engine.with_llm(lose_a_step)
        assert not engine.take_saves()


def test_what_the_first_release_stored_for_a_hub_model_hits_until_the_weights_change(
    start_engine, cache, tmp_path
):
    found = {"address": cache.address, "credentials": str(cache.credentials), "timeout": 60}
    name = write_to_hub_cache(tmp_path, seed=2)
    environment = {"HF_HUB_CACHE": str(tmp_path)}
    extract("a5c6612", tmp_path)
    with start_engine(
        name,
        environment=environment | {"RELEASED_CHECKOUT": str(tmp_path)},
        transfer={
            "kv_connector_module_path": "released_connector",
            "kv_connector_extra_config": found,
        },
    ) as released:
        for seed in (150, 151):
            released.generate(prompt(seed))
        own = released.generate(prompt(151))
    engine = start_engine(name, environment=environment)
    assert engine.generate(prompt(151)) == own
    assert own.cached_tokens == WHOLE
    engine.apply_model(scale_norms(2))
    assert loaded(engine, 150) == [0]


def test_a_model_that_reads_its_prompt_both_ways_is_refused(start_engine, tmp_path):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "head_dim": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.HrmTextConfig(architectures=["HrmTextForCausalLM"], **sizes)
    config.save_pretrained(tmp_path)
    arguments = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 96}
    with pytest.raises(Refused, match="not causal"):
        start_engine(tmp_path, **arguments)


def test_an_images_embedding_by_the_old_weights_is_not_used_for_the_new(start_engine, models):
    def train(engine):
        def write(model):
            for name, weight in model.named_parameters():
                if "projector" in name and "bias" in name:
                    weight.data.add_(1)

        engine.apply_model(write)
        assert engine.call("reset_prefix_cache")

    with start_engine(models("llava"), None, **ARGUMENTS) as alone:
        train(alone)
        right = show(alone.generate, "trained", "cat")
    engine = start_engine(models("llava"), **ARGUMENTS)
    old = show(engine.generate, "trained", "cat")
    train(engine)
    assert show(engine.generate, "trained", "cat") == right != old
