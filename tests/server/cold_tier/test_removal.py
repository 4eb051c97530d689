"""Expiry, erasure, flushes and repairs reach the cold tier, and hold across restarts."""

import time
from dataclasses import replace

import pytest

from gpucache.cli import flush
from gpucache.cold import format as fmt
from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.format import Kind
from gpucache.cold.keyring import Keyring
from gpucache.cold.repair import Repair
from tests.cli.commands import command, complaint, output, report
from tests.cold.rig import CONTRACT, QUICK, hits, put, soon
from tests.support.blocks import blocks_for, chain
from tests.support.server_process import acl
from tests.support.servers import eventually

A, B, C = (chain(CONTRACT, 8, name) for name in "abc")
PATIENT = replace(QUICK, cold_linger_s=3600)


def put_with(client, keys, **terms):
    assert client.cache(CONTRACT).put(keys, blocks_for(CONTRACT, keys), **terms) == len(keys)


def test_an_erasure_deletes_one_label_s_packs_and_a_later_put_of_it_stays(place):
    first = place.start(timings=PATIENT)
    for keys, label in ((A, "ann@example.org"), (B, "bob"), (C, None)):
        put_with(first.connect(), keys, label=label)
    first.stop()
    versions = [data[8] for path, data in place.objects().items() if "manifests" in path]
    assert sorted(versions) == [1, 2, 2]
    second = place.start()
    client = second.connect()
    assert hits(client, A[:4]) == 4  # A refilled block has its label too.
    assert client.erase("ann@example.org")
    assert [hits(client, each) for each in (A, B, C)] == [0, 8, 8]
    eventually(lambda: len(place.names(Kind.PAYLOAD)) == 2)
    put_with(client, A[:2], label="ann@example.org")
    second.stop()
    assert [hits(place.start().connect(), each) for each in (A, B)] == [2, 8]


def test_a_pack_that_is_on_its_way_during_an_erasure_never_hits_and_is_deleted(bucket):
    server = bucket.start()
    client = server.connect()
    bucket.proxy.spoil("PUT", "payloads", "stall")
    put_with(client, A, label="ann")
    eventually(lambda: ("PUT", "payloads") in bucket.proxy.seen)
    assert client.erase("ann")
    assert server.cold()["flushed_packs"] == 1
    bucket.proxy.heal()
    server.until(lambda cold: cold["reclaimed_packs"] == 1)
    assert (hits(client, A), bucket.names(Kind.PAYLOAD)) == (0, set())
    bucket.proxy.spoil("PUT", "tombstones", "403")
    hasty = server.connect(timeout=0.5)
    assert not hasty.erase("ann")


def test_a_life_holds_across_a_restart_and_one_that_was_lengthened_does_too(directory):
    first = directory.start(config="[tenants.default]\nttl_seconds = 2\n")
    client, ends_at = first.connect(), time.time() + 2
    for keys in (A, B):
        put(client, keys)
    first.until(lambda cold: cold["written_blocks"] == 16)
    put_with(client, B, ttl_s=3600)
    first.stop()
    second = directory.start()
    client = second.connect()
    assert hits(client, A) == 8 or time.time() > ends_at - 0.2
    eventually(lambda: client.cache(CONTRACT).lookup(A) == 0)
    assert (hits(client, A), hits(client, B)) == (0, 8)
    second.until(lambda cold: cold["blocks"] == 8)


@pytest.mark.parametrize("flags", [[], ["--label", "ann"]])
def test_a_flush_returns_once_the_packs_are_gone_even_of_a_tenant_that_has_left(directory, flags):
    first = directory.start(config=acl("default", "default") + acl("bob", "bob"), timings=PATIENT)
    put_with(first.connect("bob"), A, label="ann")
    put_with(first.connect(), A, label="ann")
    first.stop()
    second = directory.start()
    assert report(command("flush", "--tenant", "bob", "--json", *flags, server=second))[
        "cold_deleted"
    ]
    assert len(directory.names(Kind.PAYLOAD)) == len(directory.names(Kind.MANIFEST)) == 1
    assert hits(second.connect(), A) == 8


def test_a_flush_whose_packs_cannot_be_deleted_says_so(bucket, monkeypatch):
    bucket.plant(A)
    server = bucket.start()
    bucket.proxy.spoil("DELETE", "payloads", "403")
    monkeypatch.setattr(flush, "STALL_S", 0.3)
    assert "not all deleted yet" in complaint(command("flush", "--all", server=server))
    assert hits(server.connect(), A) == 0


@pytest.mark.parametrize("sound_bytes", [8, 10, 16, 24, 40])
def test_a_tombstone_whose_end_is_zeroed_is_damaged_and_not_another_cluster_s(
    tmp_path, sound_bytes
):
    keyring, name = Keyring.read_or_create(tmp_path / "key"), fmt.new_name()
    data = fmt.seal(keyring, name, fmt.Tombstone(scope=bytes(16)))
    with pytest.raises(ColdFault) as raised:
        fmt.unseal_tombstone(keyring, name, data[:sound_bytes].ljust(len(data), b"\0"))
    assert raised.value.trouble is Trouble.CORRUPT


def test_damage_is_named_costs_no_rewrites_and_is_repaired_without_bringing_a_block_back(directory):
    directory.plant(A)
    tombstone, manifest = (
        Kind.TOMBSTONE.path(fmt.new_name()),
        Kind.MANIFEST.path(directory.plant(B)),
    )
    for path in (tombstone, manifest):
        directory.adapter.put(path, b"", soon())
    server = directory.start(retention_seconds=600)
    client, cold = server.connect(), server.cold()
    assert (cold["state"], cold["damaged"]) == ("damaged", [tombstone, manifest])
    assert tombstone in cold["trouble"]
    assert manifest in output(command("status", server=server))
    put(client, C)
    server.until(lambda cold: cold["written_blocks"] == 8)
    assert [hits(directory.start().connect(), each) for each in (A, C)] == [0, 8]
    config = ["--config", server.state_dir.parent / "config.toml"]
    assert "Would delete 2" in output(command("cold", "repair", "--dry-run", *config))
    assert "Deleted 2" in output(command("cold", "repair", *config))
    server.until(lambda cold: (cold["state"], cold["damaged"]) == ("ready", []))
    assert hits(client, A) == 0
    assert output(command("cold", "repair", *config)) == "Nothing is damaged.\n"


def test_the_repair_of_an_old_tombstone_spares_the_packs_that_it_cannot_apply_to(
    directory, monkeypatch
):
    monkeypatch.setattr(fmt, "SETTLE_S", 0.05)
    directory.plant(A)
    directory.adapter.put(Kind.TOMBSTONE.path(fmt.new_name()), b"damaged", soon())
    time.sleep(0.1)
    later = directory.plant(B)
    repair = Repair(directory.adapter, directory.keyring, 60)
    repair.apply(repair.plan())
    assert set(directory.objects()) == {Kind.PAYLOAD.path(later), Kind.MANIFEST.path(later)}


def test_a_store_at_its_limit_holds_only_blocks_that_can_hit(directory):
    # A sync counts twice what is written while it lists, and reclaim would then free more.
    one_sync = replace(QUICK, cold_sync_pause_s=(3600, 3600))
    chains = [chain(CONTRACT, 150, n) for n in range(3)]
    first = directory.start("1MiB", size="1MiB", timings=one_sync)
    for number, keys in enumerate(chains, 1):
        put(first.connect(), keys)
        first.until(lambda cold, count=150 * number: cold["written_blocks"] == count)
    first.until(lambda cold: cold["stored_bytes"] < 0.9 * (1 << 20))
    first.stop()
    cache = directory.start(size="1MiB").connect().cache(CONTRACT)
    held = [sum(cache.contains(keys)) for keys in chains]
    assert held == [cache.lookup(keys) for keys in chains]
    assert sum(held) % 150 > 0
