"""What a client holds over a long life, and how that life ends."""

import contextlib
import gc
import inspect
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest

import gpucache
from gpucache.transport.shared.attachment import Attachment
from gpucache.transport.wire import frames
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.footprint import client_threads, fd_count, mapped_segments
from tests.support.module_server import module_server
from tests.support.proxy import Proxy, lose, on_lanes, swallow
from tests.support.servers import eventually, status

CONTRACT = contract_of(256 << 10)
KEYS = chain(CONTRACT, 12)
BLOCKS = blocks_for(CONTRACT, KEYS)
PRELUDE = """
import os, sys, threading, gpucache
from tests.support.blocks import *
client = gpucache.connect(sys.argv[1], sys.argv[2], data_path=sys.argv[3], timeout=60)
cache = client.cache(contract_of(256 << 10))
keys = chain(cache.contract, 12)
blocks = blocks_for(cache.contract, keys)
assert cache.put(keys, blocks) == 12 and cache.get(keys) == blocks
"""

server = module_server("64MiB")


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """These tests collect often, and each collection would walk all that other tests imported."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _nothing_left_behind(server):
    gc.collect()
    fds, threads, segments = fd_count(), client_threads(), mapped_segments()
    yield
    eventually(lambda: client_threads() <= threads and fd_count() <= fds)
    assert mapped_segments() <= segments
    eventually(lambda: status(server)["holder_count"] == 1)


def run(server, data_path, code):
    arguments = [server.address, server.credentials, data_path]
    return subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + code, *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=50,
    )


def test_many_requests_need_the_same_few_fds_and_threads(server, data_path):
    fds, threads = fd_count(), client_threads()
    with server.connect(data_path=data_path) as client:
        cache = client.cache(CONTRACT)
        for _ in range(30):
            assert cache.put(KEYS, BLOCKS) == len(cache.get(KEYS)) == cache.lookup(KEYS) == 12
        assert fd_count() - fds <= 11
        assert len(client_threads() - threads) <= 9


def test_connections_cut_at_any_moment_give_no_wrong_byte_and_leak_nothing(server, data_path):
    stop, threads = threading.Event(), client_threads()

    def work():
        while not stop.is_set():
            cache.invalidate(KEYS[6:])
            cache.put(KEYS, BLOCKS)
            got = list(map(bytes, cache.get(KEYS)))
            assert got == BLOCKS[: len(got)]

    def cuts_hit_a_call():
        for pause_ms in range(0, 30, 2):
            stop.wait(pause_ms / 1000)
            proxy.heal()
        return "unreachable" in client.stats.faults

    with Proxy(server) as proxy, proxy.connect(data_path=data_path) as client:
        cache = client.cache(CONTRACT)
        with ThreadPoolExecutor(3) as pool:
            workers = [pool.submit(work) for _ in range(3)]
            try:
                eventually(cuts_hit_a_call)
            finally:
                stop.set()
        assert [worker.result() for worker in workers] == [None] * 3
        eventually(lambda: cache.put(KEYS, BLOCKS) == 12)
        eventually(lambda: status(server)["leases"] == 0)
        eventually(lambda: len(client_threads() - threads) <= 9)
        assert client.stats.payload_bytes_received == 0 or data_path == "tcp"


def test_closing_during_calls_gives_right_bytes_a_miss_or_a_clear_error(server, data_path):
    def work(cache):
        with pytest.raises(gpucache.InvalidArgument, match="closed"):
            while True:
                got = list(map(bytes, cache.get(KEYS)))
                assert got == BLOCKS[: len(got)]

    for pause_ms in range(0, 40, 4):
        with ThreadPoolExecutor(4) as pool, server.connect(data_path=data_path) as client:
            client.cache(CONTRACT).put(KEYS, BLOCKS)
            workers = [pool.submit(work, client.cache(CONTRACT)) for _ in range(4)]
            threading.Event().wait(pause_ms / 1000)
        assert [worker.result() for worker in workers] == [None] * 4


def test_a_client_that_nothing_refers_to_closes_itself(server, data_path):
    threads = client_threads()
    cache = server.connect(data_path=data_path).cache(CONTRACT)
    gc.collect()
    assert cache.put(KEYS, BLOCKS) == 12
    del cache
    eventually(lambda: client_threads() <= threads)


def test_a_client_collected_under_one_of_its_own_locks_does_not_deadlock(server, monkeypatch):
    threads, clients = client_threads(), [server.connect(data_path="tcp")]
    shards, feed = clients[0]._resources.shards(), frames.FrameReader.feed

    def collect_and_feed(reader, data):
        clients.clear()
        feed(reader, data)

    monkeypatch.setattr(frames.FrameReader, "feed", collect_and_feed)
    shards.locate_async([CONTRACT], KEYS[0], bytes)
    eventually(lambda: client_threads() <= threads)


def test_a_forked_child_is_a_client_of_its_own(server, data_path):
    code = """
for use in (True, False):
    if not (child := os.fork()):
        assert "memfd:gpucache" not in open("/proc/self/maps").read()
        assert not use or cache.get(keys) == blocks
        sys.exit()
    assert cache.get(keys) == blocks
    assert os.waitpid(child, 0)[1] == 0
assert cache.get(keys) == blocks and not client.stats.faults
"""
    done = run(server, data_path, code)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_get_that_is_overtaken_by_close_warns_of_nothing(server, monkeypatch, caplog):
    client, start = server.connect(data_path="shared", timeout=30), Attachment.start
    cache = client.cache(CONTRACT)
    assert cache.put(KEYS, BLOCKS) == len(KEYS)

    def close_first(*arguments):
        client.close()
        return start(*arguments)

    monkeypatch.setattr(Attachment, "start", close_first)
    assert cache.get(KEYS) == []
    assert caplog.messages == []


def test_python_exits_quietly_with_a_client_open_and_busy(server, data_path):
    code = """
def work():
    try:
        while True:
            cache.get(keys)
    except gpucache.InvalidArgument:
        pass
threading.Thread(target=work, daemon=True).start()
cache.get(keys)
"""
    done = run(server, data_path, code)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("hook", [lose, swallow, on_lanes(swallow)])
def test_no_call_leaves_its_buffers_or_connection_to_the_collector(server, hook):
    def is_ours(each):
        module = each.f_globals["__name__"] if inspect.isframe(each) else type(each).__module__
        return module.startswith("gpucache.")

    with contextlib.ExitStack() as stack:
        proxy = stack.enter_context(Proxy(server))
        client = stack.enter_context(proxy.connect(data_path="tcp", timeout=0.1))
        cache = client.cache(CONTRACT)
        eventually(lambda: cache.put(KEYS[:1], BLOCKS[:1]))
        gc.collect()
        gc.disable()
        for undo in (gc.enable, gc.garbage.clear, lambda: gc.set_debug(0)):
            stack.callback(undo)
        for call in (cache.get, cache.lookup, lambda keys: client.lookup_async([CONTRACT], keys)):
            proxy.to_client = hook
            for _ in range(2):  # The second call meets the dial that follows the first.
                if isinstance(answer := call(KEYS[:1]), Future):
                    answer.result()
            proxy.heal()
            eventually(lambda: cache.get(KEYS[:1]))
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        assert not list(filter(is_ours, gc.garbage))
