"""The KV events of an engine say what its server holds, even while the engine is idle."""

import threading

import pytest
from toy_configs import BLOCK
from toy_engine import prompt
from vllm.config import KVEventsConfig
from vllm.distributed import kv_events
from vllm.lora.request import LoRARequest

from gpucache.engines.vllm.routers import events
from gpucache.testing import EmbeddedServer
from tests.support.members import Members
from tests.support.servers import eventually

PROMPT = prompt(6 * BLOCK + 5)


class Router(kv_events.NullEventPublisher):
    """Stands where the publisher does, and keeps each medium's blocks as a router would."""

    def __init__(self):
        self.blocks, self.orphans, self.stores = {"GPU": {}, "CPU": {}}, 0, 0
        self._lock = threading.Lock()

    def publish(self, batch):
        with self._lock:
            for event in batch.events:
                self._take(event)

    def holds(self, count):
        eventually(lambda: len(self.blocks["CPU"]) == count)
        with self._lock:
            assert not self.orphans
            return dict(self.blocks["CPU"])

    def _take(self, event):
        if isinstance(event, kv_events.AllBlocksCleared):
            self.blocks = {"GPU": {}, "CPU": {}}
            return
        blocks, is_ours = self.blocks[event.medium], event.medium == "CPU"
        if isinstance(event, kv_events.BlockRemoved):
            for each in event.block_hashes:
                blocks.pop(each, None)
            return
        parent, size = event.parent_block_hash, event.block_size
        self.orphans += is_ours and parent is not None and parent not in blocks
        self.stores += is_ours * len(event.block_hashes)
        for n, each in enumerate(event.block_hashes):
            extra = event.extra_keys[n] if event.extra_keys else None
            tokens = event.token_ids[n * size : (n + 1) * size]
            blocks[each], parent = (parent, tokens, extra, event.lora_name, event.group_idx), each


@pytest.fixture
def routed(start, monkeypatch):
    """Takes `start`'s arguments, and gives the engine with its router."""
    monkeypatch.setattr(events, "POLL_S", 0.005)
    monkeypatch.setattr(kv_events.EventPublisherFactory, "create", lambda *_, **__: Router())

    def routed(*args, changes=(), **arguments):
        wanted = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True)}
        engine = start(*args, changes=wanted | dict(changes), **arguments)
        return engine, engine.scheduler.kv_event_publisher

    return routed


def test_stored_blocks_are_described_as_vllm_describes_its_own_and_only_once(routed, tmp_path):
    engine, router = routed(tp=2)
    answer = engine.generate(PROMPT, BLOCK).tokens
    engine.generate(answer + prompt(BLOCK, 1))
    engine.generate(PROMPT[: 2 * BLOCK] + prompt(BLOCK + 1, 2))
    engine.generate(PROMPT[: 2 * BLOCK + 1], cache_salt="ann")
    engine.generate(PROMPT[: 2 * BLOCK + 1], lora_request=LoRARequest("a", 1, str(tmp_path)))
    assert router.holds(13) == router.blocks["GPU"]
    assert router.stores == 13


@pytest.mark.release
def test_an_idle_engine_tells_of_what_another_evicts_and_stores_again(routed, start):
    with EmbeddedServer("2MiB") as server, server.connect() as client:
        engine, router = routed(server=server)
        job = engine.generate(PROMPT)
        before = router.holds(6)
        cache = client.cache(contract := engine.contracts()[0])
        cache.invalidate(engine.keys(contract, job.request)[2:3])
        router.holds(2)
        start(server=server).generate(PROMPT)
        assert router.holds(6) == before
        for salt in "abcd":
            flood = contract.keys(range(400 * BLOCK), salt=salt)
            cache.put(flood, [bytes(contract.block_bytes)] * 400)
        router.holds(0)


@pytest.mark.release
def test_a_reset_of_vllms_cache_keeps_our_blocks_unless_the_weights_are_new(routed):
    engine, router = routed(("full", "mamba"))
    engine.generate(PROMPT)
    before = router.holds(6)
    assert engine.scheduler.reset_prefix_cache()
    engine.generate(prompt(3))
    assert router.holds(6) == before and not router.blocks["GPU"]
    engine.write_weights(1)
    assert engine.scheduler.reset_prefix_cache()
    router.holds(0)
    engine.generate(PROMPT[: 2 * BLOCK + 1])
    router.holds(2)


@pytest.mark.release
def test_past_the_limit_the_chains_used_longest_ago_are_withdrawn(routed, monkeypatch):
    monkeypatch.setattr(events, "MAX_BLOCKS", 8)
    engine, router = routed()
    for seed, stores in [(1, 5), (2, 8), (1, 8), (3, 11)]:
        engine.generate(PROMPT[: 2 * BLOCK] + prompt(3 * BLOCK + 1, seed))
        eventually(lambda stores=stores: router.stores == stores)
    tokens = [each[1] for each in router.holds(8).values()]
    assert [prompt(BLOCK, seed) in tokens for seed in (1, 2, 3)] == [True, False, True]


@pytest.mark.release
def test_without_events_or_a_server_of_its_own_an_engine_starts_no_thread(
    routed, start, tmp_path, caplog
):
    assert start().scheduler.connector._scheduler._routers._events is None
    with Members(tmp_path) as fleet:
        fleet.start("a")
        fleet.apply("a")
        engine, _ = routed(
            options={"address": fleet.location, "credentials": str(fleet.credentials)}
        )
        engine.generate(PROMPT)
        assert "sends no KV events" in caplog.text
        engine.close()


@pytest.mark.release
def test_long_prompts_behind_one_system_prompt_tell_it_once(routed):
    tokens = 32 << 10
    limits = ("model_config.max_model_len", "scheduler_config.max_num_batched_tokens")
    engine, router = routed(("full",), pages=2200, changes=dict.fromkeys(limits, tokens + BLOCK))
    for seed in range(1, 21):
        engine.generate(prompt(tokens // 4) + prompt(3 * tokens // 4 + 1, seed))
    assert len(router.holds(512 + 20 * 1536)) == router.stores
