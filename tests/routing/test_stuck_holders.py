"""A client that is killed or stopped in the middle of a transfer."""

import signal
import subprocess
import uuid

import pytest

from gpucache.transport.wire import messages
from tests.support.blocks import blocks_for, chain
from tests.support.module_server import module_server
from tests.support.pausing_client import CONTRACT, KEYS, PausingClient
from tests.support.servers import eventually, operate, status

BLOCKS = blocks_for(CONTRACT, KEYS)
HELD_BYTES = len(KEYS) * CONTRACT.block_bytes
ROOM_BYTES = 64 << 20

server = module_server(ROOM_BYTES)
hasty_server = module_server(ROOM_BYTES, config="[leases]\nseconds = 1.5")


@pytest.fixture(autouse=True)
def _keys_absent(server, hasty_server):
    for each in (server, hasty_server):
        with each.connect(data_path="tcp") as client:
            client.cache(CONTRACT).invalidate(KEYS)


@pytest.fixture(params=["same_pid_namespace", "other_pid_namespace"])
def launcher(request):
    if request.param == "same_pid_namespace":
        return []
    command = ["unshare", "-p", "-f"]
    try:
        subprocess.run([*command, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("`unshare -p -f` is missing or not permitted here")
    return command


def quarantined(server):
    return status(server)["tiers"]["host"]["quarantined_bytes"]


def churn(cache):
    """Write other blocks over all the room that may be reused."""
    filler = [b"\xee" * CONTRACT.block_bytes] * 32
    for round_ in range(2 * ROOM_BYTES // (32 * CONTRACT.block_bytes)):
        keys = chain(CONTRACT, 32, (round_, uuid.uuid4()))
        eventually(lambda keys=keys: cache.put(keys, filler) == 32)


def test_a_killed_readers_pins_go_at_its_death(server, data_path, launcher):
    with server.connect() as client:
        client.cache(CONTRACT).put(KEYS, BLOCKS)
    with PausingClient(server, data_path, "get", launcher) as reader:
        assert status(server)["leases"] == 1
        reader.send(signal.SIGKILL)
        # Well before the lease would expire. The one holder left is the one that asks.
        eventually(lambda: status(server)["holder_count"] == 1, within_s=15)
    assert (status(server)["leases"], quarantined(server)) == (0, 0)


def test_a_killed_writer_stores_nothing_and_blocks_no_key(server, data_path, launcher):
    with server.connect() as client, PausingClient(server, data_path, "put", launcher) as writer:
        cache = client.cache(CONTRACT)
        writer.send(signal.SIGKILL)
        assert not any(cache.contains(KEYS))
        assert cache.put(KEYS, BLOCKS) == len(KEYS)
        assert cache.get(KEYS) == BLOCKS
        eventually(lambda: status(server)["leases"] == 0, within_s=15)
    assert status(server)["tiers"]["host"]["filling_bytes"] == quarantined(server) == 0


def test_a_reader_stopped_past_expiry_and_churn_gets_right_bytes_or_a_miss(
    hasty_server, data_path, launcher
):
    server = hasty_server
    with server.connect() as client:
        cache = client.cache(CONTRACT)
        assert cache.put(KEYS, BLOCKS) == len(KEYS)
        with PausingClient(server, data_path, "get", launcher) as reader:
            reader.send(signal.SIGSTOP)
            assert cache.invalidate(KEYS) == len(KEYS)
            if data_path == "shared":
                eventually(lambda: any(h["expired_leases"] for h in status(server)["holders"]))
            else:
                eventually(lambda: status(server)["leases"] == 0)
            churn(cache)
            assert quarantined(server) == (HELD_BYTES if data_path == "shared" else 0)
            count = len(KEYS) if data_path == "shared" else len(KEYS) // 2
            assert reader.resume() == {"count": count, "right": True, "later": 2}
    eventually(lambda: (status(server)["leases"], quarantined(server)) == (0, 0))


def test_a_writer_stopped_past_expiry_blocks_no_key_and_spoils_no_block(hasty_server, data_path):
    server = hasty_server
    with server.connect() as client, PausingClient(server, data_path, "put") as writer:
        cache = client.cache(CONTRACT)
        writer.send(signal.SIGSTOP)
        assert cache.put(KEYS, BLOCKS) == len(KEYS)
        if data_path == "shared":
            eventually(lambda: quarantined(server) == HELD_BYTES)
        else:
            eventually(lambda: status(server)["leases"] == 0)
        cache.invalidate(KEYS)
        others = chain(CONTRACT, 64, uuid.uuid4())
        assert cache.put(others, blocks_for(CONTRACT, others)) == 64
        assert writer.resume() == {"count": 0, "right": True, "later": 2}
        assert not any(cache.contains(KEYS))
        assert cache.get(others) == blocks_for(CONTRACT, others)
        eventually(lambda: quarantined(server) == 0)


@pytest.mark.parametrize("call", ["get", "put"])
def test_a_client_that_was_cut_off_harms_nothing_and_carries_on(server, data_path, call):
    with server.connect() as client:
        cache = client.cache(CONTRACT)
        if call == "get":
            cache.put(KEYS, BLOCKS)
        with PausingClient(server, data_path, call) as stuck:
            stuck.send(signal.SIGSTOP)
            (holder,) = (each for each in status(server)["holders"] if each["leases"])
            assert operate(server, messages.CutOff(holder["name"]))["leases"] == 0
            cache.invalidate(KEYS)
            others = chain(CONTRACT, 32, uuid.uuid4())
            eventually(lambda: cache.put(others, blocks_for(CONTRACT, others)) == 32)
            outcome = stuck.resume()
        assert (outcome["right"], outcome["later"]) == (True, 2)
        assert not any(cache.contains(KEYS))
        assert cache.get(others) == blocks_for(CONTRACT, others)
        eventually(lambda: quarantined(server) == 0)
