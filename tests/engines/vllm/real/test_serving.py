"""A Llama in real engines: what one saved before it ended, as another sees it."""

import itertools
import os
import re
import signal
import types

import pytest
import tiny_model
from altering import zeroed
from api_server import ApiServer, answer
from engine import BLOCK, NEW_TOKENS, Engine, Refused, prompt
from processes import ON_GPU

from gpucache.testing import EmbeddedServer
from tests.support.servers import eventually

WHOLE = 4 * BLOCK


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """The environment in which an engine finds the model by its name."""
    tiny_model.write_to_hub_cache(path := tmp_path_factory.mktemp("hub"))
    return {"HF_HUB_CACHE": str(path)}


@pytest.fixture(scope="class")
def cache():
    with EmbeddedServer("64MiB") as cache:
        yield cache


def computed_then_reused(engine, tokens, **fields):
    """vLLM's answers with no cache and with its own."""
    cold, own = engine.ask(tokens, **fields), engine.generate(tokens, **fields)
    assert (cold.cached_tokens, own.cached_tokens) == (0, len(tokens) // BLOCK * BLOCK)
    assert own.loaded_tokens == 0
    return cold, own


class Adapter:
    """Becomes vLLM's `LoRARequest` in the engine's process, where vLLM is imported."""

    def __init__(self, folder, number):
        self._fields = folder.name, number, str(folder)

    def __reduce__(self):
        def make(*fields):
            from vllm.lora.request import LoRARequest

            return LoRARequest(*fields)

        return make, self._fields


class TestAFreshProcess:
    @pytest.fixture(scope="class")
    def adapters(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("adapters")
        return [Adapter(tiny_model.write_adapter(folder / f"a{n}", n), n) for n in (1, 2)]

    @pytest.fixture(scope="class")
    def arguments(self, hub):
        return {"environment": hub, "core_process": True, "enable_lora": True, "max_lora_rank": 8}

    @pytest.fixture(scope="class")
    def saved(self, cache, arguments, adapters):
        """The first engine's answers from its own prefix cache, and its saves."""
        cases = {"plain": {}, "salt": {"cache_salt": "a"}, "adapter": {"lora_request": adapters[0]}}
        with Engine(tiny_model.NAME, cache, **arguments) as first:
            answers = {
                name: computed_then_reused(first, prompt(name), **fields)[1]
                for name, fields in cases.items()
            }
            return types.SimpleNamespace(**answers, blocks=first.take_saves())

    @pytest.fixture(scope="class")
    def engine(self, cache, arguments, saved):
        with Engine(tiny_model.NAME, cache, **arguments) as second:
            yield second

    def test_it_hits_and_gives_the_tokens_and_logprobs_of_vllms_own_cache(self, engine, saved):
        got = engine.ask(prompt("plain"))
        assert (got, got.loaded_tokens) == (saved.plain, WHOLE)

    def test_a_fully_cached_prompt_is_loaded_whole_and_computes_one_token(self, engine):
        got = engine.ask(prompt("plain")[:WHOLE])
        assert got.loaded_tokens == WHOLE
        # vLLM's own cache computes the whole last block, which rounds in another way.
        assert got.is_near(engine.generate(prompt("plain")[:WHOLE]), 0.15 if ON_GPU else 1e-4)

    def test_another_salt_misses(self, engine, saved):
        assert engine.ask(prompt("salt"), cache_salt="b").cached_tokens == 0
        assert engine.ask(prompt("salt")).cached_tokens == 0
        assert engine.ask(prompt("salt"), cache_salt="a") == saved.salt

    def test_another_adapter_misses(self, engine, saved, adapters):
        others = [engine.ask(prompt("adapter"), lora_request=each) for each in (adapters[1], None)]
        assert [each.cached_tokens for each in others] == [0, 0]
        assert all(each.tokens != saved.adapter.tokens for each in others)
        assert engine.ask(prompt("adapter"), lora_request=adapters[0]) == saved.adapter

    def test_altered_blocks_change_the_tokens(self, engine, cache, saved):
        with zeroed(cache, saved.blocks):
            got = engine.ask(prompt("plain"))
        assert got.loaded_tokens == WHOLE
        assert got.tokens != saved.plain.tokens


class TestTheApiServer:
    """Its tests run in this order, since the last one kills the cache's server."""

    PROMPT = prompt(0, WHOLE + BLOCK - NEW_TOKENS - 1)

    @pytest.fixture(scope="class")
    def saved(self, cache, hub):
        with Engine(tiny_model.NAME, cache, environment=hub) as first:
            return computed_then_reused(first, self.PROMPT)

    @pytest.fixture(scope="class")
    def server(self, cache, hub, saved):
        with ApiServer(tiny_model.NAME, cache, hub) as server:
            yield server

    def ask(self, server):
        server.reset_prefix_cache()
        return answer(server.stream(self.PROMPT, NEW_TOKENS))

    def test_the_manuals_flag_loads_what_another_engine_saved(self, server, saved):
        assert self.ask(server) == saved[1]
        assert server.metric("vllm:external_prefix_cache_hits_total") == WHOLE
        assert server.metric("vllm:gpucache_hit_tokens_total", 'source="shared"') == WHOLE
        assert re.search(r"INFO .* gpucache \S+ caches 'LlamaForCausalLM'", server.log())

    def test_a_server_that_is_killed_mid_run_costs_only_recomputation(self, server, cache, saved):
        cold, own = saved
        server.reset_prefix_cache()
        running = server.stream(self.PROMPT, 6 * BLOCK)  # It goes on to fill blocks after the kill.
        first = next(running)
        os.kill(cache.pid, signal.SIGKILL)
        got = answer(itertools.chain([first], running))
        assert (got.cached_tokens, len(got.tokens)) == (WHOLE, 6 * BLOCK)
        assert got.tokens[:NEW_TOKENS] == own.tokens
        assert self.ask(server) == cold
        eventually(lambda: self.ask(server) and server.metric("vllm:gpucache_shards_down") == 1)
        assert re.search(f"WARNING .* the server at {cache.address} is down", server.log())

        def whole_hit():
            got = self.ask(server)
            return got.cached_tokens == WHOLE and got

        with EmbeddedServer("64MiB", state_dir=cache.state_dir, listen=cache.address):
            assert eventually(whole_hit, 300) == own


@pytest.mark.skipif(ON_GPU, reason="two ranks would need two GPUs")
def test_two_ranks_in_fresh_processes_answer_as_vllms_own_cache_does(start_engine, cache, hub):
    arguments = {"environment": hub, "core_process": True, "tensor_parallel_size": 2}
    with start_engine(tiny_model.NAME, **arguments) as first:
        _, own = computed_then_reused(first, prompt(0))
        saves = first.take_saves()
    assert sorted(contract.tp_rank for contract in saves) == [0, 1]
    second = start_engine(tiny_model.NAME, **arguments)
    got = second.ask(prompt(0))
    assert (got, got.loaded_tokens) == (own, WHOLE)
    assert len(set(re.findall(r"Worker_TP\d pid=(\d+)", second.log()))) == 2
    for contract, keys in saves.items():
        with zeroed(cache, {contract: keys}):
            assert second.ask(prompt(0)).tokens != own.tokens


def test_an_unknown_option_stops_the_start(start_engine, hub):
    with pytest.raises(Refused, match="has no option 'revison'"):
        start_engine(tiny_model.NAME, environment=hub, options={"revison": "1"})
