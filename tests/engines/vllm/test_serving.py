"""Real vLLM servers. A start takes half a minute, so the tests of a class share one."""

import contextlib
import itertools
import json
import os
import random
import re
import signal

import pytest
import tiny_model
from api_server import Vllm, answer
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from gpucache.client.connecting import open_shards
from gpucache.contract import decode, encode
from gpucache.testing import EmbeddedServer
from gpucache.transport.wire import messages
from tests.support.blocks import contract_of
from tests.support.servers import eventually, status

BLOCK, NEW_TOKENS = 32, 8
WHOLE = 4 * BLOCK
FLAGS = [
    "--enforce-eager",
    "--dtype=float32",
    f"--block-size={BLOCK}",
    "--max-model-len=512",
    "--max-num-seqs=4",
    f"--kv-cache-memory-bytes={64 << 20}",
    "--max-num-batched-tokens=96",  # so that every prompt comes in chunks
]


def prompt(seed, length=WHOLE + 5):
    return random.Random(seed).choices(range(100, tiny_model.VOCABULARY), k=length)


def ask(engine, tokens, **fields):
    """Without the help of vLLM's own cache."""
    engine.reset_own_cache()
    return answer(engine.stream(tokens, NEW_TOKENS, **fields))


def computed_then_reused(engine, cache, tokens, blocks=4, **fields):
    """vLLM's answers with no cache and with its own. By then, `blocks` more are saved."""
    before, loaded = status(cache)["blocks"], loaded_tokens(engine)
    cold = ask(engine, tokens, **fields)
    own = answer(engine.stream(tokens, NEW_TOKENS, **fields))
    assert (cold.cached_tokens, own.cached_tokens) == (0, len(tokens) // BLOCK * BLOCK)
    assert loaded_tokens(engine) == loaded
    eventually(lambda: status(cache)["blocks"] == before + blocks, 120)
    return cold, own


def loaded_tokens(engine):
    return engine.metric("vllm:external_prefix_cache_hits_total")


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    tiny_model.write_to_hub_cache(path := tmp_path_factory.mktemp("hub"))
    return path


@pytest.fixture(scope="class")
def cache():
    with EmbeddedServer("256MiB") as cache:
        yield cache


class TestAFreshProcess:
    """What one vLLM saved before it ended, as another sees it."""

    @pytest.fixture(scope="class")
    def flags(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("adapters")
        adapters = [tiny_model.write_adapter(folder / name, ord(name)) for name in "ab"]
        return [*FLAGS, "--enable-lora", "--max-lora-rank=8", "--lora-modules", *adapters]

    @pytest.fixture(scope="class")
    def saved(self, cache, hub_cache, flags):
        """The first engine's answers from its own prefix cache."""
        cases = {
            "plain": (prompt(0), {}),
            "salt": (prompt(1), {"cache_salt": "a"}),
            "adapter": (prompt(2), {"model": "a"}),
            "altered": (prompt(3), {}),
        }
        with Vllm(cache, hub_cache, flags) as first:
            return {
                name: computed_then_reused(first, cache, tokens, **fields)[1]
                for name, (tokens, fields) in cases.items()
            }

    @pytest.fixture(scope="class")
    def engine(self, cache, hub_cache, flags, saved):
        with Vllm(cache, hub_cache, flags) as second:
            yield second

    def test_it_hits_and_gives_the_tokens_and_logprobs_of_vllms_own_cache(self, engine, saved):
        before = loaded_tokens(engine)
        assert ask(engine, prompt(0)) == saved["plain"]
        assert loaded_tokens(engine) == before + WHOLE

    def test_a_fully_cached_prompt_computes_its_last_block(self, engine):
        got = ask(engine, prompt(0)[:WHOLE])
        assert got.cached_tokens == WHOLE - BLOCK
        assert got == answer(engine.stream(prompt(0)[:WHOLE], NEW_TOKENS))

    def test_another_salt_misses(self, engine, saved):
        assert ask(engine, prompt(1), cache_salt="b").cached_tokens == 0
        assert ask(engine, prompt(1)).cached_tokens == 0
        assert ask(engine, prompt(1), cache_salt="a") == saved["salt"]

    def test_another_adapter_misses(self, engine, saved):
        others = [ask(engine, prompt(2), model=name) for name in ("b", "base")]
        assert [each.cached_tokens for each in others] == [0, 0]
        assert all(each.tokens != saved["adapter"].tokens for each in others)
        assert ask(engine, prompt(2), model="a") == saved["adapter"]

    def test_altered_blocks_change_the_tokens(self, engine, cache, saved):
        assert ask(engine, prompt(3)) == saved["altered"]
        with cache.connect(timeout=60) as client:
            blocks = client.cache(stored_contract(cache))
            keys, others = (keys_of(blocks.contract, prompt(seed)) for seed in (3, 0))
            assert blocks.invalidate(keys) == 4
            assert blocks.put(keys, blocks.get(others)) == 4
        got = ask(engine, prompt(3))
        assert got.cached_tokens == WHOLE
        assert got.tokens != saved["altered"].tokens

    def test_the_revision_is_the_hubs_commit(self, cache, saved):
        contract = stored_contract(cache)
        assert (contract.model, contract.revision) == (tiny_model.NAME, tiny_model.COMMIT)
        assert contract.layers == tiny_model.LAYERS

    def test_a_server_that_is_killed_mid_run_costs_only_recomputation(self, engine, cache):
        long = prompt(4, WHOLE + BLOCK - NEW_TOKENS - 1)
        cold, own = computed_then_reused(engine, cache, long)
        engine.reset_own_cache()
        running = engine.stream(
            long, 6 * BLOCK
        )  # The answer goes on to fill blocks after the kill.
        first = next(running)
        os.kill(cache.pid, signal.SIGKILL)
        got = answer(itertools.chain([first], running))
        assert (got.cached_tokens, len(got.tokens)) == (WHOLE, 6 * BLOCK)
        assert got.tokens[:NEW_TOKENS] == own.tokens
        assert ask(engine, long) == cold

        def whole_hit():
            got = ask(engine, long)
            return got.cached_tokens == WHOLE and got

        with EmbeddedServer("64MiB", state_dir=cache.state_dir, listen=cache.address):
            assert eventually(whole_hit, 300) == own


class TestSlidingWindows:
    """The same weights, with a window in two of the three layers, and a worker process."""

    @pytest.fixture(scope="class")
    def engine(self, cache, hub_cache):
        kinds = ["sliding_attention", "sliding_attention", "full_attention"]
        overrides = json.dumps({"sliding_window": 48, "layer_types": kinds})
        flags = [*FLAGS, "--hf-overrides", overrides, "--distributed-executor-backend=mp"]
        with Vllm(cache, hub_cache, flags) as engine:
            yield engine

    def test_a_load_gives_the_tokens_and_logprobs_of_vllms_own_cache(self, engine, cache):
        _, own = computed_then_reused(engine, cache, prompt(0), blocks=3 * 4)
        assert ask(engine, prompt(0)) == own
        assert loaded_tokens(engine) == WHOLE
        assert len(status(cache)["contracts"]) == 3

    def test_new_weights_stop_the_cache_until_a_reset_and_the_old_never_hit(self, engine, cache):
        computed_then_reused(engine, cache, prompt(1), blocks=3 * 4)
        engine.post("/collective_rpc", {"method": "reload_weights"})
        before = status(cache)["blocks"]
        assert [ask(engine, prompt(seed)).cached_tokens for seed in (1, 2, 2)] == [0, 0, 0]
        assert status(cache)["blocks"] == before
        assert "vLLM's weights changed" in engine.log()

        assert engine.post("/reset_prefix_cache?reset_external=true") == {"success": True}
        _, own = computed_then_reused(engine, cache, prompt(1), blocks=3 * 4)
        assert ask(engine, prompt(1)) == own


class TestTwoRanks:
    """Tensor parallelism, with each rank in a process of its own."""

    def test_fresh_processes_give_the_tokens_and_logprobs_of_vllms_own_cache(
        self, cache, hub_cache
    ):
        flags = [*FLAGS, "--tensor-parallel-size=2"]
        with Vllm(cache, hub_cache, flags) as first:
            _, own = computed_then_reused(first, cache, prompt(0), blocks=2 * 4)
        assert len(status(cache)["contracts"]) == 2
        with Vllm(cache, hub_cache, flags) as second:
            assert ask(second, prompt(0)) == own
            assert loaded_tokens(second) == WHOLE
            assert len(set(re.findall(r"Worker_TP\d pid=(\d+)", second.log()))) == 2


def stored_contract(cache):
    with contextlib.closing(open_shards(cache.address, cache.credentials, 60)) as shards:
        (nearest,) = shards.ask_each(messages.Sample(encode(contract_of())), messages.Sampled)
    return decode(nearest.contract)


def keys_of(contract, tokens):
    kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
    request = Request("r", tokens, SamplingParams(), None, block_hasher=hasher)
    return contract.keys_from_hashes(request.block_hashes)
