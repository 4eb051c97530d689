"""SGLang's cache controller, with its own threads, hashes and batches, drives the backend."""

import contextlib
import threading

import pools
import pytest
import torch
from pools import PAGE, indices, read, scrambled
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_parallel

WAIT_S = 120
COUNT = 300  # over two of SGLang's batches
TOKENS = list(range(COUNT * PAGE))


@pytest.fixture
def start(options):
    def make(device, host, kind=HiCacheController, rank=0):
        allocator = PagedTokenToKVPoolAllocator(
            device.size, PAGE, device.dtype, "cpu", device, need_sort=False
        )
        sizes = {"tp_size": 2, "attn_tp_size": 2, "moe_tp_size": 2}
        ranks = {"tp_rank": rank, "attn_tp_rank": rank, "pp_rank": 0, "attn_dcp_rank": 0}
        with get_parallel().override(**sizes, **ranks):
            controller = kind(
                allocator,
                host,
                PAGE,
                tp_group=None,
                load_cache_event=threading.Event(),
                storage_backend="dynamic",
                model_name="org/model",
                storage_backend_extra_config=dict(options),
            )
        controllers.callback(controller.detach_storage_backend)
        return controller

    with contextlib.ExitStack() as controllers:
        yield make


def back_up(controller, pool, prefix_keys=None, **more):
    chain = get_storage_hash_str(TOKENS, None, page_size=PAGE)
    controller.write_storage(indices(pool, range(COUNT)), TOKENS, chain, prefix_keys, **more)
    assert controller.ack_backup_queue.get(timeout=WAIT_S).completed_tokens == len(TOKENS)
    return chain


def fetch(controller, pool, operation):
    """What the scheduler does with a prefetch. Returns the pages that arrived."""
    assert controller.prefetch_hit_queue.get(timeout=WAIT_S) is operation
    if not operation.hash_value:
        return 0
    operation.host_indices = indices(pool, range(len(operation.hash_value)))
    controller.prefetch_buffer.put(operation)
    tokens = 0
    while not (ack := controller.ack_prefetch_queue.get(timeout=WAIT_S)).completed_req:
        tokens = ack.completed_tokens or tokens
    return tokens // PAGE


@pytest.mark.parametrize("pass_prefix_keys", [True, False])
def test_a_second_controller_prefetches_the_rest_of_a_chain(start, pass_prefix_keys):
    source, target = scrambled(pools.mha()), pools.mha()
    chain = back_up(start(pools.mha_device(), source), source, [] if pass_prefix_keys else None)
    reader = start(pools.mha_device(), target)
    before = chain[:7] if pass_prefix_keys else None
    operation = reader.prefetch("r", TOKENS[7 * PAGE :] + [1] * PAGE, chain[6], before)
    assert fetch(reader, target, operation) == COUNT - 7
    assert read(target, range(COUNT - 7)) == read(source, range(7, COUNT))


def test_another_salt_misses(start):
    back_up(controller := start(pools.mha_device(), pool := pools.mha()), pool)
    assert fetch(controller, pool, controller.prefetch("r", RadixKey(TOKENS))) == COUNT
    assert fetch(controller, pool, controller.prefetch("r", RadixKey(TOKENS, cache_salt="s"))) == 0


def test_the_two_kinds_of_fp8_are_kept_apart(start):
    kinds = [torch.float8_e4m3fn, torch.float8_e5m2]
    pool = pools.mha(dtype=kinds[0])
    one, other = (start(pools.mha_device(dtype=kind), pool) for kind in kinds)
    back_up(one, pool)
    assert [fetch(each, pool, each.prefetch("r", TOKENS)) for each in (one, other)] == [COUNT, 0]


@pytest.mark.parametrize(
    ("device", "host", "found"),
    [(pools.mla_device, pools.mla, COUNT), (pools.mha_device, pools.mha, 0)],
)
def test_a_second_rank_shares_only_mla(start, device, host, found):
    back_up(start(device(), pool := host()), pool)
    second = start(device(), pool, rank=1)
    assert fetch(second, pool, second.prefetch("r", TOKENS)) == found


@pytest.mark.parametrize(
    ("written", "asked_with"), [([], []), (None, None), ([], None), (None, [])], ids=str
)
def test_the_hybrid_controller_restores_kv_and_a_window(start, written, asked_with):
    def hybrid(seed):
        device, kv, swa = pools.mha_device(), pools.mha(), pools.mha()
        entries = [
            PoolEntry(name, scrambled(pool, seed + is_kv), device, lambda layer: layer, is_kv)
            for name, pool, is_kv in [(PoolName.KV, kv, True), (PoolName.SWA, swa, False)]
        ]
        return start(device, HostPoolGroup(entries), HybridCacheController), kv, swa

    def window(pool, pages, keys):
        policy = PoolHitPolicy.TRAILING_PAGES
        return [PoolTransfer(PoolName.SWA, indices(pool, pages), keys=keys, hit_policy=policy)]

    (writer, kv, swa), (reader, new_kv, new_swa) = hybrid(0), hybrid(2)
    chain = get_storage_hash_str(TOKENS, None, page_size=PAGE)
    back_up(writer, kv, written, extra_pools=window(swa, [8, 9], chain[-2:]))
    asked = window(new_swa, [1, 2], ["?", "?"])
    operation = reader.prefetch(CacheRequestHandle("r", 0), TOKENS, None, asked_with, asked)
    assert fetch(reader, new_kv, operation) == COUNT
    assert read(new_kv, range(COUNT)) == read(kv, range(COUNT))
    assert read(new_swa, [1, 2]) == read(swa, [8, 9])
