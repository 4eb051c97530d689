"""Packed blocks beside raw ones, in buffers and in pages, and in every tier."""

import contextlib
import threading
import time

import pytest
import torch

import gpucache
from gpucache.base import packing
from gpucache.client.pages.gpu import GpuPages
from gpucache.cold.format import Kind
from gpucache.routing.transfers import overflows
from gpucache.transport.wire import messages as m
from tests.cli.commands import command, output
from tests.support.blocks import chain, contract_of, kv_for
from tests.support.machines import raw
from tests.support.servers import eventually, status
from tests.support.wire import Wire, refusal

MIB = 1 << 20
LARGE, SMALL, ODD = contract_of(2 * MIB), contract_of(16 << 10), contract_of(300_001)
PAGED = contract_of(layers=4, layer_bytes=[24 << 10] * 4)
WILD = (0, 3, 4, 11)


def forms(server, contract, keys):
    found = ""
    with Wire(server) as wire:
        while (granted := wire.pin(contract, keys[len(found) :], held=True, packing=1)).count:
            found += "".join("rp"[each] for each in m.unpack_bits(granted.packed, granted.count))
            wire.release()
    return found


@pytest.mark.parametrize("contract", [LARGE, ODD])
def test_a_chain_of_both_forms_comes_back_to_any_cache(start_server, data_path, contract):
    server = start_server("64MiB", config='[leases]\nclient_bytes = "16MiB"')
    blocks = kv_for(contract, keys := chain(contract, 12), WILD)
    with server.connect(data_path=data_path, timeout=30) as client:
        pieces = [[each[:1001], each[1001:]] for each in blocks]
        assert client.cache(contract, packed=True).put(keys, pieces) == 12
        assert forms(server, contract, keys) == "rpprrppppppr"
        assert client.cache(contract).get(keys) == blocks
        buffers = [[bytearray(77), bytearray(contract.block_bytes - 77)] for _ in keys]
        assert client.cache(contract).get_into(keys, buffers) == 12
        assert list(map(b"".join, buffers)) == blocks
        stats = client.stats
    assert (stats.packed_blocks, stats.overflowed_blocks, stats.unverified_blocks) == (8, 4, 0)
    assert stats.faults == {}
    with Wire(server) as wire:  # It asks as a released client does.
        assert wire.get(contract, keys[2:6]) == blocks[2:6]


def test_packed_blocks_take_less_room_and_status_says_so(start_server):
    blocks, held = kv_for(LARGE, chain(LARGE, 1)) * 16, {}
    for packed in (False, True):
        server = start_server("128MiB")
        with server.connect(timeout=30) as client:
            for salt in range(6):
                assert client.cache(LARGE, packed=packed).put(chain(LARGE, 16, salt), blocks) == 16
        held[packed] = status(server)
    assert held[True]["blocks"] / held[False]["blocks"] >= 1.25
    assert [each["packing_ratio"] for each in held.values()] == [1, 1.313]
    assert held[True]["contracts"][0]["packed_blocks"] == held[True]["blocks"]
    assert "memory holds 1.31 times as much" in output(command("status", server=server))


@pytest.mark.parametrize("wild", [[0], range(8), [3, 20]])
def test_a_put_that_fills_the_room_counts_what_is_stored(start_server, wild):
    server, contract = start_server(config='[tenants.default]\nmemory = "16MiB"'), contract_of(MIB)
    blocks = kv_for(contract, keys := chain(contract, 21), wild)
    with server.connect(timeout=30) as client:
        cache = client.cache(contract, packed=True)
        count = cache.put(keys, blocks)
        assert count == cache.lookup(keys) >= 16


def test_the_head_of_a_chain_is_kept_though_it_is_stored_last(start_server):
    server = start_server(config='[tenants.default]\nmemory = "16MiB"\nkept_memory = "8MiB"')
    contract = contract_of(MIB)
    blocks = kv_for(contract, keys := chain(contract, 16), [0, 14])
    with server.connect(timeout=30) as client:
        cache = client.cache(contract, packed=True)
        assert cache.put(keys, blocks, keep=True) == 16
        for salt in range(3):
            client.cache(contract).put(chain(contract, 8, salt), blocks[:8])
        assert cache.lookup(keys) == 10


def test_a_block_that_overflows_is_stored_before_later_leases_are(start_server, data_path, sent):
    server = start_server("64MiB", config='[leases]\nclient_bytes = "16MiB"')
    blocks = kv_for(LARGE, keys := chain(LARGE, 12), [0])
    with server.connect(data_path=data_path, timeout=30) as client:
        assert client.cache(LARGE, packed=True).put(keys, blocks) == 12
    requests = [each for _, each in sent]
    fills = {each.lease: each.packing for each in requests if isinstance(each, m.ReservePut)}
    assert [fills[each.lease] for each in requests if isinstance(each, m.Commit)][:3] == [1, 0, 1]


def test_a_contract_that_keeps_overflowing_stops_trying_for_long(server, monkeypatch, caplog):
    monkeypatch.setattr(overflows, "PAUSE_BLOCKS", 200)
    with server.connect() as client:
        for salt in range(4):
            keys = chain(SMALL, 70, salt)
            blocks = kv_for(SMALL, keys, range(60) if salt == 0 else ())
            assert client.cache(SMALL, packed=True).put(keys, blocks) == 70
            assert forms(server, SMALL, keys).count("p") == [10, 0, 0, 70][salt]
        assert client.stats.overflowed_blocks == 60
    assert caplog.text.count("are saved raw") == 1


def test_pages_pack_and_unpack(machine, data_path):
    server, blocks = machine.server(), kv_for(PAGED, keys := chain(PAGED, 12), WILD)
    layers = machine.layers_of(blocks + [bytes(PAGED.block_bytes)] * 12, PAGED.layers)
    with server.connect(data_path=data_path, timeout=30) as client:
        pages = machine.register(client.cache(PAGED, packed=True), layers, page_axis=0)
        saves = pages.save_batch([(keys[:5], range(5)), (keys, range(12))])
        assert [each.result() for each in saves] == [5, 12]
        assert forms(server, PAGED, keys) == "rpprrppppppr"
        load = pages.load(keys[:11], range(12, 23))
        for number, layer in enumerate(layers):
            load.wait_layer(number)
            machine.synchronize()
            assert raw(layer[:11]) == raw(layer[12:23])
        assert (load.result(), client.cache(PAGED).get(keys)) == (11, blocks)
        stats = client.stats
    assert (stats.faults, stats.unverified_blocks) == ({}, 0)
    assert bool(stats.payload_bytes_received) == (data_path == "tcp")


@pytest.mark.parametrize("machine", ["cpu"], indirect=True)
@pytest.mark.parametrize("call", ["put", "get", "save", "load"])
def test_packing_on_the_cpu_ends_with_the_call_s_time(machine, data_path, call, monkeypatch):
    name, began = "pack" if call in ("put", "save") else "unpack", []
    blocks, real = kv_for(PAGED, keys := chain(PAGED, 12)), getattr(packing, name)

    def outlast_the_call(*arrays):
        time.sleep(0 if began else 0.7)
        began.append(name)
        return real(*arrays)

    with machine.server().connect(data_path=data_path, timeout=0.5) as client:
        cache = client.cache(PAGED, packed=True)
        pages = machine.register(cache, machine.layers_of(blocks, PAGED.layers), page_axis=0)
        if name == "unpack":
            eventually(lambda: cache.put(keys, blocks) == 12)
        monkeypatch.setattr(packing, name, outlast_the_call)
        moved = {
            "put": lambda: cache.put(keys, blocks),
            "get": lambda: len(cache.get(keys)),
            "save": lambda: pages.save(keys, range(12)).result(),
            "load": lambda: pages.load(keys, range(12)).result(),
        }[call]()
        assert moved == 0 and "timeout" in client.stats.faults
    assert len(began) <= 1


def test_packed_blocks_stay_packed_on_a_gpu_and_load_into_any_pages(machine):
    server = machine.server(
        "64MiB", "0" if machine.device == "cpu" and not machine.fake else "64MiB"
    )
    blocks = kv_for(PAGED, keys := chain(PAGED, 12), WILD)
    with server.connect(timeout=30) as client:
        assert client.cache(PAGED, packed=True).put(keys, blocks) == 12
        layers = [machine.random(12, 24 << 10, dtype=torch.uint8) for _ in range(4)]
        pages = machine.register(client.cache(PAGED), layers, page_axis=0)
        for order in (list(range(12)), list(range(12))[::-1]):
            assert pages.load(keys, order).result() == 12
            assert [b"".join(raw(each[page]) for each in layers) for page in order] == blocks
            if len(status(server)["tiers"]) > 1:
                eventually(lambda: not status(server)["tiers"]["host"]["blocks"])
        assert client.stats.payload_bytes_received == 0
        assert client.cache(PAGED).get(keys) == blocks
        assert (forms(server, PAGED, keys), client.stats.faults) == ("rpprrppppppr", {})


def test_kept_blocks_are_counted_in_their_own_size(server):
    blocks = kv_for(SMALL, keys := chain(SMALL, 3), [1])
    with server.connect() as client:
        cache = client.cache(SMALL, packed=True)
        assert cache.put(keys, blocks, keep=True, label="one") == 3
        assert status(server)["tenants"]["default"]["kept_bytes"] == 2 * 12480 + 16384
        assert client.erase("one")
    report = status(server)
    assert (report["tenants"]["default"]["kept_bytes"], report["packed_blocks"]) == (0, 0)


def test_they_stay_packed_in_the_cold_tier_in_objects_that_a_released_shard_leaves_alone(directory):
    blocks = kv_for(ODD, keys := chain(ODD, 12), WILD)
    server = directory.start()
    assert server.connect().cache(ODD, packed=True).put(keys, blocks) == 12
    server.until(lambda cold: cold["written_blocks"] == 12)
    assert server.cold()["lost_blocks"] == 0
    server.stop()
    stored_bytes = {1: 0, 2: 0}
    for path, data in directory.objects().items():
        if path.startswith(Kind.PAYLOAD.folder):
            stored_bytes[data[8]] += len(data)
    assert stored_bytes == pytest.approx({1: 4 * 300_001, 2: 8 * 37 * 6240}, rel=0.001)
    client = (server := directory.start()).connect()
    assert client.cache(ODD).get(keys) == blocks
    assert (forms(server, ODD, keys), client.stats.unverified_blocks) == ("rpprrppppppr", 0)


@pytest.mark.parametrize("is_member", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_a_local_server_copies_each_block_in_its_own_form(fleet, request, is_member, packed):
    blocks = kv_for(ODD, keys := chain(ODD, 12, request.node.name), WILD)
    with contextlib.ExitStack() as stack:
        local = (
            fleet.servers["b"]
            if is_member
            else stack.enter_context(fleet.start_outsider(f"near-{packed}"))
        )
        writer = stack.enter_context(fleet.connect(local=fleet.servers["a"].address))
        assert writer.cache(ODD, packed=True).put(keys, blocks) == 12
        reader = stack.enter_context(fleet.connect(local=local.address))
        assert reader.cache(ODD, packed=packed).get(keys) == blocks
        assert forms(local, ODD, keys) == "rpprrppppppr"
        assert (reader.stats.unverified_blocks, reader.stats.faults) == (0, {})


def test_a_fleet_stores_the_blocks_that_overflow_too(fleet):
    blocks = kv_for(ODD, keys := chain(ODD, 12, "no local server"), WILD)
    with fleet.connect(data_path="tcp") as writer, fleet.connect() as reader:
        assert writer.cache(ODD, packed=True).put(keys, blocks) == 12
        assert reader.cache(ODD).get(keys) == blocks


def test_what_cannot_be_meant_is_refused(server):
    with server.connect() as client, pytest.raises(gpucache.InvalidArgument, match="packed"):
        client.cache(SMALL, packed="yes")
    with Wire(server) as wire:
        for contract, version in ((SMALL, 2), (contract_of(4096), 1)):
            assert refusal(wire.reserve(contract, chain(contract, 1), packing=version)) == "invalid"
        assert wire.reserve(SMALL, chain(SMALL, 4), packing=1).count == 4
        for wrong in ({"skipped": bytes(9)}, {"checksums": bytes(12)}):
            commit = m.Commit(wire.welcome.generation, wire.last_lease, 4, **wrong)
            assert refusal(wire.ask(commit)) == "invalid"


@pytest.mark.parametrize("machine", ["fake-gpu"], indirect=True)
@pytest.mark.parametrize("fails", [False, True])
def test_a_short_load_does_not_wait_for_all_the_runs_of_a_mixed_chain(machine, monkeypatch, fails):
    short, long, queued = chain(PAGED, 2, "short"), chain(PAGED, 12), []
    copying = GpuPages.copying

    def note(pages, job):
        queued.append(loads[0].done())
        if fails and len(queued) == 2:  # This is the wait for the short load's copy.
            machine.fake.fail("cuEventSynchronize")
        return copying(pages, job)

    with machine.server().connect() as client:
        cache = client.cache(PAGED, packed=True)
        assert cache.put(short, kv_for(PAGED, short)) == 2
        assert cache.put(long, kv_for(PAGED, long, WILD)) == 12
        layers = machine.layers_of([bytes(PAGED.block_bytes)] * 14, PAGED.layers)
        pages, started = machine.register(cache, layers, page_axis=0), threading.Event()
        monkeypatch.setattr(GpuPages, "copying", lambda *each: started.wait(30) and note(*each))
        loads = pages.load_batch([(short, range(2)), (long, range(2, 14))])
        started.set()
        assert [each.result() for each in loads] == [2, 12]
    # After the failure both are loaded again, and the short one is not done before that.
    assert queued[:3] == [False, False, not fails]
