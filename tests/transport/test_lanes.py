"""Lanes through a network that alters, cuts or delays their records."""

import contextlib
import signal
import sys
import threading
import traceback
import uuid
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from gpucache.base.deadline import Deadline
from gpucache.base.threads import ThreadPool
from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Spans
from gpucache.transport.data_path import Grant
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.tcp import lanes as lanes_module
from gpucache.transport.tcp.lane_io import Lane
from gpucache.transport.tcp.lanes import LanePool, Lanes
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

    def move_briefly(lanes, grant, first, memory, deadline):
        assert deadline.left_s() <= lanes._timeout_s == 30
        with mock.patch.object(lanes, "_timeout_s", 0.1):
            return move(lanes, grant, first, memory, Deadline.after(0.1))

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

    with server.connect(data_path="tcp") as client:
        cache = client.cache(CONTRACT)
        cache.put(keys, blocks)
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


def part_sizes(total_mib, timeout_s, bytes_per_s):
    lanes, sizes = Lanes(None, LanePool(pool := ThreadPool()), timeout_s, StatsRecorder()), []
    lanes._lane_bytes_per_s = bytes_per_s
    lanes._move_part = lambda grant, first, part, deadline: sizes.append(part.size_bytes)
    grant = Grant(1, False, 1 << 20, np.arange(total_mib), np.arange(0), np.arange(0))
    with contextlib.closing(pool):
        assert lanes.move(grant, 0, Spans.at(0, total_mib << 20), Deadline.after(30)) == total_mib
    return sizes


@pytest.mark.parametrize("timeout_s", [0.1, 0.5, 5])
def test_a_part_at_the_lanes_rate_never_takes_long_enough_to_pass_for_a_hang(timeout_s):
    bytes_per_s = 100 << 20
    assert max(part_sizes(1024, timeout_s, bytes_per_s)) / bytes_per_s < timeout_s / 2


@pytest.mark.parametrize(
    ("slow_step", "parts"), [("receive_small", 2), ("carry", 4)], ids=["queue", "lane"]
)
def test_parts_shrink_for_a_slow_lane_and_not_for_a_queue(server, monkeypatch, slow_step, parts):
    (keys, blocks), step = fresh(), getattr(Lane, slow_step)
    clock, steps = threading.local(), []

    def slowly(*arguments):
        clock.now_s = getattr(clock, "now_s", 0) + 5
        steps.append(slow_step)
        return step(*arguments)

    monkeypatch.setattr(lanes_module, "lanes_per_shard", lambda: 2)
    with server.connect(data_path="tcp", timeout=60) as client:
        cache = client.cache(CONTRACT)
        assert cache.put(keys, blocks) == COUNT
        monkeypatch.setattr(
            lanes_module, "time", SimpleNamespace(monotonic=lambda: getattr(clock, "now_s", 0))
        )
        monkeypatch.setattr(Lane, slow_step, slowly)
        assert len(cache.get(keys)) == COUNT
        steps.clear()
        assert len(cache.get(keys)) == COUNT
        assert len(steps) == parts


@pytest.mark.parametrize(("total_mib", "parts"), [(2, 1), (8, 2), (32, 4), (128, 8), (1024, 8)])
def test_a_short_transfer_takes_fewer_lanes(monkeypatch, total_mib, parts):
    monkeypatch.setattr(lanes_module, "lanes_per_shard", lambda: 8)
    assert len(part_sizes(total_mib, timeout_s=30, bytes_per_s=1e9)) == parts
