"""A put's label, time to live and keep, through real servers, members and local servers."""

import contextlib
import threading

import numpy as np
import pytest

import gpucache
from gpucache.base.attributes import ATTRIBUTES, PUT_TERMS, hash_label
from gpucache.contract import encode
from gpucache.errors import Cause, Fault
from gpucache.transport.wire import messages as m
from tests.cli.commands import command, complaint, output
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.members import CONTRACT, stopped
from tests.support.server_process import acl
from tests.support.servers import eventually, status
from tests.support.wire import Wire, refusal

LARGE = contract_of(1 << 20)


def put(client, keys, contract=CONTRACT, **terms):
    return client.cache(contract).put(keys, blocks_for(contract, keys), **terms)


def hits(client, keys, contract=CONTRACT):
    found = client.cache(contract).get(keys)
    assert found == blocks_for(contract, keys[: len(found)])
    return len(found)


@pytest.fixture(scope="module")
def server(launch_for_module):
    config = acl("default", "default") + acl("reader", "default", ["read", "write"])
    config += acl("narrow", "default", ["invalidate"], ["one"]) + acl(
        "other", "other", ["invalidate"]
    )
    return launch_for_module("32MiB", config=config)


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as stack:
        yield lambda identity="default", **options: stack.enter_context(
            gpucache.connect(server.address, server.credentials_of(identity), timeout=30, **options)
        )


@pytest.mark.parametrize(
    "terms",
    [
        *({"label": each} for each in ("", 17, b"x", "x" * 1025)),
        *({"ttl_s": each} for each in (0, -1, float("nan"), float("inf"), "60", True)),
        {"keep": "no"},
    ],
)
def test_terms_that_cannot_be_meant_are_refused(connect, terms):
    with pytest.raises(gpucache.InvalidArgument, match=next(iter(terms))):
        put(connect(), chain(CONTRACT, 1), **terms)


@pytest.mark.parametrize(
    ("kind", "record"),
    [(ATTRIBUTES, (1, -5)), (ATTRIBUTES, (1 << 63, 0)), (PUT_TERMS, (0, -1, 0))],
)
def test_the_wire_refuses_what_no_manifest_could_hold_and_no_erasure_name(kind, record):
    with pytest.raises(Fault, match="not from 0"):
        m.unpack_records(np.array([record], kind).tobytes(), kind, 1)


def test_saves_take_the_terms_too_and_no_label_reaches_a_log_or_the_status(server, connect):
    client, keys, label = connect(), chain(CONTRACT, 4, "saved"), "Zoë\n<user 17>"
    pages = client.cache(CONTRACT).register([np.ones((2, 4, 2048), np.uint8)], page_axis=1)
    assert pages.save(keys[:2], [0, 1], label=label, ttl_s=np.float32(60)).result() == 2
    batch = pages.save_batch([(keys[:3], [0, 1, 2]), (keys[3:], [3])], label=label)
    assert [each.result() for each in batch] == [3, 1]
    told = output(command("flush", "--tenant", "default", "--label", label, server=server))
    assert told.startswith("Flushed 4 blocks")
    assert not any(client.cache(CONTRACT).contains(keys))
    eventually(lambda: "Erase" in (server.state_dir / "audit.log").read_text())
    written = str(status(server)) + server.log.read_text()
    written += (server.state_dir / "audit.log").read_text()
    assert "user 17" not in written and str(hash_label("default", label)) not in written
    assert "--label needs --tenant" in complaint(command("flush", "--label", "x", server=server))


def test_an_erasure_needs_invalidate_in_all_namespaces_and_stays_in_its_tenant(server, connect):
    keys = chain(CONTRACT, 2, "guarded")
    put(client := connect(), keys, label="ann")
    for identity in ("reader", "narrow"):
        with pytest.raises(gpucache.PermissionDenied):
            connect(identity).erase("ann")
    assert connect("other").erase("ann")
    assert refusal(server.wire("other").ask(m.Erase(1, bytes(16), "default"))) is Cause.DENIED
    assert hits(client, keys) == 2


def test_a_kept_prompt_outlasts_a_flood_and_what_is_over_the_share_is_counted(connect, data_path):
    client, keys = connect(data_path=data_path), chain(LARGE, 20, data_path)
    assert put(client, keys, LARGE, keep=True, label="kept") == 20
    assert client.stats.faults == {"full": 1}
    for salt in range(3):
        put(client, chain(LARGE, 12, (data_path, salt)), LARGE)
    assert hits(client, keys, LARGE) == 16
    assert client.erase("kept")


def test_engines_that_save_one_prompt_at_once_take_room_for_one_copy(server, connect, data_path):
    clients = [connect(data_path=data_path) for _ in range(4)]
    old, new = chain(LARGE, 16, (data_path, "old")), chain(LARGE, 14, (data_path, "new"))
    put(clients[0], old, LARGE)
    blocks, together, stored = blocks_for(LARGE, new), threading.Barrier(4), []

    def save(cache):
        together.wait()
        stored.append(cache.put(new, blocks))

    threads = [threading.Thread(target=save, args=[each.cache(LARGE)]) for each in clients]
    for start_or_join in (threading.Thread.start, threading.Thread.join):
        list(map(start_or_join, threads))
    assert (stored, hits(clients[0], old, LARGE)) == ([14] * 4, 16)


def test_a_silent_writer_delays_the_next_but_does_not_block_its_key(server, connect):
    keys = chain(CONTRACT, 4, "silent")
    assert server.wire().reserve(CONTRACT, keys).count == 4
    assert put(client := connect(), keys) == hits(client, keys) == 4


def test_copies_on_other_members_expire_and_are_erased(fleet, new_keys):
    brief, labelled = new_keys("ab", "abab"), chain(CONTRACT, 4, "labelled")
    with (
        fleet.connect(local=fleet.servers["a"].address) as here,
        fleet.connect(local=fleet.servers["b"].address) as there,
        Wire(fleet.servers["b"]) as wire,
    ):
        assert put(here, labelled, label="ann") == hits(there, labelled) == 4
        assert put(here, brief, ttl_s=1) == 4
        hits(there, brief)
        eventually(lambda: not any(there.cache(CONTRACT).contains(brief)))
        assert wire.contains(CONTRACT, labelled) == [True] * 4
        assert here.erase("ann")
        assert (hits(here, labelled), hits(there, labelled)) == (0, 0)
        assert put(here, labelled, label="ann") == hits(there, labelled) == 4


def test_each_save_of_a_batch_has_its_own_label_on_whatever_shard_it_lands(fleet):
    labels = [None, *(f"user {n}" for n in range(7))]
    chains = [chain(CONTRACT, 20, f"batch {each}") for each in labels]
    with fleet.connect() as client:
        cache = client.cache(CONTRACT)
        pages = cache.register([np.ones((2, 20, 2048), np.uint8)], page_axis=1)
        saves = [(keys, range(20)) for keys in chains]
        with pytest.raises(gpucache.InvalidArgument, match="1 items for 8 saves"):
            pages.save_batch(saves, label=["one"])
        assert [each.result() for each in pages.save_batch(saves, label=labels)] == [20] * 8
        assert all(map(client.erase, labels[1::2]))
        assert [sum(cache.contains(keys)) for keys in chains] == [20, 0] * 4


def test_an_erasure_needs_every_shard_of_the_fleet(fleet):
    with fleet.connect(timeout=0.5) as client, stopped(fleet.servers["b"]):
        assert not client.erase("ann")
    with (
        gpucache.connect(fleet.servers["a"].address, fleet.credentials) as of_one,
        pytest.raises(gpucache.InvalidArgument, match="snapshot"),
    ):
        of_one.erase("ann")


def test_a_member_that_would_lose_a_label_is_not_sent_the_block(fleet):
    keys, epoch = chain(CONTRACT, 4, "for an earlier release"), fleet.plane.snapshot().epoch
    with fleet.connect(local=fleet.servers["a"].address) as client:
        assert (put(client, keys[:1]), put(client, keys, label="ann")) == (1, 4)
    pem = fleet.credentials.parents[1] / "shards/b.pem"
    with Wire(fleet.servers["a"], pem, hello=False) as wire:
        wire.ask(m.Hello(wire.client, epoch))
        fetch = m.Fetch(1, encode(CONTRACT), b"".join(keys), epoch=epoch, tenant="default")
        assert wire.ask(fetch).count == 1


def test_a_copy_in_a_local_server_outside_the_fleet_keeps_its_label(fleet):
    keys = chain(CONTRACT, 4, "read through")
    with (
        fleet.start_outsider("outsider") as local,
        fleet.connect() as writer,
        fleet.connect(local=local.address) as reader,
    ):
        assert put(writer, keys, label="ann") == hits(reader, keys) == status(local)["blocks"] == 4
        assert reader.erase("ann")
        assert (hits(reader, keys), status(local)["blocks"]) == (0, 0)
