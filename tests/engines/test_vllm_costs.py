"""The connector takes a hit only as far as loading beats computing. The model is Llama-3-8B."""

import numpy as np
import pytest

from gpucache import EngineBlockContract, Source
from gpucache.engines.vllm.scheduling.costs import Costs
from gpucache.engines.vllm.scheduling.groups import Group
from gpucache.engines.vllm.wait_budget import WaitBudget

SHAPE = {"layers": 32, "kv_heads": 8, "head_dim": 128, "block_tokens": 16}
CONTRACT = EngineBlockContract(model="m", revision="r", dtype="bfloat16", **SHAPE)
FULL = Group(0, [CONTRACT], 16, lambda tokens: 0)
WINDOW = Group(0, [CONTRACT], 16, lambda tokens: max(0, tokens - 128))
GB = 10**9


def measured(**gb_per_s):
    costs = Costs()
    costs.computed(8192, 0.23)
    for name, rate in gb_per_s.items():
        for _ in range(2):
            costs.loaded(Source[name], GB, 1 / rate, now=0)
    return costs


def choose(costs, *runs, now=1, group=FULL):
    """Each run is a source and a number of tokens."""
    sources = np.concatenate([np.full(tokens // 16, source, np.uint8) for source, tokens in runs])
    return costs.choose([group], [sources], 0, now)


def test_every_hit_is_taken_until_both_rates_are_measured():
    only_loads = Costs()
    only_loads.loaded(Source.TCP, GB, 100, now=0)
    for costs in (Costs(), only_loads, measured(COLD=0.01)):
        assert choose(costs, (Source.TCP, 8192)).tokens == 8192


@pytest.mark.parametrize(("gb_per_s", "tokens"), [(1, 0), (4, 0), (6, 8192), (40, 8192)])
def test_a_hit_is_taken_if_its_source_beats_the_gpu(gb_per_s, tokens):
    hit = choose(measured(TCP=gb_per_s), (Source.TCP, 8192), (Source.ABSENT, 64))
    assert (hit.tokens, hit.offered_tokens) == (tokens, 8192)


def test_a_hit_ends_before_a_slow_source_unless_enough_follows_it():
    costs = measured(SHARED=40, COLD=0.5)
    assert choose(costs, (Source.SHARED, 4096), (Source.COLD, 4096)).tokens == 4096
    hit = choose(costs, (Source.SHARED, 4096), (Source.COLD, 64), (Source.SHARED, 4096))
    assert hit.tokens == 8256
    assert hit.size_bytes == {Source.SHARED: 1 << 30, Source.COLD: 8 << 20}


def test_a_window_pays_on_a_slow_link_since_little_of_it_is_loaded():
    assert choose(measured(TCP=1), (Source.TCP, 8192), group=WINDOW).tokens == 8192


def test_a_burst_on_a_fast_link_is_loaded_whole():
    costs = measured(SHARED=40)
    for number in range(64):
        hit = choose(costs, (Source.SHARED, 1024))
        assert hit.tokens == 1024
        costs.will_load(str(number), hit.size_bytes, now=1)


def test_a_burst_that_fills_the_link_keeps_the_gpu_busy_too():
    costs, loaded = measured(TCP=6), []
    for number in range(40):
        if (hit := choose(costs, (Source.TCP, 8192))).tokens:
            costs.will_load(str(number), hit.size_bytes, now=1)
            loaded.append(str(number))
        else:
            costs.will_compute(8192)
    assert 20 < len(loaded) < 25  # The link is 1.3 times as fast as the GPU.
    costs.next_step()
    assert not choose(costs, (Source.TCP, 8192)).tokens
    for name in loaded:
        costs.load_ended(name)
    assert choose(costs, (Source.TCP, 8192)).tokens


@pytest.mark.parametrize(("loads", "is_taken"), [(5, True), (12, False)])
def test_a_queue_empties_during_a_long_step_but_one_that_is_never_reported_does_not(
    loads, is_taken
):
    costs = measured(TCP=8)
    for number in range(loads):
        costs.will_load(str(number), {Source.TCP: GB}, now=1)
    assert not choose(costs, (Source.TCP, 8192), now=1).tokens
    assert bool(choose(costs, (Source.TCP, 8192), now=4).tokens) == is_taken


def test_a_slow_source_is_tried_again_by_one_load_and_forgiven_if_it_is_fast():
    costs = measured(TCP=1)
    assert not choose(costs, (Source.TCP, 8192), now=9).tokens
    trial = choose(costs, (Source.TCP, 8192), now=11)
    assert trial.tokens
    costs.will_load("trial", trial.size_bytes, now=11)
    assert not choose(costs, (Source.TCP, 8192), now=11).tokens
    costs.load_ended("trial")
    costs.loaded(Source.TCP, GB, 0.1, now=11.1)
    assert choose(costs, (Source.TCP, 8192), now=11.2).tokens


@pytest.mark.parametrize("head", [0, 4096])
def test_a_trial_of_a_slow_source_loads_a_second_of_a_long_hit(head):
    costs, runs = measured(SHARED=40, TCP=1), [(Source.SHARED, head), (Source.TCP, 32768)]
    trial = choose(costs, *runs, now=11)
    assert trial.size_bytes[Source.TCP] == pytest.approx(GB, rel=0.02)
    assert (trial.tokens - head, trial.offered_tokens) == (7680, head + 32768)
    costs.loaded(Source.TCP, trial.size_bytes[Source.TCP], 1, now=12)
    assert choose(costs, *runs, now=13).tokens == head


@pytest.mark.parametrize(("latency_s", "gb_per_s"), [(0.15, 6), (0.3, 8)])
def test_a_few_trials_show_that_a_source_which_is_slow_to_start_pays(latency_s, gb_per_s):
    costs, hit = measured(COLD=0.4), (Source.COLD, 65536)
    for now in (31, 62, 93, 124):
        size = choose(costs, hit, now=now).size_bytes[Source.COLD]
        costs.loaded(Source.COLD, size, latency_s + size / GB / gb_per_s, now)
    assert choose(costs, hit, now=125).tokens == 65536


def test_one_stall_or_many_tiny_loads_do_not_make_the_shared_path_look_slow():
    costs = measured()
    for seconds in (0.6, *[0.002] * 10):
        costs.loaded(Source.SHARED, CONTRACT.block_bytes, seconds, now=0)
        assert choose(costs, (Source.SHARED, 8192)).tokens


@pytest.mark.parametrize("source", [Source.SHARED, Source.TCP])
def test_the_fixed_time_of_short_loads_does_not_decline_a_long_one(source):
    costs = measured()
    for _ in range(16):
        costs.loaded(source, 16 * CONTRACT.block_bytes, 0.025, now=0)
    assert choose(costs, (source, 32768)).tokens
    assert bool(choose(costs, (source, 256)).tokens) == (source is Source.SHARED)


def test_a_shared_path_that_stays_slow_is_declined():
    costs = measured()
    for _ in range(16):
        costs.loaded(Source.SHARED, GB, 0.5, now=0)
    assert not choose(costs, (Source.SHARED, 8192)).tokens


def test_waiting_whenever_the_budget_allows_takes_a_hundredth_of_the_time():
    budget, waited_s = WaitBudget(0.05), []
    for step in range(10_001):
        waited_s.append(budget.left_s(step / 100))
        budget.spend(waited_s[-1])
    assert waited_s[0] == max(waited_s) == 0.05
    assert sum(waited_s[1:]) == pytest.approx(1)
    assert budget.left_s(10**6) == 0.05
