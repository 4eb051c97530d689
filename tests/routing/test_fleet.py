"""A client's calls across real shards: healthy, hung, killed, restarted and changed under load."""

import contextlib
import functools
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gpucache
from gpucache.client import connecting
from gpucache.membership.opening import open_directory
from gpucache.routing.connections import ConnectionPool
from gpucache.transport.wire import messages as m
from tests.support.blocks import blocks_for, chain
from tests.support.footprint import client_threads, fd_count
from tests.support.members import CONTRACT, hits, put
from tests.support.servers import eventually, operate

FORKING = """
import os, sys, time, gpucache
from tests.support.members import *
keys = keys_owned("fork", "ab", "abab")
blocks = blocks_for(CONTRACT, keys)
client = gpucache.connect(sys.argv[1], timeout=60)
cache, epoch = client.cache(CONTRACT), client.stats.epoch
assert cache.put(keys, blocks) == 4
if not (child := os.fork()):
    assert cache.get(keys) == blocks and client.lookup_async([CONTRACT], keys).result() == 4
    print("forked", flush=True)
    while client.stats.epoch == epoch:
        time.sleep(0.02)
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
while not put(client, key_owned("fork", abc="c")):
    time.sleep(0.02)
"""


def stock(client, keys):
    cache, blocks = client.cache(CONTRACT), blocks_for(CONTRACT, keys)
    assert cache.put(keys, blocks) == len(keys)
    return cache, blocks


def addresses(fleet, names):
    return sorted(fleet.servers[name].address for name in names)


def no_lease_is_left(fleet):
    return not any(fleet.status(name)["leases"] for name in "abc")


@pytest.mark.plain_shards
def test_a_call_asks_each_owner_once_and_nobody_else(fleet, new_keys, sent, data_path):
    fleet.apply("abc")
    keys = new_keys("abc", "abbaba")
    with fleet.connect(data_path=data_path) as client:
        cache, blocks = stock(client, keys)
        assert cache.get(keys) == blocks
        assert client.lookup_async([CONTRACT], keys).result(30) == 6
        assert cache.invalidate(keys) == 6
        stats = client.stats
    for kind in (m.ReservePut, m.Commit, m.Get, m.Lookup, m.Invalidate):
        assert sent.to(kind) == addresses(fleet, "ab")
    assert (stats.faults, stats.shards, stats.shards_connected) == ({}, 3, 3)
    assert stats.shared_bytes_read == (6 * CONTRACT.block_bytes if data_path == "shared" else 0)


def test_a_prefix_ends_at_any_owner_s_first_miss_and_nothing_behind_it_moves(fleet, new_keys):
    keys = new_keys("ab", "abbaab")
    with fleet.connect(data_path="tcp") as client:
        cache, blocks = stock(client, keys)
        for gap in (4, 2, 1, 0):
            assert cache.invalidate([keys[gap]]) == 1
            before = client.stats.payload_bytes_received
            assert cache.get(keys) == blocks[:gap]
            assert client.stats.payload_bytes_received - before == gap * CONTRACT.block_bytes
            assert cache.lookup(keys) == gap
        assert cache.contains(keys) == [False, False, False, True, False, True]
        eventually(lambda: no_lease_is_left(fleet))


def test_an_engine_s_pages_are_saved_to_and_loaded_from_several_shards(fleet, new_keys, data_path):
    keys, kv = new_keys("ab", "babba"), np.zeros((12, CONTRACT.block_bytes), np.uint8)
    kv[:5] = [np.frombuffer(block, np.uint8) for block in blocks_for(CONTRACT, keys)]
    with (
        fleet.connect(data_path=data_path) as client,
        client.cache(CONTRACT).register([kv], page_axis=0) as pages,
    ):
        assert pages.save(keys, range(5)).result() == 5
        assert pages.load(keys, [11, 6, 9, 5, 8]).result() == 5
    assert (kv[[11, 6, 9, 5, 8]] == kv[:5]).all() and not kv[[7, 10]].any()


@pytest.mark.plain_shards
def test_a_hung_shard_costs_one_timeout_and_the_others_serve_on(fleet, new_keys, clock):
    keys = new_keys("ab", "aaba")
    with fleet.connect(timeout=clock.timeout_s) as client:
        cache, blocks = stock(client, keys)
        with clock.hung(fleet.servers["b"]):
            assert cache.lookup(keys) == 2
            eventually(lambda: client.stats.shards_down == 1)
            for _ in range(5):
                assert cache.get(keys) == blocks[:2]
                assert cache.put(keys, blocks) == cache.lookup(keys) == 2
                assert client.lookup_async([CONTRACT], keys).result(30) == 2
        assert clock.timeouts_skipped == 1
        eventually(lambda: cache.get(keys) == blocks)
        assert set(client.stats.faults) == {"timeout"}


@pytest.mark.plain_shards
def test_a_get_brings_what_comes_before_a_shard_that_has_just_hung(fleet, new_keys, clock):
    keys = new_keys("ab", "aaba")
    with fleet.connect(timeout=clock.timeout_s) as client:
        cache, blocks = stock(client, keys)
        with clock.hung(fleet.servers["b"]):
            assert cache.get(keys) == blocks[:2]
        assert 0.5 < clock.timeouts_skipped < 1
        eventually(lambda: no_lease_is_left(fleet))


@contextlib.contextmanager
def under_load(client, salt):
    """Runs threads that put, get and invalidate. Yields a wait until each has a full hit."""
    over, whole = threading.Event(), [threading.Event() for _ in range(3)]

    def work(number):
        cache = client.cache(CONTRACT)
        keys = [chain(CONTRACT, 1, (salt, number, at))[0] for at in range(24)]
        blocks = blocks_for(CONTRACT, keys)
        while not over.wait(0.005):
            cache.put(keys, blocks)
            found = list(map(bytes, cache.get(keys)))
            assert found == blocks[: len(found)]
            if cache.invalidate(keys[12:]) == 12:
                assert not any(cache.contains(keys[12:]))
            if found == blocks:
                whole[number].set()

    def all_hit():
        for each in whole:
            each.clear()
        eventually(lambda: all(each.is_set() for each in whole) or any(w.done() for w in workers))

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(work, number) for number in range(3)]
        try:
            all_hit()
            yield all_hit
        finally:
            over.set()
    assert [worker.result() for worker in workers] == [None] * 3


def test_a_shard_killed_under_load_gives_misses_and_is_used_again_by_itself(fleet, data_path):
    with fleet.connect(data_path=data_path) as client:
        with under_load(client, data_path) as all_hit:
            fleet.kill("b")
            try:
                eventually(lambda: client.stats.shards_down == 1 and client.stats.faults)
            finally:
                fleet.restart("b")
            all_hit()
        eventually(lambda: no_lease_is_left(fleet))
        assert (client.stats.shards_down, client.stats.quarantined_leases) == (0, 0)


def test_a_fleet_grows_and_shrinks_under_load_and_nothing_is_left_behind(fleet):
    fds, threads = fd_count(), client_threads()
    with fleet.connect() as client:
        with under_load(client, "changes") as all_hit:
            for names in ("abc", "c", "ac", "ab"):
                epoch = fleet.apply(names).after.epoch
                all_hit()
        eventually(lambda: (client.stats.epoch, client.stats.shards_connected) == (epoch, 2))
        eventually(lambda: no_lease_is_left(fleet))
    eventually(lambda: client_threads() <= threads and fd_count() <= fds)


@pytest.mark.plain_shards
def test_a_lookup_by_a_stale_epoch_is_made_again_and_a_get_is_not(fleet, new_key, sent, tmp_path):
    key, frozen = new_key(ab="a", abc="a"), tmp_path / "copy.toml"
    assert open_directory(frozen)._publish(fleet.plane.snapshot())
    with contextlib.ExitStack() as clients:
        getter, looker, asker = (
            clients.enter_context(gpucache.connect(frozen, fleet.credentials, timeout=30))
            for _ in range(3)
        )
        assert put(getter, key)
        fleet.apply("abc")
        assert not hits(getter, key)
        assert (len(sent.to(m.Get)), getter.stats.faults) == (1, {"stale_epoch": 1})
        assert getter.stats.shards_fenced == 1
        assert hits(getter, key)
        assert getter.stats.shards_fenced == 0
        assert looker.cache(CONTRACT).lookup([key]) == 1
        assert asker.lookup_async([CONTRACT], [key]).result(30) == 1


@pytest.mark.plain_shards
def test_stats_tell_of_a_shard_that_drains(fleet, new_key):
    key = new_key(ab="b")
    with fleet.connect() as client:
        operate(fleet.servers["b"], m.Drain(True))
        try:
            assert not put(client, key)
            assert (client.stats.shards_draining, client.stats.faults) == (1, {"draining": 1})
        finally:
            operate(fleet.servers["b"], m.Drain(False))
        assert put(client, key)
        assert client.stats.shards_draining == 0


def test_a_pool_smaller_than_the_fleet_reaches_every_shard_in_turn(fleet, new_keys, monkeypatch):
    monkeypatch.setattr(connecting, "ConnectionPool", functools.partial(ConnectionPool, capacity=2))
    fleet.apply("abc")
    keys = new_keys("abc", "abcabc")
    with fleet.connect(data_path="tcp") as client:
        cache, blocks = stock(client, keys)
        assert cache.get(keys) == blocks
        assert client.lookup_async([CONTRACT], keys).result(30) == 6
        assert cache.invalidate(keys[2:]) == 4
        assert cache.get(keys) == blocks[:2]
        assert (client.stats.shards_connected, client.stats.faults) == (2, {})
        eventually(lambda: no_lease_is_left(fleet))


def test_a_shard_that_leaves_the_pool_is_freed_without_the_collector(fleet, new_key, data_path):
    with fleet.connect(data_path=data_path) as client, contextlib.ExitStack() as restoring:
        gc.disable()
        restoring.callback(gc.enable)
        assert put(client, new_key(ab="b")) and hits(client, new_key(ab="b"))
        shards = client._resources.shards()._owners.open_shards
        controls = weakref.WeakSet(shard.session(None).control for shard in shards())
        # The pool drops its reference to a closed shard when it closes the next one.
        for names in ("a", "c"):
            epoch = fleet.apply(names).after.epoch
            eventually(lambda epoch=epoch: client.stats.epoch == epoch)
        eventually(lambda: len(controls) <= 1)


def test_a_forked_child_routes_and_follows_the_fleet_by_itself(fleet):
    words = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, fleet.location]
    with subprocess.Popen(words, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline() == b"forked\n"
            fleet.apply("abc")
            assert parent.wait(50) == 0
        finally:
            parent.kill()


def test_a_snapshot_that_is_missing_or_spoilt_is_a_mistake_at_the_start(fleet, tmp_path):
    path = tmp_path / "fleet.toml"
    with pytest.raises(gpucache.ConfigError, match="there is no snapshot"):
        gpucache.connect(path, fleet.credentials)
    path.write_text("epoch = 1")
    with pytest.raises(gpucache.ConfigError, match="no shard"):
        gpucache.connect(path, fleet.credentials)
