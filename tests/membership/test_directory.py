import base64
import contextlib
import os
import queue
import secrets
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509

from gpucache import ConfigError, Error, Unavailable
from gpucache.membership.directory import Follower, names_directory
from gpucache.membership.opening import open_directory
from tests.support.certificates import LOOPBACK, certify, directory_of
from tests.support.members import Members, hits, key_owned, put, snapshot_of
from tests.support.servers import eventually


class Etcd(contextlib.ExitStack):
    """A real etcd, which requires TLS and a client's certificate."""

    def __init__(self, home, client_name="gpucache"):
        super().__init__()
        if shutil.which("etcd") is None:
            pytest.skip("no etcd on PATH: install Debian's etcd-server, or conda-forge's etcd")
        ca, self._home = certify("etcd CA"), home
        names = [LOOPBACK, x509.DNSName("localhost")]
        self._own = directory_of(home / "own", certify("etcd", ca, names), ca)
        files = directory_of(home / "client", certify(client_name, ca, names), ca)
        self.query = f"?cacert={files}/ca.crt&cert={files}/tls.crt&key={files}/tls.key"
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            self.address, self._peer = (f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b))
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def url(self, key):
        return f"etcd://{self.address}/{key}{self.query}"

    def start(self):
        own, client, peer = self._own, f"https://{self.address}", f"http://{self._peer}"
        flags = {
            "data-dir": self._home / "data",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "heartbeat-interval": 10,
            "election-timeout": 100,
            "cert-file": own / "tls.crt",
            "key-file": own / "tls.key",
            "trusted-ca-file": own / "ca.crt",
            "client-cert-auth": "true",
            "bcrypt-cost": 4,
        }
        words = ["etcd", *(f"--{name}={value}" for name, value in flags.items())]
        self._process = self.enter_context(subprocess.Popen(words, stderr=subprocess.DEVNULL))
        self.callback(self._process.kill)
        eventually(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def post(self, route, **request):
        with open_directory(self.url("none"))._client(0) as client:
            return client.post(client.get_url(route), json=request)

    def _answers(self):
        with contextlib.suppress(Unavailable):
            return open_directory(self.url("none")).read() is None


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture(params=["file", "etcd", pytest.param("kubernetes", marks=pytest.mark.release)])
def location(request, tmp_path):
    if request.param == "file":
        return tmp_path / "fleet.toml"
    if request.param == "kubernetes":
        return request.getfixturevalue("api").url_of("default", f"fleet-{secrets.token_hex(4)}")
    return request.getfixturevalue("etcd").url(tmp_path.name)


def test_only_the_next_epoch_replaces_the_published_one(location):
    directory = open_directory(location)
    assert directory.read() is None
    outcomes = [directory._publish(snapshot_of(epoch, "ab")) for epoch in (1, 1, 3, 2, 1)]
    assert outcomes == [True, False, False, True, False]
    assert open_directory(location).read() == snapshot_of(2, "ab")


def test_of_many_who_publish_at_once_one_wins(location):
    together = threading.Barrier(6)

    def publish(snapshot):
        directory = open_directory(location)
        together.wait()
        return directory._publish(snapshot)

    with ThreadPoolExecutor(6) as pool:
        for epoch in (1, 2, 3):
            rivals = [snapshot_of(epoch, name) for name in "abcdef"]
            won = list(pool.map(publish, rivals))
            assert won.count(True) == 1
            assert open_directory(location).read() == rivals[won.index(True)]


def test_a_follower_hears_of_each_epoch_and_leaves_no_thread(location):
    directory, heard, before = open_directory(location), queue.Queue(), threading.enumerate()
    # With etcd, only the watch can report a change within the test's time.
    directory._poll_s = 3600 if directory.location.startswith("etcd:") else 0
    with contextlib.closing(Follower(directory, heard.put)):
        assert "cluster init" in str(heard.get(timeout=30))
        for snapshot in (snapshot_of(1, "a"), snapshot_of(2, "ab")):
            assert directory._publish(snapshot)
            while heard.get(timeout=30) != snapshot:
                pass
    eventually(lambda: set(threading.enumerate()) <= set(before))


def test_a_fleet_serves_and_restarts_with_etcd_down_and_follows_once_it_is_back(etcd, tmp_path):
    key = key_owned(ab="a")
    with Members(tmp_path, etcd.url("outage")) as fleet:
        fleet.start("a"), fleet.start("b")
        fleet.apply("ab")
        client = fleet.enter_context(fleet.connect())
        assert put(client, key)
        eventually((fleet.servers["b"].state_dir / "last-snapshot.toml").exists)
        etcd.stop()
        try:
            eventually(lambda: fleet.membership("a")["directory_trouble"])
            assert hits(client, key)
            with pytest.raises(Unavailable, match="check etcd"):
                fleet.apply("a")
            fleet.kill("b")
            fleet.start("b")
            assert fleet.membership("b")["epoch"] == 1
        finally:
            etcd.start()
        assert open_directory(fleet.location)._publish(snapshot_of(2, "a"))
        eventually(lambda: client.stats.epoch == fleet.membership("b")["epoch"] == 2)
        assert fleet.membership("b")["directory_trouble"] is None


def test_a_restart_goes_back_an_epoch_for_a_new_fleet_and_not_for_an_old_copy(tmp_path):
    with Members(tmp_path) as fleet:
        saved = fleet.start("a").state_dir / "last-snapshot.toml"
        fleet.apply("a")
        copy = shutil.copy2(fleet.location, tmp_path / "copy.toml")
        fleet.start("b")
        fleet.apply("ab")
        eventually(lambda: "epoch = 2" in saved.read_text())
        fleet.location = copy
        for _ in range(2):
            fleet.kill("a"), fleet.restart("a")
            assert "behind" in eventually(lambda: fleet.membership("a")["directory_trouble"])
            assert fleet.membership("a")["epoch"] == 2
        fleet.kill("a")
        copy.unlink()
        assert open_directory(copy)._publish(snapshot_of(1, "a"))
        fleet.restart("a")
        assert fleet.membership("a")["epoch"] == 1


def test_an_endpoint_that_is_down_is_passed_over(etcd):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        url = etcd.url("second").replace("//", f"//127.0.0.1:{closed_port.getsockname()[1]},", 1)
        assert open_directory(url)._publish(snapshot_of(1, "a"))
    assert open_directory(etcd.url("second")).read() == snapshot_of(1, "a")


def test_etcd_and_its_client_must_trust_each_other(etcd, tmp_path):
    other = directory_of(tmp_path / "other", certify("x"), certify("another CA"))
    place, anonymous = f"etcd://{etcd.address}/k", etcd.query.partition("&")[0]
    with pytest.raises(Unavailable, match="TLS failed"):
        open_directory(f"{place}?cacert={other}/ca.crt").read()
    for url in (place, place + anonymous):
        with pytest.raises(Unavailable, match="cannot use etcd://"):
            open_directory(url).read()


def test_with_authentication_a_user_publishes_follows_and_logs_in_again(tmp_path):
    password, heard = tmp_path / "password", queue.Queue()
    # With authentication, etcd's gateway refuses a certificate that has a common name.
    with Etcd(tmp_path, client_name="") as etcd:
        for name in ("root", "fleet"):
            etcd.post("/auth/user/add", name=name, password="sécret &")
            etcd.post("/auth/role/add", name=name)
            etcd.post("/auth/user/grant", user=name, role=name)
        permission = {"permType": "READWRITE", "key": base64.b64encode(b"/ours").decode()}
        etcd.post("/auth/role/grant", name="fleet", perm=permission)
        etcd.post("/auth/enable")
        with pytest.raises(Unavailable, match="user name is empty"):
            open_directory(etcd.url("ours")).read()

        password.write_text("wrong")
        etcd.query += f"&user=fleet&password_file={password}"
        directory = open_directory(etcd.url("ours"))
        with pytest.raises(Unavailable, match="invalid user ID or password"):
            directory.read()
        password.write_bytes("sécret &\r\n".encode())
        with pytest.raises(Unavailable, match="permission denied"):
            open_directory(etcd.url("theirs")).read()

        directory._poll_s = 3600  # Only the watch can report a change.
        with contextlib.closing(Follower(directory, heard.put)):
            for snapshot in (snapshot_of(1, "a"), snapshot_of(2, "ab")):
                assert open_directory(etcd.url("ours"))._publish(snapshot)
                while heard.get(timeout=30) != snapshot:
                    pass
        token = directory._token
        assert directory.read() and directory._token == token
        directory._token = "expired.1"
        assert directory.read() == snapshot_of(2, "ab")


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("etcd://host:2379", "needs a key"),
        ("etcd://host/key", "HOST:PORT"),
        ("etcd://root:secret@host:2379/key", "no password"),
        ("etcd://host:2379/key?ca=x", "no option 'ca'"),
        ("etcd://host:2379/key?cacert=/no/such", "cannot read etcd's cacert"),
        (f"etcd://host:2379/key?cert={__file__}", "needs cacert"),
        ("etcd://host:2379/key?user=me", "both user and password_file"),
        ("etcd://host:2379/key?user=me&password=secret", "no option 'password'"),
        ("kubernetes://name", "needs a namespace and a name"),
        ("kubernetes://Upper/case", "lowercase"),
        ("kubernetes://a/b?kubeconfig=/no/such", "cannot read Kubernetes's kubeconfig"),
        ("kubernetes://a/b?token=secret", "no option 'token'"),
        ("consul://host:1/key", "not known"),
        ("", "a path or"),
    ],
)
def test_a_wrong_location_is_refused_before_anything_is_dialled(location, cause):
    with pytest.raises(Error, match=cause) as refusal:
        open_directory(location)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("module", "url"),
    [("etcd3gw.client", "etcd://host:2379/key"), ("lightkube", "kubernetes://a/b")],
)
def test_without_its_extra_a_url_says_what_to_install(monkeypatch, module, url):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"gpucache\[{url.partition(':')[0]}\]"):
        open_directory(url)


@pytest.mark.parametrize(
    "text", ["", "token: [secret", "clusters: []\ncontexts: []\ncurrent-context: none", "- secret"]
)
def test_a_wrong_kubeconfig_is_named_and_not_quoted(tmp_path, text):
    (path := tmp_path / "kubeconfig").write_text(text)
    with pytest.raises(Unavailable, match=r"is not a kubeconfig|'none' not found") as refusal:
        open_directory(f"kubernetes://a/b?kubeconfig={path}").read()
    assert "secret" not in str(refusal.value).replace(str(path), "")


def test_publishing_keeps_a_file_s_mode_and_a_link_to_it(tmp_path):
    path, link = tmp_path / "real", tmp_path / "link"
    link.symlink_to(path)
    assert open_directory(link)._publish(snapshot_of(1, "a"))
    path.chmod(0o640)
    assert open_directory(link)._publish(snapshot_of(2, "a"))
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)


def test_what_is_not_a_file_is_refused_without_waiting_or_leaking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    before = len(os.listdir("/proc/self/fd"))
    for path in [tmp_path / "pipe", tmp_path] * 20:
        with pytest.raises(Unavailable, match="check the path"):
            open_directory(path).read()
    assert len(os.listdir("/proc/self/fd")) < before + 20


def test_an_address_is_told_from_a_directory():
    assert all(map(names_directory, ["fleet.toml", "./fleet", "/a/b:1", "etcd://h:1/k"]))
    assert not any(map(names_directory, ["host:7380", "[::1]:7380", "host"]))


def test_a_first_snapshot_file_has_the_mode_that_the_umask_gives(tmp_path):
    umask = os.umask(0o027)
    try:
        assert open_directory(tmp_path / "fleet.toml")._publish(snapshot_of(1, "a"))
    finally:
        os.umask(umask)
    assert (tmp_path / "fleet.toml").stat().st_mode & 0o777 == 0o640
    assert sorted(each.name for each in tmp_path.iterdir()) == [".fleet.toml.lock", "fleet.toml"]


def test_publishing_into_a_folder_that_is_missing_does_not_make_it(tmp_path):
    with pytest.raises(Unavailable, match="its folder must exist"):
        open_directory(tmp_path / "typo" / "fleet.toml")._publish(snapshot_of(1, "a"))
    assert not (tmp_path / "typo").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write another user's files")
def test_a_snapshot_that_root_publishes_in_another_users_folder_stays_roots(tmp_path):
    os.chown(tmp_path, 4321, 4321)
    assert open_directory(tmp_path / "fleet.toml")._publish(snapshot_of(1, "a"))
    assert (tmp_path / "fleet.toml").stat().st_uid == 0
