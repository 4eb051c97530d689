"""A server that restarts, hangs, drips or is not there."""

import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpucache
from gpucache.routing import outage_log
from gpucache.transport import network
from gpucache.transport.control.connection import Control
from gpucache.transport.shared import packets
from gpucache.transport.shared.attachment import Attachment
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.footprint import client_threads, mapped_segments
from tests.support.forked import ForkedServer
from tests.support.members import Members
from tests.support.module_server import module_server
from tests.support.proxy import Proxy, swallow
from tests.support.servers import eventually, freeze, status

CONTRACT = contract_of(4096)
KEYS = chain(CONTRACT, 4)
BLOCKS = blocks_for(CONTRACT, KEYS)

server = module_server("64MiB")


def every_call(client):
    cache = client.cache(CONTRACT)
    return [
        len(cache.get(KEYS)),
        cache.get_into(KEYS, [bytearray(4096) for _ in KEYS]),
        cache.put(KEYS, BLOCKS),
        cache.lookup(KEYS),
        sum(cache.contains(KEYS)),
        client.lookup_async([CONTRACT], KEYS).result(30),
        cache.invalidate(KEYS),
    ]


@pytest.fixture(autouse=True)
def _running_again(server):
    yield
    os.kill(server.pid, signal.SIGCONT)


def assert_every_call_misses_with_a_timeout(client, caplog):
    assert client.cache(CONTRACT).get(KEYS) == []
    for _ in range(5):
        assert every_call(client) == [0] * 7
    assert client.stats.faults == {"timeout": 36}
    assert sum("counted as" in line for line in caplog.messages) == 1
    eventually(lambda: sum("is down" in line for line in caplog.messages) == 1)


@pytest.mark.parametrize(
    ("data_path", "ending"),
    [("tcp", signal.SIGKILL), ("shared", signal.SIGKILL), ("shared", signal.SIGTERM)],
)
def test_an_idle_client_unmaps_and_reconnects_when_the_server_restarts(
    start_server, tmp_path, data_path, ending
):
    before = mapped_segments()
    first = start_server("64MiB", state_dir=tmp_path)
    with first.connect(data_path=data_path, timeout=30) as client:
        cache = client.cache(CONTRACT)
        assert cache.put(KEYS, BLOCKS) == 4
        assert (mapped_segments() > before) == (data_path == "shared")
        os.kill(first.pid, ending)
        first.close()
        eventually(lambda: mapped_segments() <= before)
        second = start_server("64MiB", state_dir=tmp_path, listen=first.address)
        eventually(lambda: status(second)["holder_count"] == 2)
        assert cache.get(KEYS) == []
        assert cache.put(KEYS, BLOCKS) == 4
        assert cache.get(KEYS) == BLOCKS
        assert client.stats.faults == {}
        assert client.stats.shared_bytes_read == (4 * 4096 if data_path == "shared" else 0)


def test_a_hung_server_costs_one_timeout_and_is_found_again(server, data_path, caplog, clock):
    with server.connect(data_path=data_path, timeout=clock.timeout_s) as client:
        cache = client.cache(CONTRACT)
        assert cache.put(KEYS, BLOCKS) == 4
        with clock.hung(server):
            assert_every_call_misses_with_a_timeout(client, caplog)
        assert clock.timeouts_skipped == 1
        eventually(lambda: cache.get(KEYS) == BLOCKS)
        eventually(lambda: status(server)["leases"] == 0)


def test_a_network_that_drops_costs_one_timeout(server, caplog, clock):
    with (
        Proxy(server) as proxy,
        proxy.connect(data_path="shared", timeout=clock.timeout_s) as client,
    ):
        cache = client.cache(CONTRACT)
        assert cache.put(KEYS, BLOCKS) == 4
        proxy.to_client = swallow
        with clock.skipping_waits_for(proxy.address):
            assert_every_call_misses_with_a_timeout(client, caplog)
        assert clock.timeouts_skipped == 1
        proxy.heal()
        eventually(lambda: cache.get(KEYS) == BLOCKS)
        eventually(lambda: status(server)["leases"] == 0)


def test_a_network_that_drips_costs_one_timeout(server, caplog, clock):
    def drip_for_one_timeout(link, chunk):
        """The clock stops at the last byte, so a client that any byte kept waiting would hang."""
        proxy.to_client = swallow
        for index in range(10):
            clock.skip_to(clock.now() + clock.timeout_s / 10)
            yield chunk[index : index + 1]
            time.sleep(0.002)  # This lets the client read the bytes one by one.

    with Proxy(server) as proxy, proxy.connect(data_path="tcp", timeout=clock.timeout_s) as client:
        cache = client.cache(CONTRACT)
        assert cache.put(KEYS, BLOCKS) == 4
        proxy.to_client = drip_for_one_timeout
        assert_every_call_misses_with_a_timeout(client, caplog)
        proxy.heal()
        eventually(lambda: cache.get(KEYS) == BLOCKS)
        eventually(lambda: status(server)["leases"] == 0)


def test_a_server_that_is_not_up_yet_gives_misses_until_it_is(start_server, tmp_path, caplog):
    first = start_server("64MiB", state_dir=tmp_path)
    first.close()
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        client = gpucache.connect(address, first.credentials, timeout=60)
        assert every_call(client) == [0] * 7
    with client:
        assert client.stats.faults == {"unreachable": 8}
        assert [address in line for line in caplog.messages] == [True, True]
        start_server("64MiB", state_dir=tmp_path, listen=address)
        assert client.cache(CONTRACT).put(KEYS, BLOCKS) == 4


def test_each_outage_of_a_shard_and_its_end_are_logged_with_its_name(tmp_path, caplog):
    def events():
        return re.findall(rf"the shard a at {address} is (down|back)", caplog.text)

    caplog.set_level("INFO", "gpucache")
    with Members(tmp_path) as fleet:
        address = fleet.start("a").address
        fleet.apply("a")
        with fleet.connect() as client:
            assert client.cache(CONTRACT).put(KEYS, BLOCKS) == 4
            for outages in range(2):
                fleet.kill("a")
                eventually(lambda n=outages: events() == ["down", "back"] * n + ["down"])
                fleet.restart("a")
                eventually(lambda n=outages: events() == ["down", "back"] * (n + 1))


def test_a_shard_that_comes_and_goes_does_not_flood_the_log(caplog):
    log, why = outage_log.OutageLog(), Exception("refused")
    for now in range(50):
        log.down("a", why, now)
        log.up("a", now)
    assert caplog.text.count("a is down") == outage_log.MAX_OUTAGES
    for now in range(50, 100):
        log.down("a", why, now)
    assert caplog.text.count("a is down") == outage_log.MAX_OUTAGES + 1


def test_a_lookup_that_times_out_is_counted_once(server):
    with server.connect(timeout=0.2) as client:
        eventually(lambda: client.stats.shards_connected)
        before = client.stats.faults.get("timeout", 0)  # Connecting may have timed out.
        freeze(server)
        assert client.cache(CONTRACT).lookup(KEYS) == 0
        eventually(lambda: any(each.name == "gpucache-dial" for each in client_threads()))
    assert client.stats.faults == {"timeout": before + 1}


def test_lookup_async_returns_while_the_server_reads_nothing(server):
    keys = [os.urandom(32)] * 50_000
    with server.connect(timeout=120) as client:
        client.cache(CONTRACT).put(keys[:1], BLOCKS[:1])
        freeze(server)
        futures = [
            client.lookup_async([CONTRACT], keys) for _ in range(8)
        ]  # These fill every buffer.
        assert not any(future.done() for future in futures)
        os.kill(server.pid, signal.SIGCONT)
        assert [future.result(60) for future in futures] == [len(keys)] * 8


def test_requests_past_the_limit_miss_at_once_and_close_answers_the_rest(server):
    with server.connect(timeout=120, data_path="tcp") as client:
        freeze(server)
        futures = [client.lookup_async([CONTRACT], KEYS) for _ in range(4100)]
        assert [future.done() for future in futures] == [False] * 4096 + [True] * 4
        assert client.stats.faults == {"busy": 4}
    assert {future.result(0) for future in futures} == {0}


def test_close_ends_a_call_that_waits_for_a_connection(server):
    with Proxy(server) as proxy, proxy.connect(timeout=120) as client:
        proxy.to_client = swallow
        proxy.links[0].cut()
        eventually(lambda: len(proxy.links) == 2)
        (shard,) = client._resources.shards()._owners.open_shards()
        with ThreadPoolExecutor(1) as pool:
            length = pool.submit(client.cache(CONTRACT).lookup, KEYS)
            eventually(lambda: shard._attempt)
            client.close()
            assert length.result(30) == 0
        assert client.stats.faults == {"cancelled": 1}


@pytest.mark.parametrize("error", [OSError(24, "Too many open files"), RuntimeError("no thread")])
def test_running_out_of_fds_or_threads_while_connecting_is_a_miss(server, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(network, "Attachment", fail)
    with server.connect() as client:
        assert every_call(client) == [0] * 7
        monkeypatch.undo()
        eventually(lambda: client.cache(CONTRACT).put(KEYS, BLOCKS) == 4)


@pytest.mark.parametrize("fault", ["death", "cut"])
def test_a_fault_between_ticket_and_socket_is_no_error_for_one_who_requires_the_shared_path(
    fault, monkeypatch
):
    def strike_then_attach(*arguments):
        monkeypatch.undo()
        if fault == "death":
            os.kill(own.pid, signal.SIGKILL)
            own.close()
        else:
            proxy.heal()
            eventually(lambda: status(own)["holder_count"] == 1)  # That one is asking.
        return packets.attach(*arguments)

    with ForkedServer("4MiB") as own, Proxy(own) as proxy:
        monkeypatch.setattr(packets, "attach", strike_then_attach)
        with (own if fault == "death" else proxy).connect(data_path="shared") as client:
            if fault == "death":
                assert client.cache(CONTRACT).put(KEYS, BLOCKS) == 0
            else:
                eventually(lambda: client.cache(CONTRACT).put(KEYS, BLOCKS) == len(KEYS))
                assert client.stats.shared_bytes_written == 4 * 4096


def test_an_attachment_made_after_a_loss_is_warmed_like_the_first(server, monkeypatch):
    device, warmed = object(), []
    monkeypatch.setattr(Attachment, "warm", lambda *arguments: warmed.append(arguments))
    with server.connect(data_path="shared", timeout=30) as client:
        shards = client._resources.shards()
        (shard,) = shards._owners.open_shards()
        first = shard.session(None)
        shards.network.attachments.warm(device)
        first.attachment.close()
        first.control.close()
        second = shard.session(shards.deadline())
        assert warmed == [(first.attachment, device), (second.attachment, device)]
        assert second.attachment is not first.attachment


def test_a_client_with_no_thread_to_warm_segments_goes_on_reconnecting(server, monkeypatch):
    start = threading.Thread.start

    def start_all_others(thread):
        if thread.name == "gpucache-warm":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_all_others)
    with server.connect(data_path="shared") as client:
        (shard,) = client._resources.shards()._owners.open_shards()
        client._resources.shards().network.attachments.warm(object())
        for _ in range(2):
            shard.session(None).control.close()
            eventually(lambda: client.cache(CONTRACT).put(KEYS, BLOCKS) == 4)


def test_a_blocking_call_never_runs_the_callbacks_of_an_async_lookup(server, monkeypatch):
    """The caller's thread may hold a lock that those callbacks take."""
    read_until = Control._read_until

    def continue_and_read(*arguments):
        os.kill(server.pid, signal.SIGCONT)
        read_until(*arguments)

    monkeypatch.setattr("gpucache.transport.control.connection._INLINE_READ_S", 30)
    with server.connect(timeout=30) as client:
        cache, threads = client.cache(CONTRACT), []
        assert cache.put(KEYS, BLOCKS) == 4
        freeze(server)
        length = client.lookup_async([CONTRACT], KEYS)
        length.add_done_callback(lambda _: threads.append(threading.current_thread().name))
        monkeypatch.setattr(Control, "_read_until", continue_and_read)
        assert cache.lookup(KEYS) == length.result(30) == 4
        eventually(lambda: threads)
        assert threads == ["gpucache-control"]
