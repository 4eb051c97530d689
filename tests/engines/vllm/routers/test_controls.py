"""What a caller asks of the cache in one request, and what the operator allows."""

import pytest
from toy_configs import BLOCK
from toy_engine import prompt

import gpucache
from gpucache import PagedKV
from gpucache.engines.vllm.options import check_options
from tests.support.servers import eventually, status

PROMPT = prompt(4 * BLOCK + 5)


def asking(controls):
    return {"sampling": {"extra_args": {"kv_transfer_params": {"gpucache": controls}}}}


@pytest.fixture
def batches(monkeypatch):
    """The arguments of each batch of saves."""
    seen, usual = [], PagedKV.save_batch

    def save_batch(pages, saves, **arguments):
        seen.append(arguments)
        return usual(pages, saves, **arguments)

    monkeypatch.setattr(PagedKV, "save_batch", save_batch)
    return seen


def stored(engine, server, job):
    with server.connect() as client:
        contract = engine.contracts()[0]
        return client.cache(contract).lookup(engine.keys(contract, job.request))


@pytest.mark.parametrize("layers", [("full",), ("full", "mamba")], ids="+".join)
def test_a_request_can_forgo_its_saves_or_its_load(start, batches, layers):
    first, second = start(layers), start(layers)
    first.generate(PROMPT, 20, **asking({"save": False}))
    assert not batches and first.holds_nothing()
    assert second.generate(PROMPT).hit == 0
    assert first.scheduler.reset_prefix_cache()
    assert first.generate(PROMPT, **asking({"load": False})).hit == 0
    assert first.scheduler.reset_prefix_cache()
    assert first.generate(PROMPT, **asking({"save": False})).hit == 4 * BLOCK


def test_a_steps_salts_share_one_batch_and_each_is_erased_alone(start, server, batches):
    engine, salts = start(), ["ann", None, "b\u00e9a\n", "c" * 5000]
    # With no lookup to wait for, they all run in the first step.
    jobs = [engine.add(PROMPT, cache_salt=each, **asking({"load": False})) for each in salts]
    engine.run()
    assert len(batches) == 1
    with server.connect() as client:
        assert client.erase("b\u00e9a\n")
        assert [stored(engine, server, each) for each in jobs] == [4, 4, 0, 4]
        assert client.erase("ann") and client.erase("c" * 1024)
        assert [stored(engine, server, each) for each in jobs] == [0, 4, 0, 0]


@pytest.mark.release
def test_allowed_controls_reach_the_server(start, own_server):
    engine = start(server=own_server, options={"allow_keep": True, "max_ttl_s": 3600})
    kept = engine.add(PROMPT, **asking({"keep": True}))
    brief = engine.add(prompt(3 * BLOCK, 1), **asking({"ttl_s": 0.001}))
    engine.run()
    eventually(lambda: stored(engine, own_server, brief) == 0)
    assert stored(engine, own_server, kept) == 4
    (tenant,) = status(own_server)["tenants"].values()
    assert tenant["expired_blocks"] == 3 and tenant["kept_bytes"] > 0


def test_no_caller_gets_a_longer_life_than_the_operator_allows(start, batches):
    engine = start(options={"allow_keep": True, "max_ttl_s": 60})
    asked = [{"ttl_s": 2**63}, {"ttl_s": float("inf")}, {"ttl_s": 5}, {"keep": True}, {}]
    for seed, controls in enumerate(asked):
        engine.generate(prompt(BLOCK + 1, seed), **asking(controls))
    assert [each["ttl_s"] for each in batches] == [60, 60, 5, 60, None]


@pytest.mark.parametrize("is_allowed", [False, True])
def test_controls_that_are_wrong_or_not_allowed_are_ignored_and_counted(start, batches, is_allowed):
    engine = start(options={"allow_keep": True, "max_ttl_s": 60} if is_allowed else {})
    asked = ["no", [1], {"sav": False}, {"save": "false"}, {"load": 0}, {"keep": 1}]
    asked += [{"ttl_s": each} for each in (0, -1, float("nan"), "5", True, {})]
    asked += [] if is_allowed else [{"keep": True}, {"ttl_s": 5}]
    for seed, controls in enumerate(asked):
        engine.add(prompt(BLOCK + 1, seed), **asking(controls))
    figures = engine.scheduler.connector.get_kv_connector_stats().data
    assert figures["ignored_controls"] == len(asked)
    engine.run()
    assert sum(len(each["label"]) for each in batches) == len(asked)
    assert {(each["ttl_s"], each["keep"]) for each in batches} == {(None, False)}


@pytest.mark.parametrize("options", [{"max_ttl_s": 0}, {"max_ttl_s": "1h"}, {"allow_keep": 1}])
def test_a_wrong_permission_stops_the_start(options):
    with pytest.raises(gpucache.ConfigError, match=f"{next(iter(options))} must be"):
        check_options(options)
