"""Start-up, sleep, resets and new weights."""

import pytest
from toy_configs import BLOCK, IS_0_32
from toy_engine import ToyWorker, prompt
from vllm.config import SpeculativeConfig
from vllm.lora.request import LoRARequest
from vllm.v1.worker.gpu_worker import Worker

import gpucache
from gpucache.engines.vllm.identity.weights import _WATCHED_METHODS
from gpucache.testing import EmbeddedServer

PROMPT, OTHER = prompt(10 * BLOCK + 5), prompt(10 * BLOCK + 5, 1)
COMMIT = "0123456789" * 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"layers": ["mamba"]}, "cannot store a cache of MambaSpec"),
        ({"layers": ["sink"]}, "cannot store a cache .* SinkFullAttention"),
        ({"layers": ["full", "fp8"], "layout": "BLHNC"}, "differ in precision"),
        ({"changes": {"kv_transfer_config.kv_load_failure_policy": "fail"}}, '"recompute"'),
        ({"changes": {"cache_config.prefix_caching_hash_algo": "xxhash"}}, "PYTHONHASHSEED"),
        ({"changes": {"parallel_config.prefill_context_parallel_size": 2}}, "prefill-context"),
        ({"options": {"revision": None}}, "cannot tell which weights .* has"),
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


def test_a_hub_snapshot_needs_no_stated_revision(start):
    path = f"/hub/models--org--name/snapshots/{COMMIT}"
    engine = start(options={"revision": None}, changes={"model_config.model": path})
    assert {(each.model, each.revision) for each in engine.contracts()} == {("org/name", COMMIT)}


def test_a_hub_name_stands_for_the_commit_that_vllm_resolved(start):
    from huggingface_hub import ResolvedRevision

    changes = {"model_config.model": "org/name", "model_config.revision": ResolvedRevision(COMMIT)}
    engine = start(options={"revision": None}, changes=changes)
    assert {(each.model, each.revision) for each in engine.contracts()} == {("org/name", COMMIT)}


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
    engine = start()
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


def test_after_a_reset_the_old_revision_is_neither_read_nor_written(start):
    engine = start()
    engine.generate(PROMPT)
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.weights += 1
    assert [engine.generate(each).hit for each in (PROMPT, OTHER)] == [0, 0]
    assert [start().generate(each).hit for each in (PROMPT, OTHER)] == [10 * BLOCK, 0]
    assert engine.scheduler.reset_prefix_cache()
    assert engine.generate(PROMPT).hit == 10 * BLOCK


def test_two_engines_that_reset_share_nothing(start):
    for weights in (1, 2):
        engine = start()
        engine.weights = weights
        assert engine.scheduler.reset_prefix_cache(reset_connector=True)
        assert engine.generate(PROMPT).hit == 0


def test_a_reset_succeeds_during_a_save_and_cancels_it(start, gate):
    engine = start()
    gate.clear()
    job = engine.add(PROMPT, 50)
    engine.run(until=lambda: job.computed)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.weights += 1
    engine.step()
    gate.set()
    engine.run()
    assert start().generate(PROMPT).hit == 0


def test_a_reset_drops_the_answers_to_earlier_lookups(start):
    start().generate(PROMPT)
    engine = start()
    job = engine.add(PROMPT)
    engine.scheduler.connector.get_num_new_matched_tokens(job.request, 0)
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.weights += 1
    engine.run()
    assert job.hit == 0


def test_after_a_reset_that_failed_the_old_kv_is_not_saved_as_new(start):
    engine = start()
    job = engine.add(PROMPT, 2 * BLOCK)
    engine.run(until=lambda: job.computed)
    assert not engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.run()
    assert engine.scheduler.reset_prefix_cache()
    engine.weights += 1
    assert engine.generate(PROMPT).hit == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda: ToyWorker().reload_weights(),
        lambda: ToyWorker().add_lora(LoRARequest("a", 1, "/a", load_inplace=True)),
    ],
    ids=["reload", "adapter"],
)
def test_new_weights_stop_loads_and_saves_until_a_reset(start, change):
    engine = start()
    engine.generate(PROMPT)
    change()
    engine.weights += 1
    assert engine.scheduler.reset_prefix_cache()
    assert [engine.generate(each).hit for each in (PROMPT, OTHER)] == [0, 0]
    assert start().generate(OTHER).hit == 0
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert engine.generate(PROMPT).hit == 0
    assert engine.scheduler.reset_prefix_cache()
    assert engine.generate(PROMPT).hit == 10 * BLOCK


def test_a_reset_just_before_new_weights_serves_as_theirs(start):
    engine = start()
    engine.generate(PROMPT)
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.step()
    ToyWorker().reload_weights()
    engine.weights += 1
    assert engine.generate(PROMPT).hit == 0
    assert engine.scheduler.reset_prefix_cache()
    assert engine.generate(PROMPT).hit == 10 * BLOCK


def test_adding_an_adapter_changes_no_weights(start):
    start().generate(PROMPT)
    engine = start()
    ToyWorker().add_lora(lora_request=LoRARequest("a", 1, "/a"))
    assert engine.generate(PROMPT).hit == 10 * BLOCK


def test_vllms_worker_has_every_method_that_is_watched():
    assert all(hasattr(Worker, name) for name in _WATCHED_METHODS)


def test_the_engine_keeps_its_full_cuda_graphs(start):
    assert not start().scheduler.connector.requires_piecewise_for_cudagraph({})
