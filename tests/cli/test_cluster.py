import contextlib
import time
from types import SimpleNamespace

import pytest

from gpucache.cli.cluster import drain
from gpucache.client.connecting import open_shards
from gpucache.contract import encode, pack_keys
from gpucache.measuring.workload import await_memory
from gpucache.transport.wire import messages
from tests.cli.commands import command, complaint, contract, output, report
from tests.support.servers import eventually, operate, status

CONTRACT = contract()
KEYS = CONTRACT.keys(range(16))


@contextlib.contextmanager
def a_held_fill(server):
    """Connects a client on the shared path that reserves a block, and then does nothing."""
    await_memory(server)  # A short lease could expire while it waits for a segment.
    shards = open_shards(server.address, server.credentials, 30, "shared")
    with contextlib.closing(shards):
        request = messages.ReservePut(1, encode(CONTRACT), pack_keys(KEYS), True, wait_ms=5000)
        assert shards.operate(request, messages.Granted).count == 1
        yield


def stores(server):
    with server.connect(timeout=60) as client:
        return client.cache(CONTRACT).put(KEYS, [bytes(CONTRACT.block_bytes)]) == 1


def test_a_drained_server_grants_no_lease_until_that_is_undone(server):
    assert "is drained" in output(command("cluster", "drain", server=server))
    assert not stores(server)
    assert "Draining" in output(command("status", server=server))
    output(command("cluster", "drain", "--undo", server=server))
    assert stores(server)


@pytest.mark.parametrize("undone", [False, True])
def test_a_drain_waits_for_the_last_lease_unless_it_is_undone(server, undone, monkeypatch):
    waits = []

    def wait(_):
        """The third wait undoes the drain, or else ends the lease."""
        waits.append(status(server)["draining"])
        if len(waits) == 3:
            operate(server, messages.Drain(False)) if undone else fill.close()

    monkeypatch.setattr(drain, "time", SimpleNamespace(monotonic=time.monotonic, sleep=wait))
    with contextlib.ExitStack() as fill:
        fill.enter_context(a_held_fill(server))
        assert command("cluster", "drain", server=server).returncode == int(undone)
    assert waits[:3] == [True] * 3


def test_a_stuck_holder_is_named_and_can_be_cut_off(start_server):
    server = start_server(config="leases.seconds = 0.2")
    with a_held_fill(server):
        [holder] = eventually(
            lambda: [each["name"] for each in status(server)["holders"] if each["expired_leases"]]
        )
        assert f"{holder} is stuck: it holds 4 KiB" in output(command("status", server=server))
        assert holder in complaint(command("cluster", "drain", "--timeout", 0, server=server))
        after = report(command("cluster", "drain", "--cut-off", holder, "--json", server=server))
        assert (after["leases"], after["draining"]) == (0, True)


@pytest.mark.parametrize("holder", ["nobody", "", "\udcff", "x" * 9000], ids=len)
def test_cutting_off_an_unknown_holder_gets_one_line(server, holder):
    assert "gpucache status" in complaint(
        command("cluster", "drain", "--cut-off", holder, server=server)
    )
