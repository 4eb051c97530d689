"""What the chart renders, and what a real API server and Prometheus make of that."""

import contextlib
import json
import os
import tomllib

import httpx2
import pytest
import yaml

from gpucache.server import settings
from tests.deploy.api_server import CHART, free_ports, require, run
from tests.support.access import reload
from tests.support.manual import ROOT, snippets
from tests.support.servers import eventually, status

pytestmark = pytest.mark.release

MONITORED = {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"team": "a"}}


def render(api, **values):
    """Returns the objects by kind and name."""
    words = "template", "kv", CHART, "--namespace=ours", "--values=-"
    found = yaml.safe_load_all(api.command("helm", *words, input=yaml.safe_dump(values)))
    return {(each["kind"], each["metadata"]["name"]): each for each in found if each}


def test_the_manifest_is_the_chart_s_and_applies(api):
    alone = {"PATH": os.environ["PATH"], "KUBECONFIG": str(api.kubeconfig), "HOME": str(api.home)}
    rendered = run(ROOT / "scripts/render_manifest.sh", env=alone)
    assert rendered == (ROOT / "deploy/kubernetes.yaml").read_text()
    said = api.command("kubectl", "apply", "--validate=strict", "-f", "deploy/kubernetes.yaml")
    assert "secret/gpucache-operator created" in said
    assert "0 chart(s) failed" in api.command("helm", "lint", "--strict", CHART)


def test_the_manuals_router_is_valid(api):
    text = snippets("docs/kubernetes.md#from-nothing-to-a-fleet", "yaml")[3].text
    flags = "--validate=strict", "--dry-run=server", "--filename=-"
    assert "deployment.apps/router created" in api.command("kubectl", "apply", *flags, input=text)


def test_settings_keep_their_types_and_text(api, tmp_path):
    tenant = 'a "tenant" = <ü> \\ {{ .Values }} 😀'
    cold = yaml.safe_load(snippets("docs/kubernetes.md#values", "yaml")[0].text)
    cold["config"] |= {"seal_lanes": False, "leases": {"seconds": 0.5}, "gpu_memory": "8GiB"}
    cold["config"]["tenants"] = {tenant: {"connections": 1000000}}
    engine = {"name": "123", "tenant": tenant, "permissions": ["read"], "contractNamespaces": ["x"]}
    objects = render(api, **cold, engines=[engine], hostMemory="1Ti")
    text = objects["ConfigMap", "kv-config"]["data"]["config.toml"]
    assert tomllib.loads(text)["credentials"] == "/etc/gpucache/tls"
    (tmp_path / "config.toml").write_text(text)
    loaded = settings.load(tmp_path / "config.toml", is_server=False)
    assert (loaded.seal_lanes, loaded.leases.seconds, loaded.host_memory) == (False, 0.5, 1 << 40)
    assert (loaded.tenants[tenant].connections, loaded.cold.size) == (1000000, 20 << 40)
    last = loaded.acl[-1]
    assert (last.identity, last.permissions, last.namespaces) == ("123", {"read"}, {"x"})
    [server] = objects["DaemonSet", "kv-member"]["spec"]["template"]["spec"]["containers"]
    assert server["resources"]["limits"] == {"memory": f"{(1 << 20) + 6144}Mi"}
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in server["env"]
    assert server["envFrom"] == cold["members"]["envFrom"]


def test_an_engine_with_some_namespaces_and_empty_values_give_a_config_that_loads(api, tmp_path):
    config = {"rdma": None, "leases": {"seconds": None}, "tenants": {"gone": None}}
    objects = render(api, config=config, engines=[{"name": "a", "contractNamespaces": ["x"]}])
    text = objects["ConfigMap", "kv-config"]["data"]["config.toml"]
    (tmp_path / "config.toml").write_text(text.replace("credentials =", "#"))
    loaded = settings.load(tmp_path / "config.toml", name="node")
    assert loaded.acl[-1].permissions == {"read", "write", "invalidate"}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"hostMemory": "64"}, "hostMemory"),
        ({"metricsPort": 7380}, "port and metricsPort are the same"),
        ({"hostMemry": "64Gi"}, "hostMemry"),
        ({"engines": [{"name": "a"}, {"name": "a", "namespace": "b"}]}, "name a is taken"),
        ({"engines": [{"name": "ca"}]}, "name ca is taken"),
        ({"engines": [{"name": "a", "permissions": ["operate"]}]}, "permissions"),
        ({"engines": [{"name": "a", "permissions": ["read", "map"]}]}, "a has map"),
        ({"engines": [{"name": "a", "contractNamespaces": ["x*"]}]}, "contractNamespaces"),
        ({"config": {"tenants": {"gone": {}}}}, "gone, which is no engine's tenant"),
        ({"config": {"acl": []}}, "config.acl is set by the chart"),
        ({"monitoring": {"alerts": True}}, "needs monitoring.podMonitor"),
    ],
)
def test_a_wrong_value_is_named(api, values, cause):
    with pytest.raises(AssertionError) as failure:
        render(api, **values)
    assert cause in str(failure.value).partition("Error:")[2]


def test_with_an_issuer_the_controller_waits_for_cert_manager_s_ca(api):
    objects = render(api, certManager={"issuerRef": {"name": "company", "kind": "ClusterIssuer"}})
    certificate = objects["Certificate", "kv-ca"]["spec"]
    assert (certificate["secretName"], certificate["issuerRef"]["name"]) == ("kv-ca", "company")
    [controller] = objects["Deployment", "kv-controller"]["spec"]["template"]["spec"]["containers"]
    assert "--outside-ca" in controller["command"]


def test_prometheus_notices_a_refused_config_and_a_member_that_dies(api, launch, tmp_path):
    require("prometheus")
    objects = render(api, monitoring=MONITORED)
    dashboard = objects["ConfigMap", "kv-dashboard"]
    assert dashboard["data"]["gpucache.json"] == (ROOT / "deploy/grafana.json").read_text()
    assert dashboard["metadata"]["labels"].items() >= {("team", "a"), ("grafana_dashboard", "1")}
    [endpoint] = objects["PodMonitor", "kv-member"]["spec"]["podMetricsEndpoints"]
    server = launch(config='metrics = "127.0.0.1:0"')
    scrape = {"job_name": endpoint["relabelings"][0]["replacement"]}
    scrape["static_configs"] = [{"targets": [status(server)["metrics_address"]]}]
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}}
    config |= {"scrape_configs": [scrape], "rule_files": ["rules"]}
    (tmp_path / "config").write_text(json.dumps(config))
    (tmp_path / "rules").write_text(json.dumps(objects["PrometheusRule", "kv-alerts"]["spec"]))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = {"config.file": tmp_path / "config", "storage.tsdb.path": tmp_path / "data"}
    api.spawn("prometheus", **flags, **{"web.listen-address": address})

    def raised():
        with contextlib.suppress(httpx2.TransportError, json.JSONDecodeError):
            answer = httpx2.get(f"http://{address}/api/v1/rules", trust_env=False).json()
            rules = answer["data"]["groups"][0]["rules"]
            if all(each["health"] == "ok" for each in rules):
                return {each["name"] for each in rules if each["state"] != "inactive"}
        return None

    eventually(lambda: raised() == set(), 120, pause_s=0.5)
    reload(server, "a mistake")
    eventually(lambda: raised() == {"GpucacheReloadFailed"}, 120, pause_s=0.5)
    server.process.kill()
    eventually(lambda: raised() == {"GpucacheMemberDown", "GpucacheNoMembers"}, 120, pause_s=0.5)
