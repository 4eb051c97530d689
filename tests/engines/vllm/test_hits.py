"""What hits and what misses, in vLLM's real scheduler."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from toy_configs import BLOCK
from toy_engine import WrongBytes, prompt
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import PlaceholderRange
from vllm.multimodal.parse import ImageProcessorItems, MultiModalDataItems
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.v1.kv_cache_layout import KVCacheLayout

from gpucache import EngineBlockContract
from gpucache.engines.vllm.identity.media import first_chosen_id
from gpucache.engines.vllm.scheduling.loads import LoadPlanner
from tests.support import vllm_pages

PROMPT = prompt(10 * BLOCK + 5)
MODELS = [
    ("full", "full"),
    ("fp8", "fp8"),
    ("mla", "mla"),
    ("window", "window"),
    ("full", "window", "window", "full"),
    ("full", "narrow window"),
    ("full", "chunk"),
    ("mla", "indexer", "mla", "indexer"),
    ("full", "mamba", "mamba"),
    ("mamba", "mamba"),
    ("full", "window", "mamba"),
]


@pytest.mark.parametrize("layers", MODELS, ids="+".join)
def test_a_fresh_engine_computes_only_what_follows_the_last_whole_block(start, layers):
    first, second = (start(layers).generate(PROMPT, 3) for _ in range(2))
    assert (first.hit, second.hit) == (0, 10 * BLOCK)
    assert second.tokens == first.tokens


@pytest.mark.parametrize("layout", [each.name for each in KVCacheLayout])
def test_every_page_order_round_trips_between_caches_of_different_sizes(start, layout):
    start(layout=layout).generate(PROMPT)
    assert start(layout=layout, pages=50).generate(PROMPT).hit == 10 * BLOCK


def test_the_gpu_tests_have_every_page_order():
    assert [each.name for each in KVCacheLayout] == vllm_pages.ORDERS


@pytest.mark.parametrize(("order", "split"), vllm_pages.CASES)
def test_the_gpu_tests_tensors_lie_in_memory_as_vllms_do(start, order, split):
    layers = start(layout=order, kernel_tokens=BLOCK // split).ranks[0].tensors.values()
    layers = [layer.view(torch.uint8) for layer in layers]
    shape = (len(layers), *layers[0].shape)
    ours = vllm_pages.arranged(torch.empty(math.prod(shape), dtype=torch.uint8), order, shape)
    assert [(each.stride(), each.storage_offset()) for each in ours] == [
        (each.stride(), each.storage_offset()) for each in layers
    ]


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC"])
def test_a_block_may_be_several_of_the_kernels_pages(start, layout):
    start(layout=layout, kernel_tokens=4).generate(PROMPT)
    assert start(layout=layout, kernel_tokens=4).generate(PROMPT).hit == 10 * BLOCK


def test_each_key_of_a_request_is_derived_once_however_long_it_decodes(start, monkeypatch):
    engine, usual, derived = start(), EngineBlockContract.keys_from_hashes, []

    def counting(contract, hashes, **options):
        derived.extend(hashes)
        return usual(contract, hashes, **options)

    monkeypatch.setattr(EngineBlockContract, "keys_from_hashes", counting)
    chat = engine.generate(PROMPT, 8 * BLOCK).tokens
    assert len(derived) == len(set(derived)) == 18
    assert start().generate(chat).hit == 18 * BLOCK


def test_blocks_travel_over_tcp_too(start):
    start(options={"data_path": "tcp"}).generate(PROMPT)
    assert start(options={"data_path": "tcp"}).generate(PROMPT).hit == 10 * BLOCK


@pytest.mark.parametrize("kind", ["full", "mamba", "indexer"])
def test_the_toy_model_notices_a_wrong_block(start, kind):
    start([kind]).generate(PROMPT)
    engine = start([kind])
    engine.write_weights(1)
    with pytest.raises(WrongBytes):
        engine.generate(PROMPT)


@pytest.mark.parametrize(
    ("layers", "computed"),
    [(("full",), 1), (("mla", "indexer"), 1), (("full", "window"), BLOCK), (("mamba",), BLOCK)],
    ids=str,
)
def test_a_fully_cached_prompt_computes_one_token_under_full_attention(start, layers, computed):
    first, second = (start(layers).generate(PROMPT[: 10 * BLOCK], 3) for _ in range(2))
    assert second.hit == 10 * BLOCK - computed
    assert second.tokens == first.tokens


def test_the_last_tokens_block_is_computed_beside_routed_experts(start):
    """vLLM would drop the whole hit."""
    start().generate(PROMPT)
    engine = start()
    config = copy.deepcopy(engine.scheduler.vllm_config)
    config.aux_output_config.enable_return_routed_experts = True
    ours = engine.scheduler.connector._scheduler
    ours.loads = LoadPlanner(config, ours._client, ours._requests, ours._hand_overs, ours._figures)
    assert engine.generate(PROMPT[: 10 * BLOCK]).hit == 9 * BLOCK


def test_the_last_tokens_block_is_not_loaded_by_itself(start):
    engine = start()
    assert [engine.generate(PROMPT[: 10 * BLOCK]).hit for _ in range(2)] == [0, 9 * BLOCK]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_chats_next_turn_hits_the_answer_too(start, overlap):
    turn = start(overlap=overlap).generate(PROMPT, 2 * BLOCK)
    assert start(overlap=overlap).generate(turn.tokens + prompt(30, 1)).hit == 12 * BLOCK


@pytest.mark.parametrize("layers", MODELS, ids="+".join)
def test_every_chunk_of_a_prefill_is_saved(start, layers, monkeypatch):
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.SAVE_GRACE_S", 30)
    start(layers, changes={"scheduler_config.max_num_batched_tokens": 23}).generate(PROMPT)
    assert start(layers).generate(PROMPT).hit == 10 * BLOCK


def test_a_load_goes_on_from_the_engines_own_hit(start):
    engine = start()
    engine.generate(PROMPT[: 4 * BLOCK + 1])
    start().generate(PROMPT)
    assert engine.generate(PROMPT).hit == 10 * BLOCK


def test_it_hits_with_the_engines_own_prefix_cache_off(start):
    engine = start(changes={"cache_config.enable_prefix_caching": False})
    assert [engine.generate(PROMPT).hit for _ in range(2)] == [0, 10 * BLOCK]


def adapter_at(path, weights="first"):
    path.mkdir(exist_ok=True)
    (path / "adapter_model.safetensors").write_text(weights)
    return LoRARequest(path.name, 1, str(path))


def test_another_salt_or_adapter_misses(start, tmp_path):
    kinds = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"lora_request": adapter_at(tmp_path / "a")},
        {"lora_request": adapter_at(tmp_path / "b")},
    ]
    for hit in (0, 10 * BLOCK):
        assert [start().generate(PROMPT, **each).hit for each in kinds] == [hit] * len(kinds)


def test_an_adapter_that_is_trained_again_while_its_request_queues_misses(start, tmp_path):
    adapter = adapter_at(tmp_path / "a")
    start().generate(PROMPT, lora_request=adapter)
    engine = start()
    job = engine.add(PROMPT, lora_request=adapter)
    adapter_at(tmp_path / "a", "second")
    engine.write_weights(1)
    engine.run()
    assert job.hit == 0
    assert engine.holds_nothing()


def test_an_adapter_that_was_trained_again_under_its_old_name_and_path_misses(start, tmp_path):
    hits = []
    for weights in ("first", "second"):
        adapter = adapter_at(tmp_path / "a", weights)
        hits += [start().generate(PROMPT, lora_request=adapter).hit for _ in range(2)]
    assert hits == [0, 10 * BLOCK] * 2


@pytest.mark.parametrize("where", ["written after the start", "on a hub"])
def test_an_adapter_whose_weights_are_in_doubt_hits_only_in_its_own_engine(start, tmp_path, where):
    engine = start(changes={"cache_config.enable_prefix_caching": False})
    other = start()  # By the end of this, file times are later than the first engine's start.
    adapter = LoRARequest("a", 1, "org/a") if "hub" in where else adapter_at(tmp_path / "a")
    hits = [each.generate(PROMPT, lora_request=adapter).hit for each in (engine, engine, other)]
    assert hits == [0, 10 * BLOCK, 0]


def test_an_adapter_whose_files_change_under_an_engine_is_no_longer_cached(start, tmp_path):
    adapter = adapter_at(tmp_path / "a", "first")
    engine = start(changes={"cache_config.enable_prefix_caching": False})
    assert [engine.generate(PROMPT, lora_request=adapter).hit for _ in range(2)] == [0, 10 * BLOCK]
    adapter_at(tmp_path / "a", "second")
    assert [engine.generate(PROMPT, lora_request=adapter).hit for _ in range(2)] == [0, 0]


def test_an_adapter_that_is_replaced_in_place_is_no_longer_cached(start, tmp_path):
    plain = adapter_at(tmp_path / "a")
    replaced = LoRARequest("a", 1, plain.lora_path, load_inplace=True)
    start().generate(PROMPT, lora_request=plain)
    engine = start(changes={"cache_config.enable_prefix_caching": False})
    hits = [engine.generate(PROMPT, lora_request=each).hit for each in (plain, replaced, plain)]
    assert hits == [10 * BLOCK, 0, 0]


@pytest.mark.parametrize(
    "other",
    [
        {"options": {"revision": "another"}},
        {"options": {"namespace": "another"}},
        {"layout": "LBNHC"},
        {"kernel_tokens": 8},
        {"backend": "ANOTHER"},
        {"tp": 2},
        {"pp": 2},
        {"changes": {"cache_config.cache_dtype": "fp8"}},
        {"changes": {"model_config.quantization": "fp8"}},
        {"changes": {"model_config.hf_config.rope_parameters": {"rope_theta": 5.0}}},
        {"weights": 1},
        {"changes": {"cache_config.prefix_caching_hash_algo": "sha256_cbor"}},
    ],
    ids=str,
)
def test_an_engine_whose_bytes_could_differ_misses(start, other):
    start().generate(PROMPT)
    assert [start(**other).generate(PROMPT).hit for _ in range(2)] == [0, 10 * BLOCK]


def test_a_request_for_its_prompts_logprobs_computes_it_all(start):
    start().generate(PROMPT)
    assert start().generate(PROMPT, sampling={"prompt_logprobs": 0}).hit == 0


def test_a_producer_only_saves_and_a_consumer_only_loads(start):
    def hit(role):
        return start(changes={"kv_transfer_config.kv_role": f"kv_{role}"}).generate(PROMPT).hit

    roles = ["consumer", "consumer", "producer", "producer", "consumer"]
    assert [hit(role) for role in roles] == [0, 0, 0, 0, 10 * BLOCK]


@pytest.mark.parametrize("rank", range(4))
def test_a_block_hits_only_if_every_rank_has_it(start, server, rank):
    engine = start(tp=2, pp=2)
    job, contract = engine.generate(PROMPT), engine.contracts()[rank]
    assert (contract.pp_rank, contract.tp_rank) == divmod(rank, 2)
    with server.connect(timeout=60) as client:
        client.cache(contract).invalidate(engine.keys(contract, job.request)[6:7])
    assert start(tp=2, pp=2).generate(PROMPT).hit == 6 * BLOCK


def test_pipeline_stages_may_hold_different_cache_groups(start):
    start(("full", "window"), pp=2).generate(PROMPT)
    assert start(("full", "window"), pp=2).generate(PROMPT).hit == 10 * BLOCK


def test_mla_is_stored_once_and_loaded_by_every_rank(start):
    engine = start(("mla", "mla"), tp=4)
    engine.generate(PROMPT)
    (contract,) = set(engine.contracts())
    written = [r.connector._worker._client.stats.shared_bytes_written for r in engine.ranks]
    assert written == [10 * contract.block_bytes, 0, 0, 0]
    assert start(("mla", "mla"), tp=4).generate(PROMPT).hit == 10 * BLOCK


def media_hash(uuid, options):
    """What vLLM's front end makes of one image."""
    items = MultiModalDataItems(image=ImageProcessorItems([Image.new("RGB", (2, 2))]))
    inputs = ProcessorInputs([], items, {"image": [uuid]}, options)
    return inputs.get_mm_hashes("model", "sha256")["image"][0]


@pytest.mark.parametrize("options", [{}, {"size": 2}], ids=["plain", "processor options"])
@pytest.mark.parametrize("uuid", ["photo", "ab" * 32, "content:" + "ab" * 32])
def test_no_callers_uuid_passes_for_a_hash_of_the_content(start, uuid, options):
    start()  # vLLM imports the connector's module.

    def first_chosen(*hashes):
        features = [
            SimpleNamespace(mm_hash=each, mm_position=PlaceholderRange(10 * n, 5))
            for n, each in enumerate(hashes)
        ]
        return first_chosen_id(SimpleNamespace(mm_features=features))

    hashed, chosen = media_hash(None, options), media_hash(uuid, options)
    assert first_chosen(hashed, hashed) is None
    assert first_chosen(hashed, chosen, hashed, chosen) == 10
