"""Start-up and sleep."""

import pytest
from toy_configs import BLOCK, IS_0_32
from toy_core import CoreInCallersProcess, NoCore
from toy_engine import prompt
from vllm.config import SpeculativeConfig

import gpucache
from gpucache.testing import EmbeddedServer

PROMPT = prompt(10 * BLOCK + 5)
NO_PREFIX_CACHE = {"cache_config.enable_prefix_caching": False}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"layers": ["mamba"], "changes": NO_PREFIX_CACHE}, "add --enable-prefix-caching"),
        ({"layers": ["sink"]}, "cannot store a cache .* SinkFullAttention"),
        ({"changes": {"kv_transfer_config.kv_load_failure_policy": "fail"}}, '"recompute"'),
        ({"changes": {"cache_config.prefix_caching_hash_algo": "xxhash"}}, "PYTHONHASHSEED"),
        ({"changes": {"parallel_config.prefill_context_parallel_size": 2}}, "prefill-context"),
        ({"options": {"revision": None}, "core": NoCore}, "cannot tell which weights .* has"),
        ({"options": {"revision": 7}}, "revision must be"),
        ({"options": {"adress": "x"}}, "no option 'adress'; it takes revision, .*address"),
        ({"options": {"timeout": "soon"}}, "timeout must be"),
        ({"options": {"credentials": "/nowhere"}}, "credentials"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_at_start_by_name(start, arguments, words, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with pytest.raises(gpucache.Error, match=words):
        start(**arguments)


def test_a_namespace_that_the_acl_denies_is_refused_at_start(start):
    acl = """
        [[acl]]
        identity = "default"
        tenant = "default"
        permissions = ["read", "write"]
        namespaces = ["ours"]
    """
    with EmbeddedServer("16MiB", config=acl) as server, pytest.raises(gpucache.PermissionDenied):
        start(server=server, options={"namespace": "theirs"})


def test_an_engine_that_could_sleep_during_a_save_is_refused(start, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    if IS_0_32:
        with pytest.raises(gpucache.ConfigError, match="sleep"):
            start(changes={"model_config.enable_sleep_mode": True})
    else:
        assert start(changes={"model_config.enable_sleep_mode": True}).generate(PROMPT).hit == 0


@pytest.mark.skipif(not IS_0_32, reason="only vLLM 0.32 has the V1 model runner")
def test_a_pipeline_whose_first_stage_would_never_save_is_refused(start, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    draft = SpeculativeConfig(method="ngram", num_speculative_tokens=2)
    with pytest.raises(gpucache.ConfigError, match="only the last pipeline stage"):
        start(pp=2, changes={"speculative_config": draft})


def test_pages_are_let_go_for_sleep_and_work_again_after_it(start):
    engine = start(core=CoreInCallersProcess)
    job, (rank,) = engine.add(PROMPT), engine.ranks
    engine.run(until=job.request.is_finished)
    for _ in range(2):
        rank.connector.unregister_kv_caches()
    for tensor in rank.tensors.values():
        tensor.zero_()
    for _ in range(2):
        rank.connector.restore_kv_caches()
    assert engine.scheduler.reset_prefix_cache()
    assert engine.generate(PROMPT).hit == 10 * BLOCK


def test_the_engine_keeps_its_full_cuda_graphs(start):
    assert not start().scheduler.connector.requires_piecewise_for_cudagraph({})
