"""Start-up and sleep."""

import pytest
from toy_configs import BLOCK
from toy_core import CoreInCallersProcess, NoCore
from toy_engine import prompt
from vllm.v1.core.sched.interface import PauseState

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


def test_no_save_is_under_way_when_an_engine_goes_to_sleep(start, gate, monkeypatch):
    """vLLM 0.32 tells a worker's connector nothing, but it pauses and resets its cache first."""
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.RESET_GRACE_S", 0)
    engine = start(core=CoreInCallersProcess)
    gate.clear()
    engine.run(until=engine.add(PROMPT).request.is_finished)
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    assert engine.core.reset_prefix_cache(reset_running_requests=True)
    for tensor in engine.ranks[0].tensors.values():
        tensor.zero_()
    gate.set()
    engine.close()
    assert start().generate(PROMPT).hit == 0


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
