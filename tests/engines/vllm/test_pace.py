"""What the connector costs the engine, counted in steps, batches and keys."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from toy_configs import BLOCK
from toy_core import CoreInCallersProcess
from toy_engine import prompt
from vllm.v1.request import RequestStatus

import gpucache
from gpucache.engines.vllm import GpucacheConnector
from gpucache.engines.vllm.scheduling import loads, lookups
from gpucache.engines.vllm.scheduling.costs import Costs

PROMPT = prompt(10 * BLOCK + 5)


def spy(monkeypatch, owner, name):
    """Returns the list that gets the first argument of each call, unless that is empty."""
    calls, real = [], getattr(owner, name)

    def spying(self, first, *others, **options):
        calls.extend([list(first)] if first else [])
        return real(self, first, *others, **options)

    monkeypatch.setattr(owner, name, spying)
    return calls


@pytest.mark.usefixtures("_patient")
def test_a_request_is_looked_up_once_at_its_arrival_and_a_miss_costs_no_step(start, monkeypatch):
    engine, asked = start(), spy(monkeypatch, gpucache.Client, "locate_async")
    engine.add(PROMPT)
    assert len(asked) == 1
    assert engine.step() == len(PROMPT)
    assert len(asked) == 1


@pytest.mark.usefixtures("_patient")
@pytest.mark.parametrize("layers", [("full",), ("full", "narrow window")], ids="+".join)
def test_a_steps_later_arrivals_share_a_lookup_and_each_gets_its_own_answer(
    start, monkeypatch, layers
):
    stored_blocks, first = [4, 0, 6, 2, 0, 8], start(layers)
    prompts = [prompt((5 + seed) * BLOCK + 1, seed) for seed in range(6)]
    for tokens, blocks in zip(prompts, stored_blocks, strict=True):
        first.generate(tokens[: blocks * BLOCK + 1])
    engine, asked = start(layers), spy(monkeypatch, gpucache.Client, "locate_async")
    jobs = [engine.add(each) for each in prompts]
    aborted = engine.add(PROMPT).request.request_id
    engine.scheduler.finish_requests(aborted, RequestStatus.FINISHED_ABORTED)
    engine.run()
    assert [each.hit for each in jobs] == [each * BLOCK for each in stored_blocks]
    assert len(asked) == 2 * len(layers)


@pytest.mark.usefixtures("_patient")
@pytest.mark.parametrize(("data_path", "count"), [("shared", 2), ("tcp", 4)])
def test_arrivals_are_looked_up_singly_after_a_hit_that_a_server_could_fetch_early(
    start, monkeypatch, data_path, count
):
    start().generate(PROMPT)
    engine = start(options={"data_path": data_path})
    assert engine.generate(PROMPT).hit
    asked = spy(monkeypatch, gpucache.Client, "locate_async")
    for seed in range(1, 5):
        engine.add(prompt(2 * BLOCK, seed))
    engine.run()
    assert len(asked) == count


def test_arrivals_are_looked_up_singly_after_a_late_answer(start, monkeypatch):
    engine, clock = start(), SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(loads, "time", clock)
    monkeypatch.setattr(lookups, "time", clock)
    monkeypatch.setattr(gpucache.Client, "locate_async", lambda *_: Future())
    engine.add(PROMPT)
    clock.now_s = 0.3
    assert not engine.step()
    asked = spy(monkeypatch, gpucache.Client, "locate_async")
    for seed in range(1, 5):
        engine.add(prompt(2 * BLOCK, seed))
    assert len(asked) == 4


def test_a_step_waits_for_its_lookups_only_a_moment_in_all(start, monkeypatch):
    class Slow(Future):
        def exception(self, timeout):
            clock.now_s += min(timeout, 0.003)
            if timeout < 0.003:
                raise TimeoutError
            self.set_result(bytes(2))

    engine, clock = start(), SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(loads, "time", clock)
    monkeypatch.setattr(lookups, "time", clock)
    monkeypatch.setattr(gpucache.Client, "locate_async", lambda *_: Slow())
    for seed in range(8):
        engine.add(prompt(2 * BLOCK + 1, seed))
    clock.now_s = 10  # Each lookup is now stale, and is made again at its request's turn.
    assert engine.step() == 2 * BLOCK + 1
    assert clock.now_s == pytest.approx(10 + lookups.LOOKUP_WAIT_S)


def test_a_request_that_queued_for_long_hits_what_was_saved_meanwhile(start, monkeypatch):
    engine = start()
    job = engine.add(PROMPT)
    state = engine.scheduler.connector._scheduler._requests.states[job.request.request_id]
    state.lookup.queries[0].answers[0].result()
    start().generate(PROMPT)
    monkeypatch.setattr(loads, "_LOOKUP_LIFE_S", 0)
    engine.run()
    assert job.hit == 10 * BLOCK


@pytest.mark.usefixtures("_patient")
def test_a_steps_saves_are_one_batch_and_so_are_its_loads(start, monkeypatch):
    saves = spy(monkeypatch, gpucache.PagedKV, "save_batch")
    loaded = spy(monkeypatch, gpucache.PagedKV, "load_batch")
    for engine in (start(), start()):
        jobs = [engine.add(prompt(3 * BLOCK + 1, seed)) for seed in range(8)]
        engine.run()
    assert (len(saves[0]), [len(batch) for batch in loaded]) == (8, [8])
    assert [job.hit for job in jobs] == [3 * BLOCK] * 8


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layers", [("full",), ("full", "window")], ids=str)
def test_generated_blocks_are_saved_several_at_a_time_and_the_last_at_the_end(
    start, monkeypatch, layers, overlap
):
    saves = spy(monkeypatch, gpucache.PagedKV, "save_batch")
    job = start(layers, overlap=overlap).generate(PROMPT, 20 * BLOCK)
    whole_chains = [len(keys) for batch in saves for keys, _ in batch if len(keys) > 3]
    assert sorted(set(whole_chains)) == [10, 26, 30]
    assert start(layers).generate(job.tokens).hit == 30 * BLOCK


def test_a_busy_engine_gathers_the_saves_of_several_steps(start, monkeypatch):
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.save_queue.GATHER_S", 3600)
    engine, saves = start(), spy(monkeypatch, gpucache.PagedKV, "save_batch")
    busy, prompts = engine.add(prompt(2, 9), 400), [prompt(BLOCK + 1, seed) for seed in range(4)]
    for tokens in prompts:
        engine.run(until=engine.add(tokens).request.is_finished)
    assert not saves
    engine.scheduler.finish_requests(busy.request.request_id, RequestStatus.FINISHED_ABORTED)
    engine.run()
    assert len(saves) == 1
    assert [start().generate(tokens).hit for tokens in prompts] == [BLOCK] * 4


@pytest.mark.parametrize("event", ["reuse", "sleep"])
def test_a_gathered_save_comes_before_its_pages_reuse_or_not_at_all(start, monkeypatch, event):
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.save_queue.GATHER_S", 3600)
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.SAVE_GRACE_S", 30)
    monkeypatch.setattr(lookups, "LOOKUP_WAIT_S", 60)
    long = prompt(30 * BLOCK, 1)
    start().generate(long)  # A load of it takes all its pages in one step.
    engine = start(pages=34, changes={"scheduler_config.max_num_batched_tokens": 11 * BLOCK})
    engine.run(until=engine.add(PROMPT).request.is_finished)
    assert engine.scheduler.connector._scheduler.saves.queue.has_gathered
    if event == "sleep":
        engine.ranks[0].connector.unregister_kv_caches()
        engine.ranks[0].connector.restore_kv_caches()
        for tensor in engine.ranks[0].tensors.values():
            tensor.zero_()
    engine.generate(long if event == "reuse" else long[:5], 3)
    assert start().generate(PROMPT).hit == (10 * BLOCK if event == "reuse" else 0)


def test_no_save_is_gathered_while_the_next_step_could_need_its_pages(start, monkeypatch):
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.save_queue.GATHER_S", 3600)
    engine, saves = start(pages=40), spy(monkeypatch, gpucache.PagedKV, "save_batch")
    job = engine.add(PROMPT, 3)
    engine.run(until=lambda: job.request.num_output_tokens == 2)
    assert len(saves) == 1


def test_an_engine_that_may_never_step_again_saves_its_last_step_too(start):
    engine = start(core=CoreInCallersProcess)
    job = engine.add(PROMPT, 3 * BLOCK - 4)
    engine.run(until=job.request.is_finished)
    engine.close()
    assert start().generate(job.tokens).hit == 13 * BLOCK


@pytest.mark.parametrize("event", ["sleep", "new weights", "reuse"])
def test_last_blocks_are_not_saved_from_pages_that_changed_after_their_request(start, gate, event):
    engine = start(pages=34)
    job = engine.add(PROMPT, 3 * BLOCK)
    engine.run(until=lambda: job.request.num_output_tokens == 2 * BLOCK)
    engine.run(until=lambda: not engine.scheduler.connector.has_pending_push_work())
    engine.scheduler.finish_requests(job.request.request_id, RequestStatus.FINISHED_ABORTED)
    worker = engine.ranks[0].connector
    if event == "reuse":
        gate.clear()
        other = engine.add(prompt(30 * BLOCK, 1))
        engine.run(until=other.request.is_finished)
        gate.set()
    else:
        if event == "new weights":
            engine.write_weights(1)
            assert engine.scheduler.reset_prefix_cache()
        else:
            worker.unregister_kv_caches()
            worker.restore_kv_caches()
        for tensor in engine.ranks[0].tensors.values():
            tensor.zero_()
    engine.run()
    assert start().generate(job.tokens).hit == 10 * BLOCK
    if event == "new weights":
        assert engine.generate(job.tokens).hit == 0


@pytest.mark.usefixtures("_patient")
def test_an_engine_that_is_far_ahead_of_its_saves_sheds_new_ones(start, gate, monkeypatch):
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.SAVE_BACKLOG_S", 0)
    engine, prompts = start(), [prompt(2 * BLOCK + 1, seed) for seed in range(6)]
    gate.clear()
    for tokens in prompts:
        engine.run(until=engine.add(tokens).request.is_finished)
    engine.step()  # It brings the last prompt's save.
    gate.set()
    engine.run()
    assert engine.ranks[0].connector._worker._client.stats.faults == {"busy": 2}
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.SAVE_BACKLOG_S", 3600)
    assert [start().generate(tokens).hit for tokens in prompts] == [2 * BLOCK] * 4 + [0] * 2


@pytest.mark.parametrize(("always_load", "hit"), [(False, 0), (True, 10 * BLOCK)])
def test_a_hit_on_a_link_that_was_slow_is_declined_and_counted(
    start, monkeypatch, always_load, hit
):
    def slowly(costs, source, size_bytes, seconds, now):
        measured.append((source, size_bytes))
        loaded(costs, source, size_bytes, seconds + 1000, now)

    measured, loaded, logged = [], Costs.loaded, GpucacheConnector.build_kv_connector_stats()
    monkeypatch.setattr(Costs, "loaded", slowly)
    for seed in (1, 2):
        start(tp=2).generate(prompt(len(PROMPT), seed))
    engine = start(tp=2, options={"always_load": always_load, "data_path": "tcp"})
    assert engine.generate(PROMPT).hit == 0
    assert engine.generate(prompt(len(PROMPT), 1)).hit == 10 * BLOCK
    assert measured == [(gpucache.Source.TCP, 10 * engine.contracts()[0].block_bytes)]
    take = engine.scheduler.connector.get_kv_connector_stats

    def take_and_log():
        if stats := take():
            logged.aggregate(GpucacheConnector.build_kv_connector_stats(stats.data))
        return stats

    monkeypatch.setattr(engine.scheduler.connector, "get_kv_connector_stats", take_and_log)
    assert engine.generate(prompt(len(PROMPT), 2)).hit == hit
    declined = {name: count for name, count in logged.reduce().items() if "declined" in name}
    assert declined == ({} if hit else {"declined_hits": 1, "declined_tokens": 10 * BLOCK})


def test_always_load_must_be_a_boolean(start):
    with pytest.raises(gpucache.ConfigError, match="always_load must be true or false"):
        start(options={"always_load": "false"})
