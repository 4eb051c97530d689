"""docs/kubernetes.md, followed on a real control plane with the real image, under load."""

import json
import re
from pathlib import Path

import pytest
import yaml

from gpucache.membership.opening import open_directory
from tests.deploy.api_server import free_ports, run
from tests.deploy.kubelet import Kubelets
from tests.support.manual import commands, snippets
from tests.support.servers import eventually

pytestmark = [pytest.mark.release, pytest.mark.timeout(3600)]

STEPS = "docs/kubernetes.md#from-nothing-to-a-fleet"
PATIENCE_S = 300


class Release:
    """The manual's release and engines, with little memory, free ports and a cold directory."""

    def __init__(self, api, nodes, home):
        self.api, self.nodes, self._file = api, nodes, home / "values.yaml"
        self.directory = open_directory(api.url_of("gpucache", "gpucache"))
        port, metrics_port = free_ports(2)
        self.values = yaml.safe_load(snippets(STEPS, "yaml")[0].text)
        self.values |= {"hostMemory": "64Mi", "port": port, "metricsPort": metrics_port}
        self.values["config"] = {"cold": {"location": "/var/lib/gpucache/cold"}}

    def helm(self, action, **values):
        self.values |= values
        self._file.write_text(json.dumps(self.values))
        [words] = [w for s in snippets(STEPS, "sh") for w in commands(s.text) if w[0] == "helm"]
        changed = {"install": action, "values.yaml": self._file}
        self.api.command(*(changed.get(each, each) for each in words))

    def await_rollout(self):
        flags = "--namespace=gpucache", f"--timeout={PATIENCE_S}s"
        self.api.command("kubectl", "rollout", "status", "daemonset/gpucache-member", *flags)

    def start_engine(self, writer, node):
        text = snippets(STEPS, "yaml")[1].text.replace(":7380", f":{self.values['port']}")
        spec = yaml.safe_load(text) | {"nodeName": node}
        spec["securityContext"] |= {"runAsUser": 1000, "runAsGroup": 1000}
        [container] = spec["containers"]
        program = Path(__file__).with_name("engine.py").read_text()
        container |= {"image": "gpucache", "command": ["python", "-c", program], "args": []}
        container["env"].append({"name": "WRITER", "value": str(writer)})
        pod = {"metadata": {"name": f"engine-{writer}"}, "spec": spec}
        self.api.call("POST", "/api/v1/namespaces/default/pods", pod)

    def gpucache(self, *words, pod="gpucache-controller"):
        [found] = self.nodes.find(pod)
        return run(*found.command(["gpucache", *words]))

    def statuses(self):
        shards = json.loads(self.gpucache("status", "--json"))["shards"]
        return {each["name"]: each["status"] for each in shards}

    def generations(self):
        return {each["generation"] for each in self.statuses().values()}

    def await_members(self, *names):
        """Returns the epoch in which the fleet has just these."""

        def epoch():
            snapshot = self.directory.read()
            return snapshot and [m.name for m in snapshot.shards] == list(names) and snapshot.epoch

        return wait_for(epoch)

    def check_load(self, epoch):
        """Waits until both engines hit each other's new blocks in this epoch."""
        for pod in wait_for(lambda: len(found := self.nodes.find("engine-")) == 2 and found):
            before = wait_for(lambda pod=pod: counts_of(pod))

            def has_advanced(pod=pod, before=before):
                now, rising = counts_of(pod), ("own_hits", "other_hits", "shared_bytes")
                return now["epoch"] == epoch and all(now[each] > before[each] for each in rising)

            wait_for(has_advanced)
            assert (counts_of(pod)["wrong"], pod.starts) == (0, 1), pod.log.read_text()[-2000:]
        assert self.directory.read().epoch == epoch


def wait_for(condition):
    return eventually(condition, PATIENCE_S, pause_s=0.5)


def counts_of(pod):
    lines = re.findall(r"^\{.*\}$", pod.log.read_text() if pod.log.exists() else "", re.MULTILINE)
    return json.loads(lines[-1]) if lines else None


@pytest.fixture
def release(image, api, tmp_path):
    api.start_controllers()
    with Kubelets(api, image, tmp_path) as nodes:
        nodes.add_node("cpu", labels={})
        nodes.add_node("gpu-a")
        nodes.add_node("gpu-b", taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}])
        yield Release(api, nodes, tmp_path)


def test_a_release_serves_through_upgrades_and_as_nodes_come_and_go(release):
    release.helm("install")
    epoch = release.await_members("gpu-a", "gpu-b")
    assert release.gpucache("status").count("serving") == 2
    assert len({each["cold"]["cluster"] for each in release.statuses().values()}) == 1
    release.start_engine(0, "gpu-a")
    release.start_engine(1, "gpu-b")
    release.check_load(epoch)
    release.gpucache("doctor", "--host-memory=64MiB", pod="engine-0")

    check_a_new_acl_restarts_nobody(release, epoch)
    check_restarts_make_no_epoch(release, epoch)
    check_the_fleet_outlives_its_api_server_snapshot_and_ca(release, epoch)
    check_nodes_join_and_leave(release, epoch + 1)

    release.api.command("helm", "uninstall", "gpucache", "--namespace=gpucache")
    kept = release.api.call("GET", "/api/v1/namespaces/gpucache/secrets")["items"]
    assert [each["metadata"]["name"] for each in kept] == ["gpucache-ca", "gpucache-cold-key"]


def check_a_new_acl_restarts_nobody(release, epoch):
    generations = release.generations()
    tenants = {"batch": {"memory": "8MiB", "connections": 5}}
    release.helm(
        "upgrade",
        engines=[*release.values["engines"], {"name": "batch", "tenant": "batch"}],
        config=release.values["config"] | {"tenants": tenants},
    )
    secret = "/api/v1/namespaces/gpucache/secrets/gpucache-batch"
    wait_for(lambda: release.api.call("GET", secret).get("data"))
    wait_for(lambda: all(each["security"]["reloads"] for each in release.statuses().values()))
    assert [each["security"]["trouble"] for each in release.statuses().values()] == [{}, {}]
    release.gpucache("credentials", "revoke", "--identity=batch")
    assert [each["security"]["revocations"] for each in release.statuses().values()] == [1, 1]
    assert release.generations() == generations
    release.check_load(epoch)


def check_restarts_make_no_epoch(release, epoch):
    def rooms():
        return {each["tiers"]["host"]["room_bytes"] for each in release.statuses().values()}

    secret = "/api/v1/namespaces/default/secrets/gpucache-chat"
    credentials = release.api.call("GET", secret)["data"]
    release.helm("upgrade", hostMemory="96Mi")
    release.await_rollout()
    assert rooms() == {96 << 20}
    release.check_load(epoch)

    release.api.command("helm", "rollback", "gpucache", "--namespace=gpucache")
    release.values["hostMemory"] = "64Mi"
    release.await_rollout()
    assert rooms() == {64 << 20}
    release.check_load(epoch)
    assert release.api.call("GET", secret)["data"] == credentials

    [member] = release.nodes.find("gpucache-member", "gpu-a")
    member.process.kill()
    wait_for(lambda: member.starts == 2)
    release.check_load(epoch)


def check_the_fleet_outlives_its_api_server_snapshot_and_ca(release, epoch):
    generations, [controller] = release.generations(), release.nodes.find("gpucache-controller")
    release.api.stop()
    wait_for(lambda: "listing the pods failed" in controller.log.read_text())
    [engine] = release.nodes.find("engine-0")
    hits = counts_of(engine)["other_hits"]
    wait_for(lambda: counts_of(engine)["other_hits"] > hits + 200)
    release.api.start()

    release.api.call("DELETE", "/api/v1/namespaces/gpucache/configmaps/gpucache")
    assert release.await_members("gpu-a", "gpu-b") == epoch + 1
    release.check_load(epoch + 1)

    members = release.nodes.find("gpucache-member")
    release.api.call("DELETE", "/api/v1/namespaces/gpucache/secrets/gpucache-ca")
    wait_for(lambda: all("took new credentials" in each.log.read_text() for each in members))
    assert release.generations() == generations
    assert controller.starts == 1


def check_nodes_join_and_leave(release, epoch):
    release.helm("upgrade", controller={"graceSeconds": 10})
    for name in ("gpu-c", "gpu-d"):
        release.nodes.add_node(name)
        epoch += 1
        assert release.await_members(*sorted(set(release.nodes.hosts) - {"cpu"})) == epoch
        release.check_load(epoch)

    release.nodes.lose_node("gpu-c")
    assert release.await_members("gpu-a", "gpu-b", "gpu-d") == epoch + 1
    release.check_load(epoch + 1)

    release.api.command("kubectl", "label", "node", "gpu-d", "nvidia.com/gpu.present-")
    assert release.await_members("gpu-a", "gpu-b") == epoch + 2
    release.check_load(epoch + 2)
