import json
import os
import re
import signal
from pathlib import Path

import pools
import pytest
import torch
from pools import hashes, indices, read, scrambled
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo as Info
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.observability.metrics_collector import StorageMetrics

import gpucache
from tests.support.servers import eventually

PAGE_FIRST = ["page_first", "page_first_direct"]
KV_POOLS = [
    *[(pools.mha, layout) for layout in ["layer_first", "page_head", *PAGE_FIRST]],
    *[(pools.mla, layout) for layout in ["layer_first", *PAGE_FIRST]],
    *[(pools.asymmetric, layout) for layout in PAGE_FIRST],
]
EXTRA_POOLS = [
    *[(PoolName.MAMBA, pools.mamba, layout) for layout in PAGE_FIRST],
    *[(PoolName.INDEXER, pools.indexer, layout) for layout in PAGE_FIRST],
    (PoolName.SWA, pools.mha, "page_first"),
    (PoolName.DRAFT, pools.mha, "layer_first"),
]


def save(backend, pool, count=4):
    assert backend.batch_set_v1(hashes(count), indices(pool, range(count))) == [True] * count


def save_extra(backend, name, pool, places):
    keys = [hashes(max(places) + 1)[place] for place in places]
    transfer = PoolTransfer(name, indices(pool, places), keys=keys)
    assert backend.batch_set_v2([transfer]) == {name: [True] * len(keys)}


@pytest.mark.parametrize("data_path", ["tcp", "shared"])
@pytest.mark.parametrize(("make", "layout"), KV_POOLS)
def test_pages_come_back_bit_equal_and_no_other_page_changes(attach, make, layout, data_path):
    source, target = scrambled(make(layout), 1), scrambled(make(layout), 2)
    writer, reader = (attach(pool, {"data_path": data_path}) for pool in (source, target))
    assert writer.batch_set_v1(hashes(3), indices(source, [5, 0, 2])) == [True] * 3
    expected = read(target, range(9))
    expected[1], expected[7], expected[4] = read(source, [5, 0, 2])

    assert reader.batch_exists(hashes(4)) == 3
    assert reader.batch_get_v1(hashes(4), indices(target, [1, 7, 4, 3])) == [True] * 3 + [False]
    assert read(target, range(9)) == expected
    shared_bytes = 3 * len(expected[0]) if data_path == "shared" else 0
    assert reader._client.stats.shared_bytes_read == shared_bytes


@pytest.mark.parametrize(("name", "make", "layout"), EXTRA_POOLS)
def test_an_extra_pool_comes_back_bit_equal_and_apart_from_the_kv(attach, name, make, layout):
    source, target = scrambled(make(layout), 1), scrambled(make(layout), 2)
    writer, reader = attach(pools.mha()), attach(pools.mha())
    writer.register_mem_host_pool_v2(source, name)
    reader.register_mem_host_pool_v2(target, name)
    save_extra(writer, name, source, [0, 1])
    expected = read(target, range(6))
    expected[4], expected[2] = read(source, [0, 1])

    transfer = PoolTransfer(name, indices(target, [4, 2, 3]), keys=hashes(3))
    assert reader.batch_get_v2([transfer]) == {name: [True, True, False]}
    assert read(target, range(6)) == expected
    assert reader.batch_exists(hashes(2)) == 0


@pytest.mark.parametrize(
    ("policy", "window", "restorable"),
    [
        (PoolHitPolicy.ALL_PAGES, 1, [1]),
        (PoolHitPolicy.TRAILING_PAGES, 1, [1, 3, 4, 6]),
        (PoolHitPolicy.TRAILING_PAGES, 2, [1, 4]),
    ],
)
def test_a_prefix_hits_only_where_the_extra_pool_can_restore_it(attach, policy, window, restorable):
    backend = attach(kv := pools.mha())
    backend.register_mem_host_pool_v2(swa := pools.mha(), PoolName.SWA)
    save(backend, kv, 6)
    save_extra(backend, PoolName.SWA, swa, [0, 2, 3, 5, 6])
    asked = PoolTransfer(PoolName.SWA, keys=["?"] * window, hit_policy=policy)
    result = backend.batch_exists_v2(hashes(8), [asked])
    assert (result.kv_hit_pages, result.restorable_prefix_pages) == (restorable[-1], restorable)
    assert result.extra_pool_hit_pages == {"kv": 6, "swa": restorable[-1]}


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ({"layout": "page_first_direct"}, {}),
        ({"heads": 4, "dim": 4}, {}),
        ({"dtype": torch.float16}, {}),
        ({}, {"model_name": "org/other-dtype_bfloat16"}),
        ({}, {"extra": {"revision": "other"}}),
        ({}, {"extra": {"namespace": "other"}}),
        ({}, {"tp_rank": 1}),
        ({}, {"tp_size": 4}),
        ({}, {"pp_rank": 1}),
        ({}, {"attn_cp_rank": 1}),
    ],
    ids=str,
)
def test_pages_of_the_same_size_miss_when_anything_else_differs(attach, shape, changes):
    sizes = {"tp_size": 2, "pp_size": 2, "attn_cp_size": 2}
    save(attach(pool := pools.mha(), **sizes), pool)
    assert attach(pools.mha(), **sizes).batch_exists(hashes(4)) == 4
    assert attach(pools.mha(**shape), **sizes | changes).batch_exists(hashes(4)) == 0


def test_another_quantisation_misses(attach, context):
    save(attach(pool := pools.mha()), pool)
    with context.override_server_args(quantization="fp8"):
        assert attach(pool).batch_exists(hashes(4)) == 0


def test_mla_is_stored_once_but_a_state_beside_it_is_stored_for_each_rank(attach):
    ranks = [attach(kv := pools.mla(), tp_rank=rank, tp_size=2) for rank in (1, 0)]
    for backend in ranks:
        backend.register_mem_host_pool_v2(state := pools.mamba(), PoolName.MAMBA)
    other, first = ranks
    save(first, kv)
    save_extra(first, PoolName.MAMBA, state, [3])
    asked = [PoolTransfer(PoolName.MAMBA, keys=["?"], hit_policy=PoolHitPolicy.TRAILING_PAGES)]
    assert first.batch_exists_v2(hashes(4), asked).extra_pool_hit_pages == {"kv": 4, "mamba": 4}
    assert other.batch_exists_v2(hashes(4), asked).extra_pool_hit_pages == {"kv": 4, "mamba": 0}


@pytest.mark.parametrize("known", [(True, True), (False, False), (False, True)], ids=str)
def test_a_chain_hits_wherever_its_batches_begin(attach, known):
    chain, source, target = hashes(70), scrambled(pools.mha(), 1), pools.mha()
    writer, reader = attach(source), attach(target)
    for start, end in [(0, 3), (3, 17), (17, 70)]:
        info = Info(chain[:start] if known[0] else None)
        assert all(writer.batch_set_v1(chain[start:end], indices(source, range(start, end)), info))
    for start, end in [(0, 5), (5, 64), (64, 70)]:
        info = Info(chain[:start] if known[1] else None)
        assert reader.batch_exists(chain[start:end], info) == end - start
        assert all(reader.batch_get_v1(chain[start:end], indices(target, range(start, end)), info))
    assert read(target, range(70)) == read(source, range(70))


def test_a_chain_written_in_turns_with_and_without_prefix_keys_is_read_whole(attach):
    chain, source, target = hashes(12), scrambled(pools.mha(), 1), pools.mha()
    writer, reader = attach(source), attach(target)
    for start in range(0, 12, 3):
        info = Info(None if start % 2 else chain[:start])
        writer.batch_set_v1(
            chain[start : start + 3], indices(source, range(start, start + 3)), info
        )
    assert all(reader.batch_get_v1(chain, indices(target, range(12)), Info([])))
    assert read(target, range(12)) == read(source, range(12))


@pytest.mark.parametrize(
    ("extra", "error", "complaint"),
    [
        ({"revision": ""}, gpucache.ConfigError, 'add "revision"'),
        ({"interface_v1": 0}, gpucache.ConfigError, 'add "interface_v1"'),
        ({"adress": "x"}, gpucache.ConfigError, "did you mean 'address'"),
        ({"timeout": -1}, gpucache.InvalidArgument, "timeout must be"),
        ({"credentials": "/missing.pem"}, gpucache.AuthenticationError, "missing.pem"),
    ],
)
def test_a_wrong_option_stops_the_start(attach, extra, error, complaint):
    with pytest.raises(error, match=complaint):
        attach(pools.mha(), extra)


def test_a_pool_that_cannot_be_stored_is_refused_by_name(attach):
    backend = attach(pools.mha())
    with pytest.raises(gpucache.ConfigError, match="'deepseek_v4_c4' pool"):
        backend.register_mem_host_pool_v2(pools.mha(), PoolName.DEEPSEEK_V4_C4)
    with pytest.raises(gpucache.ConfigError, match=r"'indexer' pool .* layer_first"):
        backend.register_mem_host_pool_v2(pools.indexer("layer_first"), PoolName.INDEXER)
    with pytest.raises(gpucache.ConfigError, match="LogicalHostPool"):
        attach(LogicalHostPool(64, 16))


@pytest.mark.parametrize("page", [1, 8, 16])
def test_small_pages_work_with_a_warning(attach, caplog, page):
    save(attach(pool := pools.mha(page=page)), pool)
    assert ("--page-size 64" in caplog.text) == (page < 16)


def test_sglang_gets_each_batchs_pages_and_rate_once_and_a_line_at_the_start(attach, caplog):
    caplog.set_level("INFO")
    save(backend := attach(pool := pools.mha()), pool)
    assert backend.batch_get_v1(hashes(5), indices(pool, range(5))) == [True] * 4 + [False]
    save_extra(backend, PoolName.KV, pool, [0, 1])
    stats = backend.get_stats()
    assert (stats.backup_pgs, stats.prefetch_pgs) == ([4, 2], [4])
    assert [rate > 0 for rate in stats.backup_bandwidth + stats.prefetch_bandwidth] == [True] * 3
    assert backend.get_stats() == StorageMetrics()
    assert caplog.text.count("caches 'org/model' in the namespace 'default'") == 1


def test_a_denied_namespace_stops_the_start_and_a_denied_write_is_a_miss(
    attach, start_server, caplog
):
    acl = 'identity = "default"\ntenant = "t"\nnamespaces = ["default"]\npermissions = ["read"]'
    server = start_server(config=f"[[acl]]\n{acl}")
    where, pool = {"address": server.address, "credentials": server.credentials}, pools.mha()
    with pytest.raises(gpucache.PermissionDenied, match="namespace 'theirs'"):
        attach(pool, where | {"namespace": "theirs"})
    backend = attach(pool, where)
    for _ in range(3):
        assert backend.batch_set_v1(hashes(2), indices(pool, [0, 1])) == [False, False]
    backend.close()
    assert caplog.text.count("lacks the permission 'write'") == 1
    assert "{'PermissionDenied': 3}" in caplog.text


@pytest.mark.parametrize("wrong", [[-1], [pools.PAGES + 1], [0, 1]], ids=str)
def test_indices_that_are_no_page_of_the_pool_are_a_miss(attach, wrong):
    save(backend := attach(pool := pools.mha()), pool)
    assert backend.batch_get_v1(hashes(1), indices(pool, wrong)) == [False]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_that_dies_or_hangs_gives_misses(attach, start_server, how):
    """A stopped server never answers, so only the timeout can end these calls."""
    server, pool = start_server(), pools.mha()
    where = {"address": server.address, "credentials": server.credentials}
    save(attach(pool, where), pool)
    backend = attach(pool, where | {"timeout": 0.3})
    eventually(lambda: backend.batch_get_v1(hashes(1), indices(pool, [0])) == [True], 120)
    os.kill(server.pid, how)
    os.waitid(os.P_PID, server.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    assert backend.batch_exists(hashes(4), Info([])) == 0
    assert backend.batch_get_v1(hashes(1), indices(pool, [0])) == [False]
    assert backend.batch_set_v1(hashes(1), indices(pool, [0])) == [False]


@pytest.mark.parametrize("event", ["clear", "new weights"])
def test_the_old_revision_is_left_alone_after(attach, context, event):
    save(backend := attach(pool := pools.mha()), pool)
    if event == "clear":
        backend.clear()
    else:
        context.override("test", weight_version="2")
    assert backend.batch_exists(hashes(4)) == 0
    assert backend.batch_get_v1(hashes(1), indices(pool, [0])) == [False]
    assert not any(backend.batch_set_v1(hashes(5), indices(pool, range(5))))
    assert attach(pool).batch_exists(hashes(5)) == (0 if event == "new weights" else 4)


def test_the_documented_config_loads_the_backend(attach, options):
    page = (Path(__file__).parents[3] / "docs/other-engines.md").read_text()
    documented = json.loads(re.search(r"'(\{.*?\})'", page, re.DOTALL)[1])
    for name in set(options) - {"address", "credentials", "timeout"}:
        del options[name]
    # There is no model in this process to name.
    save(attach(pool := pools.mha(), documented | {"revision": "documented"}), pool)
