"""A server's handle on one of its NIXL processes."""

import contextlib
import itertools
import re
import secrets
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Addresses
from gpucache.transport.rdma import orders
from gpucache.transport.rdma.regions import Region, Regions

# A process keeps the address of each segment that it ever had, and each key that it has learnt. So
# it ends after this many of them, and a new one takes its place.
MAX_KEYS = 1 << 16
_COMPLAINT = re.compile(r"(?:UCX +(?:ERROR|FATAL)|Fatal:|^[\w.]+Error:|^E\d{4} [^]]*]) +(.*)")
_READ_TITLE = re.compile(r"\| +remote memory read by ")
# This row of UCX's table has the transports for the longest reads, as in "rc_mlx5/mlx5_0:1".
_LAST_ROW = re.compile(r"\| +\w+\.\.inf +\|[^|]*\|([^|]*)\|")


class NixlProcess:
    """A child process with one NIXL agent. Any thread may call, and no call waits.

    Each order gives a future, which fails with a Fault if the order does or the process ends. A
    read that has failed may still write to its target. `ended` is done once the process has been
    reaped, and from then on nothing touches the memory and none of its keys works.
    """

    def __init__(self, environment: Mapping[str, str], regions: Regions) -> None:
        self.name = secrets.token_hex(16)
        self.is_alive = True  # It is False from the moment of a `kill`.
        self.has_crashed = False  # whether it ended with no `kill`
        self.ended: Future[None] = Future()
        self.transports: frozenset[str] = frozenset()  # those that UCX chose for its reads
        self._regions = regions
        self._lock = threading.RLock()
        self._numbers, self._key_count = itertools.count(1), itertools.count(1)
        self._pending: dict[int, Future[Any]] = {}
        self._registrations: dict[int, Future[orders.Registered]] = {}
        self._complaints: deque[str] = deque(maxlen=2)
        self._sender = ThreadPoolExecutor(1, "gpucache-nixl-orders")
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child", self.name],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                errors="replace",
            )
        self._output = threading.Thread(target=self._read_output, daemon=True)
        self._output.start()
        threading.Thread(target=self._receive, name="gpucache-nixl-answers", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def why_ended(self) -> str:
        return self._explain(f"NIXL's process has ended, with status {self._process.returncode}")

    def register(self, segment: int) -> Future[orders.Registered]:
        """Only the first call for a segment sends an order, and all share its future."""
        with self._lock:
            if known := self._registrations.get(segment):
                return known
            if (region := self._regions.by_id.get(segment)) is None:
                return _failed(f"the segment {segment} is retired")
            self._count_key()
            order = orders.Register(segment, region.size_bytes, region.gpu)
            self._registrations[segment] = registration = self._ask(order, region)
            return registration

    def was_given(self, segment: int) -> bool:
        with self._lock:
            return segment in self._registrations

    def drop(self, segment: int) -> Future[orders.Done]:
        """The segment must have left the regions. Once this is done, its FD is not used again."""
        with self._lock:
            self._registrations.pop(segment, None)
            return self._ask(orders.Drop(segment))

    def learn(self, key: bytes) -> Future[orders.Done]:
        self._count_key()
        return self._ask(orders.Learn(key))

    def read(self, agent: str, runs: Addresses, on_gpu: bool) -> list[Future[orders.Done]]:
        starts = range(0, len(runs), orders.MAX_RUNS)
        batches = (runs[start:][: orders.MAX_RUNS].tobytes() for start in starts)
        return [self._ask(orders.Read(agent, on_gpu, each)) for each in batches]

    def kill(self) -> None:
        self.is_alive = False
        self._process.kill()

    def _count_key(self) -> None:
        if next(self._key_count) > MAX_KEYS:
            self.kill()

    def _ask(self, order: orders.Order, region: Region | None = None) -> Future[Any]:
        with self._lock:
            if not self.is_alive:
                return _failed(self._explain("NIXL's process has ended"))
            answer = self._pending[number := next(self._numbers)] = Future()
            self._sender.submit(self._send, number, order, region)
        return answer

    def _send(self, number: int, order: orders.Order, region: Region | None) -> None:
        try:
            with region.descriptor() if region else contextlib.nullcontext() as fd:
                orders.send(self._socket, number, order, [] if fd is None else [fd])
        except Fault as fault:
            self._conclude(number, orders.Failed(str(fault)))
        except ConnectionError:
            pass  # The process has ended, which `_receive` hears too.
        except OSError:
            self.kill()

    def _conclude(self, number: int, answer: orders.Answer) -> None:
        with self._lock:
            future = self._pending.pop(number)
        if isinstance(answer, orders.Failed):
            future.set_exception(Fault(Cause.UNREACHABLE, self._explain(answer.why)))
        else:
            future.set_result(answer)

    def _receive(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._conclude(*orders.receive(self._socket, orders.ANSWERS)[:2])
        finally:
            with self._lock:
                self.has_crashed = self.is_alive
                self.kill()
            self._process.wait()
            self._sender.shutdown()
            self._output.join()
            self._socket.close()
            for number in list(self._pending):
                self._conclude(number, orders.Failed("NIXL's process has ended"))
            self.ended.set_result(None)

    def _read_output(self) -> None:
        assert self._process.stdout is not None
        is_of_reads = False
        with self._process.stdout as lines:
            for line in lines:
                if complaint := _COMPLAINT.search(line):
                    self._complaints.append(complaint[1][:300])
                is_of_reads = is_of_reads or bool(_READ_TITLE.search(line))
                if is_of_reads and (row := _LAST_ROW.search(line)):
                    self.transports |= set(re.findall(r"\w+/[\w:.-]+", row[1]))
                    is_of_reads = False

    def _explain(self, what: str) -> str:
        return f"{what} ({'; '.join(said)})" if (said := list(self._complaints)) else what


def _failed(why: str) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(Fault(Cause.UNREACHABLE, why))
    return future
