import contextlib
import dataclasses
import json
import os
import sys

import pytest
from huggingface_hub import try_to_load_from_cache

from gpucache.cli.demo import command as demo
from gpucache.cli.demo.outcome import Outcome
from gpucache.cli.main import main
from gpucache.measuring.model_plan import ModelPlan


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def passing_report(capfd, *flags):
    status = main(["demo", "--json", *flags])
    out, err = capfd.readouterr()
    assert status == 0, err
    report = json.loads(out)
    assert report["kv_equal"] and report["tokens_equal"]
    assert len({os.getpid(), *report["pids"]}) == 3
    return report


def refusal(capfd, *flags):
    assert main(["demo", *flags]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    return line


def test_a_fresh_process_restores_what_real_weights_computed(capfd):
    if not try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"):
        pytest.skip("the default model is not on disk; `gpucache demo` downloads it")
    report = passing_report(capfd, "--tokens", "100")
    assert (report["prompt_tokens"], report["restored_tokens"]) == (100, 96)
    assert report["text"]


def test_random_weights_are_equal_in_both_processes(capfd):
    report = passing_report(capfd, "--model", "random:tiny", "--tokens", "128")
    assert report["restored_tokens"] == 112
    assert len(set(report["tokens"])) > 1


@pytest.mark.gpu
def test_a_model_of_llama_3_8bs_shape_gets_its_kv_back_on_the_gpu(capfd):
    report = passing_report(capfd, "--model", "random:llama-3-8b")
    assert (report["dtype"], report["restored_tokens"]) == ("bfloat16", 7984)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model", "no-such/model\x1b[2J"], "cannot load the model"),
        (["--model", "random:huge"], "random:tiny"),
        (["--model", "random:tiny", "--tokens", "9000"], "--tokens 8168 or fewer"),
    ],
)
def test_a_wrong_model_or_length_gets_one_line(capfd, flags, words):
    line = refusal(capfd, *flags)
    assert words in line
    assert line.isprintable()


def test_without_torch_it_says_what_to_install(capfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert 'pip install ".[demo]"' in refusal(capfd)


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ({"restored_tokens": 0}, "0 of 64 tokens were restored"),
        ({"prefix_digest": "other"}, "KV differs"),
        ({"tokens": [1, 3]}, "tokens differ"),
    ],
)
def test_any_mismatch_fails_the_demo(capfd, monkeypatch, difference, words):
    good = Outcome(1, 0.1, 64, "digest", [1, 2], None)
    steps = {
        "prepare": ModelPlan("model", "cpu", "CPU", "float32", [0] * 65, 1024),
        "compute": good,
        "restore": dataclasses.replace(good, **difference),
    }
    engine = contextlib.nullcontext(lambda step, *_: steps[step])
    monkeypatch.setattr(demo, "_engine_process", lambda: engine)
    assert words in refusal(capfd)
