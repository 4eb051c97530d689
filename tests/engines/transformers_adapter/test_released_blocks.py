"""Blocks that the released adapter stored are read for a hub model's unchanged weights."""

import importlib.util

import pytest
import torch
from transformers import AutoModelForCausalLM

import gpucache.engines
from gpucache.engines.transformers import PrefixCache
from tests.engines.transformers_adapter.tiny import prompt, restored, run, tiny
from tests.released.test_client import extract

COMMIT = "c" * 40


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The released PrefixCache, on today's client."""
    extract("a5c6612", folder := tmp_path_factory.mktemp("release"))

    def load(name):
        spec = importlib.util.spec_from_file_location(name, folder / f"gpucache/engines/{name}.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    with pytest.MonkeyPatch.context() as patch:
        inspection = load("_transformers_model")
        patch.setattr(gpucache.engines, "_transformers_model", inspection, raising=False)
        return load("transformers").PrefixCache


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Puts a model into a hub cache, and returns a function that loads it by name."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def put(model):
        repository = tmp_path / "models--org--tiny"
        model.save_pretrained(repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(COMMIT)
        options = {"cache_dir": tmp_path, "local_files_only": True}
        return lambda: AutoModelForCausalLM.from_pretrained("org/tiny", **options)

    return put


@pytest.mark.parametrize(("kind", "given"), [("llama", None), ("gpt2", "one"), ("mixtral", None)])
def test_its_blocks_are_read_and_none_is_added(client, released, download, kind, given):
    load = download(tiny(kind))
    old = released(client, load(), revision=given)
    expected, _ = run(old, prompt(40))
    new = PrefixCache(client, load(), revision=given)
    assert restored(new, salt="another user") == 0
    output, count = run(new, prompt(40), max_new_tokens=30)
    assert count == 32
    assert torch.equal(output[:, :48], expected)
    assert client.cache(old.contract).lookup(old.contract.keys(output[0])) == 2
    assert restored(new, output) == 64


@pytest.mark.parametrize(
    "tensor",
    [
        lambda model: model.model.layers[0].self_attn.k_proj.weight.data[0],
        lambda model: model.model.rotary_emb.inv_freq,
    ],
)
def test_a_change_that_its_contract_missed_is_a_miss(client, released, download, revision, tensor):
    load = download(tiny())
    restored(released(client, load(), revision=revision))
    tensor(changed := load())[1] += 1
    assert restored(released(client, changed, revision=revision)) == 32
    assert restored(PrefixCache(client, changed, revision=revision)) == 0


def test_its_blocks_are_not_read_for_a_layer_with_another_setting(
    client, released, download, revision
):
    restored(released(client, model := download(tiny())(), revision=revision))
    model.model.layers[0].self_attn.scaling = 1.0
    assert restored(PrefixCache(client, model, revision=revision)) == 0


def test_its_blocks_of_a_model_at_a_path_are_not_read(client, released, revision, tmp_path):
    tiny().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    restored(released(client, model, revision=revision))
    assert restored(PrefixCache(client, model, revision=revision)) == 0
