"""Blocks that were altered in a server's memory are misses, and are dropped."""

import hashlib
import struct

import numpy as np
import pytest

import gpucache
from gpucache.client.transfer import TransferState
from gpucache.contract import encode
from gpucache.memory import checksums
from gpucache.memory.spans import Spans
from gpucache.transport.wire import messages as m
from tests.client.damage import flip, stored
from tests.support.blocks import chain, contract_of, kv_for
from tests.support.machines import raw
from tests.support.server_process import acl
from tests.support.servers import eventually, status
from tests.support.wire import Wire, refusal

CONTRACT = contract_of(layers=4, layer_bytes=[128 << 10] * 4)
KEYS = chain(CONTRACT, 6)
BLOCKS = kv_for(CONTRACT, KEYS)


def one_bit(blocks):
    blocks[3][4099] ^= 0x80


def swapped_pieces(blocks):
    blocks[3][:4096], blocks[3][4096:8192] = bytes(blocks[3][4096:8192]), bytes(blocks[3][:4096])


def another_keys_block(blocks):
    blocks[3][:] = blocks[4]


def test_a_checksum_follows_from_the_recipe():
    seed = hashlib.shake_128(b"gpucache checksum" + encode(CONTRACT)).digest(80)
    factors = struct.unpack("<10Q", seed)
    total = sum(map(int.__mul__, struct.unpack("<8I", KEYS[0]), factors[:8]))
    found = checksums.salts(CONTRACT, KEYS[0] * 2, np.array([False, True]))
    assert found.tolist() == [(total + each) % 2**64 >> 32 for each in factors[8:]]
    memory = np.frombuffer(b"1234-567891-23456789", np.uint8)
    pieces = Spans.of(memory.ctypes.data + np.array([0, 5, 12]), np.array([4, 6, 8]))
    assert checksums.crcs_of(pieces, 9).tolist() == [0xE3069283] * 2  # CRC-32C's check value


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("alter", [one_bit, swapped_pieces, another_keys_block])
def test_the_prefix_ends_there_and_the_next_put_mends_it(server, data_path, packed, alter, caplog):
    with server.connect(data_path=data_path, timeout=30) as client:
        cache = client.cache(CONTRACT, packed=packed)
        assert cache.put(KEYS, BLOCKS) == 6
        with stored(server, CONTRACT, KEYS) as blocks:
            alter(blocks)
        assert cache.get(KEYS) == BLOCKS[:3]
        assert (client.stats.faults, client.stats.damaged_blocks) == ({"corrupt": 1}, 1)
        assert "failed its checksum" in caplog.text
        assert cache.contains(KEYS) == [True, True, True, False, True, True]
        assert (cache.put(KEYS, BLOCKS), cache.get(KEYS)) == (6, BLOCKS)
    report = status(server)
    assert (report["damaged_blocks"], report["errors"]) == (1, {"damaged_block": 1})


def test_a_block_with_its_checksum_does_not_pass_under_another_key(server):
    with server.connect() as client, Wire(server) as wire:
        assert client.cache(CONTRACT).put(KEYS[:1], BLOCKS[:1]) == 1
        checksum = wire.pin(CONTRACT, KEYS[:1]).checksums
        for contract, key in ((CONTRACT, KEYS[1]), (contract_of(512 << 10), KEYS[0])):
            wire.reserve(contract, [key])
            wire.lane().write(wire.last_lease, BLOCKS[:1])
            commit = m.Commit(wire.welcome.generation, wire.last_lease, 1, checksums=checksum)
            assert (wire.ask(commit).count, client.cache(contract).get([key])) == (1, [])


@pytest.mark.parametrize("packed", [False, True])
def test_a_load_gives_its_verdict_and_the_others_in_its_batch_go_on(machine, data_path, packed):
    server = machine.server()
    layers = machine.layers_of(BLOCKS + [bytes(CONTRACT.block_bytes)] * 6, CONTRACT.layers)
    with server.connect(data_path=data_path, timeout=30) as client:
        pages = machine.register(client.cache(CONTRACT, packed=packed), layers, page_axis=0)
        assert pages.save(KEYS, range(6)).result() == 6
        flip(server, CONTRACT, KEYS[1])
        loads = pages.load_batch([(KEYS[:2], [6, 7]), (KEYS[2:], range(8, 12))])
        assert [each.result() for each in loads] == [1, 4]
        assert all(raw(each[[0, 2, 3, 4, 5]]) == raw(each[[6, 8, 9, 10, 11]]) for each in layers)
        flip(server, CONTRACT, KEYS[4])
        load = pages.load(KEYS[2:], range(6, 10))
        load.wait_layer(0)
        assert load.result() == 2


def test_without_verify_nothing_is_made_or_checked(server):
    with server.connect(verify=False) as trusting, server.connect() as client:
        assert trusting.cache(CONTRACT).put(KEYS[:2], BLOCKS[:2]) == 2
        assert (client.cache(CONTRACT).put(KEYS, BLOCKS), client.cache(CONTRACT).get(KEYS)) == (
            6,
            BLOCKS,
        )
        assert client.stats.unverified_blocks == 2
        flip(server, CONTRACT, KEYS[5])
        assert trusting.cache(CONTRACT).get(KEYS)[5] != BLOCKS[5]
    with pytest.raises(gpucache.InvalidArgument, match="verify"):
        server.connect(verify="false")


def test_a_reader_has_only_damaged_blocks_dropped_and_one_recheck_for_a_pin(launch):
    server = launch("32MiB", config=acl("default", "default") + acl("reader", "default", ["read"]))
    with gpucache.connect(server.address, server.credentials) as client:
        assert client.cache(CONTRACT).put(KEYS, BLOCKS) == 6
    flip(server, CONTRACT, KEYS[2])
    reader = server.wire("reader")

    def recheck(*blocks, lease=1):
        return reader.ask(m.Recheck(reader.welcome.generation, lease, m.pack_numbers(blocks), 5000))

    assert reader.pin(CONTRACT, KEYS).count == 6
    causes = [refusal(each) for each in (recheck(6), recheck(-1), recheck(0, lease=9))]
    assert causes == ["invalid", "invalid", "lease_lost"]
    assert recheck(0, 2, 2, 5) == m.Counted(1)
    assert refusal(recheck(1)) == "invalid"
    assert reader.contains(CONTRACT, KEYS) == [True, True, False, True, True, True]
    reader.release()
    assert status(server)["leases"] == 0


def test_a_late_recheck_spares_the_block_that_replaced_the_damaged_one(server):
    with server.connect() as client, Wire(server) as slow:
        cache = client.cache(CONTRACT)
        assert cache.put(KEYS, BLOCKS) == 6
        flip(server, CONTRACT, KEYS[2])
        assert slow.pin(CONTRACT, KEYS).count == 6
        assert (cache.get(KEYS), cache.put(KEYS, BLOCKS)) == (BLOCKS[:2], 6)
        recheck = m.Recheck(slow.welcome.generation, 1, m.pack_numbers([2]), 5000)
        assert (slow.ask(recheck), cache.get(KEYS)) == (m.Counted(0), BLOCKS)
    assert status(server)["damaged_blocks"] == 1


def test_damage_that_reached_the_cold_tier_does_not_come_back(directory):
    server = directory.start()
    with Wire(server) as wire:  # This block is damaged before any pack can be made of it.
        wire.reserve(CONTRACT, KEYS[:1])
        wire.lane().write(1, BLOCKS[:1])
        wire.ask(m.Commit(wire.welcome.generation, 1, 1, checksums=b"else"))
    server.stop()
    cache = (server := directory.start()).connect().cache(CONTRACT)
    assert (cache.lookup(KEYS), cache.get(KEYS), cache.lookup(KEYS)) == (1, [], 0)
    assert cache.put(KEYS, BLOCKS) == 6
    server.stop()
    assert directory.start().connect().cache(CONTRACT).get(KEYS) == BLOCKS


def test_damage_that_a_member_fetched_goes_from_its_holder_too(fleet):
    blocks = kv_for(CONTRACT, keys := chain(CONTRACT, 3, "fetched"))
    a, b = (fleet.servers[name] for name in "ab")
    with fleet.connect(local=a.address) as writer, fleet.connect(local=b.address) as reader:
        assert writer.cache(CONTRACT).put(keys, blocks) == 3
        flip(a, CONTRACT, keys[1])
        assert reader.cache(CONTRACT).get(keys) == blocks[:1]
        with Wire(a) as wire:
            eventually(lambda: wire.contains(CONTRACT, keys) == [True, False, True])


@pytest.mark.parametrize("machine", ["fake-gpu"], indirect=True)
def test_no_other_source_mends_a_layer_that_was_reported_without_a_verdict(
    machine, fleet, monkeypatch
):
    arrived = TransferState.layers_arrived

    def then_fail(*arguments):
        arrived(*arguments)
        machine.fake.fail("cuEventCreate")

    with fleet.start_outsider("unjudged") as near, fleet.connect(local=near.address) as client:
        assert client.cache(CONTRACT).put(KEYS, BLOCKS) == 6
        layers = machine.layers_of(BLOCKS, CONTRACT.layers)
        pages = machine.register(client.cache(CONTRACT), layers, page_axis=0)
        monkeypatch.setattr(TransferState, "layers_arrived", then_fail)
        assert pages.load(KEYS, range(6)).result() == 0
        assert (client.stats.faults, client.stats.payload_bytes_received) == ({"gpu_failed": 1}, 0)
