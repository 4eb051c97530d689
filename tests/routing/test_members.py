"""Clients of a fleet of members: where blocks go, how they are found, and what a loss costs."""

import contextlib
import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpucache
from gpucache.contract import encode
from gpucache.errors import Cause
from gpucache.server.peers.member import MAX_SEARCHED_KEYS
from gpucache.transport.wire import messages as m
from tests.cold.rig import hits, put
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.members import BY_RDMA, CONTRACT, Members, keys_owned, stopped
from tests.support.proxy import Proxy, on_lanes
from tests.support.servers import eventually, operate
from tests.support.wire import Wire


def held(fleet, keys, names="abc", contract=CONTRACT):
    """How many of the keys' blocks each shard has in its own memory."""

    def count(name):
        with Wire(fleet.servers[name]) as wire:
            return sum(wire.contains(contract, keys))

    return {name: number for name in names if (number := count(name))}


def beside(fleet, name, **options):
    return fleet.connect(local=fleet.servers[name].address, **options)


def put_on(fleet, name, keys, contract=CONTRACT):
    with beside(fleet, name) as client:
        put(client, keys, contract)


def conversations(salt, count, shared_blocks, own_blocks):
    system = list(range(16 * shared_blocks))
    own = ([number + 10**6] * (16 * own_blocks) for number in range(count))
    return [CONTRACT.keys(system + tokens, salt=salt) for tokens in own]


@pytest.fixture
def fleet(running, arrange):
    arrange(running.named("abc"))
    for reader, holder in itertools.permutations("abc", 2) if BY_RDMA else ():
        running.await_rdma_between(reader, holder)
    return running


@pytest.fixture
def keys(new_keys):
    return new_keys("abc", "abcabc")


def test_a_chain_lies_on_one_shard_and_every_client_finds_it_at_once(fleet, keys, data_path):
    with fleet.connect(data_path=data_path) as writer, fleet.connect(data_path=data_path) as reader:
        put(writer, keys[:4])
        assert reader.cache(CONTRACT).lookup(keys) == 4
        put(writer, keys)
        assert reader.lookup_async([CONTRACT], keys).result(30) == hits(reader, keys) == 6
        put(reader, keys)
        assert list(held(fleet, keys).values()) == [6]
        assert writer.stats.faults == reader.stats.faults == {}


def test_a_lookup_asks_each_owner_and_each_holder_once(fleet, sent):
    keys = chain(CONTRACT, 512, "rpcs")
    put_on(fleet, "b", keys)
    with fleet.connect() as client:
        sent.clear()
        assert client.cache(CONTRACT).lookup(keys) == 512
    asked = [(address, each.purpose) for address, each in sent if isinstance(each, m.Locate)]
    assert len(asked) == len(set(asked)) == len(sent)
    assert [at for at, why in asked if why is m.Purpose.CHECK] == [fleet.servers["b"].address]


def test_ranks_on_different_holders_make_one_hit(fleet, keys):
    ranks = [contract_of(tp_size=2, tp_rank=rank) for rank in range(2)]
    put_on(fleet, "a", keys, ranks[0])
    put_on(fleet, "b", keys[:5], ranks[1])
    for client in (fleet.connect(), beside(fleet, "a"), beside(fleet, "c")):
        with client:
            assert client.lookup_async(ranks, keys).result(30) == 5


def test_conversations_behind_a_long_system_prompt_use_the_whole_fleet(fleet):
    chains = conversations("balance", 12, 300, 100)
    with fleet.connect() as client:
        for keys in chains:
            put(client, keys[:350])
        for keys in chains:
            put(client, keys)
    places = [held(fleet, keys[300:]) for keys in chains]
    assert [list(each.values()) for each in places] == [[100]] * 12
    blocks = sum(map(Counter, places), Counter(held(fleet, chains[0][:300])))
    assert blocks.total() == 1500 and max(blocks.values()) <= 1.3 * 500


def test_a_dead_shard_costs_only_the_blocks_that_it_held(fleet, new_keys, keys):
    lost = keys_owned("lost", "abc", "abc")
    put_on(fleet, "a", keys)
    put_on(fleet, "b", lost)
    with fleet.connect() as client, beside(fleet, "c") as node:
        fleet.kill("b")
        try:
            for each in (client, node):
                assert (each.cache(CONTRACT).lookup(keys), hits(each, keys)) == (6, 6)
                assert (each.cache(CONTRACT).lookup(lost), hits(each, lost)) == (0, 0)
            put(client, lost)
            assert hits(node, lost) == 3
            # Only their owner can confirm, but all the blocks go.
            assert client.cache(CONTRACT).invalidate(keys) == 4
            assert held(fleet, keys, "ac") == {}
        finally:
            fleet.restart("b")
        fleet.await_tables("abc")
        with Wire(fleet.servers["b"]) as owner:
            assert owner.pin(CONTRACT, lost[1:2], wait_ms=5000).count == 1


def test_a_hung_owner_costs_a_share_of_the_timeout_and_no_hit(fleet, keys):
    put_on(fleet, "a", keys)
    with fleet.connect(timeout=1.5) as client, stopped(fleet.servers["b"]):
        assert client.cache(CONTRACT).lookup(keys) == 6
        assert set(client.stats.faults) == {"timeout"}


def test_a_new_shard_costs_no_hit_and_a_removed_one_only_its_own(fleet, arrange, keys, new_key):
    arrange(fleet.named("ab"))
    gone = new_key(abc="a")
    put_on(fleet, "a", keys)
    put_on(fleet, "b", [gone])
    with fleet.connect() as client:
        for names in ("abc", "ac"):
            fleet.apply(names)
            assert hits(client, keys) == 6
        assert hits(client, [gone]) == 0
    assert held(fleet, keys) == {"a": 6}


def test_a_put_goes_round_a_shard_that_drains(fleet):
    chains = [chain(CONTRACT, 3, ("drain", number)) for number in range(4)]
    operate(fleet.servers["b"], m.Drain(True))
    try:
        with fleet.connect() as client, beside(fleet, "b") as node:
            for keys in chains[:3]:
                put(client, keys)
            put(node, chains[3])
            assert [hits(node, keys) for keys in chains] == [3] * 4
            assert set(client.stats.faults) == set(node.stats.faults) == {"draining"}
    finally:
        operate(fleet.servers["b"], m.Drain(False))


def test_an_engine_beside_a_member_talks_to_it_alone_and_moves_no_byte_by_tcp(
    fleet, keys, sent, monkeypatch
):
    monkeypatch.setenv("GPUCACHE_LOCAL", fleet.servers["a"].address)
    put_on(fleet, "b", keys[:5])
    before, memory = fleet.peers("a"), np.zeros((6, CONTRACT.block_bytes), np.uint8)
    served = fleet.peers("b")["served_blocks"]
    sent.clear()
    with fleet.connect() as client:
        pages = client.cache(CONTRACT).register([memory], page_axis=0)
        assert set(client.locate_async([CONTRACT], keys).result(30)[:5]) == {gpucache.Source.TCP}
        eventually(lambda: fleet.peers("a")["copied_blocks"] == before["copied_blocks"] + 5)
        assert set(client.locate_async([CONTRACT], keys[:5]).result(30)) == {gpucache.Source.SHARED}
        assert pages.load(keys, range(6)).result() == 5
        put(client, keys)
        stats = client.stats
    assert {address for address, _ in sent} == {fleet.servers["a"].address}
    assert (stats.payload_bytes_sent, stats.payload_bytes_received, stats.faults) == (0, 0, {})
    assert list(map(bytes, memory[:5])) == blocks_for(CONTRACT, keys[:5])
    counters = ["tcp_bytes_received", "rdma_bytes_received"]
    received = [fleet.peers("a")[each] - before[each] for each in counters]
    assert (sum(received), received[BY_RDMA]) == (5 * CONTRACT.block_bytes,) * 2
    eventually(lambda: fleet.peers("b")["served_blocks"] == served + 5)
    assert held(fleet, keys) == {"a": 6, "b": 5}


def test_a_lookup_fetches_only_for_the_contracts_of_this_node(fleet, keys):
    here, there = (contract_of(model="two/nodes", tp_size=2, tp_rank=rank) for rank in range(2))
    for contract in (here, there):
        put_on(fleet, "b", keys, contract)
    with beside(fleet, "a") as client:
        client.cache(here).register([np.zeros((1, here.block_bytes), np.uint8)], page_axis=0)
        assert client.lookup_async([here, there], keys).result(30) == 6
        eventually(lambda: not fleet.peers("a")["fetching_bytes"])
    assert [held(fleet, keys, "a", each) for each in (here, there)] == [{"a": 6}, {}]


def test_readers_of_the_same_blocks_share_one_fetch(fleet):
    contract = contract_of(256 << 10)
    keys = chain(contract, 16, "shared fetch")
    put_on(fleet, "b", keys, contract)
    before = fleet.peers("a")["fetched_blocks"]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        clients = [stack.enter_context(beside(fleet, "a")) for _ in range(4)]
        assert list(threads.map(lambda each: hits(each, keys, contract), clients)) == [16] * 4
    assert fleet.peers("a")["fetched_blocks"] - before == 16


def test_an_engine_whose_member_is_down_uses_the_fleet_by_its_own_lanes(fleet, keys):
    put_on(fleet, "b", keys[:3])
    with beside(fleet, "a") as client:
        fleet.kill("a")
        try:
            assert client.cache(CONTRACT).lookup(keys) == hits(client, keys) == 3
            put(client, keys)
            stats = client.stats
        finally:
            fleet.restart("a")
    assert stats.payload_bytes_received == stats.payload_bytes_sent == 3 * CONTRACT.block_bytes
    assert stats.shared_bytes_read == stats.shared_bytes_written == 0


def test_an_invalidation_removes_every_copy_and_a_later_put_is_found(fleet, keys):
    put_on(fleet, "a", keys)
    with beside(fleet, "b") as node, beside(fleet, "c") as other:
        assert hits(node, keys) == 6
        assert other.cache(CONTRACT).invalidate(keys[2:]) == 4
        assert held(fleet, keys) == {"a": 2, "b": 2}
        assert hits(node, keys) == node.cache(CONTRACT).lookup(keys) == 2
        put(other, keys)
        assert hits(node, keys) == 6
        assert node.stats.faults == other.stats.faults == {}


def test_a_member_that_was_flushed_copies_nothing_back_from_one_that_is_not_yet(fleet, keys):
    contract = contract_of(model="flushed/first")
    put_on(fleet, "b", keys, contract)
    operate(fleet.servers["a"], m.Flush(model=contract.model))
    with beside(fleet, "a") as node:
        assert hits(node, keys, contract) == 6
        assert (node.stats.shared_bytes_read, node.stats.faults) == (0, {})
    assert held(fleet, keys, contract=contract) == {"b": 6}


def test_a_chain_longer_than_a_request_is_found_and_fetched(fleet):
    contract = contract_of(64, block_tokens=1)
    keys = chain(contract, m.MAX_KEYS + 100, "long")
    with fleet.connect() as client, beside(fleet, "a") as node:
        put_on(fleet, "b", keys, contract)
        for reader in (client, node):
            assert reader.cache(contract).lookup(keys) == hits(reader, keys, contract) == len(keys)
            assert reader.stats.faults == {}
        assert client.cache(contract).invalidate(keys) == len(keys)


def test_a_member_given_as_the_local_server_of_no_fleet_is_a_mistake(fleet, server):
    with pytest.raises(gpucache.ConfigError, match="give that fleet's snapshot"):
        gpucache.connect(server.address, fleet.credentials, local=fleet.servers["a"].address)


def test_a_fleet_is_upgraded_one_shard_at_a_time(tmp_path):
    with Members(tmp_path, plain="bc") as fleet:
        for name in "abc":
            fleet.start(name)
        fleet.apply("abc")
        with fleet.connect() as client, beside(fleet, "a") as node:
            for left in ("bc", "c", ""):
                eventually(lambda left=left: fleet.peers("a")["not_members"] == list(left))
                for number, (writer, reader) in enumerate(((client, node), (node, client))):
                    keys = keys_owned((left, number), "abc", "abcabc")
                    eventually(
                        lambda w=writer, k=keys: (
                            w.cache(CONTRACT).put(k, blocks_for(CONTRACT, k)) == 6
                        )
                    )
                    eventually(lambda r=reader, k=keys: hits(r, k) == 6)
                    for name in left:
                        own = keys["abc".index(name) :: 3]
                        assert held(fleet, own) == {name: 2}
                    assert reader.cache(CONTRACT).invalidate(keys) == 6
                    assert held(fleet, keys) == {}
                if left:
                    fleet.kill(left[0])
                    fleet.plain.remove(left[0])
                    fleet.restart(left[0])


@contextlib.contextmanager
def two_members(home, config):
    with Members(home) as fleet:
        for name in "ab":
            fleet.start(name, more=config)
        fleet.apply("ab")
        fleet.await_tables("ab")
        yield fleet


def test_asking_owners_and_holders_leaves_a_tenants_rate_to_its_blocks(tmp_path):
    keys = chain(CONTRACT, 400)
    limit = "[tenants.default]\nitems_per_second = 200"
    with two_members(tmp_path, limit) as fleet, fleet.connect() as client:
        assert client.cache(CONTRACT).put(keys, blocks_for(CONTRACT, keys)) >= 200
        time.sleep(1)  # The buckets fill again.
        assert hits(client, keys) >= 200


def test_a_lookup_has_no_more_fetched_than_the_tenants_rate_allows(tmp_path):
    keys, limit = chain(CONTRACT, 64), "[tenants.default]\nbytes_per_second = 8192"
    with Members(tmp_path) as fleet:
        fleet.start("a"), fleet.start("b", more=limit)
        fleet.apply("ab")
        fleet.await_tables("ab")
        put_on(fleet, "a", keys)
        with beside(fleet, "b") as client:
            assert hits(client, keys[:1]) == 1
            assert client.lookup_async([CONTRACT], keys).result() == 64
        eventually(lambda: not fleet.peers("b")["fetching_bytes"])
        assert fleet.peers("b")["fetched_blocks"] == 1 + 2


def test_lookups_that_wait_for_a_hung_member_are_bounded_and_then_find_local_blocks(tmp_path):
    here, there = keys_owned("flood", "ab", "ab")
    with two_members(tmp_path, "") as fleet:
        put_on(fleet, "a", [here])
        with stopped(fleet.servers["b"]), Wire(fleet.servers["a"]) as wire:
            for _ in range(MAX_SEARCHED_KEYS // 2 // m.MAX_KEYS + 1):
                wire.send(m.Lookup([encode(CONTRACT)], here + there * (m.MAX_KEYS - 1), 0, 5000))
            first = wire.next_frame().message
    assert (first.cause, first.present[0]) == (Cause.BUSY, 1)


def test_a_long_fetch_is_loaded_in_parts_and_the_copy_that_was_read_goes_first(tmp_path):
    contract = contract_of(2 << 20)
    old, read, new = (chain(contract, count, salt) for salt, count in enumerate((16, 80, 80)))
    memory = np.zeros((80, contract.block_bytes), np.uint8)
    memory[:, :: 1 << 12] = np.arange(80)[:, None]
    with Members(tmp_path) as fleet:
        for name in "ab":
            fleet.start(name, room="256MiB")
        fleet.apply("ab")
        with beside(fleet, "a") as writer, beside(fleet, "b") as reader:
            saver = writer.cache(contract).register([memory], page_axis=0)
            for keys in (old, read):
                assert saver.save(keys, range(len(keys))).result() == len(keys)
            writer.cache(contract).touch(new)
            target = np.zeros_like(memory)
            loader = reader.cache(contract).register([target], page_axis=0)
            assert loader.load(read, range(80)).result() == 80
            assert np.array_equal(target, memory) and reader.stats.faults == {}
            eventually(lambda: fleet.peers("a")["served_blocks"] == 80)
            assert saver.save(new, range(80)).result() == 80
            assert held(fleet, old, "a", contract) == {"a": 16}
            assert writer.cache(contract).lookup(read) == 80


@pytest.mark.release
def test_a_slow_link_between_members_gives_a_shorter_prefix_and_then_all(tmp_path):
    contract, link = contract_of(1 << 20), threading.Lock()
    keys = chain(contract, 48)

    def throttle(_, chunk):
        with link:
            time.sleep(len(chunk) / 5e6)
        return [chunk]

    with Members(tmp_path) as fleet:
        servers = [fleet.start(name, room="128MiB") for name in "ab"]
        proxy = fleet.enter_context(Proxy(servers[0]))
        fleet.plane.apply_membership([gpucache.Member("a", proxy.address), *fleet.named("b")])
        put_on(fleet, "a", keys, contract)
        proxy.to_client = on_lanes(throttle)
        with beside(fleet, "b", timeout=3) as node:
            counts = [hits(node, keys, contract)]
            while counts[-1] < 48 and len(counts) < 20:
                counts.append(hits(node, keys, contract))
            print(counts, node.stats)
            assert 0 < counts[0] < counts[-1] == 48
            assert node.stats.payload_bytes_received == 0
