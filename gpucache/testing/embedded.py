"""EmbeddedServer: a real server in a child process, for a test, a demo or a benchmark."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Self

from gpucache.base.sizes import parse_size
from gpucache.client.client import Client
from gpucache.client.connecting import connect
from gpucache.errors import ConfigError, Unavailable

_START_S = 120.0
_STOP_S = 30.0


class EmbeddedServer:
    """A server in a child process. It is ready, on a free loopback port, when this returns.

    It ends with its `with` block or with this process. If it cannot start, this raises and leaves
    nothing behind. Any thread may connect, and one thread closes it.

    `config` is the text of a config file. Without `state_dir`, a temporary one is used.
    `cold` is as in `--cold`; its key is in the state directory.
    """

    def __init__(
        self,
        host_memory: int | str = "256MiB",
        gpu_memory: int | str = 0,
        *,
        config: str = "",
        state_dir: str | os.PathLike[str] | None = None,
        listen: str = "127.0.0.1:0",
        cold: str | os.PathLike[str] | None = None,
    ) -> None:
        sizes = {
            "host_memory": parse_size(str(host_memory)),
            "gpu_memory": parse_size(str(gpu_memory)),
        }
        self._scratch = tempfile.TemporaryDirectory(prefix="gpucache-")
        self.state_dir = Path(state_dir or Path(self._scratch.name, "state"))
        self.credentials = self.state_dir / "credentials" / "default.pem"
        config_file = Path(self._scratch.name, "config.toml")
        config_file.write_text(config)
        flags = {
            "config": str(config_file),
            "state_dir": str(self.state_dir),
            "listen": listen,
            "cold": None if cold is None else os.fspath(cold),
            **sizes,
        }
        self._process = self._spawn(flags)
        try:
            self.address = self._await_ready()
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def connect(self, **options: Any) -> Client:
        """`gpucache.connect` with this server's address and default credentials."""
        return connect(self.address, self.credentials, **options)

    def close(self) -> None:
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)  # a test may have stopped it
        try:
            self._process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._process.stdout is not None:
            self._process.stdout.close()
        self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn(self, flags: dict[str, Any]) -> "subprocess.Popen[str]":
        program = [sys.executable, "-m", f"{__package__}._child"]
        command = [*program, json.dumps(flags), str(os.getpid())]
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )

    def _await_ready(self) -> str:
        output, poller = self._process.stdout, select.poll()
        assert output is not None
        poller.register(output, select.POLLIN)
        word, _, rest = (output.readline() if poller.poll(_START_S * 1000) else "").partition(" ")
        if word == "ready":
            return rest.strip()
        if word == "failed":
            raise ConfigError(rest.strip())
        raise Unavailable("the embedded server did not start; its log is on stderr")
