"""A cancelled transfer ends whatever it waits for. Without the cancel, each would take an hour."""

import threading

import numpy as np
import pytest

from gpucache.base.deadline import Deadline
from gpucache.errors import Cause, Fault
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.members import Members, keys_owned, stopped
from tests.support.module_server import module_server
from tests.support.proxy import Proxy, after, on_lanes, swallow
from tests.support.servers import eventually, status

HOUR_S, HANG_S = 3600, 30
CONTRACT = contract_of(2 << 20)

server = module_server("256MiB")


def registered(client):
    memory = np.zeros((16, CONTRACT.block_bytes), np.uint8)
    return client.cache(CONTRACT).register([memory], page_axis=0)


def cancel_once_started(transfer):
    eventually(lambda: transfer._state._moving_until)
    assert not transfer.done()
    transfer.cancel()
    return transfer.result(HANG_S)


@pytest.fixture
def keys(request):
    return chain(CONTRACT, 8, request.node.name)


@pytest.mark.parametrize("move", ["load", "save"])
def test_a_cancel_ends_the_wait_for_a_hung_server(server, keys, data_path, move):
    with server.connect(timeout=HOUR_S, data_path=data_path) as client:
        pages = registered(client)
        with stopped(server):
            assert cancel_once_started(getattr(pages, move)(keys, range(8))) == 0
        assert client.stats.faults == {"cancelled": 1}
        eventually(lambda: status(server)["leases"] == 0)
        assert pages.save(keys, range(8)).result() == pages.load(keys, range(8)).result() == 8


@pytest.mark.parametrize(("move", "way"), [("load", "to_client"), ("save", "to_server")])
def test_a_cancel_ends_the_wait_for_a_lane_that_has_stalled(server, keys, move, way):
    stalled = threading.Event()

    def stall(link, chunk):
        stalled.set()
        return swallow(link, chunk)

    with Proxy(server) as proxy, proxy.connect(HOUR_S, data_path="tcp") as client:
        cache, pages = client.cache(CONTRACT), registered(client)
        if move == "load":
            assert cache.put(keys, blocks_for(CONTRACT, keys)) == 8
        setattr(proxy, way, on_lanes(after(1 << 20, stall)))
        transfer = getattr(pages, move)(keys, range(8))
        assert stalled.wait(HANG_S)
        assert cancel_once_started(transfer) == 0
        assert client.stats.faults == {"cancelled": 1}
        assert cache.lookup(keys) == (8 if move == "load" else 0)


def test_a_cancel_ends_the_wait_for_an_earlier_transfer_of_the_same_pages(server, keys):
    with Proxy(server) as proxy, proxy.connect(HOUR_S, data_path="tcp") as client:
        pages = registered(client)
        assert pages.save(keys[:4], range(4)).result() == 4
        proxy.to_server = on_lanes(swallow)
        save = pages.save(keys, range(8))
        load = pages.load(keys[:4], range(4, 8))
        eventually(lambda: status(server)["leases"] == 1)
        assert not load.done()
        load.cancel()
        assert load.result(0) == 0
        assert cancel_once_started(save) == 0


def test_a_cancel_ends_the_wait_for_one_hung_shard_of_a_fleet(tmp_path):
    keys = keys_owned("cancel", "ab", "ababab")
    with Members(tmp_path) as fleet:
        servers = [fleet.start(name) for name in "ab"]
        fleet.apply("ab")
        with fleet.connect(HOUR_S) as client:
            pages = registered(client)
            assert pages.save(keys, range(6)).result() == 6
            with stopped(servers[0]):
                assert cancel_once_started(pages.load(keys, range(6))) == 0


def test_a_cancel_ends_the_wait_for_a_lock():
    deadline, taken = Deadline.after(HOUR_S).cancellable(), threading.Semaphore(0)
    threading.Timer(0.01, deadline.cancel).start()
    with pytest.raises(Fault) as raised:
        deadline.share(0.5).acquire(taken)
    assert raised.value.cause is Cause.CANCELLED
