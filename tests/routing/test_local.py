"""A server on the engine's own machine that is in no fleet, in front of one."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpucache
from gpucache.transport.wire import messages as m
from tests.support.blocks import blocks_for
from tests.support.members import CONTRACT
from tests.support.servers import eventually, status
from tests.support.wire import Wire


@pytest.fixture
def local(running):
    with running.start_outsider(f"local-{secrets.token_hex(4)}") as server:
        yield server


@pytest.fixture
def keys(new_keys):
    return new_keys("ab", "abbaab")


@pytest.fixture
def blocks(keys):
    return blocks_for(CONTRACT, keys)


def held_by(server, keys):
    with Wire(server) as wire:
        return sum(wire.contains(CONTRACT, keys))


def store(where, keys):
    with where.connect(timeout=30) as client:
        assert client.cache(CONTRACT).put(keys, blocks_for(CONTRACT, keys)) == len(keys)


def test_a_put_goes_to_both_and_a_hit_asks_no_shard(fleet, local, keys, blocks, sent, data_path):
    with fleet.connect(local=local.address, data_path=data_path) as client:
        cache = client.cache(CONTRACT)
        assert cache.put(keys, blocks) == 6
        assert cache.get(keys) == blocks
        assert cache.lookup(keys) == client.lookup_async([CONTRACT], keys).result(30) == 6
        assert set(sent.to(m.Get | m.Lookup)) == {local.address}
        assert (client.stats.shards, client.stats.faults) == (3, {})
    with fleet.connect() as client:
        assert client.cache(CONTRACT).get(keys) == blocks


@pytest.mark.parametrize("head", [0, 2])
def test_the_fleet_goes_on_from_the_local_prefix_and_its_hits_are_copied_there(
    fleet, local, keys, blocks, head, data_path
):
    store(local, keys[:head])
    store(fleet, keys[head:5])
    with fleet.connect(local=local.address, data_path=data_path) as client:
        cache = client.cache(CONTRACT)
        assert cache.lookup(keys) == 5
        assert cache.get(keys) == blocks[:5]
        assert (held_by(local, keys), client.stats.faults) == (5, {})
        # Each of the fleet's hits is read from there once, and then from the local server.
        read_bytes = client.stats.payload_bytes_received + client.stats.shared_bytes_read
        assert read_bytes == (5 - head + 5) * CONTRACT.block_bytes
    with Wire(local) as wire:
        assert wire.get(CONTRACT, keys) == blocks[:5]


def test_an_invalidation_reaches_both_and_voids_a_copy_under_way(fleet, local, keys, blocks, sent):
    store(fleet, keys)
    copied, go_on = threading.Event(), threading.Event()

    def hold_the_commit(_, request):
        if isinstance(request, m.Commit):
            copied.set()
            go_on.wait(30)

    sent.before = hold_the_commit
    with fleet.connect(local=local.address) as client, fleet.connect(local=local.address) as other:
        with ThreadPoolExecutor(1) as thread:
            got = thread.submit(client.cache(CONTRACT).get, keys)
            assert copied.wait(30)
            assert other.cache(CONTRACT).invalidate(keys[3:]) == 3
            go_on.set()
            assert got.result() == blocks[:3]
        eventually(lambda: status(local)["leases"] == 0)
        assert held_by(local, keys) == 3
        assert client.cache(CONTRACT).get(keys) == blocks[:3]


@pytest.mark.plain_shards
@pytest.mark.parametrize("hung", ["local", "a"])
def test_either_serves_while_the_other_hangs(fleet, local, keys, blocks, hung, clock):
    with fleet.connect(local=local.address, timeout=clock.timeout_s) as client:
        cache = client.cache(CONTRACT)
        assert cache.put(keys, blocks) == held_by(local, keys) == 6
        with clock.hung(local if hung == "local" else fleet.servers[hung]):
            assert cache.get(keys) == blocks
            if hung == "local":
                assert cache.put(keys, blocks) == cache.lookup(keys) == 6
                eventually(lambda: client.stats.shards_down == 1)
                assert cache.invalidate(keys) == 0  # The local copies may still be there.


@pytest.mark.plain_shards
def test_a_wrong_local_address_is_a_mistake(fleet):
    with pytest.raises(gpucache.ConfigError, match="HOST:PORT"):
        fleet.connect(local="localhost")
    with pytest.raises(
        gpucache.ConfigError, match=r"local is the shard 'a' .* no member certificate"
    ):
        fleet.connect(local=fleet.servers["a"].address)


def test_a_batch_reads_from_the_fleet_only_what_the_local_server_lacks(fleet, local, new_keys):
    near, split, far = (new_keys("ab", owners) for owners in ("abab", "aba", "ba"))
    store(fleet, split + far)
    store(local, near + split[:1])
    memory = np.zeros((9, CONTRACT.block_bytes), np.uint8)
    with fleet.connect(local=local.address) as client:
        pages = client.cache(CONTRACT).register([memory], page_axis=0)
        loads = pages.load_batch([(near, range(4)), (split, range(4, 7)), (far, range(7, 9))])
        assert [load.result() for load in loads] == [4, 3, 2]
        assert list(map(bytes, memory)) == blocks_for(CONTRACT, near + split + far)
        eventually(lambda: held_by(local, split + far) == 5)


@pytest.mark.plain_shards
def test_a_touch_reaches_the_local_server_and_each_keys_owner(fleet, local, keys, sent):
    with fleet.connect(local=local.address) as client:
        client.cache(CONTRACT).touch(keys)
        assert not client.stats.faults
    told = sent.to(m.Lookup)
    assert local.address in told
    assert len(told) == len(set(told)) == 3
