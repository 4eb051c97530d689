"""Write-behind, tombstones and reclaim, with a store that misbehaves."""

import functools
import os
import resource
import time
from dataclasses import replace

import pytest

from gpucache.cold.format import Kind
from gpucache.contract import encode
from gpucache.errors import Cause
from gpucache.server.timings import DEFAULT_TIMINGS
from gpucache.transport.wire import messages as m
from tests.cold.rig import CONTRACT, QUICK, hits, holds_nothing, put
from tests.support import server_faults
from tests.support.blocks import chain, contract_of
from tests.support.servers import eventually

KEYS = chain(CONTRACT, 32)
LARGE = contract_of(64 << 10)


def test_a_pack_is_published_manifest_last_and_a_failed_put_deletes_nothing(bucket):
    server, proxy = bucket.start(), bucket.proxy
    client = server.connect()
    for folder, fault, cause in [
        ("payloads", "403", "denied"),
        ("payloads", "503", "throttled"),
        ("payloads", "lost answer", "unreachable"),
        ("manifests", "lost answer", "unreachable"),
    ]:
        proxy.faults = {("PUT", "manifests"): "lost answer", ("PUT", folder): fault}
        failures = server.failures("write", cause)
        put(client, KEYS)
        eventually(
            lambda cause=cause, failures=failures: server.failures("write", cause) > failures
        )
        assert server.cold()["trouble"].startswith("write failed")
        if fault != "lost answer":
            assert ("PUT", "manifests") not in proxy.seen
    eventually(lambda: bucket.names(Kind.MANIFEST))
    proxy.heal()
    server.until(lambda cold: (cold["written_blocks"], cold["trouble"]) == (len(KEYS), None))
    server.until(lambda cold: cold["queued_bytes"] == 0)
    assert len(bucket.names(Kind.PAYLOAD)) == 1
    assert bucket.names(Kind.PAYLOAD) == bucket.names(Kind.MANIFEST)
    assert all(method != "DELETE" for method, _ in proxy.seen)


def test_a_stalled_store_holds_no_put_up_takes_bounded_memory_and_cannot_delay_the_end(bucket):
    server = bucket.start("4MiB", buffer_memory="1MiB", flush_seconds=0.3, timeout_seconds=60)
    bucket.proxy.spoil("PUT", "payloads", "stall")
    client = server.connect(data_path="shared")
    for salt in range(16):  # four times its memory
        put(client, keys := chain(LARGE, 16, salt), LARGE)
        assert hits(client, keys, LARGE) == 16
    eventually(lambda: server.status()["budget"]["staging_bytes"] > 512 << 10)
    report = server.status()
    assert report["budget"]["staging_bytes"] <= 1 << 20
    assert report["cold"]["queued_blocks"] + report["cold"]["lost_blocks"] >= 256
    server.stop()
    log = server.log.read_text()
    assert "blocks left" in log
    assert "were not flushed in 0.3 s" in log


@pytest.mark.parametrize("stuck_at", ["sort", "_gather", "_deliver"])
def test_queued_bytes_are_those_of_the_queued_blocks_wherever_they_wait(directory, stuck_at):
    hang = functools.partial(server_faults.cold_writer_hangs_at, stuck_at)
    server = directory.start(prepare=hang, flush_seconds=0.1)
    put(server.connect(), KEYS)
    put(server.connect(), chain(LARGE, 4), LARGE)
    if stuck_at == "_deliver":
        eventually(lambda: server.status()["budget"]["staging_bytes"] > 384 << 10)
    cold = server.cold()
    assert (cold["queued_blocks"], cold["queued_bytes"]) == (36, 384 << 10)
    server.stop()
    assert "36 blocks left (384 KiB)" in server.log.read_text()


def test_an_invalidation_is_confirmed_only_once_its_tombstone_is_durable(bucket):
    bucket.plant(KEYS)
    server = bucket.start()
    wire, client = server.wire(), server.connect()
    bucket.proxy.spoil("PUT", "tombstones", "503")
    request = m.Invalidate(encode(CONTRACT), KEYS[3], mutation=1, wait_ms=50)
    assert wire.ask(request) == m.Counted(0, Cause.COLD)
    assert wire.ask(request) == m.Counted(0, Cause.COLD)
    assert (hits(client, KEYS), server.cold()["queued_tombstones"]) == (3, 1)
    bucket.proxy.spoil("PUT", "tombstones", "stall")
    wire.send(m.Invalidate(encode(CONTRACT), KEYS[2], mutation=2))
    assert wire.contains(CONTRACT, KEYS[1:3]) == [True, False]  # this overtakes it
    bucket.proxy.heal()
    assert wire.next_frame().message == m.Counted(1)
    assert bucket.names(Kind.TOMBSTONE)
    assert wire.ask(m.Invalidate(encode(CONTRACT), KEYS[2], mutation=2)) == m.Counted(1)


def test_an_invalidation_voids_a_pack_on_its_way_but_not_a_later_put(bucket):
    server = bucket.start()
    client = server.connect()
    bucket.proxy.spoil("PUT", "payloads", "stall")
    put(client, KEYS)
    eventually(lambda: ("PUT", "payloads") in bucket.proxy.seen)
    assert client.cache(CONTRACT).invalidate(KEYS[3:5]) == 2
    put(client, KEYS[3:4])
    bucket.proxy.heal()
    server.stop()
    client = bucket.start().connect()
    assert (hits(client, KEYS), hits(client, KEYS[5:])) == (4, 27)


def test_a_full_disk_costs_only_cold_writes(directory):
    directory.plant(KEYS)
    server, others = directory.start(), chain(CONTRACT, 32, "others")
    client = server.connect()
    put(client, chain(CONTRACT, 1, "first"))
    eventually(lambda: server.status()["tiers"]["host"]["allocated_bytes"] == 16 << 20)
    usual = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (16 << 10, usual[1]))
    put(client, others)
    eventually(lambda: server.failures("write", "full"))
    assert (hits(client, others), hits(client, KEYS)) == (32, 32)
    assert server.cold()["state"] == "ready"
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, usual)
    server.until(lambda cold: cold["written_blocks"] == 33)
    assert not list((directory.home / "cold").glob("*/.gpucache-*"))


def test_the_least_recently_used_packs_make_way_and_the_limit_holds_after_a_restart(directory):
    def used_bytes():
        return sum(map(len, directory.objects().values()))

    for first in (0, 20):
        server = directory.start("1MiB", size="4MiB")
        assert server.cold()["limit_bytes"] == 4 << 20
        client = server.connect()
        for salt in range(first, first + 20):
            put(client, chain(LARGE, 4, salt), LARGE)
            server.until(lambda cold: not cold["queued_blocks"])
        eventually(lambda server=server: server.cold()["stored_bytes"] <= 0.9 * (4 << 20))
        assert [hits(client, chain(LARGE, 4, first + n), LARGE) for n in (0, 12)] == [0, 4]
        server.stop()
        assert 2 << 20 < used_bytes() <= 4 << 20


def test_any_shard_reclaims_an_expired_pack_and_a_delete_that_lies_is_tried_again(bucket):
    kept = {bucket.plant(KEYS), bucket.plant(KEYS, retention_s=0)}
    expired = bucket.plant(keys := chain(CONTRACT, 2, "old"), retention_s=1)
    bucket.proxy.spoil("DELETE", "payloads", "lie")
    server = bucket.start()
    eventually(lambda: server.failures("delete", "not_deleted") >= 2)
    assert hits(server.connect(), keys) == 0
    assert bucket.names(Kind.MANIFEST) == {*kept, expired}
    assert server.cold()["reclaimed_packs"] == 0
    bucket.proxy.heal()
    server.until(lambda cold: (cold["reclaimed_packs"], cold["queued_deletions"]) == (1, 0))
    assert bucket.names(Kind.MANIFEST) == bucket.names(Kind.PAYLOAD) == kept
    assert holds_nothing(server)


def test_a_use_on_one_shard_keeps_another_from_reclaiming_and_edits_no_pack(directory):
    used, unused = (directory.plant(chain(CONTRACT, 2, n), retention_s=1000) for n in range(2))
    manifests = directory.home / "cold" / "manifests"

    def age(seconds):
        for name in (used, unused):
            os.utime(manifests / name, (0, time.time() - seconds))

    age(500)
    before, user = directory.objects(), directory.start()
    assert hits(user.connect(), chain(CONTRACT, 2, 0)) == 2
    user.stop()
    age(1500)
    other = directory.start()
    other.until(lambda cold: cold["reclaimed_packs"] == 1)
    other.stop()  # or it might delete a spent renewal between our listing and our read
    left = {path: data for path, data in directory.objects().items() if "renewals" not in path}
    assert left == {path: data for path, data in before.items() if used in path}


def test_a_tombstone_goes_only_after_the_packs_that_it_kills(directory):
    name = directory.plant(KEYS)
    server = directory.start(timings=replace(QUICK, cold_settle_s=0.2))
    cache = server.connect().cache(CONTRACT)
    assert cache.invalidate(KEYS[:1]) == 1
    needed = directory.names(Kind.TOMBSTONE)
    assert cache.invalidate(chain(CONTRACT, 1, "never stored")) == 1
    eventually(lambda: directory.names(Kind.TOMBSTONE) == needed)
    (directory.home / "cold" / "manifests" / name).unlink()
    eventually(lambda: not directory.names(Kind.TOMBSTONE))


def test_a_pack_whose_every_block_was_invalidated_goes_before_it_expires(directory):
    gone, partly = chain(CONTRACT, 2, "gone"), chain(CONTRACT, 2, "partly")
    directory.plant(gone)
    kept = {directory.plant(partly), directory.plant(gone, retention_s=0)}
    server = directory.start(timings=replace(QUICK, cold_settle_s=0.2))
    assert server.connect().cache(CONTRACT).invalidate([*gone, partly[1], partly[1]]) == 4
    server.until(lambda cold: cold["reclaimed_packs"])
    server.stop()
    assert directory.names(Kind.MANIFEST) == kept


def test_the_smallest_blocks_fit_the_smallest_buffer(directory):
    server, tiny = directory.start(timings=DEFAULT_TIMINGS, buffer_memory="1MiB"), contract_of(1)
    client = server.connect()
    put(client, chain(tiny, 8), tiny)
    put(client, KEYS)
    server.until(lambda cold: cold["written_blocks"] == 8 + len(KEYS))


def test_a_pack_that_is_written_during_a_sync_counts_once(bucket):
    pack_bytes = 32 * CONTRACT.block_bytes
    bucket.plant(chain(CONTRACT, 32, "old"))
    bucket.proxy.spoil("GET", "manifests", "stall")
    one_sync = replace(QUICK, cold_sync_pause_s=(600, 600))
    server = bucket.start(timings=one_sync, loaded=False, timeout_seconds=60)
    put(server.connect(), chain(CONTRACT, 32, "new"))
    server.until(lambda cold: cold["written_blocks"] == 32)
    bucket.proxy.heal()
    server.until(lambda cold: cold["stored_bytes"] > 2 * pack_bytes)
    assert server.cold()["stored_bytes"] < 3 * pack_bytes
