"""The shards and clients, as processes that can be killed, stopped and started again.

A fault holds a process's `lock` while it has its way with it.
"""

import contextlib
import dataclasses
import json
import os
import re
import select
import signal
import ssl
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from campaign_parts.records import Evidence, Footprint, News, Role, Span
from campaign_parts.relay import Relay
from gpucache.client.connecting import open_shards
from gpucache.errors import Error
from gpucache.transport.wire import messages

PATIENCE_S = 120.0
_COUNTING = threading.Lock()


class Stuck(Exception):
    """Something that must happen once the faults are over did not."""


def until(what: str, done: Callable[[], object]) -> None:
    """An operator's call may fail while another fault lasts."""
    give_up_at, why = time.monotonic() + PATIENCE_S, ""
    while time.monotonic() < give_up_at:
        try:
            if done():
                return
        except (Error, OSError) as error:
            why = f": {error}"
        time.sleep(0.1)
    raise Stuck(f"waited {PATIENCE_S:.0f} s for {what}{why}")


class Process:
    def __init__(self, name: str, logs: Path, evidence: Evidence) -> None:
        self.name = name
        self.lock = threading.Lock()
        self.log = logs / f"{name}.log"
        self._evidence = evidence
        self._child: subprocess.Popen[bytes] | None = None

    def end(self, how: signal.Signals | None) -> None:
        """Without a signal, by the end of its stdin. Any exit but the one asked for is an error."""
        child, self._child = self._child, None
        if child is None:
            return
        assert child.stdin is not None
        with contextlib.suppress(BrokenPipeError), child.stdin:
            if how is None:
                child.stdin.close()
            else:
                child.send_signal(how)
            try:
                child.wait(PATIENCE_S)
            except subprocess.TimeoutExpired:
                child.kill()
        if child.wait() != (-signal.SIGKILL if how is signal.SIGKILL else 0):
            self._evidence.errors.append(f"{self.name} ended with status {child.returncode}")

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        assert self._child is not None
        began = time.monotonic()
        self._child.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._child.send_signal(signal.SIGCONT)
            stop = Span("SIGSTOP", began, time.monotonic())
            self._evidence.stops.setdefault(self.name, []).append(stop)

    def footprint(self) -> Footprint:
        """Without segments, which come and go as room moves between tenants: see `segments`."""
        status = self._proc("status").read_text()
        fields = dict(re.findall(r"^(\w+):\s+(\d+)", status, re.MULTILINE))
        fds = 0
        for fd in self._proc("fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                fds += "memfd:gpucache" not in os.readlink(fd)
        return Footprint(fds, int(fields["Threads"]), int(fields["RssAnon"]) << 10)

    def segments(self) -> set[int]:
        """The inodes of those that it has mapped or open."""
        lines = self._proc("maps").read_text().splitlines()
        inodes = {int(line.split()[4]) for line in lines if "memfd:gpucache" in line}
        for fd in self._proc("fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "memfd:gpucache" in os.readlink(fd):
                    inodes.add(fd.stat().st_ino)
        return inodes

    def require_alive(self) -> None:
        if self._child is None or self._child.poll() is not None:
            raise Stuck(f"{self.name} has died; see {self.log.name}")

    def _proc(self, name: str) -> Path:
        assert self._child is not None
        return Path(f"/proc/{self._child.pid}/{name}")

    def _spawn(self, module: str, *words: str) -> IO[bytes]:
        with self.log.open("ab") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", module, *words],
                cwd=Path(__file__).parents[1],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # by which Linux shares out a busy machine
            )
        assert self._child.stdout is not None
        return self._child.stdout


class Shard(Process):
    """Clients and operators reach it through its relay; the campaign's own questions go direct."""

    def __init__(
        self, name: str, logs: Path, evidence: Evidence, flags: list[str], credentials: Path
    ) -> None:
        super().__init__(name, logs, evidence)
        self.relay = Relay()
        self._flags, self._credentials = flags, credentials

    def start(self) -> None:
        words = ["--name", self.name, "--credentials", str(self._credentials), *self._flags]
        with self._spawn("campaign_parts.tethered_server", *words) as output:
            line = output.readline() if select.select([output], [], [], PATIENCE_S)[0] else b""
        if not line.startswith(b"ready "):
            raise Stuck(f"{self.name} did not start; see {self.log.name}")
        self.relay.target_port = int(line.rpartition(b":")[2])

    def end(self, how: signal.Signals | None) -> None:
        self.relay.target_port = None
        super().end(how)

    def status(self, credentials: Path) -> dict[str, Any]:
        self.require_alive()
        address = f"127.0.0.1:{self.relay.target_port}"
        with contextlib.closing(open_shards(address, credentials)) as server:
            status: dict[str, Any] = json.loads(
                server.operate(messages.Status(), messages.Report).json
            )
        return status

    def shows_its_newest_certificate(self) -> bool:
        if (port := self.relay.target_port) is None:
            return False
        shown = ssl.get_server_certificate(("127.0.0.1", port), timeout=10)
        return shown in self._credentials.read_text()


class Client(Process):
    def __init__(self, name: str, logs: Path, evidence: Evidence, role: Role) -> None:
        super().__init__(name, logs, evidence)
        self.role = role
        self.at_rest = False
        self._lives = 0
        self._listener: threading.Thread | None = None

    def start(self) -> None:
        self._lives += 1
        role = dataclasses.replace(self.role, seed=f"{self.role.seed} {self._lives}")
        output = self._spawn("campaign_parts.engine", msgspec.json.encode(role).decode())
        self._listener = threading.Thread(target=self._listen, args=[output], daemon=True)
        self._listener.start()

    def end(self, how: signal.Signals | None) -> None:
        super().end(how)
        if self._listener is not None:
            self._listener.join()

    def order(self, word: str) -> None:
        """One that is dead misses it."""
        self.at_rest = False
        if (child := self._child) and child.stdin:
            with contextlib.suppress(BrokenPipeError, ValueError):
                child.stdin.write(f"{word}\n".encode())
                child.stdin.flush()

    def has_come_to_rest(self) -> bool:
        self.require_alive()
        return self.at_rest

    def _listen(self, output: IO[bytes]) -> None:
        evidence = self._evidence
        with output:
            for line in output:
                news = msgspec.json.decode(line, type=News)
                with _COUNTING:
                    evidence.counts.update(news.counts)
                if news.wrong:
                    evidence.wrong.append(f"{self.name}: {news.wrong}")
                if news.error:
                    evidence.errors.append(f"{self.name}: {news.error}")
                if news.slow:
                    evidence.slow.setdefault(self.name, []).append(news.slow)
                self.at_rest |= news.at_rest
