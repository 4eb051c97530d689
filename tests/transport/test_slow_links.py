"""Transfers over a link that is too slow for them. The client's clock is moved by its bytes."""

import math
import threading
import time
import uuid

import numpy as np
import pytest

from gpucache.base.deadline import Deadline
from gpucache.base.threads import SYSTEM
from gpucache.client import page_memory
from gpucache.memory.spans import Spans
from gpucache.transport.checks import Checks
from gpucache.transport.data_path import Grant
from gpucache.transport.tcp import lanes as lanes_module
from gpucache.transport.tcp.lane_io import Lane
from gpucache.transport.tcp.lanes import Lanes
from tests.support.blocks import chain, contract_of
from tests.support.module_server import module_server
from tests.support.proxy import Proxy, on_lanes, swallow
from tests.support.servers import eventually, status

KIB, MIB = 1 << 10, 1 << 20
TIMEOUT_S, RATE = 30, 1e6
CONTENT = np.random.default_rng(1).integers(256, size=48 * MIB, dtype=np.uint8)

server = module_server("256MiB")


class SlowLink(Proxy):
    """Its lanes' bytes take the time that they would at `RATE`, and nothing else takes any.

    Bytes wait while the clock is at `stops_at`. The proxy's threads and the test's share it.
    """

    def __init__(self, server):
        super().__init__(server)
        self.now_s, self.stops_at = time.monotonic(), math.inf
        self._lock = threading.Lock()
        self.to_server = self.to_client = on_lanes(self._carry)

    def run_for(self, seconds):
        self.stops_at = self.now_s + seconds

    def wait_until_stopped(self):
        eventually(lambda: self.now_s >= self.stops_at)

    def _carry(self, link, chunk):
        for start in range(0, len(chunk), 32 * KIB):
            eventually(lambda: self.now_s < self.stops_at)
            with self._lock:
                self.now_s += len(piece := chunk[start : start + 32 * KIB]) / RATE
            yield piece


@pytest.fixture
def link(server, monkeypatch):
    with SlowLink(server) as link:
        monkeypatch.setattr(SYSTEM, "now", lambda: link.now_s)
        yield link
        link.run_for(math.inf)


@pytest.fixture(params=[2, 8], ids=["2 lanes", "8 lanes"])
def lanes(request, monkeypatch):
    for module in (lanes_module, page_memory):
        monkeypatch.setattr(module, "lanes_per_shard", lambda: request.param)


@pytest.fixture
def opened(monkeypatch):
    """The `Lanes` that clients have made, oldest first."""
    made, init = [], Lanes.__init__
    monkeypatch.setattr(Lanes, "__init__", lambda *each: (made.append(each[0]), init(*each))[1])
    return made


def new_chain(block_bytes, size_bytes=CONTENT.size):
    contract = contract_of(block_bytes)
    blocks = CONTENT[:size_bytes].reshape(-1, block_bytes)
    return contract, chain(contract, len(blocks), uuid.uuid4()), blocks


def stored_chain(server, *sizes):
    contract, keys, blocks = new_chain(*sizes)
    with server.connect(timeout=60) as near:
        assert near.cache(contract).put(keys, list(blocks)) == len(keys)
    return contract, keys, blocks


def move(cache, call, keys, memory):
    if call in ("get_into", "put"):
        return getattr(cache, call)(keys, list(memory))
    with cache.register([memory], page_axis=0) as pages:
        return getattr(pages, call)(keys, range(len(keys))).result()


@pytest.mark.usefixtures("lanes")
@pytest.mark.parametrize("block_bytes", [64 * KIB, 2 * MIB])
@pytest.mark.parametrize("call", ["get_into", "load"])
def test_the_first_read_gives_most_of_what_the_link_carries(server, link, call, block_bytes):
    contract, keys, blocks = stored_chain(server, block_bytes)
    found = np.zeros_like(blocks)
    with link.connect(TIMEOUT_S, data_path="tcp") as client:
        link.run_for(TIMEOUT_S)
        count = move(client.cache(contract), call, keys, found)
        assert 0.8 < count * block_bytes / (RATE * TIMEOUT_S) <= 1
        assert np.array_equal(found[:count], blocks[:count])
        assert client.stats.faults.keys() == {"timeout"}
        assert client.cache(contract).lookup(keys) == len(keys)
    assert sum(not each.is_lane for each in link.links) == 1


@pytest.mark.usefixtures("lanes")
@pytest.mark.parametrize("block_bytes", [64 * KIB, 2 * MIB])
@pytest.mark.parametrize("call", ["put", "save"])
def test_the_first_write_stores_most_of_what_the_link_carries(server, link, call, block_bytes):
    contract, keys, blocks = new_chain(block_bytes)
    with link.connect(TIMEOUT_S, data_path="tcp") as client:
        link.run_for(TIMEOUT_S)
        count = move(client.cache(contract), call, keys, blocks)
        assert 0.8 < count * block_bytes / (RATE * TIMEOUT_S) <= 1
        assert client.stats.faults.keys() == {"timeout"}
    found = np.zeros_like(blocks)
    with server.connect(timeout=60) as near:
        stored = near.cache(contract).get_into(keys, list(found))
    assert stored >= count
    assert np.array_equal(found[:stored], blocks[:stored])


@pytest.mark.usefixtures("lanes")
def test_a_short_load_waits_for_little_of_a_long_one(server, link, opened):
    contract, long, blocks = stored_chain(server, 512 * KIB)
    _, short, _ = stored_chain(server, 512 * KIB, 512 * KIB)
    memory = np.zeros((len(long) + 1, 512 * KIB), np.uint8)
    with link.connect(TIMEOUT_S, data_path="tcp") as client:
        pages = client.cache(contract).register([memory], page_axis=0)
        link.run_for(2)
        first = pages.load(long, range(len(long)))
        link.wait_until_stopped()
        second = pages.load(short, [len(long)])
        turns = opened[-1]._turns
        eventually(lambda: second._state._moving_until in turns._waiting)
        link.run_for(3)
        assert second.result(TIMEOUT_S) == 1
        assert not first.done()
        first.cancel()
    assert np.array_equal(memory[-1], blocks[0])


@pytest.mark.usefixtures("lanes")
def test_a_cancelled_save_loses_only_the_last_moments(server, link):
    contract, keys, blocks = new_chain(64 * KIB)
    with link.connect(TIMEOUT_S, data_path="tcp") as client:
        cache = client.cache(contract)
        link.run_for(12)
        save = cache.register([blocks], page_axis=0).save(keys, range(len(keys)))
        link.wait_until_stopped()
        eventually(lambda: status(server)["leases"] == 2)  # One is moving, and one comes next.
        save.cancel()
        save.result(TIMEOUT_S)
        assert cache.lookup(keys) * 64 * KIB > 10.5 * RATE


def skip_at_a_silent_lane(monkeypatch, link, after_bytes, skip_s):
    """Moves the clock once, when a lane that has carried this much has waited in vain."""
    pump_once, skips = Lane.pump_once, [skip_s]

    def pump_and_skip(lane, *arguments, **options):
        moved = pump_once(lane, *arguments, **options)
        if not moved and lane.pumped_bytes >= after_bytes and link.now_s >= link.stops_at and skips:
            link.now_s += skips.pop()
        return moved

    monkeypatch.setattr(Lane, "pump_once", pump_and_skip)


@pytest.mark.parametrize("call", ["get_into", "load"])
def test_a_part_that_times_out_keeps_its_blocks_and_its_connection(server, link, monkeypatch, call):
    contract, keys, blocks = stored_chain(server, 2 * MIB)
    found = np.zeros_like(blocks)
    # Each lease is one part, as on a link that was fast until now.
    monkeypatch.setattr(lanes_module, "_part_blocks", lambda grant, *_: len(grant.positions))
    skip_at_a_silent_lane(monkeypatch, link, 28 * RATE, skip_s=1)
    with link.connect(TIMEOUT_S, data_path="tcp") as client:
        link.run_for(29)
        assert move(client.cache(contract), call, keys, found) == 13
        assert np.array_equal(found[:13], blocks[:13])
        assert client.cache(contract).lookup(keys) == len(keys)
    assert sum(not each.is_lane for each in link.links) == 1


def test_a_write_stops_in_time_to_hear_its_commit(server, link, monkeypatch):
    contract, keys, blocks = new_chain(128 * KIB)
    monkeypatch.setattr(lanes_module, "lanes_per_shard", lambda: 1)
    skip_at_a_silent_lane(monkeypatch, link, 0, skip_s=0.8)
    with link.connect(TIMEOUT_S, data_path="tcp") as client:
        link.run_for(TIMEOUT_S - 1)
        cache = client.cache(contract)
        assert cache.put(keys, list(blocks)) == cache.lookup(keys) > 28 * RATE / (128 * KIB)


def test_lanes_that_move_nothing_for_half_the_timeout_end_the_connection(server, link, monkeypatch):
    contract, keys, _ = stored_chain(server, 64 * KIB, 64 * KIB)
    link.to_client = on_lanes(swallow)
    with link.connect(TIMEOUT_S, data_path="tcp") as client:
        link.run_for(1e-9)
        skip_at_a_silent_lane(monkeypatch, link, 0, skip_s=TIMEOUT_S)
        assert client.cache(contract).get(keys) == []
        eventually(lambda: sum(not each.is_lane for each in link.links) == 2)


@pytest.mark.parametrize(("places", "claimed"), [(0, 3), (4, 0)], ids=["unshared", "shared"])
def test_a_write_that_times_out_claims_blocks_only_if_the_server_will_check_that(
    server, link, monkeypatch, opened, places, claimed
):
    """The lane's bytes never reach the server, which would take a shared fill's commit on trust."""
    monkeypatch.setattr(lanes_module, "_part_blocks", lambda *_: 4)
    link.to_server, segments = on_lanes(swallow), np.zeros(places, np.int64)
    with link.connect(TIMEOUT_S, data_path="tcp"):
        link.run_for(0)
        skip_at_a_silent_lane(monkeypatch, link, 16 * KIB, skip_s=1)
        grant = Grant(
            1,
            True,
            4 * KIB,
            np.arange(4),
            segments,
            segments,
            Checks.of(True, np.zeros(4, np.uint32)),
        )
        memory = Spans.at(CONTENT.ctypes.data, 16 * KIB)
        assert opened[-1].move(grant, 0, memory, Deadline.after(1)) == claimed
