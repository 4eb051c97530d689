"""Weights name themselves: at the start, and after resets, updates and sleep."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from toy_configs import BLOCK, engine_config
from toy_core import CoreInCallersProcess, NoCore
from toy_engine import prompt
from toy_rank import ToyWorker
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.worker.gpu_worker import Worker

from gpucache.engines.vllm.execution import calls
from gpucache.engines.vllm.execution.updates import _UPDATES
from gpucache.engines.vllm.identity.weights import weights_of
from gpucache.engines.vllm.scheduling import fallback, naming
from tests.support.servers import status

PROMPT, OTHER = prompt(10 * BLOCK + 5), prompt(10 * BLOCK + 5, 1)
WHOLE = 10 * BLOCK
NO_PREFIX_CACHE = {"cache_config.enable_prefix_caching": False}


def hits(engine, *prompts, **fields):
    return [engine.generate(each, **fields).hit for each in prompts]


def namings(engine):
    return engine.core.model_executor.calls.count("name_weights")


def test_without_a_revision_equal_weights_share_at_any_path_and_others_do_not(start):
    def hit(weights, path):
        options = {"revision": None, "namespace": "no revision"}
        engine = start(options=options, weights=weights, changes={"model_config.model": path})
        return engine.generate(PROMPT).hit

    assert [hit(1, "/a"), hit(1, "/b"), hit(2, "/a")] == [0, WHOLE, 0]


@pytest.mark.parametrize("rank", [0, 3])
def test_the_weights_of_every_rank_count(start, rank):
    start(tp=2, pp=2).generate(PROMPT)
    engine = start(tp=2, pp=2)
    engine.ranks[rank].worker.model.weight.fill_(1)
    assert engine.core.reset_prefix_cache()
    assert hits(engine, PROMPT) == [0]


@pytest.mark.parametrize("reset_connector", [False, True])
def test_after_a_write_and_a_reset_an_engine_shares_with_those_of_its_new_weights(
    start, reset_connector
):
    engine, third = start(), prompt(len(PROMPT), 2)
    engine.generate(PROMPT)
    start(weights=1).generate(third)
    engine.write_weights(1)
    assert engine.core.reset_prefix_cache(reset_connector=reset_connector)
    assert namings(engine) == 2
    assert hits(engine, PROMPT, OTHER, third) == [0, 0, WHOLE]
    assert namings(engine) == 2
    assert hits(start(weights=1), OTHER) == [WHOLE]
    assert hits(start(), PROMPT, OTHER) == [WHOLE, 0]


def test_a_reset_with_the_same_weights_loses_nothing(start):
    engine = start()
    job = engine.add(PROMPT, 2 * BLOCK)
    engine.run(until=lambda: job.computed)
    assert not engine.core.reset_prefix_cache(reset_connector=True)  # A request is running.
    engine.run()
    assert engine.core.reset_prefix_cache(reset_connector=True)
    assert hits(engine, job.tokens) == [12 * BLOCK]


def test_a_reset_during_a_save_mixes_no_weights(start, gate):
    engine = start()
    gate.clear()
    job = engine.add(PROMPT, 50)
    engine.run(until=lambda: job.request.num_output_tokens == 3)
    engine.write_weights(1)
    assert engine.core.reset_prefix_cache(reset_running_requests=True)
    engine.run(until=job.request.is_finished)
    gate.set()
    engine.run()
    assert start().generate(PROMPT).hit in (0, WHOLE)  # The toy checks every byte of a hit.
    assert hits(start(weights=1), PROMPT) == [WHOLE]


def test_a_reset_drops_the_answers_to_earlier_lookups(start):
    start().generate(PROMPT)
    engine = start()
    job = engine.add(PROMPT)
    engine.scheduler.connector.get_num_new_matched_tokens(job.request, 0)
    engine.write_weights(1)
    assert engine.core.reset_prefix_cache()
    engine.run()
    assert job.hit == 0


UPDATES = {
    "by name": lambda engine: engine.core.collective_rpc("reload_weights", args=(1,)),
    "by function": lambda engine: engine.core.collective_rpc(lambda w: w.model.weight.fill_(1)),
    "past the core": lambda engine: engine.ranks[0].worker.reload_weights(1),
    "and a reset that fails": lambda e: (e.write_weights(1), e.core.reset_prefix_cache()),
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_after_an_update_with_no_reset_only_kv_of_the_new_weights_is_saved(start, update, overlap):
    engine = start(overlap=overlap)
    running = engine.add(PROMPT, 20 * BLOCK)
    engine.run(until=lambda: running.request.num_output_tokens == 3)
    engine.checks_bytes = False  # vLLM itself goes on with the old KV.
    UPDATES[update](engine)
    engine.run()
    stale, clean = engine.generate(PROMPT + OTHER), engine.generate(OTHER)
    assert (stale.hit, clean.hit) == (WHOLE, 0)
    assert hits(start(), running.tokens, OTHER) == [WHOLE, 0]
    assert hits(start(weights=1), OTHER, stale.tokens) == [WHOLE, 0]


def test_a_hit_on_a_part_of_a_block_of_the_old_weights_is_not_saved(start):
    layers, changes = ("full", "mamba"), {"cache_config.prefix_match_unit": BLOCK // 4}
    engine = start(layers, changes=changes)
    engine.checks_bytes = False
    engine.generate(PROMPT[:13])
    engine.core.collective_rpc("reload_weights", args=(1,))
    assert hits(engine, PROMPT) == [12]
    assert hits(start(layers, changes=changes, weights=1), PROMPT) == [0]


def test_vllms_own_questions_to_its_workers_are_no_update(start):
    engine = start()
    engine.core.collective_rpc("check_health")
    engine.generate(PROMPT)
    assert namings(engine) == 1


def test_weights_that_could_not_be_read_are_tried_again_after_a_while(start, monkeypatch):
    start().generate(PROMPT)
    engine, clock = start(changes=NO_PREFIX_CACHE), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(naming, "time", clock)
    with mock.patch.object(calls, "weights_of", side_effect=torch.OutOfMemoryError):
        assert engine.core.reset_prefix_cache()
    assert hits(engine, PROMPT) == [0]
    clock.monotonic = lambda: naming._RETRY_S
    assert hits(engine, PROMPT) == [WHOLE]


def test_a_write_that_is_undone_before_the_engine_hears_of_it_saves_nothing_wrong(start):
    engine = start()
    engine.ranks[0].worker.reload_weights(1)
    engine.generate(PROMPT[: 4 * BLOCK + 1])
    engine.ranks[0].worker.reload_weights(0)
    engine.checks_bytes = False
    engine.generate(prompt(3), 3)
    assert engine.generate(PROMPT).hit == 4 * BLOCK
    assert hits(start(), PROMPT) == [0]


def test_weights_that_are_written_during_a_sleep_are_named_after_it(start):
    start(weights=1).generate(PROMPT)
    engine = start()
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    assert engine.core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.core.model_executor.is_sleeping = True
    early = engine.add(PROMPT)
    engine.step()
    assert engine.core.reset_prefix_cache()
    engine.core.model_executor.is_sleeping = False
    engine.write_weights(1)
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.run()
    assert (early.hit, namings(engine)) == (WHOLE, 2)


@pytest.mark.parametrize("resets_first", [False, True])
def test_a_program_with_the_tensors_may_write_while_vllms_cache_is_empty(start, resets_first):
    engine = start(core=CoreInCallersProcess)
    if resets_first:
        engine.generate(OTHER)
        assert engine.core.reset_prefix_cache()
    engine.write_weights(1)
    engine.generate(PROMPT)
    assert [start(weights=each).generate(PROMPT).hit for each in (0, 1)] == [0, WHOLE]


def test_weights_that_cannot_be_read_stop_the_cache_until_they_can(start):
    start().generate(PROMPT)
    engine = start(changes=NO_PREFIX_CACHE)
    model = engine.ranks[0].worker.model
    engine.core.collective_rpc(lambda _: model.register_buffer("w", torch.ones(1, device="meta")))
    assert hits(engine, PROMPT) == [0]
    engine.core.collective_rpc(lambda _: delattr(model, "w"))
    assert hits(engine, PROMPT) == [WHOLE]


def test_weights_that_vllm_hides_go_by_their_files_until_they_may_have_changed(start, tmp_path):
    def hidden(**options):
        changes = {"offload_config.prefetch.offload_group_size": 2, "instance_id": "9" * 20}
        changes |= {"model_config.model": str(tmp_path), **NO_PREFIX_CACHE}
        return start(changes=changes, options=options)

    no_revision = {"revision": None, "namespace": "hidden"}
    assert [hidden(**no_revision).generate(PROMPT).hit for _ in range(2)] == [0, 0]
    for content in ("first", "the second"):
        (tmp_path / "model.safetensors").write_text(content)
        assert [hidden().generate(PROMPT).hit for _ in range(2)] == [0, WHOLE]
    engine = hidden()
    assert engine.core.reset_prefix_cache()
    assert hits(engine, PROMPT) == [WHOLE]
    engine.core.collective_rpc(lambda _: None)
    assert hits(engine, PROMPT, PROMPT) == [0, WHOLE]


@pytest.mark.parametrize(
    "changes",
    [
        {"kernel_config.moe_backend": "deep_gemm_mega_moe"},
        {"parallel_config.data_parallel_size": 2},
    ],
    ids=str,
)
def test_experts_that_are_not_vllms_usual_ones_count_as_hidden(changes, monkeypatch):
    config = engine_config({}, changes)
    assert not weights_of(ToyWorker(config, 0), at_start=True).why_partial
    monkeypatch.setattr(type(config.model_config), "is_moe", True)
    assert "experts" in weights_of(ToyWorker(config, 0), at_start=True).why_partial


def test_a_scheduler_without_a_core_goes_by_its_revision_and_by_nothing_after_a_reset(start):
    start(core=NoCore).generate(PROMPT)
    engine = start(core=NoCore, changes=NO_PREFIX_CACHE)
    assert hits(engine, PROMPT) == [WHOLE]
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert hits(engine, PROMPT, PROMPT) == [0, WHOLE]


def test_an_adapter_that_is_replaced_in_place_stops_only_its_own_caching(start, tmp_path):
    (tmp_path / "adapter_model.safetensors").write_text("first")
    adapter = LoRARequest("a", 1, str(tmp_path))
    engine = start(changes=NO_PREFIX_CACHE)
    engine.core.add_lora(adapter)
    assert hits(engine, PROMPT, PROMPT, lora_request=adapter) == [0, WHOLE]
    assert namings(engine) == 1
    engine.core.add_lora(LoRARequest("a", 1, "/other", load_inplace=True))
    assert hits(engine, PROMPT, PROMPT, lora_request=adapter) == [0, 0]
    assert hits(engine, PROMPT, PROMPT) == [0, WHOLE]


def test_an_adapter_without_files_may_have_new_weights_after_a_reset(start):
    engine, adapter = start(changes=NO_PREFIX_CACHE), LoRARequest("a", 1, "/made/of/tensors")
    assert hits(engine, PROMPT, PROMPT, lora_request=adapter) == [0, WHOLE]
    assert engine.core.reset_prefix_cache()
    assert hits(engine, PROMPT, lora_request=adapter) == [0]


def test_vllms_worker_has_every_method_that_is_watched():
    assert all(hasattr(Worker, name) for name in [*_UPDATES, "add_lora"])


@pytest.mark.usefixtures("_patient")
class TestTheFirstReleasesBlocks:
    """real/test_weights.py has that release's own code store them."""

    @pytest.fixture
    def start_hub(self, start, request):
        def start_hub(*args, changes=(), options=(), **arguments):
            path = f"/hub/models--org--name/snapshots/{'0123456789' * 4}"
            options = {"revision": None, "namespace": request.node.name, **dict(options)}
            changes = {"model_config.model": path, **NO_PREFIX_CACHE, **dict(changes)}
            return start(*args, changes=changes, options=options, **arguments)

        return start_hub

    @pytest.fixture(autouse=True)
    def _stored(self, start_hub, server):
        """Moves what an engine saves to where the first release kept it."""
        engine = start_hub()
        request, (handshake,) = engine.generate(PROMPT).request, engine.handshakes.values()
        new, old = handshake.contracts[0], handshake.released_contracts[0]
        with server.connect(timeout=60) as client:
            keys = engine.keys(new, request)
            blocks = client.cache(new).get(keys)
            assert client.cache(old).put(old.keys_from_hashes(request.block_hashes), blocks) == 10
            client.cache(new).invalidate(keys)

    def test_they_hit_and_are_saved_again_for_any_path(self, start_hub):
        assert hits(start_hub(), PROMPT) == [WHOLE]
        assert hits(start_hub(changes={"model_config.model": "/copy"}), PROMPT) == [WHOLE]

    def test_they_miss_once_the_weights_have_changed(self, start_hub):
        engine = start_hub()
        engine.write_weights(1)
        assert engine.core.reset_prefix_cache()
        assert hits(engine, PROMPT) == [0]

    @pytest.mark.parametrize(
        "doubt",
        [
            {"options": {"revision": "typed"}},
            {"changes": {"load_config.load_format": "dummy"}},
            {"changes": {"load_config.load_format": "model_share"}},
            {"changes": {"model_config.model": "/local"}},
        ],
        ids=str,
    )
    def test_only_a_hubs_commit_has_any(self, start_hub, doubt):
        (handshake,) = start_hub(**doubt).handshakes.values()
        assert not handshake.released_contracts

    def test_a_prompt_with_media_does_not_look_for_them(self, start_hub):
        asking = start_hub().scheduler.connector._scheduler.loads.lookups.fallback
        text = SimpleNamespace(mm_features=[], prompt_embeds=None)
        others = {"mm_features": ["image"]}, {"prompt_embeds": torch.ones(1)}
        requests = [text, *(SimpleNamespace(**vars(text) | each) for each in others)]
        assert [asking.should_ask(each, asking.weights) for each in requests] == [
            True,
            False,
            False,
        ]

    def test_looking_for_them_in_vain_counts_one_miss_and_not_the_whole_prompt(
        self, start_hub, server
    ):
        def missed():
            return sum(status(server)["tenants"]["default"]["missed_blocks"].values())

        engine, before = start_hub(), missed()
        assert hits(engine, OTHER) == [0]
        assert missed() - before == 10 + 1

    def test_an_engine_that_finds_none_asks_seldom_until_it_does(self, start_hub, monkeypatch):
        monkeypatch.setattr(fallback, "_MOST_MISSES", 2)
        monkeypatch.setattr(fallback, "_ASK_EVERY", 4)
        engine = start_hub(changes={"kv_transfer_config.kv_role": "kv_consumer"})
        assert hits(engine, OTHER, OTHER, PROMPT, PROMPT, PROMPT) == [0, 0, 0, WHOLE, WHOLE]
