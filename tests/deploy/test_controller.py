"""The controller's rounds against a real API server, with the chart's roles and made-up pods."""

import base64
import datetime
import secrets

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes

import gpucache
from gpucache.controller import issuer, member_key
from gpucache.controller.issuer import ClientSecret
from gpucache.controller.loop import Controller, ControllerSettings
from gpucache.membership.opening import open_directory
from gpucache.security.authority import Authority, pem_of
from tests.deploy.api_server import CHART, free_ports
from tests.support.certificates import PEM, certify, round_trip
from tests.support.forked import ForkedServer
from tests.support.members import snapshot_of
from tests.support.server_process import acl

pytestmark = pytest.mark.release


class Scene:
    """A release in a namespace of its own. The test plays the members' pods."""

    def __init__(self, api, home):
        self.api, self.home, self.namespace = api, home, f"n{secrets.token_hex(4)}"
        self.objects = f"/api/v1/namespaces/{self.namespace}"
        api.command("helm", "install", "kv", CHART, "-n", self.namespace, "--create-namespace")
        self.url, [self.port] = self.url_for("kv-controller"), free_ports(1)
        self.directory = open_directory(self.url)

    def url_for(self, account):
        token = self.api.token_of(self.namespace, account)
        kubeconfig = self.api.write_kubeconfig(self.home / account, token)
        return self.api.url_of(self.namespace, "kv", kubeconfig)

    def controller(self, *more_clients, has_outside_ca=False):
        clients = [*more_clients, ClientSecret("engine", self.namespace, "kv-engine")]
        own = self.home / "controller"
        return Controller(ControllerSettings(self.url, self.port, 0, own, clients, has_outside_ca))

    def add_pod(self, node, message=None):
        """Adds a pod that runs at 127.0.0.1, and has reported its key or `message`."""
        name, own = node[:8], self.home / node[:8]
        (own / "tls").mkdir(parents=True)
        member_key.make_key(own / "tls", own, own / "report")
        containers = {
            "initContainers": [{"name": "make-key", "image": "i"}],
            "containers": [{"name": "server", "image": "i"}],
        }
        spec = containers | {"nodeName": node, "serviceAccountName": "kv-member"}
        metadata = {"name": name, "labels": {"gpucache/member-of": "kv"}}
        self.api.call("POST", f"{self.objects}/pods", {"metadata": metadata, "spec": spec})
        fixed = {"image": "i", "imageID": "", "ready": False, "restartCount": 0}
        ended = {"exitCode": 0, "message": message or (own / "report").read_text()}
        status = {
            "hostIP": "127.0.0.1",
            "initContainerStatuses": [fixed | {"name": "make-key", "state": {"terminated": ended}}],
            "containerStatuses": [fixed | {"name": "server", "state": {"running": {}}}],
        }
        self.api.call("PATCH", f"{self.objects}/pods/{name}/status", {"status": status})

    def annotations(self, pod):
        return self.api.call("GET", f"{self.objects}/pods/{pod}")["metadata"].get("annotations", {})

    def secret(self, name):
        data = self.api.call("GET", f"{self.objects}/secrets/{name}").get("data", {})
        return {file: base64.b64decode(text) for file, text in data.items()}

    def put_ca(self, key, certificates):
        files = {
            "tls.key": pem_of(key),
            "tls.crt": b"".join(c.public_bytes(PEM) for c in certificates),
        }
        data = {name: base64.b64encode(each).decode() for name, each in files.items()}
        self.api.call("DELETE", f"{self.objects}/secrets/kv-ca")
        self.api.call(
            "POST", f"{self.objects}/secrets", {"metadata": {"name": "kv-ca"}, "data": data}
        )

    def serve(self, node):
        for file, annotation in (("tls.crt", "gpucache/certificate"), ("ca.crt", "gpucache/ca")):
            (self.home / node / file).write_text(self.annotations(node)[annotation])
        config = f'name = "{node}"\nmembership = "{self.url_for("kv-member")}"\n'
        config += f'credentials = "{self.home / node / "tls"}"\n'
        config += acl("controller", "operators") + acl("engine", "default")
        return ForkedServer("16MiB", config=config, listen=f"127.0.0.1:{self.port}")

    def engine_credentials(self):
        (folder := self.home / "engine").mkdir(exist_ok=True)
        for name, data in self.secret("kv-engine").items():
            (folder / name).write_bytes(data)
        return folder


@pytest.fixture
def scene(api, tmp_path):
    return Scene(api, tmp_path)


def intermediate_under(root, key, days):
    """As cert-manager would issue it. Go derives a key's identifier otherwise than Python does."""
    now = datetime.datetime.now(datetime.UTC)
    times = now - datetime.timedelta(1), now + datetime.timedelta(days)
    subject = x509.Name.from_rfc4514_string("CN=kv CA,O=gpucache")
    builder = x509.CertificateBuilder(
        root.certificate.subject, subject, key.public_key(), 1, *times
    )
    builder = builder.add_extension(x509.BasicConstraints(True, None), critical=True)
    builder = builder.add_extension(x509.SubjectKeyIdentifier(b"another method"), critical=False)
    return builder.sign(root.key, hashes.SHA256())


def test_under_an_outside_ca_a_fleet_trusts_only_that_ca_and_follows_its_renewal(scene, caplog):
    controller, root, key = scene.controller(has_outside_ca=True), certify("root"), certify("k").key
    scene.add_pod("a")
    controller.run_round()
    assert "there is no Secret kv-ca yet" in caplog.text
    assert scene.annotations("a") == {}

    scene.put_ca(key, [intermediate_under(root, key, 10), root.certificate])
    controller.run_round()
    with scene.serve("a"):
        controller.run_round()
        round_trip(scene.url, scene.engine_credentials())
        stranger = scene.home / "stranger.pem"
        stranger.write_bytes(
            root.client_credentials("engine") + scene.secret("kv-engine")["ca.crt"]
        )
        with pytest.raises(gpucache.AuthenticationError):
            round_trip(scene.directory.read().shards[0].address, stranger)

        scene.put_ca(key, [renewed := intermediate_under(root, key, 20)])
        controller.run_round()
        assert scene.annotations("a")["gpucache/ca"].encode() == renewed.public_bytes(PEM)
        assert scene.secret("kv-engine")["ca.crt"] == renewed.public_bytes(PEM)
        round_trip(scene.url, scene.engine_credentials())  # The member still has its old files.


def test_certificates_are_renewed_in_their_last_third_and_keys_are_made_once(scene, monkeypatch):
    def certificates():
        own = (scene.home / "controller/tls.crt").read_bytes()
        return [own, scene.secret("kv-engine"), scene.annotations("a")]

    scene.add_pod("a")
    with monkeypatch.context() as earlier:
        earlier.setattr(issuer, "LIFETIME", datetime.timedelta(days=29))
        scene.controller().run_round()
    old, keys = certificates(), [scene.secret("kv-ca"), scene.secret("kv-cold-key")]
    forgotten = {"status": {"initContainerStatuses": None}}
    scene.api.call("PATCH", f"{scene.objects}/pods/a/status", forgotten)
    scene.controller().run_round()
    new = certificates()
    assert all(before != after for before, after in zip(old, new, strict=True))
    scene.controller().run_round()
    assert certificates() == new
    assert [scene.secret("kv-ca"), scene.secret("kv-cold-key")] == keys


def test_each_trouble_is_logged_once_and_holds_nothing_else_up(scene, caplog):
    controller = scene.controller(ClientSecret("lost", "default", "kv-lost"))
    controller.run_round()
    scene.add_pod("a"), scene.add_pod("b", message="no key"), scene.add_pod("n" * 64)
    controller.run_round()
    with scene.serve("a"):
        for _ in range(3):
            controller.run_round()
    assert [each.name for each in scene.directory.read().shards] == ["a"]
    assert scene.secret("kv-engine")
    for trouble in (
        'secrets "kv-lost" is forbidden',
        "no member's pod is on a node",
        "b reported no elliptic-curve public key",
        "a shard's name is up to 63",
        "reaching b failed: another server has its address",
    ):
        assert caplog.text.count(trouble) == 1, caplog.text


@pytest.mark.parametrize(
    ("is_ca", "cause"), [(False, "needs a CA's elliptic-curve key"), (True, "needs O=gpucache")]
)
def test_a_secret_that_is_no_fleet_s_ca_is_reported_and_not_used(scene, caplog, is_ca, cause):
    given = certify("ours", Authority.create(), is_ca=is_ca)
    scene.put_ca(given.key, [given.certificate])
    scene.controller().run_round()
    assert cause in caplog.text
    assert scene.secret("kv-ca")["tls.crt"] == given.certificate.public_bytes(PEM)
    assert scene.secret("kv-engine") == {}


def test_a_member_s_account_may_read_the_snapshot_and_not_publish_one(scene):
    directory = open_directory(scene.url_for("kv-member"))
    assert scene.directory._publish(snapshot_of(1, "a"))
    assert directory.read() == snapshot_of(1, "a")
    with pytest.raises(gpucache.Unavailable, match='cannot update resource "configmaps"'):
        directory._publish(snapshot_of(2, "b"))
