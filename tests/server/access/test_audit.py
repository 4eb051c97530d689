import os

import pytest

import gpucache
from gpucache.contract import encode
from gpucache.security.authority import Authority
from gpucache.server.access.audit import MAX_OF_ONE_SUBJECT, ROTATE_AT_BYTES
from gpucache.server.timings import Timings
from gpucache.transport.wire import messages as m
from tests.support.access import audited, reload
from tests.support.blocks import chain, contract_of
from tests.support.certificates import certify, directory_of, round_trip
from tests.support.server_process import acl
from tests.support.servers import eventually, status
from tests.support.wire import until_closed

CONTRACT = contract_of()
CONFIG = acl("default", "t") + acl("reader", "t", ["read"]) + acl("quiet", "t", ["read"])


@pytest.fixture(scope="module")
def server(launch_for_module):
    return launch_for_module(config=CONFIG)


def record(server, **fields):
    return eventually(lambda: audited(server.state_dir / "audit.log", **fields))[0]


def stop(server):
    server.process.terminate()
    assert server.exit_code() == 0


def test_a_denial_says_who_what_where_and_why(server):
    wire = server.wire("reader")
    wire.reserve(CONTRACT, chain(CONTRACT, 1))
    found = record(server, event="denied", identity="reader", call="ReservePut", format=1)
    assert found["address"] == "{}:{}".format(*wire.socket.getsockname())
    assert "'write'" in found["why"]


def test_an_operator_s_call_is_recorded_with_its_arguments_and_an_engine_s_is_not(server):
    wire = server.wire()
    wire.put(CONTRACT, chain(CONTRACT, 1))
    wire.ask(m.Drain(False))
    assert record(server, event="operation", call="Drain")["arguments"] == {"draining": False}
    assert not audited(server.state_dir / "audit.log", call="Commit")


def test_users_text_stays_text(server, tmp_path):
    text = 'x\n{"event": "forged"}\r\x1b[2J\u2028\u202e\x7f'
    server.wire().ask(m.CutOff(text + "y" * 5000))
    assert record(server, call="CutOff", refused="invalid")["arguments"]["holder"].startswith(text)
    ca = Authority.from_pem((server.state_dir / "private/ca.pem").read_bytes())
    (tmp_path / "odd.pem").write_bytes(ca.client_credentials(text))
    with pytest.raises(gpucache.PermissionDenied):
        round_trip(server.address, tmp_path / "odd.pem")
    record(server, event="denied", call="Hello", identity=text)
    for line in (server.state_dir / "audit.log").read_text().splitlines():
        assert line.startswith('{"format": 1')
        assert line.isprintable()
        assert len(line) < 2000


def test_unauthenticated_peers_are_recorded_and_no_secret_is(server, tmp_path):
    ca = Authority.from_pem((server.state_dir / "private/ca.pem").read_bytes())
    with pytest.raises(gpucache.AuthenticationError):
        round_trip(server.address, directory_of(tmp_path / "c", certify("default"), ca))
    wire, keys = server.wire("reader"), chain(CONTRACT, 1, "private")
    ticket = wire.ask(m.OpenLane())
    lanes = [wire.lane(ticket) for _ in range(2)]
    wire.ask(m.Invalidate(encode(CONTRACT), keys[0]))
    wire.close()
    server.wire().ask(m.Publish(b"password hunter2"))
    assert "hunter2" in reload(server, "password hunter2")["trouble"]["reload"]
    record(server, event="reload", applied=False)
    log = server.state_dir / "audit.log"
    eventually(lambda: len(audited(log, event="turned_away")) == len(lanes))
    text = log.read_text()
    assert "CERTIFICATE_VERIFY_FAILED" in text
    for secret in (ticket.ticket, ticket.to_server_key, ticket.to_client_key, keys[0]):
        assert secret.hex() not in text
    assert "hunter2" not in text


def test_a_flood_is_counted_and_crowds_out_nobody_else(launch):
    server = launch(config=CONFIG, timings=Timings(audit_window_s=3600))
    noisy, operator = server.wire("reader"), server.wire()
    for _ in range(100):
        noisy.ask(m.Attach())
        operator.ask(m.Status())
    server.wire("quiet").ask(m.Attach())
    operator.ask(m.Drain(False))
    stop(server)
    log = server.state_dir / "audit.log"
    assert [len(audited(log, identity=each)) for each in ("reader", "quiet")] == [20, 1]
    assert len(audited(log, call="Drain")) == 1
    assert audited(log, event="suppressed")[0]["counts"] == {"denied": 80, "operation": 80}


def test_an_identity_that_used_up_its_records_gets_more_in_the_next_window(launch):
    server = launch(config=CONFIG, timings=Timings(audit_window_s=0.05))
    wire, log = server.wire("reader"), server.state_dir / "audit.log"
    eventually(
        lambda: wire.ask(m.Attach()) and len(audited(log, event="denied")) > MAX_OF_ONE_SUBJECT
    )


def test_its_own_log_keeps_to_two_files(launch):
    server = launch(config=CONFIG)
    wire, log = server.wire("reader"), server.state_dir / "audit.log"
    older = log.with_name("audit.log.1")
    older.write_text("the oldest records")
    os.truncate(log, ROTATE_AT_BYTES)
    wire.ask(m.Attach())
    stop(server)
    assert sorted(server.state_dir.glob("audit.log*")) == [log, older]
    assert older.stat().st_size == ROTATE_AT_BYTES
    assert len(audited(log, event="denied")) == 1


def test_records_wait_while_a_named_log_cannot_be_written(launch, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    server = launch(config=f'audit_log = "{logs}/audit"\n' + CONFIG)
    logs.rename(tmp_path / "moved")
    wire = server.wire("nobody", hello=False)
    wire.send(m.Hello(wire.client))
    until_closed(wire.socket)
    eventually(lambda: status(server)["errors"].get("audit_log"))
    logs.mkdir()
    stop(server)
    assert len(audited(logs / "audit", identity="nobody")) == 1
