"""Evictions, outages, preemptions and aborts cost recomputation and nothing else."""

import contextlib
import os
import random
import signal
import time
from types import SimpleNamespace
from typing import ClassVar

import pytest
import toy_configs
from toy_configs import BLOCK
from toy_engine import prompt
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.request import RequestStatus

import gpucache
from gpucache.engines.vllm.scheduling import loads, lookups
from tests.support.members import stopped

PROMPT = prompt(10 * BLOCK + 5)
ONLY_LOADS = {"kv_transfer_config.kv_role": "kv_consumer"}
CROWDED = [("full",), ("window",), ("full", "narrow window"), ("full", "mamba"), ("mla", "indexer")]


def look_up(engine, job):
    """Let the lookup be answered, but schedule nothing."""
    while engine.scheduler.connector.get_num_new_matched_tokens(job.request, 0)[0] is None:
        time.sleep(0.001)


def is_loading(job):
    return job.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


@pytest.mark.parametrize(
    ("layers", "gone", "hit"),
    [
        (("full",), 8, 8),
        (("full",), 0, 0),
        (("window",), 8, 0),
        (("full", "window"), 8, 0),
        (("full", "mamba"), 9, 0),
        (("mla", "indexer"), 8, 8),
    ],
    ids=str,
)
@pytest.mark.parametrize("tp", [1, 2])
def test_a_block_that_is_evicted_between_lookup_and_load_is_recomputed(
    start, server, layers, gone, hit, tp
):
    first = start(layers, tp=tp).generate(PROMPT, 3)
    engine = start(layers, tp=tp)
    job, contract = engine.add(PROMPT, 3), engine.contracts()[-1]
    look_up(engine, job)
    with server.connect(timeout=60) as client:
        client.cache(contract).invalidate([engine.keys(contract, job.request)[gone]])
    engine.step()
    assert is_loading(job)
    engine.run()
    assert (job.hit, job.tokens) == (hit * BLOCK, first.tokens)
    assert engine.holds_nothing()
    assert start(layers, tp=tp).generate(PROMPT).hit == 10 * BLOCK


def test_the_scheduler_goes_on_while_a_lookup_hangs_and_then_gives_it_up(
    start, own_server, monkeypatch
):
    monkeypatch.setattr(loads, "time", clock := SimpleNamespace())
    monkeypatch.setattr(lookups, "time", clock)
    clock.monotonic = lambda: 0
    start(server=own_server).generate(PROMPT)
    engine = start(server=own_server, options={"timeout": 3600})
    with stopped(own_server):
        waiting, short = engine.add(PROMPT), engine.add(prompt(5, 1))
        engine.step()
        assert short.request.is_finished()
        assert not waiting.computed
        clock.monotonic = lambda: loads.LOOKUP_TIMEOUT_S
        engine.run(until=waiting.request.is_finished)
    assert waiting.hit == 0


def test_other_requests_run_while_one_loads(start, gate):
    start().generate(PROMPT)
    engine = start()
    gate.clear()
    loading, short = engine.add(PROMPT), engine.add(prompt(5, 1), 8)
    engine.run(until=lambda: short.request.is_finished() and is_loading(loading))
    gate.set()
    engine.run()
    assert loading.hit == 10 * BLOCK


def test_a_load_from_a_server_that_hangs_is_recomputed(start, own_server):
    start(server=own_server).generate(PROMPT)
    engine = start(server=own_server, worker_options={"timeout": 0.2})
    job = engine.add(PROMPT)
    look_up(engine, job)
    with stopped(own_server):
        engine.step()
        assert is_loading(job)
        engine.run()
    assert job.hit == 0
    assert engine.holds_nothing()


def test_an_engine_starts_and_serves_with_its_server_down(start, own_server):
    os.kill(own_server.pid, signal.SIGKILL)
    assert start(server=own_server).generate(PROMPT, 20).hit == 0


def test_an_aborted_request_keeps_its_pages_until_its_load_is_over(start, gate):
    start().generate(PROMPT)
    engine = start(pages=34)
    gate.clear()
    job = engine.add(PROMPT)
    engine.run(until=lambda: is_loading(job))
    engine.scheduler.finish_requests(job.request.request_id, RequestStatus.FINISHED_ABORTED)
    other = engine.add(prompt(30 * BLOCK, 1), 4)
    engine.step()
    gate.set()
    engine.run()
    assert other.request.num_output_tokens == 4
    assert engine.holds_nothing()


@pytest.mark.parametrize("reuser", ["prefill", "decode", "load"])
def test_a_save_whose_pages_are_reused_stores_nothing_torn(start, gate, reuser):
    long = prompt(30 * BLOCK, 1)
    if reuser == "load":
        start().generate(long)
    engine = start(pages=34)
    gate.clear()
    first = engine.add(PROMPT)
    engine.run(until=first.request.is_finished)
    second = engine.add(long[:5], 30 * BLOCK) if reuser == "decode" else engine.add(long)
    engine.run(until=lambda: second.request.is_finished() or is_loading(second))
    gate.set()
    engine.run()
    assert start().generate(PROMPT).hit == 0


def test_a_hit_on_pages_that_are_being_saved_does_not_cancel_the_save(start, gate):
    engine = start()
    gate.clear()
    for _ in range(2):
        job = engine.add(PROMPT)
        engine.run(until=job.request.is_finished)
    assert not any(save.transfer._state.cancelled for save in saves(engine))
    assert engine.scheduler.has_requests()
    gate.set()
    engine.run()
    assert start().generate(PROMPT).hit == 10 * BLOCK


def saves(engine):
    found = engine.ranks[0].connector._worker._saves
    assert found
    return found.values()


def test_a_preempted_request_loads_what_it_had_computed(start, monkeypatch):
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.SAVE_GRACE_S", 30)
    engine = start(pages=34)
    jobs = [engine.add(prompt(10 * BLOCK, seed), 20 * BLOCK) for seed in range(2)]
    engine.run()
    (victim,) = [job for job in jobs if job.request.num_preemptions]
    assert (
        len(victim.computed) - len(set(victim.computed)) <= BLOCK * victim.request.num_preemptions
    )
    assert engine.holds_nothing()


@pytest.mark.parametrize("method", ["load", "save"])
def test_a_mistake_after_start_up_is_a_counted_miss(start, monkeypatch, method):
    def refuse(*_, **__):
        raise gpucache.PermissionDenied("no")

    start().generate(PROMPT)
    engine = start()
    monkeypatch.setattr(gpucache.PagedKV, f"{method}_batch", refuse)
    assert engine.generate(PROMPT).hit == (0 if method == "load" else 10 * BLOCK)
    assert engine.ranks[0].connector._worker._client.stats.faults == {"denied": 1}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layers", CROWDED, ids="+".join)
def test_a_crowd_in_a_small_cache_reads_no_wrong_byte(start, server, layers, overlap, monkeypatch):
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.SAVE_GRACE_S", 0)
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.save_queue.GATHER_S", 3600)
    rng, jobs = random.Random(5), []
    changes = {"scheduler_config.max_num_batched_tokens": 70}
    pages = 20 if layers == ("window",) else 48  # With so few, requests are preempted.
    engine = start(layers, pages=pages, tp=2, overlap=overlap, changes=changes)
    with server.connect(timeout=60) as client:
        for _ in range(120):
            tokens = prompt(200, rng.randrange(6))[: rng.randrange(1, 200)]
            jobs.append(engine.add(tokens, rng.randrange(1, 60)))
            for _ in range(rng.randrange(12)):
                engine.step()
            request, contract = rng.choice(jobs[-6:]).request, rng.choice(engine.contracts())
            if rng.random() < 0.15:
                engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
            if rng.random() < 0.3:
                keys = engine.keys(contract, request)
                client.cache(contract).invalidate(rng.sample(keys, min(len(keys), 1)))
    engine.run()
    assert engine.holds_nothing()
    assert not engine.scheduler.connector._scheduler._requests.states
    assert any(job.request.num_preemptions for job in jobs)
    assert engine.ranks[0].connector._worker._client.stats.shared_bytes_read


@pytest.mark.parametrize(
    ("overlap", "pp", "layers"),
    [(False, 1, ("full",)), (True, 2, ("full", "full")), (True, 1, ("full", "window", "mamba"))],
)
def test_gathered_saves_store_no_wrong_byte_through_aborts_and_sleeps(
    start, monkeypatch, overlap, pp, layers
):
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.save_queue.GATHER_S", 3600)
    rng, jobs, changes = random.Random(1), [], {"scheduler_config.max_num_batched_tokens": 64}
    engine = start(layers, pages=34 * len(set(layers)), overlap=overlap, pp=pp, changes=changes)
    for number in range(300):
        live, chance = [job for job in jobs if not job.request.is_finished()], rng.random()
        if chance < 0.25 and len(live) < 6:
            head = rng.choice(jobs).tokens[: rng.randrange(120)] if jobs else []
            tail = prompt(rng.randrange(1, 70), number)
            jobs.append(engine.add(head + tail, rng.choice([1, 2, 5, 20, 60])))
        elif chance < 0.29 and live:
            aborted = rng.choice(live).request.request_id
            engine.scheduler.finish_requests(aborted, RequestStatus.FINISHED_ABORTED)
        elif chance > 0.985 and not any(is_loading(job) for job in live):
            sleep(engine)
        engine.step()
    engine.run()
    assert engine.holds_nothing()
    fresh = start(layers, pp=pp)
    assert sum(fresh.generate(job.tokens).hit for job in jobs) > BLOCK * len(jobs)


def sleep(engine):
    while engine._under_way:
        engine.collect()
    with contextlib.suppress(RuntimeError):  # vLLM refuses while an aborted load has pages.
        engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        for rank in engine.ranks:
            rank.connector.unregister_kv_caches()
            for tensor in rank.tensors.values():
                tensor.zero_()
            rank.connector.restore_kv_caches()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layers", [("full",), ("window",), ("full", "mamba")], ids="+".join)
@pytest.mark.parametrize("recovery", ["abort", "recompute"])
def test_a_step_that_vllm_discards_is_not_saved(start, layers, overlap, recovery):
    """vLLM recovers in these ways when it finds that an expert's rank failed during a step."""
    changes = {"scheduler_config.max_num_batched_tokens": 6 * BLOCK}
    engine = start(layers, overlap=overlap, changes=changes)
    job, scheduler = engine.add(PROMPT, 3), engine.scheduler
    engine.run(until=lambda: job.computed)
    while engine._under_way:
        engine.collect()
    engine.write_weights(1)  # The next forward passes write other bytes.
    engine.checks_bytes = False
    for _ in range(1 + overlap):
        engine.launch()
    assert max(job.computed) >= 10 * BLOCK - 1
    for rank in engine.ranks:
        rank.connector._worker.end_saves()
    if recovery == "abort":
        scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    else:
        scheduler._preempt_request(scheduler.running.pop(), 0)
        job.request.num_in_flight_tokens = job.request.num_stale_output_tokens = 0
        scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    engine._under_way.clear()
    engine.step()
    engine.close()
    assert start(layers).generate(PROMPT).hit == (0 if "mamba" in layers else 6 * BLOCK)


class FailingConnector(KVConnectorBase_V1, SupportsHMA):
    """Claims four blocks of a request at once, and says after the step that they did not load."""

    claimed: ClassVar[list[int]] = []
    has_claimed = False

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0 if self.has_claimed else 4 * BLOCK, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self.has_claimed, self.claimed[:] = True, blocks.get_block_ids()[0][:4]

    def get_block_ids_with_load_errors(self):
        failed, self.claimed[:] = set(self.claimed), []
        return failed

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = lambda *_, **__: None


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_after_another_connectors_failed_load_is_not_saved(start, overlap):
    if overlap and toy_configs.VERSION == (0, 35):
        pytest.skip("vLLM 0.35 never resumes such a request, with or without our connector")

    engine = start(overlap=overlap, beside=FailingConnector)
    engine.checks_bytes = False
    job = engine.add(PROMPT, 3)
    engine.run()
    assert (job.hit, min(job.computed)) == (4 * BLOCK, 0)
    assert start().generate(PROMPT).hit == 10 * BLOCK


class StaleConnector(FailingConnector):
    """Claims four blocks of every request at once, and leaves in their pages whatever is there."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 4 * BLOCK if self.has_claimed and not num_computed_tokens else 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        self.has_claimed = True

    def reset_cache(self):
        self.has_claimed = False


def test_what_another_connector_kept_of_the_old_weights_is_not_saved_as_new(start):
    engine = start(beside=StaleConnector)
    engine.generate(PROMPT)
    engine.write_weights(1)
    engine.checks_bytes = False
    assert engine.core.reset_prefix_cache()
    assert [engine.generate(PROMPT).hit for _ in range(2)] == [4 * BLOCK, 10 * BLOCK]
    assert start(weights=1, changes=ONLY_LOADS).generate(PROMPT).hit == 0
    assert engine.core.reset_prefix_cache(reset_connector=True)
    engine.generate(engine.generate(PROMPT).tokens + prompt(2 * BLOCK, 1))
    assert start(weights=1).generate(PROMPT).hit == 10 * BLOCK


@pytest.mark.parametrize("layers", [("full",), ("full", "mamba")], ids="+".join)
def test_the_transfers_of_a_plan_that_never_reaches_the_workers_end(start, layers, monkeypatch):
    monkeypatch.setattr(lookups, "LOOKUP_WAIT_S", 60)
    start(layers, tp=2).generate(PROMPT)
    engine = start(layers, tp=2, changes={"parallel_config.enable_fault_tolerance": True})
    engine.run(until=engine.add(prompt(4 * BLOCK, 1)).request.is_finished)
    job = engine.add(PROMPT)
    dropped = engine.scheduler.schedule().kv_connector_metadata
    assert dropped.loads
    assert dropped.saves
    engine.run()
    assert job.hit == 0
    assert engine.holds_nothing()
