"""vLLM asks a connector that allows it for the ends of transfers while a step runs."""

import math

import pytest
from toy_configs import BLOCK, IS_0_32
from toy_engine import prompt
from vllm.v1.request import RequestStatus

from tests.support.servers import eventually

pytestmark = pytest.mark.skipif(IS_0_32, reason="vLLM 0.32 does not poll")
PROMPT = prompt(10 * BLOCK + 5)


@pytest.fixture(autouse=True)
def _polling(monkeypatch):
    # vLLM stops polling a second after a step's start, which a busy machine could exceed.
    monkeypatch.setattr("vllm.v1.worker.gpu.kv_connector._POLL_ACTIVE_WINDOW_S", math.inf)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_load_that_ends_during_a_step_runs_in_the_next(start, gate, tp):
    start(tp=tp).generate(PROMPT)
    engine = start(tp=tp)
    gate.clear()
    loading = engine.add(PROMPT)
    engine.run(until=lambda: loading.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    engine.add(prompt(5, 1))
    assert engine.launch() == 5
    gate.set()

    def every_rank_has_heard():
        engine.poll()
        return all(
            any(results.finished_recving for _, results, *_ in rank.hooks._held_results)
            for rank in engine.ranks
        )

    eventually(every_rank_has_heard, 120)
    engine.collect()
    engine.step()
    assert loading.computed == list(range(10 * BLOCK, len(PROMPT)))
