"""What is in deploy/, and what docs/deploying.md promises."""

import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gpucache.server import settings
from gpucache.version import VERSION
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.manual import check_without_running, text_of
from tests.support.server_process import ServerProcess

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
ENGINE = """
import gpucache
from gpucache.version import VERSION
from tests.support.blocks import blocks_for, chain, contract_of
contract = contract_of()
keys, more = chain(contract, 8), chain(contract, 8, "from the container")
with gpucache.connect(timeout=60) as client:
    cache = client.cache(contract)
    assert cache.get(keys) == blocks_for(contract, keys)
    assert cache.put(more, blocks_for(contract, more)) == 8
    print(client.stats.shared_bytes_read, client.stats.payload_bytes_received)
"""


@pytest.mark.parametrize("name", ["{}/notify", "@{}"], ids=["path", "abstract"])
def test_systemd_hears_of_readiness_life_and_the_stop(tmp_path, monkeypatch, name):
    name = name.format(tmp_path)[-100:] if name[0] != "@" else f"@gpucache-{hash(tmp_path)}"
    monkeypatch.setenv("NOTIFY_SOCKET", name)
    monkeypatch.setenv("WATCHDOG_USEC", "400000")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(name.replace("@", "\0"))
        systemd.settimeout(60)
        with ServerProcess(tmp_path) as server:
            assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", *[b"WATCHDOG=1"] * 2]
            server.process.terminate()
            while systemd.recv(99) != b"STOPPING=1":
                pass
            assert server.exit_code() == 0


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze, which comes with systemd")
    unit = tmp_path / "gpucache.service"
    text = (DEPLOY / unit.name).read_text()
    unit.write_text(text.replace("/opt/gpucache/bin/gpucache-server", sys.executable))
    found = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert [line for line in found.stderr.splitlines() if unit.name in line] == []
    assert found.returncode == 0


def test_the_unit_s_config_loads(tmp_path):
    loaded = settings.load(DEPLOY / "config.toml", socket_group=None)
    assert "RuntimeDirectory=gpucache\n" in (DEPLOY / "gpucache.service").read_text()
    assert loaded.socket.parent == Path("/run/gpucache")


def test_the_manifest_has_this_release_s_image_and_commands_and_a_config_that_loads(tmp_path):
    objects = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    [text] = [each["data"]["config.toml"] for each in objects if each["kind"] == "ConfigMap"]
    (tmp_path / "config.toml").write_text(re.sub("credentials = .*", "", text))
    loaded = settings.load(tmp_path / "config.toml", name="node")
    assert [each.identity for each in loaded.acl] == ["controller", "operator", "engine"]
    for pod in (each["spec"]["template"]["spec"] for each in objects if "spec" in each):
        for container in (*pod.get("initContainers", ()), *pod["containers"]):
            assert container["image"] == f"gpucache:{VERSION}"
            check_without_running(container["command"])


def test_the_alerts_use_metrics_that_the_manual_lists():
    used = re.findall(r"gpucache_(\w+)", (DEPLOY / "helm/gpucache/alerts.yaml").read_text())
    assert (
        used and [each for each in used if f"`{each}`" not in text_of("docs/monitoring.md")] == []
    )


def test_an_engine_in_other_pid_ipc_and_mount_namespaces_takes_the_shared_path(
    server, tmp_path, monkeypatch
):
    unshare = ["unshare", "--pid", "--fork", "--ipc", "--mount", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("`unshare` is missing or not permitted here")
    contract, mounted = contract_of(), tmp_path / "run"
    keys, more = chain(contract, 8), chain(contract, 8, "from the container")
    mounted.mkdir()
    monkeypatch.setenv("GPUCACHE_ADDRESS", server.address)
    monkeypatch.setenv("GPUCACHE_CREDENTIALS", shutil.copy(server.credentials, tmp_path))
    monkeypatch.setenv("GPUCACHE_SOCKET", str(mounted / "shared.sock"))
    steps = [
        ["mount", "--bind", server.state_dir / "socket", mounted],
        ["mount", "-t", "tmpfs", "none", server.state_dir],  # the engine sees nothing else of it
        ["mount", "-t", "tmpfs", "none", "/dev/shm"],
        [sys.executable, "-c", ENGINE],
    ]
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    with server.connect() as client:
        cache = client.cache(contract)
        assert cache.put(keys, blocks_for(contract, keys)) == 8
        printed = subprocess.check_output([*unshare, "sh", "-c", script], cwd=ROOT, text=True)
        assert printed.split() == [str(8 * contract.block_bytes), "0"]
        assert cache.get(more) == blocks_for(contract, more)
