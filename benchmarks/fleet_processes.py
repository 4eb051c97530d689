"""Runs `gpucache cluster up` as a child process, for the fleet's benchmarks."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gpucache

COMMAND = [sys.executable, "-m", "gpucache.cli.main"]


class Fleet(contextlib.ExitStack):
    """Local shards that can be killed and restarted, and that stop when it is closed.

    The main thread calls it. If a process does not start, it stops the others and exits with their
    log.
    """

    def __init__(self, shards: int, room_bytes: int) -> None:
        super().__init__()
        self._state = Path(self.enter_context(tempfile.TemporaryDirectory()))
        flags = ["--shards", shards, "--state-dir", self._state, "--host-memory", room_bytes]
        self._log = self.enter_context((self._state / "log").open("w+"))
        self.snapshot = self._start([*COMMAND, "cluster", "up", *map(str, flags)])[1]
        started = [line.split() for line in (self._state / "log").read_text().splitlines()]
        self.pids = {words[0]: int(words[-1]) for words in started if words[-2:-1] == ["pid"]}
        self.plane = gpucache.ControlPlane(self.snapshot)
        self.members = self.plane.snapshot().shards
        self.credentials = self._state / "credentials" / "default.pem"

    def statuses(self) -> list[dict[str, Any]]:
        words = [*COMMAND, "status", "--json", "--address", self.snapshot]
        return [shard["status"] for shard in json.loads(subprocess.check_output(words))["shards"]]

    def await_memory(self) -> None:
        """Waits until the shards stop allocating in the background, which would slow a figure."""
        before = None
        while before != (
            now := [each["tiers"]["host"]["allocated_bytes"] for each in self.statuses()]
        ):
            before = now
            time.sleep(1)

    def flush(self, address: str) -> None:
        """Empties the one shard at this address."""
        where = ["--address", address, "--credentials", str(self.credentials)]
        subprocess.check_output([*COMMAND, "flush", "--all", *where])

    def kill(self, name: str) -> None:
        os.kill(self.pids[name], signal.SIGKILL)

    def restart(self, name: str) -> None:
        config = self._state / "shards" / name / "config.toml"
        self.pids[name], _ = self._start(
            [sys.executable, "-m", "gpucache.cli.server", "--config", str(config)]
        )

    def _start(self, words: list[str]) -> tuple[int, str]:
        process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=self._log, text=True)
        self.enter_context(process)
        self.callback(process.terminate)
        assert process.stdout is not None
        word, _, where = process.stdout.readline().strip().partition(" ")
        if word != "ready":
            log = (self._state / "log").read_text()
            self.close()
            raise SystemExit(f"{' '.join(words)} did not start:\n{log}")
        return process.pid, where
