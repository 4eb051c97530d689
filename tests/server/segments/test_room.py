"""What a whole server does with its memory, seen through the real client."""

import dataclasses
import mmap
import os
import random
from pathlib import Path

import pytest

import gpucache
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.server_process import acl
from tests.support.servers import eventually, status

PARTS = ("live_bytes", "filling_bytes", "quarantined_bytes", "free_bytes")
WORKING_BYTES = 8 << 20  # No account holds the frames and arrays of the requests under way.


def connect(server, data_path, identity="default"):
    credentials = server.credentials_of(identity)
    client = gpucache.connect(server.address, credentials, data_path=data_path, timeout=30)
    return server.enter_context(client)


def memfd_bytes(server):
    fds = Path(f"/proc/{server.process.pid}/fd").iterdir()
    return sum(each.stat().st_blocks * 512 for each in fds if "memfd:" in _target(each))


def _target(link):
    try:
        return os.readlink(link)
    except FileNotFoundError:  # A connection has just closed.
        return ""


def settled_accounts(server):
    """Checks that store, budget and kernel agree, once no segment is being made or destroyed."""

    def agreeing():
        report = status(server)
        host = report["tiers"]["host"]
        assert sum(host[part] for part in PARTS) == host["allocated_bytes"] <= host["room_bytes"]
        assert host["allocated_bytes"] == report["budget"]["host_bytes"]
        rounding = report["host_kernel_bytes"] - host["allocated_bytes"]
        settled = not host["filling_bytes"] and not host["quarantined_bytes"]
        return settled and 0 <= rounding < host["segments"] * mmap.PAGESIZE and report

    return eventually(agreeing)


def test_room_follows_the_workload_between_sizes_and_tenants(launch, data_path):
    room = 16 << 20
    server = launch(room, config=acl("default", "ann") + acl("bob", "bob"))
    clients = {name: connect(server, data_path, name) for name in ("default", "bob")}
    phases = [("default", 4096), ("default", 1 << 20), ("bob", 1 << 20), ("bob", 40_000)]
    for identity, block_bytes in [*phases, ("default", 300_000)]:
        contract = contract_of(block_bytes)
        cache, count = clients[identity].cache(contract), (1 << 20) // block_bytes
        for turn in range(20):
            keys = chain(contract, count, turn)
            blocks = [key * (block_bytes // 32) for key in keys]
            assert cache.put(keys, blocks) == count
        assert list(map(bytes, cache.get(keys))) == blocks
        report = settled_accounts(server)
        tenant = "ann" if identity == "default" else identity
        mine = [each for each in report["contracts"] if each["tenant"] == tenant]
        stored = sum(each["blocks"] for each in mine if each["block_bytes"] == block_bytes)
        assert stored * block_bytes >= 0.9 * room, (identity, block_bytes)


def test_a_pool_takes_the_bytes_that_were_asked_for(launch):
    room = (37 << 20) + 3 * mmap.PAGESIZE
    server = launch(room)
    eventually(lambda: status(server)["budget"]["host_bytes"] == room)
    assert settled_accounts(server)["host_kernel_bytes"] == memfd_bytes(server) == room


def test_the_accounts_show_live_filling_and_free_bytes(launch):
    server, contract = launch(), contract_of()
    wire = server.wire()
    wire.put(contract, chain(contract, 5))
    wire.reserve(contract, chain(contract, 3, "filling"))
    eventually(lambda: status(server)["budget"]["host_bytes"] == 16 << 20)
    host = status(server)["tiers"]["host"]
    assert [host[part] for part in PARTS] == [5 * 4096, 3 * 4096, 0, (16 << 20) - 8 * 4096]


def test_very_many_tiny_blocks_stay_within_the_budget(launch):
    server, contract, rng = launch(), contract_of(8), random.Random(1)
    caches = [connect(server, path).cache(contract) for path in ("tcp", "shared")]
    eventually(lambda: status(server)["budget"]["host_bytes"] == 16 << 20)
    before = server.kernel_says("VmRSS")
    for cache in caches * 10:
        keys = [rng.randbytes(32) for _ in range(8192)]
        assert cache.put(keys, [bytearray(key[:8]) for key in keys]) == len(keys)
    for cache in caches:
        assert list(map(bytes, cache.get(keys))) == [key[:8] for key in keys]
    report = settled_accounts(server)
    budget = report["budget"]
    assert report["evicted_blocks"] == 20 * 8192 - report["blocks"] > 0
    assert report["blocks"] > 100_000
    assert budget["index_bytes"] <= budget["index_limit_bytes"]
    grown = server.kernel_says("VmRSS") - before
    assert grown <= budget["index_limit_bytes"] + budget["staging_bytes"] + WORKING_BYTES


@pytest.fixture(scope="module")
def server(launch_for_module):
    return launch_for_module()


def test_the_same_tokens_under_any_other_identity_are_a_miss(server, data_path):
    client, tokens = connect(server, data_path), range(64)
    contract = contract_of(model=data_path, tp_size=2, pp_size=2)
    usual = {"salt": "s", "adapter": "a", "media": [(0, 8, b"h" * 31 + b"1")]}
    cache, keys = client.cache(contract), contract.keys(tokens, **usual)
    assert cache.put(keys, blocks_for(contract, keys)) == 4
    for other in [{"salt": "t"}, {"adapter": "b"}, {"media": [(0, 8, b"h" * 31 + b"2")]}]:
        assert cache.contains(contract.keys(tokens, **usual | other)) == [False] * 4
    for change in [
        {"revision": "r2"},
        {"dtype": "int8"},
        {"tp_rank": 1},
        {"pp_rank": 1},
        {"namespace": "other"},
        {"extra": {"engine": "other"}},
    ]:
        other = client.cache(dataclasses.replace(contract, **change))
        assert (other.lookup(keys), other.get(keys)) == (0, [])  # The keys are the very same.
    assert list(map(bytes, cache.get(keys))) == blocks_for(contract, keys)
