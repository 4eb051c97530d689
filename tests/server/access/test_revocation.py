import json
import shutil

import pytest
from cryptography import x509

import gpucache
from gpucache.errors import Cause
from gpucache.security import credentials
from gpucache.security.revocations import Revocation, Revocations
from gpucache.security.state_directory import State
from gpucache.server.timings import Timings
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import Op
from tests.cli.commands import command, output, report
from tests.support.access import audited
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.certificates import LOOPBACK, certify, directory_of, round_trip
from tests.support.members import Members
from tests.support.server_process import acl
from tests.support.servers import eventually, status
from tests.support.wire import Wire, places, refusal, until_closed

CONTRACT = contract_of()
KEYS = chain(CONTRACT, 2)
NAMES = ("open", "gone", "plain", "renewed", "copying")


@pytest.fixture(scope="module")
def server(launch_for_module):
    pairs = (acl(name, name) + acl(f"{name}-sibling", name) for name in NAMES)
    return launch_for_module("256MiB", config=acl("default", "default") + "".join(pairs))


def is_denied(address, credentials):
    try:
        gpucache.connect(address, credentials, timeout=30).close()
    except gpucache.PermissionDenied as denial:
        return "revoked" in str(denial)
    return False


def revoke_issued(state, identity):
    return credentials.revoke(state, *credentials.revocations_of_issued(state, identity))


def revoke_certificate(state, path):
    return credentials.revoke(state, credentials.revocation_of_certificate(path))


def revoke(server, identity):
    """Through the file alone."""
    count = len(revoke_issued(State(server.state_dir), identity).revoked)
    eventually(lambda: status(server)["security"]["revocations"] == count)


def mapped_segment(wire):
    attachment = wire.attach()
    wire.put(CONTRACT, KEYS)
    segment, _ = places(wire.pin(CONTRACT, KEYS, shared=True))[0]
    assert isinstance(attachment.want(segment)[0], m.Handle)
    return attachment, segment


def test_when_revoke_returns_connection_lanes_and_segments_are_gone(launch, tmp_path):
    config = acl("default", "t") + acl("open", "t") + acl("other", "u")
    server = launch(config=config, timings=Timings(access_poll_s=3600))
    stolen = shutil.copy(server.credentials_of("open"), tmp_path)
    wire, bystander = server.wire("open"), server.wire("other")
    bystander.put(CONTRACT, KEYS)
    (attachment, segment), lane = mapped_segment(wire), wire.lane()
    output(command("credentials", "revoke", "open", "--state-dir", server.state_dir))
    assert server.wire().contains(CONTRACT, KEYS) == [False, False]
    assert until_closed(wire.socket) == until_closed(lane.socket) == b""
    assert attachment.next(m.Unmap)[0].segment == segment
    assert is_denied(server.address, stolen)
    assert bystander.get(CONTRACT, KEYS) == blocks_for(CONTRACT, KEYS)
    round_trip(server.address, server.credentials_of("open"))  # issued anew
    assert eventually(lambda: audited(server.state_dir / "audit.log", event="ousted", clients=1))


def test_segments_are_retired_although_the_client_said_that_it_had_let_go(server):
    with server.wire("gone") as wire:
        attachment, _ = mapped_segment(wire)
        attachment.tell(m.Detach())
        assert attachment.is_hung_up_on()
    sibling = server.wire("gone-sibling")
    assert sibling.contains(CONTRACT, KEYS) == [True, True]
    revoke(server, "gone")
    assert sibling.contains(CONTRACT, KEYS) == [False, False]
    sibling.put(CONTRACT, KEYS)


def test_revoking_a_client_that_mapped_nothing_costs_no_block(server):
    wire = server.wire("plain")
    wire.put(CONTRACT, KEYS)
    ticket = wire.ask(m.OpenLane())
    revoke(server, "plain")
    assert until_closed(wire.lane(ticket).socket) == b""
    assert server.wire("plain-sibling").get(CONTRACT, KEYS) == blocks_for(CONTRACT, KEYS)


def test_a_copy_under_way_is_cut_short(server):
    wire, large = server.wire("copying"), contract_of(1 << 20)
    wire.put(large, keys := chain(large, 32))
    wire.pin(large, keys)
    lane = wire.lane()
    lane.exchange(lane.request(Op.READ, wire.last_lease, 32, 1 << 20))
    revoke(server, "copying")
    assert len(until_closed(lane.socket)) < 32 << 20


def test_revoking_reaches_keys_that_a_renewal_replaced(server, tmp_path):
    first = shutil.copy(server.credentials_of("renewed"), tmp_path / "first.pem")
    [path] = credentials.renew(State(server.state_dir), "renewed")
    second = shutil.copy(path, tmp_path / "second.pem")
    assert not is_denied(server.address, first)
    revoke(server, "renewed")
    assert is_denied(server.address, first)
    assert is_denied(server.address, second)


def test_outside_certificates_are_revoked_by_key_or_by_identity(launch, tmp_path):
    ca, uri = certify("a company"), "spiffe://example.test/engine"
    names = [x509.UniformResourceIdentifier(uri)]
    serving = directory_of(tmp_path / "s", certify("cache", ca, [LOOPBACK]), ca)
    config = f'credentials = "{serving}"\n' + acl("default", "t") + acl(uri, "t")
    server = launch(config=config, directory=tmp_path)
    server.credentials = directory_of(tmp_path / "operator", certify("default", ca), ca)
    leaked = certify("", ca, names)
    holders = {"leaked": leaked, "same key": certify("", ca, names, key=leaked.key)}
    holders["new key"] = certify("", ca, names)
    paths = {name: directory_of(tmp_path / name, each, ca) for name, each in holders.items()}
    (elsewhere := tmp_path / "laptop").mkdir()
    words = ("credentials", "revoke", "--state-dir", elsewhere)
    output(command(*words, "--certificate", paths["leaked"] / "tls.crt", server=server))
    assert [is_denied(server.address, each) for each in paths.values()] == [True, True, False]
    with gpucache.connect(server.address, paths["new key"], timeout=30) as client:
        output(command(*words, "--identity", uri, server=server))
        with pytest.raises(gpucache.PermissionDenied, match="revoked"):
            eventually(lambda: client.cache(CONTRACT).lookup(KEYS))
    server.process.kill()
    server.exit_code()
    assert is_denied(launch(config=config, directory=tmp_path).address, paths["new key"])


def test_a_fleet_s_shards_are_all_told_and_one_that_is_down_is_named(tmp_path):
    with Members(tmp_path / "fleet") as fleet:
        a, _ = fleet.start("a"), fleet.start("b")
        fleet.apply("ab")
        stolen = shutil.copy(fleet.credentials, tmp_path / "stolen")
        wire = fleet.enter_context(Wire(a, stolen))
        fleet.kill("b")
        words = ("credentials", "revoke", "--state-dir", tmp_path / "fleet")
        result = command(*words, "default")
        cost, failure = result.stderr.splitlines()
        assert result.returncode == 1 and "cost on b is not known" in cost and "by b:" in failure
        assert until_closed(wire.socket) == b""
        b = fleet.start("b")
        fleet.apply("ab")
        output(command(*words, "--resend", "--address", fleet.location))
        assert is_denied(a.address, stolen)
        assert is_denied(b.address, stolen)
        round_trip(fleet.location, fleet.credentials)


def test_a_shared_list_is_followed_and_stands_while_it_is_damaged(launch, tmp_path):
    (shared := tmp_path / "shared.json").write_bytes(Revocations().to_json())
    server = launch(config=f'revocations = "{shared}"\n' + acl("default", "t") + acl("e", "t"))
    wire = server.wire("e")
    shared.write_bytes(Revocations(revoked=(Revocation("e"),)).to_json())
    assert until_closed(wire.socket) == b""
    for spoil in (lambda: shared.write_text(""), shared.unlink):
        before = status(server)["security"]["trouble"]
        spoil()
        eventually(lambda before=before: status(server)["security"]["trouble"] != before)
        assert is_denied(server.address, server.credentials_of("e"))
    shared.write_bytes(Revocations().to_json())
    eventually(lambda: not is_denied(server.address, server.credentials_of("e")))


def test_only_an_operator_revokes_and_only_with_a_good_list(launch):
    server = launch(config=acl("default", "t") + acl("e", "t", ["read"]))
    good = Revocations(revoked=(Revocation("default"),)).to_json()
    assert refusal(server.wire("e").ask(m.Revoke(good))) is Cause.DENIED
    for bad in (b"", b"\xff", b"[" * 100_000, good.replace(b'"format": 1', b'"format": 2')):
        assert refusal(server.wire().ask(m.Revoke(bad))) is Cause.INVALID
    assert status(server)["security"]["revocations"] == 0


def test_a_format_1_list_is_read(tmp_path):
    entries = [{"identity": "a", "key": "0" * 64}, {"identity": "b"}]
    text = json.dumps({"format": 1, "revoked": entries}, indent=1).replace("\n", "\r\n")
    (tmp_path / "list").write_text(text, "utf-8-sig")
    assert Revocations.read(tmp_path / "list").revoked == (
        Revocation("a", "0" * 64),
        Revocation("b"),
    )


@pytest.mark.parametrize(
    "text",
    [
        '{"revoked": []}',
        '{"format": 2, "other": 1}',
        '{"format": 1, "revokes": []}',
        '{"format": 1, "revoked": [{"identity": "a", "key": "ABC"}]}',
        '{"format": 1, "revoked": [{"identity": "a", "keys": "a"}]}',
        '{"format": 1}' + " " * (1 << 20),
    ],
    ids=["no format", "later", "misspelt", "short key", "misspelt key", "huge"],
)
def test_a_list_that_might_not_mean_what_it_says_is_refused(text):
    with pytest.raises(gpucache.ConfigError):
        Revocations.from_json(text.encode(), "the list")


def test_list_shows_each_key_s_standing(tmp_path):
    with (state := State(tmp_path)).locked():
        state.make_authority()
    output(command("credentials", "issue", "brief", "--days", 2, "--state-dir", tmp_path))
    state.issue("lost")
    state.issue_shard("a")
    credentials.renew(state, "brief")
    revoke_issued(state, "lost")
    credentials.revoke(state, Revocation("spiffe://x/\x1b[2J"))
    listed = report(command("credentials", "list", "--json", "--state-dir", tmp_path))
    rows = listed["credentials"]
    assert [(each["name"], each["kind"], each["standing"]) for each in rows] == [
        ("brief", "client", "replaced"),
        ("brief", "client", "valid"),
        ("default", "client", "valid"),
        ("lost", "client", "revoked"),
        ("spiffe://x/\x1b[2J", "outside", "revoked"),
        ("a", "shard", "valid"),
    ]
    assert rows[1]["expires"][:3] <= rows[0]["expires"] < rows[2]["expires"]
    assert rows[1]["expires"][:4] < listed["ca"]["expires"][:4]
    table = output(command("credentials", "list", "--state-dir", tmp_path))
    assert "\x1b" not in table
    assert rows[3]["key"][:16] in table


def test_a_mistaken_revocation_is_explained_and_lists_nothing(tmp_path):
    with (state := State(tmp_path)).locked():
        state.make_authority()
    state.issue_shard("a")
    for act, what, why in (
        (revoke_issued, "defualt", "no credentials for 'defualt'"),
        (revoke_issued, "../private/ca", "no credentials for"),
        (revoke_issued, "a", "is a shard"),
        (revoke_certificate, state.shard_credentials_file("a"), "is a shard"),
        (revoke_certificate, state.ca_file, "is a CA's"),
        (revoke_certificate, tmp_path / "format", "holds no PEM certificate"),
        (credentials.revoke, Revocation("x" * 3000), "length <= 2048"),
    ):
        with pytest.raises(gpucache.ConfigError, match=why):
            act(state, what)
    assert Revocations.read(state.revocations_file).revoked == ()
