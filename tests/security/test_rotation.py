import contextlib
import datetime
import functools
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509

import gpucache
from gpucache.base.files import write_atomically
from gpucache.security import authority, credentials
from gpucache.security.state_directory import State
from gpucache.server.timings import Timings
from gpucache.transport.control.tls import SHARD_NAME, ClientTls, Credentials, TlsSession
from tests.cli.commands import command, complaint, output
from tests.support.access import audited
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.certificates import LOOPBACK, PEM, certify, directory_of, round_trip
from tests.support.members import Members
from tests.support.server_process import acl
from tests.support.servers import eventually, status

CONTRACT = contract_of()


@pytest.fixture
def launch(launch):
    return functools.partial(launch, timings=Timings(access_poll_s=0.02))


@contextlib.contextmanager
def load(address, pem):
    """Runs clients that stay connected and one that reconnects. Yields a wait for more rounds."""
    done, rounds = threading.Event(), {}

    def work(name, data_path, stays):
        while not done.is_set():
            with gpucache.connect(address, pem, timeout=30, data_path=data_path) as client:
                cache = client.cache(CONTRACT)
                while not done.is_set():
                    keys = chain(CONTRACT, 4, name)
                    assert cache.invalidate(keys) == 4
                    assert cache.put(keys, blocks_for(CONTRACT, keys)) == 4
                    assert list(map(bytes, cache.get(keys))) == blocks_for(CONTRACT, keys)
                    rounds[name] += 1
                    if not stays:
                        break
                assert client.stats.faults == {}

    def go_on():
        before = dict(rounds)
        eventually(
            lambda: (
                any(each.done() for each in workers)
                or all(rounds[name] >= count + 2 for name, count in before.items())
            )
        )

    kinds = {"a": ("tcp", True), "b": ("shared", True), "c": ("tcp", False)}
    rounds.update(dict.fromkeys(kinds, 0))
    with ThreadPoolExecutor(len(kinds)) as pool:
        workers = [pool.submit(work, name, *kind) for name, kind in kinds.items()]
        try:
            go_on()
            yield go_on
        finally:
            done.set()
        for each in workers:
            each.result()


@contextlib.contextmanager
def picked_up_by(*servers):
    def counts():
        return [len(audited(each.state_dir / "audit.log", event="credentials")) for each in servers]

    before = counts()
    yield
    eventually(lambda: all(now > then for now, then in zip(counts(), before, strict=True)))


def shake_hands(client_file, server_file):
    client = ClientTls(Credentials.at(client_file)).session("anywhere")
    server = TlsSession(Credentials.at(server_file).context(server_side=True))
    try:
        for _ in range(2):
            client.receive(server.for_socket())
            server.receive(client.for_socket())
    except OSError:
        return False
    return client.established and server.established


@pytest.fixture
def state(tmp_path):
    with (state := State(tmp_path / "state")).locked():
        state.own_credentials()
    return state


def test_files_of_neighbouring_steps_all_work_together_and_no_others(state, tmp_path):
    steps = []
    for number, step in enumerate([id, *[credentials.rotate, credentials.finish_rotation] * 2]):
        step(state)
        files = {"client": state.credentials_file(), "server": state.server_file}
        steps.append({k: shutil.copy(v, tmp_path / f"{k}{number}") for k, v in files.items()})
    for (i, ours), (j, theirs) in itertools.product(enumerate(steps), repeat=2):
        # A finish changes no key, so steps 1 and 3 are both of the second CA's time.
        expected = abs(i - j) <= 1 or {i, j} == {1, 3}
        assert shake_hands(ours["client"], theirs["server"]) == expected, (i, j)


def test_a_server_s_own_ca_rotates_under_load_with_no_failed_request(launch, tmp_path):
    server = launch(config=acl("default", "t") + acl("engine", "t"))
    issued = server.credentials_of("engine")
    old, in_use = (shutil.copy(issued, tmp_path / name) for name in ("old", "in use"))
    words = ("credentials", "rotate", "--state-dir", server.state_dir)
    with load(server.address, in_use) as go_on:
        with picked_up_by(server):
            assert output(command(*words)).split() == [str(server.credentials), str(issued)]
        go_on()
        write_atomically(in_use, issued.read_bytes())
        go_on()
        with picked_up_by(server):
            output(command(*words, "--finish"))
        go_on()
        credentials.renew(State(server.state_dir), "engine")
        write_atomically(in_use, issued.read_bytes())
        go_on()
    with pytest.raises(gpucache.AuthenticationError):
        round_trip(server.address, old)
    assert "no rotation is under way" in complaint(command(*words, "--finish"))


def test_a_fleet_s_ca_rotates_under_load_with_no_failed_request(tmp_path):
    with Members(tmp_path) as fleet:
        shards = [fleet.start(name) for name in "ab"]
        fleet.apply("ab")
        old = shutil.copy(fleet.credentials, tmp_path / "old")
        with load(fleet.location, fleet.credentials) as go_on:
            for step in (credentials.rotate, credentials.finish_rotation):
                with picked_up_by(*shards):
                    step(State(tmp_path))
                go_on()
        for each in shards:
            with pytest.raises(gpucache.AuthenticationError):
                round_trip(each.address, old)


def test_an_outside_ca_rotates_under_load_with_no_failed_request(launch, tmp_path):
    old, new = certify("old"), certify("new")

    def mount(name, by, *trusting):
        return directory_of(tmp_path / name, certify(name, by, [LOOPBACK]), *trusting)

    server = launch(config=f'credentials = "{mount("cache", old, old)}"')
    with load(server.address, mount("default", old, old)) as go_on:
        for step in ((old, old), (old, old, new), (new, old, new), (new, new)):
            with picked_up_by(server):
                mount("cache", *step)
            go_on()
            mount("default", *step)
            go_on()
    with pytest.raises(gpucache.AuthenticationError, match="refused our certificate"):
        round_trip(server.address, mount("default", old, old, new))


def test_a_running_client_reconnects_with_its_renewed_files(launch, tmp_path, monkeypatch):
    first, second = launch(), launch()
    shutil.copy(first.credentials, tmp_path / "engine.pem")
    (home := tmp_path / "default-state").mkdir()
    (home / "address").write_text(first.address)
    monkeypatch.chdir(tmp_path)
    keys = chain(CONTRACT, 1)
    with gpucache.connect(credentials="engine.pem", timeout=30) as client:
        os.chdir("/")
        shutil.copy(second.credentials, tmp_path / "engine.pem")
        (home / "address").write_text(second.address)
        first.process.kill()
        first.exit_code()
        eventually(lambda: client.cache(CONTRACT).put(keys, blocks_for(CONTRACT, keys)))
    assert second.wire().contains(CONTRACT, keys) == [True]


def test_both_sides_keep_their_credentials_while_the_files_are_bad(launch, tmp_path, caplog):
    ca = certify("a company")
    serving = directory_of(tmp_path / "s", certify("cache", ca, [LOOPBACK]), ca)
    server = launch(config=f'credentials = "{serving}"')
    server.credentials = directory_of(tmp_path / "c", certify("default", ca), ca)
    directory_of(serving, certify("cache", ca, [LOOPBACK], days=(-2, -1)), ca)
    eventually(lambda: "expired" in str(status(server)["security"]["trouble"]))
    (serving / "tls.key").write_text("half a key")
    eventually(lambda: "PEM key" in str(status(server)["security"]["trouble"]))
    directory_of(serving, certify("cache", ca, [LOOPBACK]), ca)
    eventually(lambda: not status(server)["security"]["trouble"])

    tls = ClientTls(Credentials.at(server.credentials))
    shutil.rmtree(server.credentials)
    client, peer = (
        tls.session("127.0.0.1"),
        TlsSession(Credentials.at(serving).context(server_side=True)),
    )
    for _ in range(2):
        client.receive(peer.for_socket())
        peer.receive(client.for_socket())
    assert peer.peer_identity() == "default"
    tls.session("127.0.0.1")
    assert caplog.text.count("keeping the earlier credentials") == 1


def test_a_server_renews_its_own_certificate_once_a_third_of_its_life_is_left(launch):
    server = launch()
    state = State(server.state_dir)
    ca = state.authority()

    def days_left():
        expires = datetime.datetime.fromisoformat(status(server)["security"]["certificate_expires"])
        return round((expires - datetime.datetime.now(datetime.UTC)) / datetime.timedelta(days=1))

    def install(days):
        own = certify(SHARD_NAME, ca, [x509.DNSName(SHARD_NAME)], days)
        with picked_up_by(server):
            write_atomically(state.server_file, own.to_pem() + ca.certificate.public_bytes(PEM))

    install(days=(-56, 35))
    round_trip(server.address, server.credentials)
    assert days_left() == 35
    # It has 90 days and one for skew, and comes due in two seconds with no change to any file.
    install(days=(-61, 30 + 3 / 86_400))
    eventually(lambda: days_left() == 90)
    presented = x509.load_der_x509_certificate(server.wire().socket.getpeercert(binary_form=True))
    assert presented == x509.load_pem_x509_certificate(state.server_file.read_bytes())
    round_trip(server.address, server.credentials)


def test_an_interrupted_rotation_cannot_finish_and_can_go_on(state, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as broken:
        broken.setattr(State, "write_client", fail)
        with pytest.raises(gpucache.ConfigError, match="No space"):
            credentials.rotate(state)
    assert shake_hands(state.credentials_file(), state.server_file)
    with pytest.raises(gpucache.ConfigError, match="interrupted"):
        credentials.finish_rotation(state)
    credentials.rotate(state)
    with pytest.raises(gpucache.ConfigError, match="under way"):
        credentials.rotate(state)
    credentials.finish_rotation(state)
    assert shake_hands(state.credentials_file(), state.server_file)


def test_a_rotation_names_the_identities_whose_files_have_gone(state):
    state.issue("moved").unlink()
    result = command("credentials", "rotate", "--state-dir", state.path)
    assert "The files of moved are not here" in result.stderr
    credentials.finish_rotation(state)
    standings = [(each.name, each.standing) for each in credentials.listing(state)]
    assert standings[:3] == [("default", "old CA"), ("default", "valid"), ("moved", "old CA")]


def test_a_running_server_never_makes_a_new_ca(state):
    state.ca_file.unlink()
    with pytest.raises(gpucache.ConfigError, match="no CA"):
        state.renew_own_credentials()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write another user's files")
def test_what_root_writes_belongs_to_the_directory_s_owner(state):
    for each in (state.path, *state.path.rglob("*")):
        os.chown(each, 4321, 4321)
    state.issue_shard("a")
    credentials.rotate(state)
    assert {each.stat().st_uid for each in state.path.rglob("*")} == {4321}


def test_a_ca_that_has_expired_is_replaced_outright(state, monkeypatch):
    with monkeypatch.context() as brief:
        brief.setattr(authority, "_LIFETIME", datetime.timedelta(hours=-1))
        state.ca_file.write_bytes(authority.Authority.create().to_pem())
    credentials.rotate(state)
    assert not state.authority().overlap
    assert shake_hands(state.credentials_file(), state.server_file)
