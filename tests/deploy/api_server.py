"""A real Kubernetes control plane on loopback. Every client is given its address explicitly."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess

import httpx2
import pytest

from tests.support.certificates import LOOPBACK, certify, directory_of
from tests.support.manual import ROOT
from tests.support.servers import eventually

CHART = ROOT / "deploy" / "helm" / "gpucache"
CONTROLLERS = "daemonset,deployment,replicaset,serviceaccount,garbagecollector"


def require(*programs):
    if missing := [each for each in programs if shutil.which(each) is None]:
        pytest.skip(f"no {', '.join(missing)} on PATH: run scripts/ci/install_kubernetes.sh")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{words}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


class ApiServer(contextlib.ExitStack):
    """etcd and kube-apiserver, with RBAC, and the access of an administrator."""

    def __init__(self, home):
        super().__init__()
        require("etcd", "kube-apiserver", "kubectl", "helm")
        self.home, self.kubeconfig = home, home / "kubeconfig"
        self.port, self._etcd_port, peer_port = free_ports(3)
        self.url, token, ca = f"https://127.0.0.1:{self.port}", secrets.token_hex(), certify("CA")
        self.tls = directory_of(home / "tls", certify("api", ca, [LOOPBACK]), ca)
        (home / "tokens").write_text(f"{token},admin,1,system:masters\n")
        self.write_kubeconfig(self.kubeconfig, token)
        self._http = httpx2.Client(
            base_url=self.url,
            verify=ssl.create_default_context(cafile=self.tls / "ca.crt"),
            headers={"Authorization": f"Bearer {token}"},
            trust_env=False,
            timeout=60,
        )
        self.enter_context(self._http)
        client, peer = f"http://127.0.0.1:{self._etcd_port}", f"http://127.0.0.1:{peer_port}"
        try:
            self.spawn(
                "etcd",
                data_dir=home / "etcd",
                listen_client_urls=client,
                advertise_client_urls=client,
                listen_peer_urls=peer,
                initial_advertise_peer_urls=peer,
                initial_cluster=f"default={peer}",
            )
            self.start()
        except BaseException:
            self.close()
            raise

    def start(self):
        self._process = self.spawn(
            "kube-apiserver",
            etcd_servers=f"http://127.0.0.1:{self._etcd_port}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self.port,
            endpoint_reconciler_type="none",
            tls_cert_file=self.tls / "tls.crt",
            tls_private_key_file=self.tls / "tls.key",
            token_auth_file=self.home / "tokens",
            authorization_mode="RBAC",
            service_account_issuer=self.url,
            service_account_key_file=self.tls / "tls.crt",
            service_account_signing_key_file=self.tls / "tls.key",
            service_cluster_ip_range="192.0.2.0/24",
        )
        eventually(self._is_ready, 180, pause_s=0.5)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def start_controllers(self):
        """From here on, workloads get pods, and pods get nodes."""
        require("kube-controller-manager", "kube-scheduler")
        alone = {"kubeconfig": self.kubeconfig, "secure_port": 0, "leader_elect": "false"}
        self.spawn("kube-controller-manager", controllers=CONTROLLERS, **alone)
        self.spawn("kube-scheduler", **alone)

    def spawn(self, program, **flags):
        words = [program, *(f"--{name.replace('_', '-')}={each}" for name, each in flags.items())]
        with (self.home / f"{program}.log").open("a") as log:
            process = subprocess.Popen(words, stdout=log, stderr=log, env=self._environment())
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def url_of(self, namespace, name, kubeconfig=None):
        return f"kubernetes://{namespace}/{name}?kubeconfig={kubeconfig or self.kubeconfig}"

    def write_kubeconfig(self, path, token):
        cluster = {"server": self.url, "certificate-authority": str(self.tls / "ca.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path.write_text(json.dumps(config))
        return path

    def call(self, method, path, body=None):
        """Returns the answer's object, or None if there is no such object."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        answer = self._http.request(method, path, json=body, headers={"Content-Type": kind})
        if answer.status_code == 404:
            return None
        assert answer.is_success, answer.text
        return answer.json()

    def token_of(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    def command(self, program, *words, **options):
        """Runs helm or kubectl at the top of the clone."""
        words = program, f"--kubeconfig={self.kubeconfig}", *words
        return run(*words, env=self._environment(), cwd=ROOT, **options)

    def _environment(self):
        return {"PATH": os.environ["PATH"], "HOME": str(self.home)}

    def _is_ready(self):
        assert self._process.poll() is None, (self.home / "kube-apiserver.log").read_text()[-2000:]
        with contextlib.suppress(httpx2.TransportError):
            return self._http.get("/readyz").is_success
