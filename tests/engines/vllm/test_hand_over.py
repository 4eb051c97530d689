"""A decode engine gets every whole block that a prefill engine has computed for it."""

import os
import signal
from types import SimpleNamespace

import pytest
from toy_configs import BLOCK
from toy_engine import prompt

from gpucache.engines.vllm.scheduling import loads, lookups
from gpucache.engines.vllm.scheduling.costs import Costs, Hit
from tests.support.members import Members

PROMPT = prompt(20 * BLOCK + 5)


def with_parameters(parameters):
    return {"extra_args": {"kv_transfer_params": parameters}}


def prefill(engine, tokens=PROMPT):
    """Returns as soon as the engine has answered."""
    job = engine.add(tokens, sampling=with_parameters({"do_remote_decode": True}))
    engine.run(until=job.request.is_finished)
    return job.parameters


def role(name):
    return {"kv_transfer_config.kv_role": f"kv_{name}"}


@pytest.mark.parametrize("roles", [("producer", "consumer"), ("both", "both")], ids=str)
@pytest.mark.parametrize("length", [20 * BLOCK, 20 * BLOCK + 5])
@pytest.mark.parametrize("layers", [("full",), ("full", "window"), ("full", "mamba")], ids="+".join)
def test_a_decode_that_is_asked_before_the_saves_have_ended_waits_for_them(
    start, gate, layers, length, roles
):
    producer, consumer = (start(layers, tp=2, changes=role(each)) for each in roles)
    gate.clear()
    parameters = prefill(producer, PROMPT[:length])
    assert parameters["do_remote_prefill"]
    job = consumer.add(PROMPT[:length], 3, sampling=with_parameters(parameters))
    other = consumer.add(prompt(5, 1), 20)
    consumer.run(until=other.request.is_finished)
    assert not job.computed
    gate.set()
    producer.run()
    consumer.run()
    loaded = min(20 * BLOCK, length - 1)
    assert job.hit == (loaded if layers == ("full",) else loaded // BLOCK * BLOCK)
    assert producer.holds_nothing()


@pytest.mark.parametrize("layers", [("full",), ("full", "window", "mamba")], ids="+".join)
def test_a_decode_beside_another_member_gets_every_block_with_no_lane_of_its_own(
    start, gate, tmp_path, layers
):
    with Members(tmp_path) as fleet:
        servers = [fleet.start(name, room="64MiB") for name in "ab"]
        fleet.apply("ab")
        fleet.await_tables("ab")
        producer, consumer = (
            start(layers, tp=2, server=at, options={"address": fleet.location, "local": at.address})
            for at in servers
        )
        gate.clear()
        job = consumer.add(PROMPT, 3, sampling=with_parameters(prefill(producer)))
        consumer.step()
        gate.set()
        producer.run()
        consumer.run()
        assert job.hit == 20 * BLOCK
        assert fleet.peers("b")["fetched_blocks"] >= 2 * 20
        for rank in (*producer.ranks, *consumer.ranks):
            stats = rank.connector._worker._client.stats
            assert stats.payload_bytes_sent == stats.payload_bytes_received == 0


def test_a_hand_over_is_neither_shed_nor_ended_for_its_pages(start, gate, monkeypatch):
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.SAVE_BACKLOG_S", 0)
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.saves.MOST_WITHHELD_S", 0)
    engine, prompts = start(pages=34), [prompt(4 * BLOCK + 1, seed) for seed in range(7)]
    gate.clear()
    for tokens in prompts:
        prefill(engine, tokens)
    needy = engine.add(prompt(5, 9), 10 * BLOCK)
    engine.run(until=lambda: needy.request.num_preemptions)
    gate.set()
    engine.run()
    assert [start().generate(each).hit for each in prompts] == [4 * BLOCK] * 7


def test_a_hand_over_is_not_declined(start, monkeypatch):
    monkeypatch.setattr(Costs, "choose", lambda *_: Hit(0, 20 * BLOCK, {}))
    parameters = prefill(producer := start())
    producer.run()
    hits = [
        start(options={"always_load": False}).generate(PROMPT, sampling=with_parameters(each)).hit
        for each in (None, parameters)
    ]
    assert hits == [0, 20 * BLOCK]


def test_a_decode_waits_no_longer_than_the_timeout_and_takes_what_is_there(start, monkeypatch):
    start().generate(PROMPT[: 4 * BLOCK + 1])
    monkeypatch.setattr(loads, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(lookups, "time", clock)
    engine, counts = start(options={"timeout": 30}), []
    job = engine.add(PROMPT, sampling=with_parameters({"gpucache_tokens": 20 * BLOCK}))
    state = engine.scheduler.connector._scheduler._requests.states[job.request.request_id]
    engine.run(until=lambda: state.hand_over.began_at is not None)
    clock.monotonic = lambda: 29.9
    for _ in range(5):
        engine.step()
    assert not state.admitted
    scheduler = engine.scheduler.connector._scheduler
    take = scheduler.take_figures
    monkeypatch.setattr(scheduler, "take_figures", lambda: counts.extend(take().items()))
    clock.monotonic = lambda: 30
    engine.run()
    assert job.hit == 4 * BLOCK
    assert ("hand_overs", 1) in counts and ("hand_over_missing_tokens", 16 * BLOCK) in counts


def test_a_decode_does_not_wait_for_a_server_that_is_down(start, own_server):
    engine = start(server=own_server, options={"timeout": 3600})
    os.kill(own_server.pid, signal.SIGKILL)
    assert engine.generate(PROMPT, sampling=with_parameters({"gpucache_tokens": 99})).hit == 0


@pytest.mark.parametrize("tokens", ["many", -1, True, 1.5, [1], None])
def test_a_callers_bad_value_is_ignored(start, tokens):
    engine = start(options={"timeout": 3600})
    job = engine.generate(PROMPT, sampling=with_parameters({"gpucache_tokens": tokens}))
    assert (job.hit, job.parameters) == (0, None)
