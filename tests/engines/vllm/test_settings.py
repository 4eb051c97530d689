"""Settings of vLLM that change a layer's KV, although its spec and the block hashes stay equal."""

import pytest
from toy_configs import BLOCK, VERSION
from toy_engine import prompt
from vllm.config import MultiModalConfig

import gpucache

PROMPT = prompt(10 * BLOCK + 5)
WINDOW_DTYPE = pytest.param(
    "sliding_window_cache_dtype",
    "fp8",
    marks=pytest.mark.skipif(VERSION < (0, 36), reason="vLLM has this setting from 0.36 on"),
)


@pytest.mark.parametrize(("name", "value"), [("kv_cache_dtype_skip_layers", ["0"]), WINDOW_DTYPE])
def test_a_stage_shares_no_blocks_if_an_earlier_stage_may_differ_in_precision(start, name, value):
    usual, other = (
        start(("window", "full"), pp=2, changes=changes).contracts()
        for changes in ({}, {f"cache_config.{name}": value})
    )
    assert [each.pp_rank for each in usual] == [0, 1]
    assert set(usual).isdisjoint(other)


@pytest.mark.parametrize(
    "other", [{"video_pruning_method": "vidcom2"}, {"mm_encoder_attn_dtype": "fp8"}], ids=str
)
def test_an_engine_that_encodes_media_in_another_way_misses(start, other):
    def hit(settings):
        media = MultiModalConfig(video_pruning_rate=0.5, **settings)
        return start(changes={"model_config.multimodal_config": media}).generate(PROMPT).hit

    assert [hit(each) for each in ({}, other, other)] == [0, 0, 10 * BLOCK]


def test_weights_that_are_copied_from_a_live_engine_need_a_stated_revision(start):
    changes = {
        "model_config.model": f"/hub/models--org--name/snapshots/{'0123456789' * 4}",
        "load_config.load_format": "model_share",
    }
    with pytest.raises(gpucache.ConfigError, match="cannot tell which weights"):
        start(options={"revision": None}, changes=changes)
    (contract,) = start(options={"revision": "step 7"}, changes=changes).contracts()
    assert contract.revision == "step 7"
