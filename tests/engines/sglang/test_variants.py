"""Engines with several ranks, adapters, drafts or hidden weights. Each test starts its own."""

import ctypes
import json
import mmap
from unittest.mock import Mock, patch

import pytest
import safetensors.torch
import torch
from engines import HIT, fail_naming, prompt, write_model
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput

pytestmark = pytest.mark.release
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
MLA = {
    "kv_lora_rank": 32,
    "q_lora_rank": None,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "moe_layer_freq": 1,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 2.0,
        "original_max_position_embeddings": 512,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}


@pytest.fixture(autouse=True)
def context():
    """An engine has its own settings, and must not inherit any."""


@pytest.fixture
def tokens(request):
    return prompt(request.node.name)


def second_half_of_mlp(model):
    model.model.layers[0].mlp.up_proj.weight[64:].neg_()


def last_expert(model):
    model.model.layers[0].mlp.experts.down_proj[-1].neg_()


def weights_name(scheduler):
    return scheduler.tree_cache.cache_controller.storage_backend._identity.weights("save")


@pytest.mark.parametrize(
    ("flags", "kind", "config"),
    [
        (["--tp-size", 2], "llama", {}),
        (["--pp-size", 2], "llama", {}),
        (["--tp-size", 2], "deepseek_v2", MLA),
    ],
    ids=["tensor", "pipeline", "MLA"],
)
def test_ranks_share_one_name_that_covers_each_ranks_weights(
    start_engine, tmp_path, tokens, flags, kind, config
):
    """The two models differ only in what one rank holds."""
    one = write_model(tmp_path / "one", kind=kind, **config)
    other = write_model(tmp_path / "other", kind=kind, alter=second_half_of_mlp, **config)
    with start_engine(one, *flags) as engine:
        assert engine.hits(tokens) == 0
        own = engine.ask(tokens)
    with start_engine(other, *flags) as engine:
        assert engine.hits(tokens) == 0
        assert engine.inside(weights_name, rank=0) == engine.inside(weights_name, rank=1)
        engine.update(one)
        engine.flush()
        assert engine.ask(tokens) == own


def test_an_expert_on_another_rank_counts(start_engine, tmp_path):
    """SGLang cannot run this model on a CPU, so the test compares names."""
    one = write_model(tmp_path / "one", kind="qwen3_moe", **MOE)
    other = write_model(tmp_path / "other", kind="qwen3_moe", alter=last_expert, **MOE)
    with start_engine(one, "--tp-size", 2, "--ep-size", 2) as engine:
        names = [engine.inside(weights_name)]
        for model in (other, one):
            engine.update(model)
            names.append(engine.inside(weights_name))
    assert all(names)
    assert names[0] == names[2] != names[1]


def write_draft_directly(scheduler):
    ((_, runner),) = scheduler.draft_worker.weight_update_runners()
    runner.model.model.layers[0].mlp.down_proj.weight.data.neg_()


def test_a_draft_models_weights_count(start_engine, tmp_path):
    """SGLang cannot speculate on a CPU without its kernels, so the test compares names."""
    model, draft = write_model(tmp_path / "model"), write_model(tmp_path / "draft", 1)
    flags = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", draft]
    flags += ["--speculative-draft-attention-backend", "intel_amx"]
    with start_engine(model, *flags) as engine:
        before = engine.inside(weights_name)
        engine.inside(write_draft_directly)
        engine.flush()
        assert engine.inside(weights_name) not in ("", before)


def pose_as_decode_node(scheduler, queued):
    """A decode node needs a GPU's transfer engine, so only what gpucache reads of one is set."""
    scheduler._gpucache_watch._offloads = True
    scheduler.decode_offload_manager = Mock(ongoing_backup=queued, ongoing_offload={})
    scheduler.decode_offload_manager.request_lists.return_value = {}


def receive_embeddings(scheduler):
    request = Mock(TokenizedGenerateReqInput, input_embeds=[[0.5] * 64])
    with patch.object(scheduler._gpucache_watch, "_dispatch"):
        scheduler._request_dispatcher(request)


def test_a_decode_node_saves_neither_old_queued_pages_nor_those_of_embeddings(
    start_engine, tmp_path, tokens
):
    old, new = write_model(tmp_path / "old", 1), write_model(tmp_path / "new", 2)
    with start_engine(old) as engine:
        engine.ask(tokens)
        engine.inside(pose_as_decode_node, {1: "a page"})
        engine.update(new)
        assert not engine.inside(weights_name)
        engine.inside(pose_as_decode_node, {})
        engine.flush()
        assert engine.inside(weights_name)
        engine.inside(receive_embeddings)
        engine.flush()
        assert not engine.inside(weights_name)


def write_adapter(path, seed):
    path.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    name = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    weights = {name.format("A"): torch.randn(8, 64), name.format("B"): torch.randn(64, 8)}
    safetensors.torch.save_file(weights, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (path / "adapter_config.json").write_text(json.dumps(config))


def test_an_adapter_trained_again_under_one_name_misses(start_engine, tmp_path, tokens):
    model = write_model(tmp_path / "model")
    flags = ["--lora-paths", f"mine={tmp_path / 'adapter'}", "--lora-backend", "torch_native"]
    for seed, hit in [(1, 0), (2, 0), (1, HIT)]:
        write_adapter(tmp_path / "adapter", seed)
        with start_engine(model, *flags) as engine:
            assert engine.hits(tokens, lora_path="mine") == hit


def test_another_rotary_base_misses(start_engine, tmp_path, tokens):
    model = write_model(tmp_path / "model")
    for base in (100.0, 200.0):
        override = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": base}})
        with start_engine(model, "--json-model-override-args", override) as engine:
            assert engine.hits(tokens) == 0
            engine.flush()
            assert engine.hits(tokens) == HIT


def test_a_model_that_is_not_causal_does_not_start(start_engine, tmp_path):
    with pytest.raises(RuntimeError, match="depends on what follows"):
        start_engine(write_model(tmp_path / "model", is_causal=False))


def test_a_backend_attached_after_an_update_saves_no_old_kv(
    start_engine, engine_options, tmp_path, tokens
):
    old, new = write_model(tmp_path / "old", 1), write_model(tmp_path / "new", 2)
    with start_engine(old, attached=False) as engine:
        engine.ask(tokens)
        engine.update(new, flush_cache=False)
        engine.attach(engine_options)
        assert engine.hits(tokens + tokens) == HIT
        engine.flush()
        assert engine.hits(tokens) == 0
        engine.flush()
        assert engine.hits(tokens + tokens) == HIT


def unmap_on_release(scheduler):
    """A CPU has no memory saver. As with the real one, reading a released weight is fatal."""
    weight = scheduler.tp_worker.model_runner.model.lm_head.weight
    memory = torch.frombuffer(mmap.mmap(-1, weight.nbytes), dtype=weight.dtype)
    weight.data = memory.view_as(weight).copy_(weight.data)

    def protect(access):
        place = ctypes.c_void_p(weight.data_ptr()), weight.nbytes
        return lambda tag: tag == "weights" and ctypes.CDLL(None).mprotect(*place, access)

    scheduler.weight_updater.memory_saver_adapter = Mock(
        enabled=True, pause=protect(0), resume=protect(mmap.PROT_READ | mmap.PROT_WRITE)
    )


@pytest.mark.parametrize(("flags", "hit"), [(["--enable-weights-cpu-backup"], HIT), ([], 0)])
def test_a_backend_attached_while_the_weights_are_released_does_not_read_them(
    start_engine, engine_options, tmp_path, tokens, flags, hit
):
    with start_engine(write_model(tmp_path / "model"), *flags, attached=False) as engine:
        engine.inside(unmap_on_release)
        engine.post("release_memory_occupation")
        engine.attach(engine_options)
        engine.post("resume_memory_occupation")
        engine.ask(tokens)
        engine.flush()
        assert engine.hits(tokens) == hit


def test_hidden_weights_are_told_apart_by_version_and_served_name(start_engine, tmp_path, tokens):
    model, flags = write_model(tmp_path / "model"), ["--kt-weight-path", tmp_path]
    for name, version, hit in [("a", 1, 0), ("a", 2, 0), ("b", 1, 0), ("a", 1, HIT)]:
        labels = ["--served-model-name", name, "--weight-version", version]
        with start_engine(model, *flags, *labels, revision="1") as engine:
            assert engine.hits(tokens) == hit


def test_a_backend_attached_on_a_full_gpu_names_the_weights_at_the_next_flush(
    start_engine, engine_options, tmp_path, tokens
):
    with start_engine(write_model(tmp_path / "model"), attached=False) as engine:
        engine.inside(fail_naming, True)
        engine.attach(engine_options)
        engine.inside(fail_naming, False)
        engine.flush()
        engine.ask(tokens)
        engine.flush()
        assert engine.hits(tokens) == HIT


def test_hidden_weights_need_a_revision_and_are_private_after_an_update(
    start_engine, tmp_path, tokens
):
    """Llama has no experts, so this flag changes nothing but what gpucache believes."""
    model, flags = write_model(tmp_path / "model"), ["--kt-weight-path", tmp_path]
    with pytest.raises(RuntimeError, match='add "revision"'):
        start_engine(model, *flags)
    with start_engine(model, *flags, revision="1") as engine:
        engine.ask(tokens)
        engine.flush()
        assert engine.hits(tokens) == HIT
        engine.update(model)
        assert engine.hits(tokens) == 0
