"""SGLang moves a chain in batches, and its tail must still be evicted before its head."""

import hashlib

import pools
import pytest
from pools import indices, read, scrambled
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE as BATCH
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo as Info
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer

from gpucache.testing import EmbeddedServer

LENGTH = 3 * BATCH  # The small server holds about 680 pages, which is less than two chains.


def chain(name, length=LENGTH):
    return [hashlib.sha256(f"{name}{place}".encode()).hexdigest() for place in range(length)]


def where(server):
    return {"address": server.address, "credentials": server.credentials}


@pytest.fixture(scope="module")
def small_server():
    with EmbeddedServer("16MiB") as server:
        yield server


@pytest.fixture
def pool():
    return scrambled(pools.mha(dim=64))  # A page has 24 KiB.


@pytest.fixture
def backend(attach, small_server, pool):
    made = attach(pool, where(small_server))
    for name in (PoolName.DRAFT, PoolName.SWA):
        made.register_mem_host_pool_v2(pool, name)
    return made


def in_batches(move, pool, name, hashes, *, knows_head=True):
    for start in range(0, len(hashes), BATCH):
        keys = hashes[start : start + BATCH]
        transfer = PoolTransfer(name, indices(pool, range(len(keys))), keys=keys)
        assert all(move([transfer], Info(hashes[:start] if knows_head else None))[name])


def assert_only_the_tail_went(backend, name, hashes, *, knows_head=True):
    present = backend._contains(name, hashes, Info([] if knows_head else None))
    assert present == sorted(present, reverse=True)
    assert BATCH < sum(present) < len(hashes)


@pytest.mark.parametrize("knows_head", [True, False])
@pytest.mark.parametrize("name", [PoolName.KV, PoolName.DRAFT])
@pytest.mark.parametrize("last_use", ["save", "load"])
def test_a_chain_loses_its_tail_first(backend, pool, name, last_use, knows_head):
    in_batches(backend.batch_set_v2, pool, name, chain("a"), knows_head=knows_head)
    if last_use == "load":
        in_batches(backend.batch_get_v2, pool, name, chain("a"), knows_head=knows_head)
    in_batches(backend.batch_set_v2, pool, name, chain("b"))
    assert_only_the_tail_went(backend, name, chain("a"), knows_head=knows_head)


def test_a_batch_does_not_evict_its_own_head_from_a_full_server(backend, pool):
    hashes = chain("a")
    in_batches(backend.batch_set_v2, pool, PoolName.KV, hashes[: 2 * BATCH])
    in_batches(backend.batch_set_v2, pool, PoolName.KV, chain("b"))
    head = Info(hashes[: 2 * BATCH])
    assert all(backend.batch_set_v1(hashes[2 * BATCH :], indices(pool, range(BATCH)), head))
    assert backend.batch_exists(hashes, Info([])) == LENGTH


def test_a_window_goes_before_the_kv_that_it_needs(backend, pool):
    hashes, policy = chain("a"), PoolHitPolicy.TRAILING_PAGES
    window = PoolTransfer(PoolName.SWA, indices(pool, [0]), keys=hashes[-1:], hit_policy=policy)
    assert backend.batch_set_v2([window], Info(hashes[:-1])) == {"swa": [True]}
    in_batches(backend.batch_set_v2, pool, PoolName.KV, hashes)
    assert backend.batch_get_v2([window], Info(hashes[:-1])) == {"swa": [True]}
    in_batches(backend.batch_set_v2, pool, PoolName.KV, chain("b"))
    assert backend.batch_get_v2([window], Info(hashes[:-1])) == {"swa": [False]}


def test_refreshing_moves_no_bytes_and_stores_no_absent_head(attach, pool):
    backend, hashes = attach(pool, {"data_path": "tcp"}), chain("a", 6)
    for start in (2, 4):
        assert all(
            backend.batch_set_v1(hashes[start:][:2], indices(pool, [0, 1]), Info(hashes[:start]))
        )
    assert backend.batch_exists(hashes, Info([])) == 0
    assert backend._client.stats.payload_bytes_sent == 4 * len(read(pool, [0])[0])
