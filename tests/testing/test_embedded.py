"""EmbeddedServer's own process, for which most other tests use a fork."""

import contextlib
import os
import select
import subprocess
import sys

import pytest

import gpucache
from gpucache.base import linux
from gpucache.testing import EmbeddedServer

PARENT = """
from gpucache.testing import EmbeddedServer
with EmbeddedServer("16MiB") as server:
    input(f"{server.pid}\\n")
"""


def test_a_server_that_cannot_start_raises_its_reason():
    with pytest.raises(gpucache.ConfigError, match="did you mean 'host_memory'"):
        EmbeddedServer(config="host_memroy = 1")


def test_a_server_ends_when_the_process_that_started_it_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with contextlib.ExitStack() as stack:
        parent = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        )
        stack.callback(os.close, server := linux.pidfd(int(parent.stdout.readline())))
        parent.kill()
        assert select.select([server], [], [], 60)[0] == [server]
