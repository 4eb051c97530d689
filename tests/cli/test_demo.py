import contextlib
import dataclasses
import gc
import json
import os
import pickle
import sys

import pytest
from huggingface_hub import try_to_load_from_cache

from gpucache.cli.demo import command as demo
from gpucache.cli.demo.outcome import Outcome
from gpucache.cli.main import main
from gpucache.errors import Error
from gpucache.measuring.model_plan import ModelPlan
from tests.cli.commands import command, complaint, output
from tests.support.forked import ForkedServer


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def quick_server(monkeypatch):
    monkeypatch.setattr(demo, "EmbeddedServer", ForkedServer)


@pytest.fixture
def steps_in_this_process(monkeypatch, quick_server):
    """Each engine process would spend seconds on importing torch and transformers."""

    def step(*arguments):
        try:
            return demo._step(*arguments)
        except Error as error:
            raise pickle.loads(pickle.dumps(error)) from None

    monkeypatch.setattr(demo, "_engine_process", lambda: contextlib.nullcontext(step))
    yield
    gc.unfreeze()


@pytest.fixture
def model_directory(tmp_path):
    """The tiny model of random weights, saved with a chat template and a token for each word."""
    import tokenizers
    import transformers

    from gpucache.measuring import models

    model = models.load_model(models.plan("random:tiny", 64))
    words = {f"word{number}": number for number in range(model.config.vocab_size)}
    by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "word0"))
    by_word.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "word1 {{ messages[0].content }} word2"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_word, chat_template=template
    )
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def passing_report(capfd, *flags):
    """It reads the FD, so that anything that an engine process prints there spoils the JSON."""
    status = main(["demo", "--json", *flags])
    out, err = capfd.readouterr()
    assert status == 0, err
    report = json.loads(out)
    assert report["kv_equal"] and report["tokens_equal"]
    assert len({os.getpid(), *report["pids"]}) == 3
    return report


def refusal(*flags):
    result = command("demo", *flags)
    assert result.returncode == 1
    return complaint(result)


@pytest.mark.release
def test_a_fresh_process_restores_what_the_first_computed(capfd):
    report = passing_report(capfd, "--model", "random:tiny", "--tokens", "128")
    assert report["restored_tokens"] == 112
    assert len(set(report["tokens"])) > 1


@pytest.mark.release
def test_a_fresh_process_restores_what_real_weights_computed(capfd):
    if not try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"):
        pytest.skip("the default model is not on disk; `gpucache demo` downloads it")
    report = passing_report(capfd, "--tokens", "100")
    assert (report["prompt_tokens"], report["restored_tokens"]) == (100, 96)
    assert report["text"]


def test_a_saved_model_gets_a_prompt_of_the_length_asked_and_answers_in_words(
    steps_in_this_process, model_directory
):
    lines = output(command("demo", "--model", model_directory, "--tokens", 100)).splitlines()
    assert lines[1].startswith("A prompt of 100 tokens")
    assert lines[3].startswith("Process 2 restored 96 tokens")
    assert lines[4].startswith("It went on: 'word")
    assert lines[5:] == [
        "The restored KV is bit-equal to the saved KV.",
        "All 24 tokens equal those of a run that kept the KV in place.",
    ]


@pytest.mark.gpu
def test_a_model_of_llama_3_8bs_shape_gets_its_kv_back_on_the_gpu(capfd):
    report = passing_report(capfd, "--model", "random:llama-3-8b")
    assert (report["dtype"], report["restored_tokens"]) == ("bfloat16", 7984)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model", "random:huge"], "random:tiny"),
        (["--model", "random:tiny", "--tokens", "9000"], "--tokens 8168 or fewer"),
    ],
)
def test_a_wrong_model_or_length_gets_one_line(steps_in_this_process, flags, words):
    line = refusal(*flags)
    assert words in line
    assert line.isprintable()


def test_a_model_with_a_sliding_window_gets_one_line(steps_in_this_process, monkeypatch):
    from tests.engines.transformers_adapter.tiny import tiny

    monkeypatch.setattr("gpucache.measuring.models.load_model", lambda _: tiny("mistral"))
    assert "needs full attention" in refusal("--model", "random:tiny", "--tokens", "64")


@pytest.mark.release
def test_a_failure_in_an_engine_process_is_one_line_and_nothing_else(quick_server, capfd):
    assert main(["demo", "--model", "no-such/model\x1b[2J"]) == 1
    [line] = capfd.readouterr().err.splitlines()
    assert "cannot load the model" in line
    assert line.isprintable()


def test_without_torch_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert 'pip install ".[demo]"' in refusal()


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ({"restored_tokens": 0}, "0 of 64 tokens were restored"),
        ({"prefix_digest": "other"}, "KV differs"),
        ({"tokens": [1, 3]}, "tokens differ"),
    ],
)
def test_any_mismatch_fails_the_demo(quick_server, monkeypatch, difference, words):
    good = Outcome(1, 0.1, 64, "digest", [1, 2], None)
    steps = {
        "prepare": ModelPlan("model", "cpu", "CPU", "float32", [0] * 65, 1024),
        "compute": good,
        "restore": dataclasses.replace(good, **difference),
    }
    engine = contextlib.nullcontext(lambda step, *_: steps[step])
    monkeypatch.setattr(demo, "_engine_process", lambda: engine)
    assert words in refusal()
