import contextlib
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from gpucache.cli.server import main
from tests.cli.commands import command, complaint, report
from tests.support.forked import Forked

# The state directory is the test's own, through GPUCACHE_STATE_DIR.
FLAGS = ["--listen", "127.0.0.1:0"]
SMALL = [*FLAGS, "--host-memory", "16MiB"]
INSTALLED = Path(sysconfig.get_path("scripts"))


@contextlib.contextmanager
def running(server, stop=signal.SIGTERM):
    with server:
        try:
            yield server.stdout.readline()
        finally:
            server.send_signal(stop)
        assert server.stdout.read() == ""
    assert server.returncode == (-stop if stop == signal.SIGKILL else 0)


def refusal(*flags):
    with tempfile.TemporaryFile("w+") as log:
        with Forked(main, [*FLAGS, *map(str, flags)], stderr=log) as server:
            printed = server.stdout.readline()
            if printed:
                server.kill()
        log.seek(0)
        assert printed == ""
        return complaint(subprocess.CompletedProcess(flags, server.returncode, "", log.read()))


def test_a_first_start_needs_no_config_and_prints_one_line():
    words = [sys.executable, "-m", "gpucache.cli.server", *FLAGS]
    with running(subprocess.Popen(words, stdout=subprocess.PIPE, text=True)) as line:
        address = re.fullmatch(r"ready (127\.0\.0\.1:[1-9]\d*)\n", line)[1]
        assert report(command("status", "--json"))["address"] == address


@pytest.mark.skipif(not (INSTALLED / "gpucache-server").exists(), reason="it is not installed")
def test_the_installed_commands_serve_report_and_refuse():
    def run(name, *words):
        return subprocess.run([INSTALLED / name, *words], capture_output=True, text=True)

    words = [INSTALLED / "gpucache-server", *SMALL]
    with running(subprocess.Popen(words, stdout=subprocess.PIPE, text=True)) as line:
        assert line == f"ready {report(run('gpucache', 'status', '--json'))['address']}\n"
    refused = run("gpucache-server", *FLAGS, "--host-memory", "900TiB")
    assert refused.stdout == ""
    assert "lower --host-memory" in complaint(refused)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_credentials_from_before_a_restart_still_work(tmp_path, stop):
    kept = tmp_path / "kept.pem"
    with running(Forked(main, SMALL), stop):
        kept.write_bytes((tmp_path / "default-state/credentials/default.pem").read_bytes())
    with running(Forked(main, SMALL)):
        assert report(command("status", "--json", "--credentials", kept))["blocks"] == 0


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--bogus\x1b[2J"], r"--bogus\x1b[2J"),
        (["--listen", "7380"], "HOST:PORT"),
        (["--host-memory", "lots"], "512MiB"),
        (["--host-memory", "8"], "give a unit"),
        (["--host-memory", "900TiB"], "lower --host-memory"),
        (["--gpu-memory", "1GiB"], "without --gpu-memory"),
        (["--state-dir", ""], "the path is empty"),
        (["--state-dir", __file__], "another --state-dir"),
        (["--config", "absent.toml"], "No such file"),
    ],
)
def test_a_wrong_flag_gets_one_line(monkeypatch, flags, why):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert why in refusal(*flags)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("host_memroy = 1", "did you mean 'host_memory'"),
        ('credentials = "absent.pem"', "cannot read the credentials"),
        ('credentials = "config.toml"', "not an unencrypted PEM key"),
        ('socket = "config.toml"', "set another socket"),
        ('socket_group = "no-such-group"', "not a group"),
    ],
)
def test_a_wrong_config_gets_one_line(tmp_path, text, why):
    (config := tmp_path / "config.toml").write_text(text)
    assert why in refusal("--config", config)


def test_a_busy_port_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal("--listen", f"127.0.0.1:{taken.getsockname()[1]}")
