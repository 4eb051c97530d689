import contextlib
import re
import signal
import socket
import subprocess
import sys

import pytest

from tests.cli.commands import command, complaint, report

# The state directory is the test's own, through GPUCACHE_STATE_DIR.
SERVER = [sys.executable, "-m", "gpucache.cli.server", "--listen", "127.0.0.1:0"]


@contextlib.contextmanager
def running(stop=signal.SIGTERM):
    with subprocess.Popen(SERVER, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline()
        finally:
            server.send_signal(stop)
        assert server.stdout.read() == ""
    assert server.returncode == (-stop if stop == signal.SIGKILL else 0)


def refusal(*flags):
    result = subprocess.run([*SERVER, *flags], capture_output=True, text=True, timeout=60)
    assert result.stdout == ""
    return complaint(result)


def test_a_first_start_needs_no_config_and_prints_one_line():
    with running() as line:
        address = re.fullmatch(r"ready (127\.0\.0\.1:[1-9]\d*)\n", line)[1]
        assert report(command("status", "--json"))["address"] == address


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_credentials_from_before_a_restart_still_work(tmp_path, stop):
    kept = tmp_path / "kept.pem"
    with running(stop):
        kept.write_bytes((tmp_path / "default-state/credentials/default.pem").read_bytes())
    with running():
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
