import os
import signal
from pathlib import Path

import pytest

import gpucache
from gpucache.errors import Cause
from gpucache.server import settings
from gpucache.server.config_file import ConfigFile
from gpucache.server.timings import Timings
from gpucache.transport.wire import messages as m
from tests.support.access import audited, reload
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.certificates import LOOPBACK, certify, directory_of, round_trip
from tests.support.server_process import acl
from tests.support.servers import eventually, status
from tests.support.wire import places, refusal, until_closed

CONTRACT = contract_of()
OPERATOR = acl("default", "operators")
BASE = OPERATOR + acl("engine", "t")


@pytest.fixture(scope="module")
def running(launch_for_module):
    return launch_for_module("64MiB", config=BASE)


@pytest.fixture
def server(running):
    reload(running, BASE)
    return running


def test_a_new_identity_is_admitted_and_nobody_is_disturbed(server):
    wire, keys = server.wire("engine"), chain(CONTRACT, 2, "undisturbed")
    wire.put(CONTRACT, keys)
    wire.pin(CONTRACT, keys)
    lane = wire.lane()
    with pytest.raises(gpucache.PermissionDenied):
        round_trip(server.address, server.credentials_of("new"))
    assert reload(server, BASE + acl("new", "t"))["trouble"] == {}
    round_trip(server.address, server.credentials_of("new"))
    assert lane.read(wire.last_lease, 2, CONTRACT.block_bytes) == blocks_for(CONTRACT, keys)


@pytest.mark.parametrize(
    "entry",
    ["", acl("engine", "elsewhere"), acl("engine", "t", ["read", "write"])],
    ids=["removed", "another tenant", "no map"],
)
def test_a_narrowed_identity_loses_connection_lanes_and_mapped_segments(server, entry):
    wire, keys = server.wire("engine"), chain(CONTRACT, 2, f"narrowed {entry}")
    attachment, lane = wire.attach(), wire.lane()
    wire.put(CONTRACT, keys)
    segment, _ = places(wire.pin(CONTRACT, keys, shared=True))[0]
    assert isinstance(attachment.want(segment)[0], m.Handle)
    reload(server, OPERATOR + entry + acl("sibling", "t"))
    assert until_closed(wire.socket) == until_closed(lane.socket) == b""
    while attachment.next(m.Unmap)[0].segment != segment:
        pass
    assert isinstance(attachment.want(segment)[0], m.Withheld)
    assert server.wire("sibling").contains(CONTRACT, keys) == [False, False]


def test_losing_a_namespace_ends_the_leases_in_it_and_keeps_the_blocks(server):
    reload(server, OPERATOR + acl("engine", "t", ["read", "write"]) + acl("sibling", "t"))
    wire, keys = server.wire("engine"), chain(CONTRACT, 2, "namespace")
    wire.put(CONTRACT, keys)
    wire.pin(CONTRACT, keys)
    reload(server, OPERATOR + acl("engine", "t", ["read", "write"], ["x"]) + acl("sibling", "t"))
    assert until_closed(wire.socket) == b""
    again = server.wire("engine", client=wire.client)
    assert not isinstance(again.lane().read(wire.last_lease, 2, CONTRACT.block_bytes), list)
    assert refusal(again.pin(CONTRACT, keys)) is Cause.DENIED
    assert server.wire("sibling").get(CONTRACT, keys) == blocks_for(CONTRACT, keys)


def test_losing_operate_is_felt_at_the_next_request_and_costs_nothing_else(server):
    wire = server.wire("engine")
    reload(server, OPERATOR + acl("engine", "t", ["read", "write", "map"]))
    assert refusal(wire.ask(m.Status())) is Cause.DENIED
    wire.put(CONTRACT, chain(CONTRACT, 1, "operate"))


def test_a_narrowed_client_comes_back_by_itself_with_what_it_still_may_do(server):
    keys = chain(CONTRACT, 2, "comes back")
    with gpucache.connect(server.address, server.credentials_of("engine"), timeout=30) as client:
        cache = client.cache(CONTRACT)
        assert cache.put(keys, blocks_for(CONTRACT, keys)) == 2
        reload(server, OPERATOR + acl("engine", "t", ["read", "write"]))
        eventually(lambda: cache.put(keys, blocks_for(CONTRACT, keys)) == 2)
        assert list(map(bytes, cache.get(keys))) == blocks_for(CONTRACT, keys)


def test_new_rates_hold_at_once_and_a_reload_refunds_nothing(server):
    wire, keys = server.wire("engine"), chain(CONTRACT, 2, "rates")
    slow = "[tenants.t]\nitems_per_second = 0.001\n" + BASE
    reload(server, slow)
    assert wire.reserve(CONTRACT, keys).count == 1
    reload(server, slow)
    assert refusal(wire.pin(CONTRACT, keys)) is Cause.RATE_LIMITED
    reload(server, BASE)
    assert wire.pin(CONTRACT, keys) == m.Granted(0)


def test_a_new_quota_holds_at_once(server):
    large = contract_of(1 << 20)
    reload(server, '[tenants.small]\nmemory = "8MiB"\n' + BASE + acl("small", "small"))
    assert 0 < server.wire("small").reserve(large, chain(large, 16)).count <= 8


@pytest.mark.parametrize(
    ("flaw", "why"),
    [
        ("not toml", "not TOML"),
        ("acls = 1", "did you mean 'acl'"),
        ('credentials = "absent.pem"', "cannot read the credentials"),
        ('revocations = "absent.json"', "cannot read"),
        ('audit_log = "absent/log"', "cannot write the audit log"),
        ('[tenants.operators]\nguaranteed_memory = "1TiB"', "guarantee"),
    ],
)
def test_a_bad_config_changes_nothing_and_says_why(server, flaw, why):
    wire = server.wire("engine")
    assert why in reload(server, f"{flaw}\n{OPERATOR}")["trouble"]["reload"]
    assert why in server.log.read_text()
    assert wire.contains(CONTRACT, [bytes(32)]) == [False]
    round_trip(server.address, server.credentials_of("engine"))
    assert reload(server, BASE)["trouble"] == {}


def test_a_setting_that_needs_a_restart_is_named_until_it_is_put_back(launch):
    server = launch(config=BASE)  # the shared one may have used up its audit log's rate
    config = "seal_lanes = false\n[leases]\nseconds = 5\n" + BASE + acl("late", "t")
    for _ in range(2):
        assert reload(server, config)["needs_restart"] == ["seal_lanes", "leases"]
    assert "only with a restart: seal_lanes, leases" in server.log.read_text()
    assert server.wire("late").ask(m.OpenLane()).to_server_key
    eventually(
        lambda: audited(server.state_dir / "audit.log", needs_restart=["seal_lanes", "leases"])
    )
    assert reload(server, BASE)["needs_restart"] == []


def test_a_reload_can_move_the_server_to_other_credentials(launch, tmp_path):
    server, ca = launch(), certify("a company")
    serving = directory_of(tmp_path / "s", certify("cache", ca, [LOOPBACK]), ca)
    early = server.wire()
    server.log.with_name("config.toml").write_text(f'credentials = "{serving}"')
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: b'"reloads": 1' in early.ask(m.Status()).json)
    with pytest.raises(gpucache.AuthenticationError):
        status(server)
    round_trip(server.address, directory_of(tmp_path / "c", certify("default", ca), ca))


def test_a_changed_config_takes_effect_with_no_signal(launch):
    server = launch(config=BASE, timings=Timings(access_poll_s=0.01, config_settle_s=0.05))
    path = server.log.with_name("config.toml")
    path.write_text("not toml")
    assert "not TOML" in eventually(lambda: status(server)["security"]["trouble"])["reload"]
    path.write_text(BASE + acl("new", "t"))
    eventually(lambda: status(server)["security"]["reloads"] == 2)
    round_trip(server.address, server.credentials_of("new"))
    assert status(server)["security"]["trouble"] == {}


def test_a_config_counts_as_changed_once_it_is_whole_and_has_settled(tmp_path):
    (path := tmp_path / "config.toml").write_text(BASE)
    config = ConfigFile(path)
    config.load()

    def changes(text, *times):
        path.unlink() if text is None else path.write_text(text)
        return [config.has_changed(now, settle_s=2) for now in times]

    assert changes(BASE, 0, 10) == changes("", 11, 20) == changes(None, 21, 30) == [False, False]
    assert changes(OPERATOR, 31, 32) == [False, False]
    assert changes(BASE + acl("new", "t"), 33, 34, 35) == [False, False, True]
    assert len(config.load_change().acl) == 3
    assert not config.has_changed(40, settle_s=2)


@pytest.mark.parametrize("is_during_the_load", [False, True])
def test_a_write_that_begins_after_a_change_has_settled_waits_its_turn(
    tmp_path, monkeypatch, is_during_the_load
):
    (path := tmp_path / "config.toml").write_text(BASE)
    config, load = ConfigFile(path), settings.load
    assert config.has_changed(0, settle_s=0)
    if is_during_the_load:
        monkeypatch.setattr(settings, "load", lambda _: path.write_text(OPERATOR) and load(path))
    else:
        path.write_text(OPERATOR)
    with pytest.raises(gpucache.ConfigError, match="changed while it was read"):
        config.load_change()
    path.write_text(BASE)
    assert config.has_changed(1, settle_s=0)


def test_a_config_from_a_pipe_is_read_once():
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "w") as pipe:
            pipe.write(BASE)
        config = ConfigFile(Path(f"/proc/self/fd/{reading}"))
        assert len(config.load().acl) == 2
        assert not config.has_changed(0, settle_s=0)
