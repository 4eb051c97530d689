"""What a server finds in the cold tier after it was stopped or killed."""

import hashlib
import random
import threading
from dataclasses import replace

import pytest

from gpucache.cold.format import Kind
from gpucache.server.timings import DEFAULT_TIMINGS
from tests.cold.rig import CONTRACT, QUICK, hits, put
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.server_process import acl
from tests.support.servers import eventually


def test_after_sigterm_every_block_hits_bit_for_bit(place):
    sizes = {1: 40, 1000: 300, 65537: 20, (2 << 20) + 1: 3}
    chains = {contract_of(size): chain(contract_of(size), count) for size, count in sizes.items()}
    server = place.start("64MiB", timings=DEFAULT_TIMINGS)
    client = server.connect()
    for contract, keys in chains.items():
        put(client, keys, contract)
    server.stop()
    assert "the cold tier is flushed" in server.log.read_text()
    assert len(place.names(Kind.PAYLOAD)) < 10
    client = place.start("64MiB", timings=DEFAULT_TIMINGS).connect()
    for contract, keys in chains.items():
        assert client.cache(contract).lookup(keys) == len(keys)
        assert hits(client, keys, contract) == len(keys)


def test_an_embedded_server_makes_its_key_and_stores_nothing_readable(start_server, tmp_path):
    terms = {"cold": tmp_path / "cold", "state_dir": tmp_path / "state"}
    keys = chain(CONTRACT, 8)
    with start_server("16MiB", **terms) as server, server.connect(timeout=30) as client:
        put(client, keys)
        assert client.cache(CONTRACT).invalidate(keys[7:]) == 1
    assert (tmp_path / "state/private/cold.key").stat().st_mode & 0o777 == 0o600
    files = [path for path in terms["cold"].rglob("*") if path.is_file()]
    stored = b"".join(bytes(path) + path.read_bytes() for path in files)
    secrets = [*(key[8:16] for key in keys), *(each[:8] for each in blocks_for(CONTRACT, keys))]
    for secret in (*secrets, *(each.hex().encode() for each in secrets), b"test/model", b"default"):
        assert secret not in stored
    with start_server("16MiB", **terms).connect(timeout=30) as client:
        eventually(lambda: hits(client, keys) == 7)


def test_evicted_blocks_come_back_and_tenants_stay_apart(directory):
    server = directory.start("256KiB", config=acl("default", "default") + acl("bob", "bob"))
    client, chains = server.connect(), [chain(CONTRACT, 32, salt) for salt in range(6)]
    for keys in chains:
        put(client, keys)
        server.until(lambda cold: not cold["queued_blocks"])
    bob = server.connect("bob")
    assert (bob.cache(CONTRACT).lookup(chains[0]), hits(bob, chains[0])) == (0, 0)
    assert bob.cache(CONTRACT).invalidate(chains[0]) == 32
    assert hits(client, chains[0], contract_of(4096, tp_size=2)) == 0
    assert [hits(client, keys) for keys in chains] == [32] * 6
    assert server.cold()["written_blocks"] == 6 * 32  # a refill is not written again


def test_the_server_answers_while_it_loads_but_serves_no_cold_block_before_the_tombstones(bucket):
    cold, hot = chain(CONTRACT, 4), chain(CONTRACT, 4, "hot")
    bucket.plant(cold)
    bucket.proxy.spoil("LIST", "", "stall")
    server = bucket.start(timings=replace(QUICK, cold_start_wait_s=0), loaded=False)
    client = server.connect()
    put(client, hot)
    assert (hits(client, hot), hits(client, cold), server.cold()["state"]) == (4, 0, "loading")
    bucket.proxy.heal()
    server.until(lambda cold: cold["state"] == "ready")
    assert hits(client, cold) == 4


class History:
    """A key's bytes change at each invalidation, so that one that comes back is seen."""

    def __init__(self):
        self.chains = [chain(CONTRACT, 12, salt) for salt in range(40)]
        self.version = {key: 0 for keys in self.chains for key in keys}
        self.confirmed = dict(self.version)  # no older version may ever be served
        self.checked = self.invalidated = 0

    def block(self, key, version):
        return hashlib.shake_128(key + b"%d" % version).digest(CONTRACT.block_bytes)

    def check(self, cache, keys):
        for key, found in zip(keys, cache.get(keys), strict=False):
            allowed = range(self.confirmed[key], self.version[key] + 1)
            assert any(bytes(found) == self.block(key, each) for each in allowed)
            self.checked += 1

    def step(self, cache, chance):
        keys, draw = chance.choice(self.chains), chance.random()
        if draw < 0.45:
            cache.put(keys, [self.block(key, self.version[key]) for key in keys])
        elif draw < 0.85:
            self.check(cache, keys)
        else:
            keys = chance.sample(keys, 2)
            for key in keys:
                self.version[key] += 1
            for key in keys[: cache.invalidate(keys)]:
                self.confirmed[key] = self.version[key]
                self.invalidated += 1


@pytest.mark.parametrize(
    "kills", [3, pytest.param(100, marks=[pytest.mark.release, pytest.mark.timeout(3600)])]
)
def test_after_kill_9_the_server_starts_and_serves_no_wrong_or_invalidated_block(directory, kills):
    history, chance, survivors = History(), random.Random(4), 0
    for _ in range(kills):
        server = directory.start("512KiB", size="2MiB", timings=replace(QUICK, cold_settle_s=5))
        client = server.connect()
        cache, before = client.cache(CONTRACT), history.checked
        for key, present in zip(
            history.version, cache.contains(list(history.version)), strict=True
        ):
            if present:
                history.check(cache, [key])
        survivors += history.checked - before
        while not server.cold()["blocks"]:
            history.step(cache, chance)
        killer = threading.Timer(chance.uniform(0, 0.6), server.process.kill)
        killer.start()
        while server.process.poll() is None:
            history.step(cache, chance)
        killer.join()
        assert server.exit_code() == -9, server.log.read_text()
        server.close()
    print(f"{survivors} survivors, {history.checked} checked, {history.invalidated} invalidated")
    assert survivors
