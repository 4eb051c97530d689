"""Shards on one store, and objects there that are not theirs."""

import json
import signal

import pytest
import trio

from gpucache.cold import format as fmt
from gpucache.cold.catalog import Catalog
from gpucache.cold.faults import ColdFault
from gpucache.cold.format import Kind
from gpucache.cold.keyring import Keyring
from gpucache.contract import encode
from gpucache.security.state_directory import State
from gpucache.server.cold_tier.calls import Calls
from gpucache.server.cold_tier.sync import CatalogSync
from gpucache.server.error_counts import ErrorCounts
from gpucache.transport.wire import messages
from tests.cli.commands import command, output
from tests.cold.rig import CONTRACT, hits, put, soon
from tests.support.blocks import chain, contract_of
from tests.support.members import Members
from tests.support.server_process import acl
from tests.support.servers import eventually, status

KEYS = chain(CONTRACT, 4)
HELLO = messages.Hello(bytes(16))


def test_a_keys_new_owner_finds_its_blocks_but_not_the_invalidated_ones(directory, tmp_path):
    chains = [chain(CONTRACT, 5, salt) for salt in range(24)]
    with Members(tmp_path / "fleet") as members:
        for name in "ab":
            pem = State(tmp_path / "fleet").issue_shard(name)
            fields = {"name": name, "membership": members.location, "credentials": str(pem)}
            config = "".join(f"{key} = {json.dumps(each)}\n" for key, each in fields.items())
            members.servers[name] = members.start_outsider(name, config + directory.table())
        members.apply("a")
        with members.connect() as client:
            for keys in chains:
                put(client, keys)
            eventually(lambda: status(members.servers["a"])["cold"]["written_blocks"] == 120)
            assert client.cache(CONTRACT).invalidate([keys[3] for keys in chains]) == 24
        for names in ("ab", "b"):
            members.apply(names)
            for name in names:
                eventually(lambda n=name: status(members.servers[n])["cold"]["state"] == "ready")
            with members.connect() as client:
                assert [hits(client, keys) for keys in chains] == [3] * 24
                assert [hits(client, keys[4:]) for keys in chains] == [1] * 24
        assert status(members.servers["b"])["cold"]["refilled_blocks"] == 4 * 24


def test_a_flush_is_durable_covers_its_scope_alone_and_spares_later_puts(directory):
    config = acl("default", "default") + acl("bob", "bob")
    stock = {
        "tenant": ("bob", CONTRACT),
        "namespace": ("default", contract_of(namespace="n")),
        "model": ("default", contract_of(model="m")),
        "spared": ("default", CONTRACT),
    }
    names = {
        what: directory.plant(KEYS, tenant=tenant, contract=contract)
        for what, (tenant, contract) in stock.items()
    }
    before = directory.objects()

    def found(server):
        return [hits(server.connect(tenant), KEYS, contract) for tenant, contract in stock.values()]

    server = directory.start(config=config)
    assert found(server) == [4] * 4
    for flag in (["--tenant", "bob"], ["--namespace", "n"], ["--model", "m"]):
        output(command("flush", *flag, server=server))
    assert found(server) == [0, 0, 0, 4]
    eventually(lambda: directory.names(Kind.PAYLOAD) == {names["spared"]})
    put(server.connect("bob"), KEYS[:2])
    server.stop()
    for path, data in before.items():  # as if their deletion had been cut short
        directory.adapter.put(path, data, soon())
    assert found(directory.start(config=config)) == [2, 0, 0, 4]


def test_what_is_of_another_version_tenant_contract_or_cluster_is_never_served_or_deleted(place):
    old = {"retention_s": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fmt, "VERSION", 3)
        patch.setattr(fmt, "unseal", lambda *_: None)
        place.plant(KEYS, **old)
        place.plant(KEYS, manifest=False)
    with pytest.MonkeyPatch.context() as patch:
        later = b'{"a_field_of_a_later_release":1}'
        patch.setattr("tests.cold.rig.encode", lambda _: later)
        place.plant(KEYS, **old)
    place.plant(KEYS, tenant="stranger", **old)
    place.plant(KEYS, keyring=Keyring.create(), **old)
    place.plant(KEYS, keyring=Keyring.create(), manifest=False)
    place.plant(KEYS, keyring=place.keyring.rotated(), **old)
    for path in ("payloads/notes.txt", f"payloads/{'0' * 32}", f"manifests/{'1' * 32}"):
        place.adapter.put(path, b"somebody else's" * 10, soon())
    place.plant(KEYS, contract=contract_of(tp_size=2))
    before = place.objects()
    place.plant(chain(CONTRACT, 1, "ours"), **old)
    server = place.start()
    server.until(lambda cold: cold["reclaimed_packs"] == 1)
    client = server.connect()
    assert (client.cache(CONTRACT).lookup(KEYS), hits(client, KEYS)) == (0, 0)
    assert server.cold()["unreadable"] == {
        "unknown_version": 1,
        "other_identity": 2,
        "other_cluster": 1,
        "unknown_key": 1,
        "corrupt": 1,
    }
    config = server.state_dir.parent / "config.toml"
    said = output(command("cold", "orphans", "--config", config, "--grace", 0, "--delete"))
    assert said.startswith("0 orphans")
    assert place.objects() == before


def test_a_tenant_that_a_reload_admits_finds_its_packs(directory):
    directory.plant(KEYS, tenant="bob")
    server = directory.start()
    assert server.cold()["unreadable"] == {"other_identity": 1}
    config = acl("default", "default") + acl("bob", "bob") + directory.table()
    (server.state_dir.parent / "config.toml").write_text(config)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: isinstance(server.wire("bob", hello=False).ask(HELLO), messages.Welcome))
    bob = server.connect("bob")
    eventually(lambda: hits(bob, KEYS) == 4)


def test_a_pack_under_anothers_name_is_not_served(directory):
    mine, other = directory.plant(KEYS), directory.plant(KEYS, contract=contract_of(tp_size=2))
    server, stored = directory.start(), directory.objects()
    directory.adapter.put(Kind.PAYLOAD.path(mine), stored[Kind.PAYLOAD.path(other)], soon())
    assert hits(server.connect(), KEYS) == 0
    assert server.failures("payload", "corrupt") == 1


@pytest.mark.parametrize("at", [20, -1])
def test_a_damaged_tombstone_brings_no_block_back(directory, at):
    directory.plant(KEYS)
    fingerprints = fmt.Fingerprinter(directory.keyring, "default", encode(CONTRACT)).fingerprints(
        KEYS[0]
    )
    name = fmt.new_name()
    data = bytearray(fmt.seal(directory.keyring, name, fmt.Tombstone(fingerprints.tobytes())))
    data[at] ^= 1
    directory.adapter.put(Kind.TOMBSTONE.path(name), bytes(data), soon())
    assert hits(directory.start().connect(), KEYS) == 0


def test_a_pack_whose_key_is_taken_away_keeps_its_tombstones_from_that_moment(directory):
    name, catalog, errors = directory.plant(KEYS), Catalog(1 << 20), ErrorCounts()
    calls = Calls(directory.adapter, 60, errors, (1, 1))
    sync = CatalogSync(
        calls, catalog, directory.key_file, lambda: frozenset(["default"]), errors, fmt.SETTLE_S
    )

    async def sync_twice():
        await sync.sync()
        assert name in catalog.packs
        directory.keyring.rotated().without_old_keys().save(directory.key_file)
        (directory.home / "cold").rename(directory.home / "away")
        with pytest.raises(ColdFault):
            await sync.sync()

    trio.run(sync_twice)
    assert (catalog.packs, list(sync.unread)) == ({}, [name])
