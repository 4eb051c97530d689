"""Windows and recurrent states are stored where a request can resume, and hold their pages."""

import pytest
from toy_configs import BLOCK
from toy_engine import prompt

from gpucache.engines.vllm.scheduling.groups import FullGroup

PROMPT = prompt(20 * BLOCK + 5)
CHUNKS = {"scheduler_config.max_num_batched_tokens": 4 * BLOCK}
HYBRIDS = [("full", "window"), ("full", "narrow window"), ("full", "mamba", "mamba")]
hybrids = pytest.mark.parametrize("layers", HYBRIDS, ids="+".join)


def stored_blocks(server, engine, job):
    """Of the group without full attention."""
    groups = engine.scheduler.connector._scheduler._requests.groups
    (contract,) = next(each for each in groups if not isinstance(each, FullGroup)).contracts
    with server.connect(timeout=60) as client:
        flags = client.cache(contract).contains(engine.keys(contract, job.request))
    return [block for block, is_stored in enumerate(flags) if is_stored]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("kind", "blocks"), [("window", [17, 18, 19, 25, 26, 27]), ("mamba", [19, 27])]
)
def test_only_the_ends_of_a_prompt_and_of_its_answer_are_stored(
    start, server, kind, blocks, overlap
):
    engine = start(("full", kind), overlap=overlap, changes=CHUNKS)
    assert stored_blocks(server, engine, engine.generate(PROMPT, 8 * BLOCK + 9)) == blocks
    assert engine.holds_nothing()


def test_gemmas_layers_at_50k_tokens_store_little_more_than_the_next_turn_needs(
    start, own_server, monkeypatch
):
    monkeypatch.setattr("toy_configs.WINDOW", 1024)
    changes = {
        "model_config.max_model_len": 51_200,
        "scheduler_config.max_num_batched_tokens": 8192,
    }
    terms = {"server": own_server, "pages": 12_000, "changes": changes}
    first, second = (start((*["window"] * 5, "full"), **terms) for _ in range(2))
    turn = first.generate(prompt(50_000), BLOCK + 1)
    with own_server.connect(timeout=60) as client:
        stored = sum(
            sum(client.cache(each).contains(first.keys(each, turn.request)))
            for each in first.contracts()
        )
    needed = (50_016 + 5 * 1024) // BLOCK
    assert needed <= stored <= 1.01 * needed
    assert second.generate(turn.tokens + prompt(9, 1)).hit == 50_016


@hybrids
@pytest.mark.parametrize("overlap", [False, True])
def test_a_chats_next_turn_hits_wherever_the_answer_ends(start, layers, overlap):
    first, second = (start(layers, overlap=overlap) for _ in range(2))
    for seed, new_tokens in enumerate([1, 27, 28, 29, 37, 43, 44, 59]):
        turn = first.generate(prompt(4 * BLOCK + 5, seed), new_tokens)
        unit = 2 * BLOCK if "narrow window" in layers else BLOCK
        computed = (len(turn.tokens) - 1) // unit * unit
        assert second.generate(turn.tokens + prompt(9, 1)).hit == computed, new_tokens


@hybrids
def test_a_prompt_that_ends_with_a_block_hits_again_and_in_a_longer_one(start, layers):
    whole = PROMPT[: 20 * BLOCK]
    start(layers).generate(whole)
    unit = 2 * BLOCK if "narrow window" in layers else BLOCK
    assert start(layers).generate(whole).hit == 20 * BLOCK - unit
    assert start(layers).generate(PROMPT).hit == 20 * BLOCK


@hybrids
@pytest.mark.parametrize("changes", [{}, CHUNKS], ids=["one step", "chunks"])
def test_the_second_request_behind_a_system_prompt_stores_the_fork(start, layers, changes):
    system = prompt(10 * BLOCK + 3)
    chats = [system + prompt(9 * BLOCK, seed) for seed in (1, 2, 3)]
    hits = [start(layers, changes=changes).generate(each).hit for each in chats]
    assert hits == [0, 0, 10 * BLOCK]


@hybrids
def test_a_fork_that_only_the_engines_own_cache_shows_is_stored_too(start, gate, layers):
    system, engine = prompt(10 * BLOCK + 3), start(layers)
    gate.clear()
    for seed in (1, 2):
        engine.run(until=engine.add(system + prompt(9 * BLOCK, seed)).request.is_finished)
    gate.set()
    engine.run()
    assert start(layers).generate(system + prompt(9 * BLOCK, 3)).hit == 10 * BLOCK


def test_a_model_of_windows_alone_stores_every_block_since_nothing_shows_it_a_fork(start):
    start(("window",), changes=CHUNKS).generate(PROMPT)
    assert start(("window",)).generate(PROMPT[: 7 * BLOCK + 1]).hit == 7 * BLOCK


@pytest.mark.parametrize(
    ("gone", "hit"), [(range(17), 20), ([19], 19), ([12, 15, 18], 12)], ids=str
)
def test_a_window_needs_only_the_blocks_that_it_sees(start, server, gone, hit):
    engine = start(("window",))
    job, (contract,) = engine.generate(PROMPT), engine.contracts()
    with server.connect(timeout=60) as client:
        keys = engine.keys(contract, job.request)
        client.cache(contract).invalidate([keys[each] for each in gone])
    assert start(("window",)).generate(PROMPT).hit == hit * BLOCK


ZEROED = pytest.mark.parametrize("layers", [("mla", "indexer"), ("full", "mamba")], ids="+".join)


@ZEROED
def test_a_slow_save_is_not_torn_by_a_vllm_that_zeroes_reused_pages(
    start, gate, layers, monkeypatch
):
    """The save goes on exactly when the worker has been told of the reuse."""
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.SAVE_GRACE_S", 30)
    engine = start(layers, pages=36)
    gate.clear()
    engine.run(until=engine.add(PROMPT).request.is_finished)
    engine.step()
    worker = engine.ranks[0].connector._worker
    end_saves = worker._end_saves_of
    monkeypatch.setattr(worker, "_end_saves_of", lambda pages: (gate.set(), end_saves(pages)))
    engine.generate(prompt(5, 1), 25 * BLOCK)
    assert gate.is_set()
    assert start(layers).generate(PROMPT).hit == 20 * BLOCK


@ZEROED
@pytest.mark.parametrize("needer", ["running", "waiting"])
def test_a_save_that_hangs_gives_up_its_pages_to_a_request(
    start, gate, layers, needer, monkeypatch
):
    monkeypatch.setattr("gpucache.engines.vllm.scheduling.saves.MOST_WITHHELD_S", 0)
    engine = start(layers, pages=36)
    gate.clear()
    engine.run(until=engine.add(PROMPT).request.is_finished)
    job = (
        engine.add(prompt(5, 1), 25 * BLOCK) if needer == "running" else engine.add(prompt(400, 1))
    )
    engine.run(until=job.request.is_finished)
    assert not job.request.num_preemptions
    gate.set()
    engine.run()
    assert engine.holds_nothing()


@hybrids
def test_held_pages_do_not_make_a_reset_fail(start, gate, layers, monkeypatch):
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.RESET_GRACE_S", 0)
    engine = start(layers)
    gate.clear()
    job = engine.add(PROMPT, 9 * BLOCK)
    engine.run(until=lambda: job.request.num_output_tokens == 3 * BLOCK)
    assert engine.scheduler.connector._scheduler.saves.holds_pages
    assert engine.core.reset_prefix_cache(reset_running_requests=True)
    gate.set()
    engine.run()
    assert engine.holds_nothing()
    assert start(layers).generate(job.tokens).hit == 28 * BLOCK + BLOCK * (layers != HYBRIDS[1])


@hybrids
def test_a_reset_lets_the_saves_that_hold_pages_finish(start, layers):
    engine = start(layers)
    engine.run(until=engine.add(PROMPT).request.is_finished)
    assert engine.core.reset_prefix_cache()
    assert engine.generate(PROMPT).hit == 20 * BLOCK


def test_with_finer_hashes_a_state_is_still_stored_at_a_whole_block(start):
    changes = {"cache_config.prefix_match_unit": BLOCK // 4}
    start(("full", "mamba"), changes=changes).generate(PROMPT)
    assert start(("full", "mamba"), changes=changes).generate(PROMPT).hit == 20 * BLOCK
