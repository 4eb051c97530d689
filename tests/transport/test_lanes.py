"""Lanes through a network that alters, cuts or delays their records."""

import signal
import sys
import threading
import traceback
import uuid
from unittest import mock

import numpy as np
import pytest

from gpucache.base.deadline import Deadline
from gpucache.errors import Cause, Fault
from gpucache.transport.data_path import Grant
from gpucache.transport.tcp import lanes as lanes_module
from gpucache.transport.tcp.lane_io import Lane
from gpucache.transport.tcp.lanes import Lanes
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.module_server import module_server
from tests.support.proxy import Proxy, after, drip, flip, lose, on_lanes, once, swallow
from tests.support.servers import eventually, status

CONTRACT = contract_of(512 << 10)
COUNT = 8

server = module_server("64MiB")
unsealed_server = module_server("64MiB", config="seal_lanes = false")


def fresh():
    keys = chain(CONTRACT, COUNT, uuid.uuid4())
    return keys, blocks_for(CONTRACT, keys)


def cut(link, chunk):
    link.cut()
    return []


@pytest.fixture(params=["server", "unsealed_server"])
def proxy(request):
    with Proxy(request.getfixturevalue(request.param)) as running:
        yield running


@pytest.mark.parametrize("offset", [0, 3 << 20])
@pytest.mark.parametrize(("harm", "cause"), [(flip, "corrupt"), (cut, "unreachable")])
def test_a_harmed_read_is_a_counted_miss(proxy, harm, cause, offset):
    keys, blocks = fresh()
    with proxy.connect(data_path="tcp", timeout=30) as client:
        cache = client.cache(CONTRACT)
        assert cache.put(keys, blocks) == COUNT
        proxy.to_client = on_lanes(after(offset, once(harm)))
        got = list(map(bytes, cache.get(keys)))
        assert len(got) < COUNT
        assert got == blocks[: len(got)]
        assert client.stats.faults == {cause: 1}
        assert client.stats.payload_bytes_received < COUNT * CONTRACT.block_bytes
        assert list(map(bytes, cache.get(keys))) == blocks


@pytest.mark.parametrize("offset", [30, 3 << 20])
@pytest.mark.parametrize("harm", [flip, cut])
def test_a_harmed_write_stores_only_right_blocks(proxy, harm, offset):
    keys, blocks = fresh()
    with proxy.connect(data_path="tcp", timeout=30) as client:
        cache = client.cache(CONTRACT)
        proxy.to_server = on_lanes(after(offset, once(harm)))
        stored = cache.put(keys, blocks)
        assert stored < COUNT
        assert sum(client.stats.faults.values()) == 1
        assert cache.contains(keys) == [index < stored for index in range(COUNT)]
        assert cache.put(keys, blocks) == COUNT
        assert list(map(bytes, cache.get(keys))) == blocks


def test_a_commit_that_overtakes_a_broken_lane_is_a_miss_and_no_error(server):
    keys, blocks = fresh()
    with Proxy(server) as proxy, proxy.connect(data_path="tcp", timeout=30) as client:
        cache = client.cache(CONTRACT)
        proxy.to_server = on_lanes(after(3 << 20, lose))  # The server still waits for the rest.
        stored = cache.put(keys, blocks)
        assert stored == cache.lookup(keys) < COUNT
        assert client.stats.faults == {"unreachable": 1}
        proxy.heal()
        eventually(lambda: status(server)["leases"] == 0)


def give_lanes_a_short_timeout(monkeypatch):
    """Cuts the client's timeout of 30 s to 0.1 s for lanes alone. Control requests keep all of it,
    so a slow machine cannot fail them."""
    move = Lanes.move

    def move_briefly(lanes, grant, first, memory, deadline, is_background):
        assert deadline.left_s() <= lanes._timeout_s == 30
        with mock.patch.object(lanes, "_timeout_s", 0.1):
            return move(lanes, grant, first, memory, Deadline.after(0.1), is_background)

    monkeypatch.setattr(Lanes, "move", move_briefly)


def test_nothing_touches_the_buffers_after_a_timeout(unsealed_server, monkeypatch):
    keys, blocks = fresh()
    buffers = [bytearray(CONTRACT.block_bytes) for _ in keys]
    returned = threading.Event()

    def delay(link, chunk):
        returned.wait(30)
        return [chunk]

    def times_out_with_some_bytes_written():
        proxy.to_client = on_lanes(after(100_000, delay))
        assert cache.get_into(keys, buffers) == 0
        return any(map(any, buffers))

    with Proxy(unsealed_server) as proxy, proxy.connect(data_path="tcp", timeout=30) as client:
        cache = client.cache(CONTRACT)
        assert cache.put(keys, blocks) == COUNT
        give_lanes_a_short_timeout(monkeypatch)
        eventually(times_out_with_some_bytes_written)
        as_returned = list(map(bytes, buffers))
        returned.set()
        monkeypatch.undo()
        eventually(lambda: len(cache.get(keys)) == COUNT)
        assert buffers == as_returned


@pytest.mark.parametrize("way", ["to_client", "to_server"])
def test_a_dripping_lane_is_one_timeout(server, monkeypatch, way):
    """The blocks would take hours to drip through, so only the timeout can end the call."""
    keys, blocks = fresh()
    with Proxy(server) as proxy, proxy.connect(data_path="tcp", timeout=30) as client:
        cache = client.cache(CONTRACT)
        if way == "to_client":
            assert cache.put(keys, blocks) == COUNT
        give_lanes_a_short_timeout(monkeypatch)
        setattr(proxy, way, on_lanes(after(1000, drip)))
        assert not (cache.get(keys) if way == "to_client" else cache.put(keys, blocks))
        assert client.stats.faults == {"timeout": 1}
        proxy.heal()
        eventually(lambda: status(server)["leases"] == 0)


@pytest.mark.parametrize("cause", [Cause.TIMEOUT, Cause.CUT_OFF, Cause.CANCELLED])
def test_a_lane_that_is_closed_with_its_connection_counts_that_cause(server, monkeypatch, cause):
    keys, blocks = fresh()
    send_small = Lane.send_small

    def end_the_connection(lanes, *arguments):
        def send_and_end(*arguments):
            send_small(*arguments)
            lanes._control.end(Fault(cause, "for a reason of its own"))

        monkeypatch.setattr(Lane, "send_small", send_and_end)
        return move(lanes, *arguments)

    with Proxy(server) as proxy, proxy.connect(data_path="tcp", timeout=30) as client:
        cache, move = client.cache(CONTRACT), Lanes.move
        assert cache.put(keys, blocks) == COUNT
        proxy.to_client = on_lanes(swallow)
        monkeypatch.setattr(Lanes, "move", end_the_connection)
        assert not cache.get(keys[:1])
        assert client.stats.faults == {cause: 1}


def test_an_interrupted_call_waits_for_its_pool_threads(server, monkeypatch):
    keys, blocks = fresh()
    move_part, main = Lanes._move_part, threading.main_thread()
    started, interrupted, finished = (threading.Event() for _ in range(3))

    def caller_is_waiting():
        stack = traceback.extract_stack(sys._current_frames()[main.ident])
        return [each.name for each in stack[-3:]] == ["wait_all", "exception", "wait"]

    def interrupt(*_):
        if not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    def interrupt_the_waiting_caller(*arguments):
        if threading.current_thread() is main:
            started.wait(30)
        elif not started.is_set():
            started.set()
            eventually(caller_is_waiting)
            # A signal that comes just before the caller blocks does not wake it.
            while not interrupted.wait(0.01):
                signal.pthread_kill(main.ident, signal.SIGINT)
            eventually(caller_is_waiting)
            finished.set()
        return move_part(*arguments)

    with server.connect(data_path="tcp") as client:
        cache = client.cache(CONTRACT)
        cache.put(keys, blocks)
        cache.get(keys)  # Until the link has been measured, only one of these blocks moves at once.
        monkeypatch.setattr(Lanes, "_move_part", interrupt_the_waiting_caller)
        handler = signal.signal(signal.SIGINT, interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                cache.get(keys)
        finally:
            signal.signal(signal.SIGINT, handler)
        assert finished.is_set()
        monkeypatch.setattr(Lanes, "_move_part", move_part)
        assert list(map(bytes, cache.get(keys))) == blocks


@pytest.mark.parametrize(
    ("total_mib", "parts"), [(2, 1), (8, 2), (32, 4), (128, 8), (1024, 8), (1280, 16)]
)
def test_a_short_transfer_takes_fewer_lanes_and_a_long_one_takes_all_equally(total_mib, parts):
    grant = Grant(1, False, 1 << 20, np.arange(total_mib), np.arange(0), np.arange(0), None)
    assert lanes_module._part_blocks(grant, 128 << 20, lanes=8) * parts == total_mib
