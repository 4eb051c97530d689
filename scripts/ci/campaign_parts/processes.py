"""The shards and clients, as processes that can be killed, stopped and started again.

The campaign's main thread and its fault threads use them. A fault holds a process's `lock` for as
long as it acts on that process.
"""

import contextlib
import dataclasses
import json
import os
import random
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

from campaign_parts.records import ClientConfig, Evidence, Footprint, Report, Span
from campaign_parts.relay import Relay
from gpucache.client.connecting import open_shards
from gpucache.errors import Error
from gpucache.transport.wire import messages

WAIT_LIMIT_S = 120.0
_COUNTS_LOCK = threading.Lock()


class Stuck(Exception):
    """A process has died, or something that must follow a fault did not happen in time."""


def until(what: str, done: Callable[[], object]) -> None:
    """Polls `done`. Its errors count as "not yet", because another fault may be under way."""
    give_up_at, why = time.monotonic() + WAIT_LIMIT_S, ""
    while time.monotonic() < give_up_at:
        try:
            if done():
                return
        except (Error, OSError) as error:
            why = f": {error}"
        time.sleep(0.1)
    raise Stuck(f"waited {WAIT_LIMIT_S:.0f} s for {what}{why}")


def segments_of(pid: int) -> set[int]:
    """Returns the inodes of the segments that a process has mapped or open."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in lines if "memfd:gpucache" in line}
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:gpucache" in os.readlink(fd):
                inodes.add(fd.stat().st_ino)
    return inodes


def nixl_pids(status: dict[str, Any]) -> dict[str, int]:
    return rdma["pids"] if (rdma := status["peers"]["rdma"]) else {}


# By default each thread's arena keeps freed megabytes, which would hide a leak or look like one.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "2"}


class Process:
    """A child process that keeps its name and its log across restarts.

    A fault thread calls it while holding `lock`, and the main thread calls it between rounds. An
    exit that nobody asked for is added to the evidence by `end`.
    """

    def __init__(self, name: str, logs: Path, evidence: Evidence) -> None:
        self.name = name
        self.lock = threading.Lock()
        self.log = logs / f"{name}.log"
        self._evidence = evidence
        self._child: subprocess.Popen[bytes] | None = None

    def end(self, how: signal.Signals | None) -> None:
        """Sends the signal, or without one closes stdin. An unexpected exit status is an error."""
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
                child.wait(WAIT_LIMIT_S)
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
        """Leaves out the segments' FDs, which come and go as memory moves between tenants."""
        status = self._proc("status").read_text()
        fields = dict(re.findall(r"^(\w+):\s+(\d+)", status, re.MULTILINE))
        fds = 0
        for fd in self._proc("fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                fds += "memfd:gpucache" not in os.readlink(fd)
        return Footprint(fds, int(fields["Threads"]), int(fields["RssAnon"]) << 10)

    def segments(self) -> set[int]:
        assert self._child is not None
        return segments_of(self._child.pid)

    def flip_bits(self, segments: set[int], rng: random.Random) -> None:
        """Flips one bit in each of the segments with these inodes that the process has open."""
        for link in self._proc("fd").iterdir():
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
                # This holds the file, whose number may pass to another, without opening it.
                stack.callback(os.close, held := os.open(link, os.O_PATH))
                path, about = f"/proc/self/fd/{held}", os.fstat(held)
                if about.st_ino in segments and "memfd:gpucache" in os.readlink(path):
                    stack.callback(os.close, fd := os.open(path, os.O_RDWR))
                    (byte,) = os.pread(fd, 1, at := rng.randrange(about.st_size))
                    os.pwrite(fd, bytes([byte ^ 1 << rng.randrange(8)]), at)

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
                env=os.environ | _MALLOC,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Linux divides busy cores evenly between sessions.
            )
        assert self._child.stdout is not None
        return self._child.stdout


class Shard(Process):
    """A server process. Clients and operators reach it through its relay, whose port is fixed.

    The campaign's own checks connect directly, so that a fault in the relay does not affect them.
    While the process is dead, the relay closes each new connection.
    """

    def __init__(
        self, name: str, logs: Path, evidence: Evidence, flags: list[str], credentials: Path
    ) -> None:
        super().__init__(name, logs, evidence)
        self.relay = Relay()
        self._flags, self._credentials = flags, credentials

    def start(self) -> None:
        words = ["--name", self.name, "--credentials", str(self._credentials), *self._flags]
        with self._spawn("campaign_parts.tethered_server", *words) as output:
            line = output.readline() if select.select([output], [], [], WAIT_LIMIT_S)[0] else b""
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
    """A client process, with a thread that adds its reports to the evidence until it ends.

    Each start has a seed of its own, so that a restarted client does not repeat its calls.
    """

    def __init__(self, name: str, logs: Path, evidence: Evidence, config: ClientConfig) -> None:
        super().__init__(name, logs, evidence)
        self.config = config
        self.at_rest = False
        self._starts = 0
        self._listener: threading.Thread | None = None

    def start(self) -> None:
        self._starts += 1
        config = dataclasses.replace(self.config, seed=f"{self.config.seed} {self._starts}")
        output = self._spawn("campaign_parts.engine", msgspec.json.encode(config).decode())
        self._listener = threading.Thread(target=self._listen, args=[output], daemon=True)
        self._listener.start()

    def end(self, how: signal.Signals | None) -> None:
        super().end(how)
        if self._listener is not None:
            self._listener.join()

    def send(self, command: str) -> None:
        """Sends a command to the process. The command is lost if the process is dead."""
        self.at_rest = False
        if (child := self._child) and child.stdin:
            with contextlib.suppress(BrokenPipeError, ValueError):
                child.stdin.write(f"{command}\n".encode())
                child.stdin.flush()

    def has_come_to_rest(self) -> bool:
        self.require_alive()
        return self.at_rest

    def _listen(self, output: IO[bytes]) -> None:
        evidence = self._evidence
        with output:
            for line in output:
                report = msgspec.json.decode(line, type=Report)
                with _COUNTS_LOCK:
                    evidence.counts.update(report.counts)
                if report.wrong:
                    evidence.wrong.append(f"{self.name}: {report.wrong}")
                if report.error:
                    evidence.errors.append(f"{self.name}: {report.error}")
                if report.slow:
                    evidence.slow.setdefault(self.name, []).append(report.slow)
                self.at_rest |= report.at_rest
