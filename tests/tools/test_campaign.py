"""Shows that each of the campaign's checks can fail. `.ci/run` runs the campaign itself."""

import contextlib
import importlib
import os
import random
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import gpucache
from gpucache.errors import Cause, Fault
from gpucache.measuring.workload import await_memory
from tests.support.forked import ForkedServer

sys.path.append(str(Path(__file__).parents[2] / "scripts/ci"))
engine, judges, processes, records, relay, workload = (
    importlib.import_module(f"campaign_parts.{name}")
    for name in ("engine", "judges", "processes", "records", "relay", "workload")
)
Evidence, Footprint, Span = records.Evidence, records.Footprint, records.Span
SMALL = workload.SHAPES[0]
KEYS = [bytes([number]) * 32 for number in range(3)]


@pytest.fixture(scope="module")
def server():
    with ForkedServer("16MiB") as running:
        yield running


@pytest.fixture
def client(server):
    with server.connect(timeout=60) as connected:
        yield connected


def calls_of(client, tenant="chat"):
    def untimed(_):
        return contextlib.nullcontext()

    return workload.Workload(client, tenant, SMALL, random.Random(1), untimed, lambda *_: None)


@pytest.mark.parametrize("read", ["get", "get_into", "load"])
def test_one_wrong_bit_in_a_last_block_is_found_by_every_read(client, read):
    calls, keys = calls_of(client), [random.Random(f"{read} {n}").randbytes(32) for n in range(3)]
    assert calls.save(keys[:2]) == getattr(calls, read)(keys) == 2
    damaged = workload.block_of("chat", keys[2], SMALL.block_bytes)
    damaged[-1] ^= 1
    assert calls._cache.put(keys[2:], [damaged]) == 1
    with pytest.raises(workload.WrongResult, match=keys[2].hex()):
        getattr(calls, read)(keys)


def test_another_tenants_block_under_an_equal_key_is_wrong(client):
    assert calls_of(client, "code").put(KEYS) == 3
    with pytest.raises(workload.WrongResult):
        calls_of(client, "chat").get(KEYS)


@pytest.mark.parametrize(("memory", "call"), [("_buffers", "get_into"), ("_kv", "load")])
def test_a_write_after_a_call_has_returned_is_found(client, memory, call):
    calls = calls_of(client)
    getattr(calls, memory).flat[-1] = 0
    with pytest.raises(workload.WrongResult, match="memory was written"):
        getattr(calls, call)([bytes([9]) * 32])


def test_a_block_that_outlives_its_invalidation_is_found(client, monkeypatch):
    calls = calls_of(client)
    calls.invalidate()
    monkeypatch.setattr(gpucache.BlockCache, "invalidate", lambda _, keys: len(keys))
    with pytest.raises(workload.WrongResult, match="invalidation was confirmed"):
        calls.invalidate()


def test_a_client_reports_wrong_bytes_errors_and_slow_calls(client, monkeypatch):
    reports = []
    running = engine.Engine(
        client, records.ClientConfig("", "", "", "chat", "auto", False), reports.append
    )
    monkeypatch.setattr(engine, "TIMEOUT_S", 0)
    with running.reporting():
        raise workload.WrongResult("a byte")
    with running.reporting(), running.timed("get"):
        raise gpucache.Unavailable("a fault")
    assert [report.wrong for report in reports if report.wrong] == ["a byte"]
    assert [report.error for report in reports if report.error] == ["Unavailable('a fault')"]
    assert [report.slow.what for report in reports if report.slow] == ["get"]
    assert sum((Counter(report.counts) for report in reports), Counter()) == {"get_calls": 1}


@pytest.mark.parametrize("kind", ["wrong", "errors", "leaks"])
def test_whatever_was_reported_is_a_failure(kind):
    assert not list(judges.failures(Evidence()))
    assert len(list(judges.failures(Evidence(**{kind: ["something"]})))) == 1


@pytest.mark.parametrize(
    ("took_s", "stops", "is_late"),
    [
        (2.4, {}, False),
        (2.6, {}, True),
        (5.4, {"a": [Span("", 101, 104)]}, False),
        (5.6, {"a": [Span("", 101, 104)]}, True),
        (5.4, {"b": [Span("", 101, 104)]}, True),
        (2.6, {"a": [Span("", 90, 100), Span("", 103, 110)]}, True),
    ],
)
def test_a_call_is_late_by_the_time_that_its_own_process_ran(took_s, stops, is_late):
    evidence = Evidence(slow={"a": [Span("get", 100, 100 + took_s)]}, stops=stops)
    assert any(judges.failures(evidence)) == is_late


def test_a_lease_and_a_holder_that_remain_are_leaks(server):
    shard = processes.Shard("shard-0", server.state_dir, Evidence(), [], server.credentials)
    shard._child = server._process
    shard.relay.target_port = int(server.address.rpartition(":")[2])

    def held(clients_are_gone=False, hidden_segments=0):
        status = shard.status(server.credentials)
        segments = status["tiers"]["host"]["segments"] + hidden_segments
        return " ".join(judges.held_at_rest(status, segments, clients_are_gone))

    def locate(positions):
        seen.append(held())
        raise Fault(Cause.CANCELLED, "the test has seen enough")

    seen = []
    await_memory(server)
    with shard.relay, server.connect(timeout=60) as client:
        calls_of(client)._cache._move(bytes([7]) * 32, locate, is_fill=True)
        for what in ("1 leases", "bytes filling", "tenants' credit"):
            assert what in seen[0]
        processes.until("the release", lambda: not held())
        assert "holders that have left" in held(clients_are_gone=True)
        assert held(hidden_segments=1) == "1 segments outside its accounts"
        assert (
            len(shard.segments()) == shard.status(server.credentials)["tiers"]["host"]["segments"]
        )


def test_a_footprint_counts_the_fds_and_threads_of_a_process(tmp_path):
    process = processes.Process("cat", tmp_path, Evidence())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process._child:
        # The echo shows that the program has loaded, and so has only its three standard FDs.
        os.write(process._child.stdin.fileno(), b"a")
        process._child.stdout.read(1)
        footprint = process.footprint()
    assert (footprint.fds, footprint.threads) == (3, 1)


@pytest.mark.parametrize("name", ["client-0", "shard-0"])
@pytest.mark.parametrize(
    ("what", "step"), [("fds", (1, 0, 0)), ("threads", (0, 1, 0)), ("memory", (0, 0, 2 << 20))]
)
def test_a_small_leak_in_each_of_40_rounds_is_not_flat_but_one_spike_is(name, what, step):
    rising = [Footprint(*(each * rest for each in step)) for rest in range(40)]
    [finding] = judges.not_flat(Evidence(footprints={name: rising}))
    assert what in finding
    assert not any(judges.not_flat(Evidence(footprints={name: [rising[0]] * 39 + [rising[-1]]})))


@pytest.mark.parametrize(("fds", "is_flat"), [(8, True), (9, False)])
def test_a_run_of_two_rounds_is_judged_too_but_more_leniently(fds, is_flat):
    evidence = Evidence(footprints={"client-0": [Footprint(0, 0, 0), Footprint(fds, 0, 0)]})
    assert any(judges.not_flat(evidence)) != is_flat


@pytest.mark.parametrize("missing", ["stall_s3", "cold_hit_blocks", "get_hit_blocks"])
def test_a_run_without_a_kind_of_fault_or_of_hit_is_vacuous(missing):
    kinds = ["kill_shard", "stall_s3"]
    evidence = Evidence(counts=Counter(judges.MUST_HAPPEN), faults=Counter(kinds))
    assert not any(judges.vacuous(evidence, kinds))
    del evidence.counts[missing], evidence.faults[missing]
    assert list(judges.vacuous(evidence, kinds)) == [f"vacuous: no {missing}"]


@contextlib.contextmanager
def relayed():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        between = relay.Relay(listener.getsockname()[1])
        port = int(between.address.rpartition(":")[2])
        with between, socket.create_connection(("127.0.0.1", port), 60) as near:
            near.sendall(b"a")
            with listener.accept()[0] as far:
                assert far.recv(1) == b"a"
                yield between, near, far


def is_silent(sock):
    sock.settimeout(0.1)
    try:
        sock.recv(1)
    except TimeoutError:
        return True
    finally:
        sock.settimeout(60)
    return False


def has_ended(sock):
    with contextlib.suppress(ConnectionResetError):
        return sock.recv(1) == b""
    return True


def test_a_stalled_relay_holds_bytes_back_and_a_cut_ends_both_sides():
    with relayed() as (between, near, far):
        with between.stalled():
            near.sendall(b"b")
            assert is_silent(far)
        assert far.recv(1) == b"b"
        assert between.cut() == 1
        assert has_ended(near) and has_ended(far)


def test_a_server_learns_of_a_half_open_connection_only_afterwards():
    with relayed() as (between, near, far):
        with between.half_open():
            assert has_ended(near)
            assert is_silent(far)
        assert has_ended(far)
