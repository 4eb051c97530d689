"""The image by itself, and as a machine on which a bundle is installed."""

import contextlib
import json
import re
import subprocess

import pytest

from tests.deploy.api_server import free_ports, run
from tests.support.manual import snippets

pytestmark = [pytest.mark.release, pytest.mark.timeout(1800)]

EXAMPLE = snippets("README.md", "python")[0].text


@contextlib.contextmanager
def serving(words):
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline().startswith("ready 127.0.0.1:")
            yield
        finally:
            server.terminate()
    assert server.returncode == 0


def test_the_image_serves_by_itself_as_a_user_other_than_root(image):
    def command(*words):
        return image.command(words, {}, image.config["User"], is_read_only=False)

    assert image.config["User"] == "7380:7380"
    with serving(command(*image.config["Cmd"], "--listen=127.0.0.1:0", "--host-memory=64MiB")):
        run(*command("python", "-c", EXAMPLE))
        assert json.loads(run(*command("gpucache", "status", "--json")))["blocks"] == 4


def test_an_installed_bundle_serves_an_engine_of_another_user(image, tmp_path):
    [port] = free_ports(1)
    places = ["/work", "/usr/local/bin", "/etc/gpucache", "/etc/systemd", "/var/lib/gpucache"]
    mounts = [(tmp_path / each.replace("/", "-"), each, False) for each in places]
    for source, _, _ in mounts:
        source.mkdir()
    work, programs, _, units, state = (source for source, _, _ in mounts)

    def command(script, user="0:0", groups=()):
        return image.command(["sh", "-ec", script], {}, user, groups, mounts, is_read_only=False)

    (work / "hosts").write_text(f"127.0.0.1:{port}")
    (programs / "systemctl").write_text('#!/bin/sh\necho systemctl "$@"')
    (programs / "systemctl").chmod(0o755)
    run(*command("gpucache cluster bundle /work/hosts --state-dir /work/fleet --host-memory 64MiB"))
    for _ in range(2):
        said = run(*command("sh /work/fleet/bundles/*/install.sh"))
        assert said == "systemctl daemon-reload\nsystemctl enable --now gpucache\n"
    assert [each.name for each in (state / "private").iterdir()] == ["cold.key"]

    start = re.search("ExecStart=(.*)", (units / "system/gpucache.service").read_text())[1]
    loopback = f"--listen 127.0.0.1:{port} --metrics 127.0.0.1:0"
    (programs / "engine.py").write_text(f"{EXAMPLE}print(client.stats.shared_bytes_read > 0)")
    engine = "set -a; . /etc/gpucache/engine.env; python /usr/local/bin/engine.py"
    with serving(command(f"exec {start} {loopback}", "7380:7380")):
        assert run(*command(engine, "1000:1000", [7380])) == "True\n"
        assert "serving" in run(*command("GPUCACHE_STATE_DIR=/work/fleet gpucache status"))
