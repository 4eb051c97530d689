import array
import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpucache
from gpucache.server.connections.lane_workers import STEP_BYTES
from gpucache.testing import EmbeddedServer
from gpucache.transport.wire.messages import MAX_KEYS
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.module_server import module_server
from tests.support.servers import eventually, status

server = module_server("128MiB")


@pytest.fixture
def client(server, data_path):
    with server.connect(data_path=data_path, timeout=60) as connected:
        yield connected


def fresh(client, block_bytes, count):
    contract = contract_of(block_bytes)
    keys = chain(contract, count, uuid.uuid4())
    return client.cache(contract), keys, blocks_for(contract, keys)


@pytest.mark.parametrize(
    ("block_bytes", "count"),
    [
        *[(size, 5) for size in (1, 17, 4095, 4097)],
        (32 << 10, 2048),  # These are the blocks of a prompt of 32K tokens.
        (100_003, 45),
        ((256 << 10) - 1, 9),
        (256 << 10, 9),
        (STEP_BYTES, 2),
        (STEP_BYTES + 1, 2),
        (2 * STEP_BYTES + 3, 3),
    ],
)
def test_blocks_of_any_size_come_back_unchanged(client, block_bytes, count):
    cache, keys, blocks = fresh(client, block_bytes, count)
    assert cache.put(keys, blocks) == count
    assert list(map(bytes, cache.get(keys))) == blocks
    buffers = [bytearray(block_bytes) for _ in keys]
    assert cache.get_into(keys, buffers) == count
    assert buffers == blocks
    assert client.stats.faults == {}


@pytest.mark.parametrize("size", [1000, 300_000])
def test_a_block_may_be_written_and_read_in_different_pieces(client, size):
    cache, keys, blocks = fresh(client, size, 12)
    assert cache.put(keys, [(each[:1], b"", each[1:777], each[777:]) for each in blocks]) == 12
    pieces = [[bytearray(size - 3), bytearray(), bytearray(3)] for _ in keys]
    assert cache.get_into(keys, pieces) == 12
    assert [b"".join(each) for each in pieces] == blocks


def test_arrays_of_any_item_type_are_buffers(client):
    cache, keys, blocks = fresh(client, 64, 3)
    kinds = [array.array("d", blocks[0]), memoryview(blocks[1]), np.frombuffer(blocks[2], "f2")]
    assert cache.put(keys, kinds) == 3
    rows = np.zeros((3, 4, 4), np.float32)
    assert cache.get_into(iter(keys), rows) == 3
    assert rows.tobytes() == b"".join(blocks)


def test_torch_tensors_are_buffers(client):
    torch = pytest.importorskip("torch")
    cache, keys, _ = fresh(client, 64, 3)
    source = torch.arange(96, dtype=torch.bfloat16).reshape(3, 4, 8)
    target = torch.zeros_like(source)
    assert cache.put(keys, source) == cache.get_into(keys, target) == 3
    assert torch.equal(source, target)


def test_a_hit_ends_at_the_first_gap_and_may_start_mid_chain(client):
    cache, keys, blocks = fresh(client, 100, 6)
    cache.put(keys, blocks)
    assert cache.invalidate(keys[2:3]) == 1
    assert cache.contains(keys) == [True, True, False, True, True, True]
    assert cache.lookup(keys) == 2
    assert cache.get(keys[3:]) == blocks[3:]
    buffers = [bytearray(100) for _ in keys]
    assert cache.get_into(keys, buffers) == 2
    assert buffers == blocks[:2] + [bytes(100)] * 4


def test_a_put_fills_gaps_and_never_changes_a_stored_block(client):
    cache, keys, blocks = fresh(client, 100, 6)
    assert cache.put(keys[1::2], blocks[1::2]) == 3
    offered = [bytes(100) if index % 2 else block for index, block in enumerate(blocks)]
    assert cache.put(keys, offered) == 6
    assert cache.get(keys) == blocks


def test_a_key_may_be_named_twice(client, server):
    cache, keys, blocks = fresh(client, 100, 2)
    order, before = [0, 1, 0, 0, 1], status(server)["blocks"]
    keys, blocks = [keys[i] for i in order], [blocks[i] for i in order]
    assert cache.put(keys, blocks) == 5
    assert cache.get(keys) == blocks
    assert status(server)["blocks"] <= before + 2
    assert cache.invalidate(keys) == 5
    assert cache.get(keys) == []


def test_empty_lists_cost_no_request(client):
    cache, before = client.cache(contract_of()), client.stats
    assert cache.put([], []) == cache.get_into([], []) == cache.lookup([]) == 0
    assert cache.get([]) == cache.contains([]) == []
    assert cache.invalidate([]) == client.lookup_async([cache.contract], []).result(0) == 0
    assert client.stats == before


def test_more_keys_than_one_request_holds(client):
    count = 2 * MAX_KEYS + 5
    cache, keys, blocks = fresh(client, 8, count)
    assert cache.put(keys, blocks) == cache.lookup(keys) == count
    assert cache.get(keys) == blocks
    cache.invalidate([keys[MAX_KEYS + 1]])
    assert cache.contains(keys) == [index != MAX_KEYS + 1 for index in range(count)]
    assert cache.get(keys) == blocks[: MAX_KEYS + 1]
    assert client.lookup_async([cache.contract] * 9, keys).result() == MAX_KEYS + 1
    assert cache.invalidate(keys) == count


def test_a_chain_longer_than_the_room_keeps_its_head(start_server, data_path):
    with start_server("64MiB").connect(data_path=data_path, timeout=60) as client:
        cache = client.cache(contract_of(1 << 20))
        keys = chain(cache.contract, 100)
        blocks = [key * (1 << 15) for key in keys]
        stored = cache.put(keys, blocks)
        assert 57 <= stored <= 64
        assert client.stats.faults == {"full": 1}
        assert list(map(bytes, cache.get(keys))) == blocks[:stored]
        assert cache.put(keys, blocks) == stored


def test_lookup_async_gives_the_prefix_that_all_contracts_have(client):
    cache, keys, blocks = fresh(client, 100, 6)
    other = client.cache(contract_of(100, revision="r2"))
    cache.put(keys, blocks)
    other.put(keys[:4], blocks[:4])
    rpcs = client.stats.rpcs
    assert client.lookup_async([cache.contract, other.contract], keys).result() == 4
    assert client.stats.rpcs == rpcs + 1


def test_many_threads_share_one_client(client, server):
    cache, keys, blocks = fresh(client, 50_000, 40)

    def work(seed):
        rng, hits = random.Random(seed), 0
        for _ in range(10):
            part = slice(start := rng.randrange(40), start + rng.randrange(1, 40))
            cache.put(keys[part], blocks[part])
            got = list(map(bytes, cache.get(keys[part])))
            assert got == blocks[part][: len(got)]
            cache.invalidate([rng.choice(keys)])
            hits += len(got)
        return hits

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(work, range(12)))
    assert client.stats.faults == {}
    eventually(lambda: status(server)["leases"] == 0)


@pytest.fixture(scope="module")
def cache(server):
    with server.connect(timeout=60) as client:
        yield client.cache(contract_of(64))


@pytest.mark.parametrize(
    ("buffers", "words"),
    [
        (None, "must be a list"),
        (bytearray(64), "must be a list"),
        ([bytearray(64)], "2 keys need 2 buffers"),
        ([bytearray(64), bytearray(63)], "buffer 1 has 63 bytes"),
        ([bytearray(64), []], "buffer 1 has 0 bytes"),
        ([bytearray(64), bytes(64)], "buffer 1 is read-only"),
        ([bytearray(64), "x" * 64], "no tensor, array or buffer"),
        ([bytearray(64), None], "no tensor, array or buffer"),
        ([bytearray(64), np.zeros(128, np.uint8)[::2]], "not contiguous"),
        ([bytearray(64), np.zeros((8, 8), np.uint8).T], "not contiguous"),
        ([bytearray(64), memoryview(bytearray(128))[::2]], "not contiguous"),
        ([bytearray(64), np.empty(8, object)], "Python objects"),
        ([bytearray(64), np.zeros(4, [("a", "i8"), ("b", object)])], "Python objects"),
        ([bytearray(64)] * 2, "buffers 0 and 1 overlap"),
    ],
)
def test_a_wrong_buffer_is_one_clear_error(cache, buffers, words):
    with pytest.raises(gpucache.InvalidArgument, match=words) as raised:
        cache.get_into(chain(cache.contract, 2), buffers)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("keys", [None, 7, bytes(32), ["k" * 32], [b"short"], [b"", bytes(64)]])
@pytest.mark.parametrize("call", ["lookup", "contains", "get", "invalidate"])
def test_wrong_keys_are_one_clear_error(cache, call, keys):
    with pytest.raises(gpucache.InvalidArgument, match="key"):
        getattr(cache, call)(keys)


@pytest.mark.parametrize("touches", [False, True])
def test_a_touched_head_outlasts_a_tail_that_was_put_later(touches):
    with EmbeddedServer("16MiB") as small, small.connect(timeout=60) as client:
        cache, keys, blocks = fresh(client, 64 << 10, 160)
        assert cache.put(keys[:80], blocks[:80]) + cache.put(keys[80:], blocks[80:]) == 160
        before, tenant = client.stats.shared_bytes_written, status(small)["tenants"]
        cache.touch(keys[:80] if touches else [])
        assert (client.stats.shared_bytes_written, client.stats.faults) == (before, {})
        assert status(small)["tenants"] == tenant
        _, others, more = fresh(client, 64 << 10, 150)
        assert cache.put(others, more) == 150
        stored = cache.contains(keys)
    assert (all(stored[:80]), all(stored[80:])) == (touches, not touches)


def test_a_touch_of_more_keys_than_a_request_holds_stores_nothing(client):
    contract = contract_of(1)
    cache, keys = client.cache(contract), chain(contract, MAX_KEYS + 1, uuid.uuid4())
    cache.touch(keys)
    assert (cache.lookup(keys), client.stats.faults) == (0, {})
