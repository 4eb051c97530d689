"""What the connector refuses or warns of at the start, given vLLM's real configs and layers."""

import contextlib
import dataclasses
import socket
from unittest import mock

import pytest
import toy_configs
import transformers
from toy_configs import BLOCK, VERSION
from toy_engine import prompt
from vllm.config import KVTransferConfig, MultiModalConfig, PoolerConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.model_executor.models import ModelRegistry
from vllm.v1.core.sched.interface import PauseState

import gpucache
from gpucache.engines.vllm.startup import causality
from gpucache.engines.vllm.startup.support import check_engine
from gpucache.testing import EmbeddedServer
from tests.support.members import Members
from tests.support.servers import status

PROMPT = prompt(10 * BLOCK + 5)
TWO_NODES = {"parallel_config.nnodes": 2}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "head_dim": 64}


def plain_config(changes=()):
    return toy_configs.engine_config({}, dict(changes))


def config_of(hf_config, path):
    hf_config.save_pretrained(path)
    with (
        mock.patch("vllm.triton_utils.HAS_TRITON", True),
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()),
    ):
        arguments = EngineArgs(str(path), skip_tokenizer_init=True, enforce_eager=True)
        config = arguments.create_engine_config()
    config.kv_transfer_config = plain_config().kv_transfer_config
    return config


@contextlib.contextmanager
def adding_layers_to(config):
    one_rank = mock.Mock(world_size=1, rank_in_group=0)
    with set_current_vllm_config(config), mock.patch.object(parallel_state, "_TP", one_rank):
        yield


def warnings_in(caplog):
    return [r.message for r in caplog.records if (r.name, r.levelname) == ("gpucache", "WARNING")]


def test_hrm_text_is_refused_by_its_architecture_and_by_its_layers(tmp_path):
    from vllm.model_executor.models.hrm_text import HrmTextAttention

    hf_config = transformers.HrmTextConfig(architectures=["HrmTextForCausalLM"], **SMALL)
    config = config_of(hf_config, tmp_path)
    with pytest.raises(gpucache.ConfigError, match="not causal: HrmTextForCausalLM"):
        check_engine(config)
    renamed = plain_config()
    with adding_layers_to(renamed):
        HrmTextAttention(config.model_config.hf_config, 0, "L", prefix="layers.0")
    with pytest.raises(gpucache.ConfigError, match=r"not causal: its layer layers\.0\.attn"):
        check_engine(renamed)


def test_one_encoder_layer_among_causal_ones_is_refused():
    config = plain_config({"cache_config.enable_prefix_caching": False})
    with adding_layers_to(config):
        Attention(1, 64, 1.0, prefix="layers.0")
        check_engine(config)
        EncoderOnlyAttention(1, 64, 1.0, prefix="layers.1")
    with pytest.raises(gpucache.ConfigError, match=r"layers\.1 has encoder_only attention"):
        check_engine(config)


@pytest.mark.skipif(VERSION < (0, 36), reason="older versions lack some of these models")
def test_vllm_still_has_the_architectures_that_are_refused_by_name():
    assert causality._NOT_CAUSAL.issubset(ModelRegistry.get_supported_archs())


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"canvas_length": 32}, "diffusion"),
        ({"is_encoder_decoder": True}, "encoder's output"),
        ({"rswa_window": 64}, "where the prompt ends"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoint_whose_config_is_not_causal_is_refused(fields, words):
    config = plain_config()
    model = config.model_config
    model.hf_config.update(fields)
    model.model_arch_config = model.get_model_arch_config()
    for cached in ("is_diffusion", "is_encoder_decoder"):
        vars(model).pop(cached, None)
    with pytest.raises(gpucache.ConfigError, match=f"not causal: .*{words}"):
        check_engine(config)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"attention_config.use_non_causal": True}, "use_non_causal"),
        (
            {
                "parallel_config.distributed_executor_backend": "external_launcher",
                "parallel_config.world_size": 2,
            },
            "each rank has a scheduler",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_cannot_work_is_refused(changes, words):
    with pytest.raises(gpucache.ConfigError, match=words):
        check_engine(plain_config(changes))


def test_a_model_may_pool_its_last_token_but_not_all():
    def pooling(kind):
        pooler = PoolerConfig(seq_pooling_type=kind)
        return {"model_config.runner_type": "pooling", "model_config.pooler_config": pooler}

    check_engine(plain_config(pooling("LAST")))
    with pytest.raises(gpucache.ConfigError, match="pools every token"):
        check_engine(plain_config(pooling("MEAN")))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("model_config", "is_diffusion"),
        ("model_config", "rswa_window"),
        ("attention_config", "use_non_causal"),
        ("compilation_config", "static_forward_context"),
        ("kv_transfer_config", "kv_load_failure_policy"),
    ],
)
def test_a_guard_raises_when_vllm_drops_its_field(owner, name, monkeypatch):
    part = getattr(config := plain_config(), owner)
    vars(part).pop(name, None)
    monkeypatch.delattr(type(part), name, raising=False)
    with pytest.raises(AttributeError, match=name):
        check_engine(config)


def test_under_multi_connector_only_the_parents_failure_policy_counts(start, monkeypatch):
    def start_under(parent_policy, own_policy):
        def engine_config(options, changes, plain=toy_configs.engine_config):
            config = plain(options, changes)
            child = dataclasses.asdict(config.kv_transfer_config)
            del child["engine_id"]
            config.kv_transfer_config = KVTransferConfig(
                kv_connector="MultiConnector",
                kv_role="kv_both",
                kv_load_failure_policy=parent_policy,
                kv_connector_extra_config={
                    "connectors": [child | {"kv_load_failure_policy": own_policy}]
                },
            )
            return config

        with monkeypatch.context() as patch:
            patch.setattr(toy_configs, "engine_config", engine_config)
            return start()

    with pytest.raises(gpucache.ConfigError, match='beside "MultiConnector"'):
        start_under("fail", "recompute")
    start_under("recompute", "fail").generate(PROMPT)
    assert start().generate(PROMPT).hit == 10 * BLOCK


def options_for(server):
    return {"address": server.address, "credentials": str(server.credentials)}


def test_workers_with_a_server_of_their_own_are_refused(start, own_server):
    for spread in (TWO_NODES, {"parallel_config.distributed_executor_backend": "ray"}):
        with pytest.raises(gpucache.ConfigError, match=r"nothing would hit; .* one fleet"):
            start(changes=spread, worker_options=options_for(own_server))


def test_a_local_server_on_each_node_is_enough_only_in_front_of_one_fleet(start, tmp_path, caplog):
    with Members(tmp_path) as fleet:
        shard, near, far = fleet.start("a"), *map(fleet.start_outsider, ["near", "far"])
        fleet.apply("a")
        options = options_for(shard) | {"address": fleet.location, "local": near.address}
        start(tp=2, changes=TWO_NODES, options=options, worker_options={"local": far.address})
        assert warnings_in(caplog) == []
        assert status(shard)["blocks"] == 0
        with pytest.raises(gpucache.ConfigError, match="nothing would hit"):
            start(
                changes=TWO_NODES,
                options=options | {"address": near.address, "local": None},
                worker_options={"address": fleet.location, "local": far.address},
            )
        fleet.kill("a")  # Now the worker's marker reaches only its local server.
        start(changes=TWO_NODES, options=options, worker_options={"local": far.address})
        assert "cannot check" in warnings_in(caplog)[-1]


@pytest.mark.parametrize("down", ["options", "worker_options"])
def test_a_server_that_is_down_gives_a_warning_and_no_refusal(start, server, down, caplog):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        gone = {"address": f"127.0.0.1:{refusing.getsockname()[1]}"}
        start(tp=2, changes=TWO_NODES, **{"worker_options": options_for(server), down: gone})
    assert sum("cannot check" in each for each in warnings_in(caplog)) == 1


def test_workers_that_may_only_read_give_a_warning_and_no_refusal(start, caplog):
    changes = TWO_NODES | {"kv_transfer_config.kv_role": "kv_consumer"}
    acl = """
        [[acl]]
        identity = "default"
        tenant = "default"
        permissions = ["read"]
        namespaces = ["default"]
    """
    with EmbeddedServer("16MiB", config=acl) as server:
        # An engine that outlived its server would warn of that during the next test.
        start(server=server, changes=changes).close()
    assert sum("cannot check" in each for each in warnings_in(caplog)) == 1


def test_vllms_side_effects_are_each_warned_of_once(start, monkeypatch, caplog):
    start(tp=2)
    assert warnings_in(caplog) == []
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    config = plain_config({"model_config.multimodal_config": MultiModalConfig()})
    config._resolve_mm_embedding_inputs()
    start(tp=2, changes={"model_config.multimodal_config": config.model_config.multimodal_config})
    topics = ["enable_mm_embeds", 'pause(mode="keep")', "expandable_segments"]
    assert all(topic in text for topic, text in zip(topics, warnings_in(caplog), strict=True))


def test_a_pause_that_keeps_requests_raises_while_one_loads_and_can_be_repeated(start, gate):
    """Once vLLM can do this, the warning should go."""
    start().generate(PROMPT)
    engine = start()
    gate.clear()
    job, scheduler = engine.add(PROMPT), engine.scheduler
    engine.run(until=lambda: job.request.status.name == "WAITING_FOR_REMOTE_KVS")
    scheduler.set_pause_state(PauseState.PAUSED_ALL)
    with pytest.raises(RuntimeError, match="waiting for remote KV"):
        scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    gate.set()
    scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.run()
    assert job.hit == 10 * BLOCK
    assert scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
