"""One server on a real S3 server, with a pack waiting for each test."""

import functools
import time

import pytest

from gpucache.cold.faults import ColdFault
from gpucache.contract import encode
from gpucache.errors import Cause
from gpucache.server.cold_tier.calls import Calls
from gpucache.server.error_counts import ErrorCounts
from gpucache.transport.wire import messages as m
from tests.cold.faulty_proxy import FaultyProxy
from tests.cold.rig import CONTRACT, Place, hits, holds_nothing, put, soon
from tests.support import server_faults
from tests.support.blocks import chain, contract_of
from tests.support.servers import eventually

STAGES = {
    "head": ("HEAD", "payloads"),
    "manifest": ("GET", "manifests"),
    "payload": ("GET", "payloads"),
}
CAUSES = {
    "refusal": "unreachable",
    "403": "denied",
    "503": "throttled",
    "stall": "timeout",
    "truncation": "truncated",
    "flipped bit": "corrupt",
}
LARGE = contract_of((3 << 20) + 5)
PACK_BLOCKS = {"head": 8, "manifest": 256, "payload": 8}  # only a large manifest is fetched again


@pytest.fixture(scope="module")
def shared_place(s3, tmp_path_factory):
    home = tmp_path_factory.mktemp("refill")
    with FaultyProxy(s3.port) as proxy, Place(home, s3.new_location(), s3.endpoint, proxy) as place:
        yield place


@pytest.fixture(scope="module")
def timed_stages(tmp_path_factory):
    return tmp_path_factory.mktemp("stages")


@pytest.fixture(scope="module")
def short_timeout(shared_place, timed_stages):
    """Its timeout holds only for the stage that a test stalls, so no real call must beat it."""
    prepare = functools.partial(server_faults.cold_timeout_holds_only_for, timed_stages)
    return shared_place.start(timeout_seconds=0.1, prepare=prepare)


@pytest.fixture(scope="module")
def long_timeout(shared_place):
    return shared_place.start("64MiB", timeout_seconds=60)


@pytest.fixture
def proxy(shared_place):
    yield shared_place.proxy
    shared_place.proxy.heal()


@pytest.fixture
def planted(shared_place, request):
    def planted(server, *counts, contract=CONTRACT):
        """A new chain, in a pack for each count."""
        keys, start = chain(contract, sum(counts), request.node.name), 0
        for count in counts:
            shared_place.plant(keys[start : start + count], contract=contract)
            start += count
        wire = server.wire()
        eventually(lambda: all(wire.contains(contract, keys)))
        shared_place.proxy.seen.clear()
        return keys

    return planted


def reads(proxy):
    """The calls for payloads, which a sync never makes."""
    return [each for each in proxy.seen if each[1] == "payloads"]


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("stage", STAGES)
def test_a_refill_that_fails_is_a_counted_miss_and_gives_all_back(
    short_timeout, long_timeout, timed_stages, proxy, planted, stage, fault
):
    server = short_timeout if fault == "stall" else long_timeout
    keys, client = planted(server, PACK_BLOCKS[stage]), server.connect()
    # A HEAD has only a size to get wrong.
    cause = "truncated" if (stage, fault) == ("head", "flipped bit") else CAUSES[fault]
    failures, before = server.failures(stage, cause), server.status()
    proxy.spoil(*STAGES[stage], fault)
    (timed_stages / stage).touch()
    found = hits(client, keys)
    (timed_stages / stage).unlink()
    assert (found, client.stats.faults) == (0, {"cold": 1})
    assert server.failures(stage, cause) == failures + 1
    eventually(lambda: holds_nothing(server))
    after = server.status()
    assert (after["blocks"], after["tiers"]["host"]["live_bytes"]) == (
        before["blocks"],
        before["tiers"]["host"]["live_bytes"],
    )
    assert after["budget"]["staging_bytes"] <= before["budget"]["staging_bytes"]
    proxy.heal()
    eventually(lambda: hits(client, keys) == len(keys))
    client.close()


def test_a_chain_comes_back_across_packs_and_records(long_timeout, planted, data_path):
    keys, before = planted(long_timeout, 1, 3, contract=LARGE), long_timeout.cold()
    assert hits(long_timeout.connect(data_path=data_path), keys, LARGE) == 4
    cold = long_timeout.cold()
    assert cold["hit_blocks"] - before["hit_blocks"] == 4
    assert cold["refilled_bytes"] - before["refilled_bytes"] == 4 * LARGE.block_bytes


def test_neither_a_lookup_nor_a_miss_asks_the_store(long_timeout, proxy, planted):
    keys, cache = planted(long_timeout, 8), long_timeout.connect().cache(CONTRACT)
    absent = chain(CONTRACT, 8, "absent")
    assert (cache.lookup(keys), cache.lookup(absent), cache.get(absent)) == (8, 0, [])
    assert long_timeout.cold()["refilling_bytes"] == 0
    assert reads(proxy) == []


def test_a_schedulers_lookup_starts_the_refill(long_timeout, planted):
    keys, before = planted(long_timeout, 8), long_timeout.cold()["refilled_blocks"]
    assert long_timeout.connect().lookup_async([CONTRACT], keys).result(30) == 8
    long_timeout.until(lambda cold: cold["refilled_blocks"] == before + 8)
    wire = long_timeout.wire()
    assert wire.pin(CONTRACT, keys, wait_ms=0).count == 8
    wire.release()


def test_many_who_ask_share_one_fetch_and_hold_nobody_up(long_timeout, proxy, planted):
    keys, hot = planted(long_timeout, 8), chain(CONTRACT, 2, "hot")
    wires = [long_timeout.wire() for _ in range(4)]
    wires[0].put(CONTRACT, hot)
    long_timeout.until(lambda cold: not cold["queued_blocks"])
    proxy.seen.clear()
    proxy.spoil("GET", "payloads", "stall")
    for wire in wires:
        wire.last_lease += 1
        wire.send(m.Get(wire.last_lease, encode(CONTRACT), b"".join(keys), wait_ms=5000))
        assert len(wire.get(CONTRACT, hot)) == 2
    proxy.heal()
    assert [wire.next_frame().message.count for wire in wires] == [8] * 4
    assert reads(proxy) == [("HEAD", "payloads"), ("GET", "payloads")]
    for wire in wires:
        wire.close()


def test_a_get_stops_waiting_with_the_prefix_that_arrived(long_timeout, proxy, planted):
    keys, wire = planted(long_timeout, 3, 5), long_timeout.wire()
    assert hits(long_timeout.connect(), keys[:3]) == 3
    proxy.spoil("GET", "payloads", "stall")
    granted = wire.pin(CONTRACT, keys, wait_ms=50)
    assert (granted.count, granted.cause) == (3, Cause.COLD)
    wire.release()
    proxy.heal()
    long_timeout.until(lambda cold: not cold["refilling_bytes"])
    assert len(wire.get(CONTRACT, keys)) == 8


def test_a_client_that_leaves_while_it_waits_leaves_no_lease(long_timeout, proxy, planted):
    keys, wire = planted(long_timeout, 8), long_timeout.wire()
    proxy.spoil("GET", "payloads", "stall")
    wire.send(m.Get(1, encode(CONTRACT), b"".join(keys), wait_ms=5000))
    wire.send(m.Get(2, encode(CONTRACT), b"".join(keys), wait_ms=5000))
    wire.send(m.ReleaseCancel(wire.welcome.generation, m.pack_numbers([2])))
    replies = [wire.next_frame().message for _ in range(2)]
    assert replies[1].cause is Cause.LEASE_LOST
    wire.close()
    proxy.heal()
    eventually(lambda: holds_nothing(long_timeout))


@pytest.mark.parametrize("stage", STAGES)
def test_an_invalidation_voids_a_refill_under_way(long_timeout, proxy, planted, stage):
    keys = planted(long_timeout, PACK_BLOCKS[stage])[:8]
    wire, client = long_timeout.wire(), long_timeout.connect()
    proxy.spoil(*STAGES[stage], "stall")
    assert wire.pin(CONTRACT, keys).count == 0
    eventually(lambda: STAGES[stage] in proxy.seen)
    assert client.cache(CONTRACT).invalidate(keys[5:6]) == 1
    proxy.heal()
    long_timeout.until(lambda cold: not cold["refilling_bytes"])
    assert (hits(client, keys), hits(client, keys[5:]), hits(client, keys[6:])) == (5, 0, 2)


def test_a_tier_that_has_been_failing_is_skipped_until_it_answers(long_timeout, proxy, planted):
    keys, client = planted(long_timeout, 8), long_timeout.connect()
    for method in ("HEAD", "GET"):
        proxy.spoil(method, "payloads", "503")
    eventually(lambda: hits(client, keys) == 0 and long_timeout.cold()["state"] == "failing")
    failures, cold = long_timeout.failures("head", "throttled"), long_timeout.cold()
    assert "throttled" in cold["trouble"]
    assert (client.cache(CONTRACT).lookup(keys), hits(client, keys)) == (0, 0)
    assert long_timeout.failures("head", "throttled") == failures
    assert long_timeout.cold()["skipped_gets"] == cold["skipped_gets"] + 1
    proxy.heal()
    long_timeout.until(lambda cold: (cold["state"], cold["trouble"]) == ("ready", None))
    assert hits(client, keys) == 8


def test_a_slow_tier_is_skipped_by_a_call_with_little_time_and_a_failure_evicts_nothing(bucket):
    packed, hot = chain(CONTRACT, PACK_BLOCKS["manifest"]), chain(CONTRACT, 16, "hot")
    bucket.plant(packed)
    keys, server = packed[:8], bucket.start("64KiB", latency_ms=4000)
    short_client, long_client = server.connect(timeout=7), server.connect(timeout=30)
    assert (short_client.cache(CONTRACT).lookup(keys), hits(short_client, keys)) == (0, 0)
    assert reads(bucket.proxy) == []
    assert long_client.cache(CONTRACT).lookup(keys) == 8
    put(long_client, hot)
    for stage in ("head", "manifest"):
        bucket.proxy.spoil(*STAGES[stage], "403")
        assert hits(long_client, keys) == 0
        bucket.proxy.heal()
    assert server.status()["evicted_blocks"] == 0
    assert hits(long_client, keys) == 8


def test_a_small_manifest_is_not_fetched_again_but_a_large_one_is(bucket):
    found, large, own = (chain(CONTRACT, count, str(count)) for count in (8, 256, 9))
    bucket.plant(found)
    bucket.plant(large)
    server = bucket.start("1MiB")
    client = server.connect()
    put(client, own)
    server.until(lambda cold: cold["written_blocks"] == len(own))
    put(client, chain(CONTRACT, 256, "which leaves no room for others"))
    bucket.proxy.spoil(*STAGES["manifest"], "403")
    assert [hits(client, keys) for keys in (found, own, large)] == [len(found), len(own), 0]
    assert server.cold()["refilled_blocks"] == len(found + own)
    assert server.failures("manifest", "denied") == 1


def test_a_long_chain_takes_one_read_a_pack_but_for_its_head(bucket):
    keys = chain(CONTRACT, 256)
    for start in range(0, len(keys), 16):
        bucket.plant(keys[start : start + 16])
    server = bucket.start(prepare=server_faults.refill_pieces_in_kilobytes)
    bucket.proxy.seen.clear()
    assert hits(server.connect(), keys) == len(keys)
    assert reads(bucket.proxy).count(STAGES["payload"]) == 16 + 1


def test_a_wait_is_no_outage_while_any_read_makes_progress_and_waits_together_are_one():
    calls = Calls(None, 1, ErrorCounts(), (1, 1))
    for _ in range(10):
        calls.count_outage(waited_s=0.5)
    for _ in range(10):
        time.sleep(0.002)
        calls.note_arrival()
        calls.count_outage(waited_s=0.001)
        calls.count_outage(waited_s=0, grace_s=60)  # It was throttled.
    calls.count_outage(waited_s=0)
    assert not calls.failing
    calls.count_outage(waited_s=0)
    assert calls.failing


def test_a_refill_of_a_head_keeps_the_tail_that_is_in_memory(directory):
    keys = chain(CONTRACT, 128)
    directory.plant(keys[:64])
    client = directory.start("1MiB").connect()
    put(client, keys[64:])
    put(client, chain(CONTRACT, 192, "newer"))
    assert hits(client, keys) == 128


def test_a_bucket_that_has_gone_is_no_health(s3, tmp_path):
    s3.client.create_bucket(Bucket="brief")
    with Place(tmp_path, "s3://brief/p", s3.endpoint) as place:
        server = place.start()
        s3.client.delete_bucket(Bucket="brief")
        server.until(lambda cold: cold["state"] == "failing" and "NoSuchBucket" in cold["trouble"])
        with pytest.raises(ColdFault):
            Calls(place.adapter, 1, ErrorCounts(), (1, 1))._probe(soon())
