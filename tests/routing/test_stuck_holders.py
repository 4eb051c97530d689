"""A client that is killed or stopped in the middle of a transfer."""

import functools
import signal
import uuid

import pytest

import gpucache
from gpucache.transport.wire import messages
from tests.support.blocks import blocks_for, chain
from tests.support.pausing_client import (
    CONTRACT,
    EXPIRE,
    KEYS,
    PausingClient,
    expire_leases_on_signal,
)
from tests.support.servers import eventually, operate, status

BLOCKS = blocks_for(CONTRACT, KEYS)
HELD_BYTES = len(KEYS) * CONTRACT.block_bytes
ROOM_BYTES = 64 << 20


@pytest.fixture(scope="module")
def server(launch_for_module):
    config = "[leases]\nseconds = 3600"
    return launch_for_module(ROOM_BYTES, config=config, prepare=expire_leases_on_signal)


@pytest.fixture
def cache(server):
    """A healthy client's cache, in which the paused client's keys are absent."""
    with gpucache.connect(server.address, server.credentials, timeout=30) as client:
        cache = client.cache(CONTRACT)
        assert cache.invalidate(KEYS) == len(KEYS)
        yield cache


@pytest.fixture(params=["same_pid_namespace", "other_pid_namespace"])
def pausing(request, server, data_path):
    own = request.param == "other_pid_namespace"
    return functools.partial(PausingClient, server, data_path, own_pid_namespace=own)


def quarantined(server):
    return status(server)["tiers"]["host"]["quarantined_bytes"]


def new_blocks(count):
    keys = chain(CONTRACT, count, uuid.uuid4())
    return keys, [key * (CONTRACT.block_bytes // len(key)) for key in keys]


def churn(cache):
    """Write other blocks over all the room that may be reused."""
    filler = [b"\xee" * CONTRACT.block_bytes] * 32
    for round_ in range(2 * ROOM_BYTES // (32 * CONTRACT.block_bytes)):
        keys = chain(CONTRACT, 32, (round_, uuid.uuid4()))
        eventually(lambda keys=keys: cache.put(keys, filler) == 32)


def test_a_killed_readers_pins_go_at_its_death(server, cache, pausing):
    assert cache.put(KEYS, BLOCKS) == len(KEYS)
    with pausing("get") as reader:
        assert status(server)["leases"] == 1
        reader.send(signal.SIGKILL)
        # The holders that remain are `cache` and the one that asks for the status.
        eventually(lambda: status(server)["holder_count"] == 2)
    assert (status(server)["leases"], quarantined(server)) == (0, 0)


def test_a_killed_writer_stores_nothing_and_blocks_no_key(server, cache, pausing):
    with pausing("put") as writer:
        writer.send(signal.SIGKILL)
        assert not any(cache.contains(KEYS))
        assert cache.put(KEYS, BLOCKS) == len(KEYS)
        assert cache.get(KEYS) == BLOCKS
        eventually(lambda: status(server)["leases"] == 0)
    assert status(server)["tiers"]["host"]["filling_bytes"] == quarantined(server) == 0


def test_a_reader_stopped_past_expiry_and_churn_gets_right_bytes_or_a_miss(
    server, cache, pausing, data_path
):
    assert cache.put(KEYS, BLOCKS) == len(KEYS)
    with pausing("get") as reader:
        reader.send(signal.SIGSTOP)
        assert cache.invalidate(KEYS) == len(KEYS)
        server.process.send_signal(EXPIRE)
        if data_path == "shared":
            eventually(lambda: any(h["expired_leases"] for h in status(server)["holders"]))
        else:
            eventually(lambda: status(server)["leases"] == 0)
        churn(cache)
        assert quarantined(server) == (HELD_BYTES if data_path == "shared" else 0)
        count = len(KEYS) if data_path == "shared" else len(KEYS) // 2
        assert reader.resume() == {"count": count, "right": True, "later": 2}
    eventually(lambda: (status(server)["leases"], quarantined(server)) == (0, 0))


def test_a_writer_stopped_past_expiry_blocks_no_key_and_spoils_no_block(server, cache, data_path):
    with PausingClient(server, data_path, "put") as writer:
        writer.send(signal.SIGSTOP)
        assert cache.put(KEYS, BLOCKS) == len(KEYS)
        server.process.send_signal(EXPIRE)
        if data_path == "shared":
            eventually(lambda: quarantined(server) == HELD_BYTES)
        else:
            eventually(lambda: status(server)["leases"] == 0)
        cache.invalidate(KEYS)
        others, blocks = new_blocks(64)
        assert cache.put(others, blocks) == 64
        assert writer.resume() == {"count": 0, "right": True, "later": 2}
        assert not any(cache.contains(KEYS))
        assert cache.get(others) == blocks
        eventually(lambda: quarantined(server) == 0)


@pytest.mark.parametrize("call", ["get", "put"])
def test_a_client_that_was_cut_off_harms_nothing_and_carries_on(server, cache, data_path, call):
    if call == "get":
        assert cache.put(KEYS, BLOCKS) == len(KEYS)
    with PausingClient(server, data_path, call) as stuck:
        stuck.send(signal.SIGSTOP)
        (holder,) = (each for each in status(server)["holders"] if each["leases"])
        assert operate(server, messages.CutOff(holder["name"]))["leases"] == 0
        cache.invalidate(KEYS)
        others, blocks = new_blocks(32)
        eventually(lambda: cache.put(others, blocks) == 32)
        outcome = stuck.resume()
    assert (outcome["right"], outcome["later"]) == (True, 2)
    assert not any(cache.contains(KEYS))
    assert cache.get(others) == blocks
    eventually(lambda: quarantined(server) == 0)
