"""SGLang's whole server, with tiny random weights. Most tests share one engine."""

import base64
import functools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import safetensors.torch
import torch
from engines import HIT, WAIT_S, fail_naming, prompt, write_model
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.utils import MultiprocessingSerializer

import gpucache
from gpucache.engines.sglang import tensors
from gpucache.engines.sglang.model import check_causal
from tests.support.servers import eventually

WEIGHT = "model.layers.0.input_layernorm.weight"
SHARED = prompt("stored by the first engine")


@pytest.fixture(autouse=True)
def context():
    """An engine has its own settings, and must not inherit any."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`b` differs from `a` in one tensor only."""
    folder = tmp_path_factory.mktemp("models")
    write_model(folder / "a")
    write_model(folder / "b", alter=lambda model: model.get_parameter(WEIGHT).neg_())
    return folder


@pytest.fixture(scope="module")
def first_answer(start_engine, engine_options, models):
    """What an engine that has since ended answered from its own cache.

    It stored the prompt without a revision, and then again with one.
    """
    with start_engine(shutil.copytree(models / "a", models / "served")) as engine:
        assert engine.hits(SHARED) == 0
        hit, answer = engine.ask(SHARED)
        engine.attach(engine_options | {"revision": "1"})
        engine.flush()
        assert (hit, engine.hits(SHARED)) == (HIT, 0)
    return answer


@pytest.fixture
def tokens(request):
    return prompt(request.node.name)


def write_directly(scheduler):
    scheduler.tp_worker.model_runner.model.get_parameter(WEIGHT).data.neg_()


def from_disk(engine, models, **more):
    engine.update(models / "b", **more)


def from_tensor(engine, models):
    weight = safetensors.torch.load_file(models / "b/model.safetensors")[WEIGHT]
    engine.post("begin_weight_update")
    packed = engine.inside(pack, weight.tolist())
    engine.post("update_weights_from_tensor", serialized_named_tensors=[packed])
    engine.post("end_weight_update")


def pack(_, values):
    """Only a process of the server's own family may pass it a tensor."""
    data = MultiprocessingSerializer.serialize([(WEIGHT, torch.tensor(values))])
    return base64.b64encode(data).decode()


def directly(engine, _):
    engine.inside(write_directly)
    engine.flush()


def directly_in_a_session(engine, _):
    engine.flush()
    engine.post("begin_weight_update")
    engine.inside(write_directly)
    engine.post("end_weight_update")


def while_released(engine, _):
    engine.post("release_memory_occupation")
    engine.inside(write_directly)
    engine.post("resume_memory_occupation")


def backend_of(scheduler):
    return scheduler.tree_cache.cache_controller.storage_backend


def alter_saves(scheduler, on):
    """Makes the backend store the negation of each page, and leaves the engine's own as it is."""
    backend, pool = backend_of(scheduler), scheduler.tree_cache.cache_controller.storage_host_pool
    save = backend.batch_set_v1

    def altered(*arguments):
        pool.kv_buffer.neg_()
        try:
            return save(*arguments)
        finally:
            pool.kv_buffer.neg_()

    if on:
        backend.batch_set_v1 = altered
    else:
        del backend.batch_set_v1


def hold_calls(scheduler, name):
    """Keeps SGLang's thread from entering this method of the backend until `let_calls_go`."""
    backend, scheduler.gate = backend_of(scheduler), threading.Barrier(2)
    method = getattr(backend, name)

    def held(*arguments):
        delattr(backend, name)
        scheduler.gate.wait()
        return method(*arguments)

    setattr(backend, name, held)


def is_held(scheduler):
    return scheduler.gate.n_waiting == 1


def let_calls_go(scheduler):
    scheduler.gate.wait()


def discard_on_release(scheduler, on):
    """A CPU has no memory saver, so this stands in for one that keeps no copy of the weights."""
    weight = scheduler.tp_worker.model_runner.model.get_parameter(WEIGHT)
    saver = Mock(enabled=on)
    saver.pause.side_effect = lambda tag: on and tag == "weights" and weight.data.fill_(0.5)
    scheduler.weight_updater.memory_saver_adapter = saver


def name_changes(scheduler, path, value):
    """Whether the weights' name changes while the first layer has this attribute."""
    runner = scheduler.tp_worker.model_runner
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, runner.model.model.layers[0])
    before = tensors.name_rank([runner])
    with patch.object(owner, name, value, create=True):
        return tensors.name_rank([runner]) != before


def why_hidden_without_weight(scheduler):
    runner = scheduler.tp_worker.model_runner
    with patch.dict(runner.model.model.layers[0].mlp.down_proj._parameters, clear=True):
        return tensors.why_hidden([runner])


def refusal_of_layer(scheduler, name, value):
    runner = scheduler.tp_worker.model_runner
    with patch.dict(vars(layer := runner.model.model.layers[1].self_attn.attn), {name: value}):
        if value is None:
            delattr(layer, name)
        try:
            check_causal(runner.model_config, runner.model)
        except (gpucache.ConfigError, AttributeError) as error:
            return str(error)
    return None


def watched_requests(scheduler):
    return {kind.__name__ for kind in scheduler._gpucache_watch._watched}


def test_other_weights_at_the_same_path_and_revision_miss(start_engine, models, first_answer):
    """`first_answer` ran the weights `a` at this path."""
    shutil.copytree(models / "b", models / "served", dirs_exist_ok=True)
    with start_engine(models / "served", revision="1") as engine:
        hit, answer = engine.ask(SHARED)
        assert (hit, answer != first_answer) == (0, True)
        engine.update(models / "a")
        assert engine.ask(SHARED) == (HIT, first_answer)


class TestOneEngine:
    @pytest.fixture(scope="class")
    def running(self, start_engine, models, first_answer):
        flags = ["--served-model-name", "other", "--context-length", 512]
        with start_engine(models / "a", *flags) as engine:
            yield engine

    @pytest.fixture
    def engine(self, running, models):
        yield running
        running.update(models / "a")

    def test_a_fresh_process_hits_at_another_path_and_answers_alike(self, engine, first_answer):
        assert engine.ask(SHARED) == (HIT, first_answer)

    def test_altered_blocks_change_the_answer(self, engine, tokens):
        engine.inside(alter_saves, True)
        assert engine.hits(tokens) == 0
        engine.inside(alter_saves, False)
        own = engine.ask(tokens)
        engine.flush()
        loaded = engine.ask(tokens)
        assert own[0] == loaded[0] == HIT
        assert [token for _, token in own[1]] != [token for _, token in loaded[1]]

    @pytest.mark.parametrize(
        "change", [from_disk, from_tensor, directly, directly_in_a_session, while_released]
    )
    def test_new_weights_have_blocks_of_their_own(self, engine, models, tokens, change):
        later = tokens[::-1]
        assert engine.hits(tokens) == 0
        change(engine, models)
        assert (engine.hits(tokens), engine.hits(later)) == (0, 0)
        answer = engine.ask(later)
        engine.update(models / "a")
        assert (engine.hits(tokens), engine.hits(later)) == (HIT, 0)
        engine.update(models / "b")
        assert engine.ask(later) == answer

    def test_an_update_without_a_flush_saves_nothing_until_one(self, engine, models, tokens):
        longer = tokens + tokens
        engine.ask(tokens)
        from_disk(engine, models, flush_cache=False)
        assert engine.hits(longer) == HIT  # SGLang computes on top of the old weights' KV.
        assert "saves nothing for it until its cache is flushed" in engine.log
        engine.update(models / "a")
        assert engine.hits(longer) == HIT
        engine.update(models / "b")
        engine.ask(tokens)
        engine.flush()
        assert engine.hits(longer) == HIT

    def test_a_new_version_announces_a_direct_write(self, engine, tokens):
        engine.flush()
        engine.inside(write_directly)
        engine.post("update_weight_version", new_version="written")
        engine.ask(tokens)
        engine.inside(write_directly)
        engine.flush()
        assert engine.hits(tokens) == 0

    def test_equal_weights_go_on_sharing(self, engine, models, tokens):
        engine.ask(tokens)
        engine.update(models / "a", weight_version="2")
        assert engine.hits(tokens) == HIT
        engine.post("release_memory_occupation")
        engine.post("resume_memory_occupation")
        assert engine.hits(tokens) == HIT
        engine.post("update_weights_from_disk", ok=False, model_path=str(models))
        assert engine.hits(tokens[::-1]) == 0
        engine.flush()
        assert engine.hits(tokens[::-1]) == HIT

    def test_a_page_queued_across_an_update_is_not_saved(self, engine, models, tokens):
        engine.inside(hold_calls, "batch_set_v1")
        engine.post("generate", input_ids=tokens, sampling_params={"max_new_tokens": 1})
        eventually(lambda: engine.inside(is_held), WAIT_S)
        engine.post("update_weights_from_disk", ok=False, model_path=str(models / "b"))
        engine.inside(let_calls_go)
        engine.flush()
        assert engine.hits(tokens) == 0

    def test_a_lookup_from_before_an_update_loads_nothing_after_it(self, engine, models, tokens):
        engine.ask(tokens)
        engine.flush()
        engine.inside(hold_calls, "batch_get_v1")
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(engine.post, "generate", input_ids=tokens)
            eventually(lambda: engine.inside(is_held), WAIT_S)
            engine.post("pause_generation", mode="in_place")
            from_disk(engine, models, flush_cache=False)
            engine.inside(let_calls_go)
            engine.post("continue_generation", torch_empty_cache=False)
        assert reply.result().json()["meta_info"]["cached_tokens"] == 0
        engine.flush()

    def test_a_failure_to_name_the_weights_is_a_miss_until_a_flush(self, engine, tokens):
        engine.ask(tokens)
        engine.inside(fail_naming, True)
        engine.flush()
        engine.inside(fail_naming, False)
        assert engine.hits(tokens) == 0
        engine.flush()
        assert engine.hits(tokens) == HIT

    def test_discarded_weights_get_no_name(self, engine, tokens):
        engine.inside(discard_on_release, True)
        engine.post("release_memory_occupation")
        engine.post("resume_memory_occupation")
        engine.inside(discard_on_release, False)
        engine.ask(tokens)
        engine.flush()
        assert engine.hits(tokens) == 0

    def test_the_updates_that_need_a_gpu_are_watched_too(self, running):
        paths = ["UpdateWeightsFromDistributed", "UpdateWeightsFromIPC", "PluginWeightUpdate"]
        assert {f"{each}ReqInput" for each in paths} < running.inside(watched_requests)

    @pytest.mark.parametrize(
        ("path", "value", "matters"),
        [
            ("self_attn.attn.k_scale", 0.5, True),
            ("self_attn.w_kc", torch.ones(2), True),
            ("mlp.down_proj.quant_method.w2_packed", SimpleNamespace(data=torch.ones(2)), True),
            ("mlp.gate_up_lora_a_weights", torch.ones(2), False),
            ("mlp.down_proj.workspace", torch.ones(2), False),
            ("self_attn.rotary_emb.cos_sin_cache", torch.ones(2), False),
        ],
        ids=lambda each: each if isinstance(each, str) else "",
    )
    def test_weights_outside_the_parameters_count(self, running, path, value, matters):
        assert running.inside(name_changes, path, value) == matters

    def test_a_layer_whose_weights_cannot_be_found_is_noticed(self, running):
        assert "layers.0.mlp.down_proj keeps" in running.inside(why_hidden_without_weight)

    @pytest.mark.parametrize(
        ("name", "value", "complaint"),
        [
            ("attn_type", AttentionType.DECODER_BIDIRECTIONAL, "not causal self-attention"),
            ("attn_type", AttentionType.ENCODER_ONLY, "not causal self-attention"),
            ("is_cross_attention", True, "not causal self-attention"),
            ("attn_type", None, "has no attribute 'attn_type'"),
        ],
    )
    def test_a_layer_that_is_not_causal_is_refused(self, running, name, value, complaint):
        assert complaint in running.inside(refusal_of_layer, name, value)
