"""The process that runs one NIXL agent for a server. It ends when the server's socket closes."""

import contextlib
import ctypes
import os
import resource
import select
import signal
import socket
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucache.cuda.device import open_labelled
from gpucache.memory.mappings import GpuMapping, HostMapping, Mapping, import_gpu
from gpucache.transport.rdma import orders
from gpucache.transport.rdma.agent import Agent

# NIXL gives no notice of a read's end. The pause between looks grows with the time since the last.
_LEAST_PAUSE_S, _MOST_PAUSE_S, _PAUSE_SHARE = 200e-6, 0.02, 1 / 16
_LINE_BUFFERED = 1


class Child:
    """Carries out orders in turn, and answers each. The process's main thread runs it.

    An order that fails is answered `Failed`, and the others go on.
    """

    def __init__(self, sock: socket.socket, agent: Agent) -> None:
        self._socket, self._agent = sock, agent
        self._mappings: dict[int, Mapping] = {}
        self._reads: dict[str, deque[tuple[int, Any]]] = defaultdict(deque)  # by agent, in order
        self._answered_at = time.monotonic()

    def run(self) -> None:
        while True:
            pause_s = (time.monotonic() - self._answered_at) * _PAUSE_SHARE
            pause_s = min(max(pause_s, _LEAST_PAUSE_S), _MOST_PAUSE_S)
            if select.select([self._socket], [], [], pause_s if self._reads else None)[0]:
                number, order, fds = orders.receive(self._socket, orders.ORDERS)
                with self._failure_answered(number):
                    self._carry_out(number, order, fds)
                for fd in fds:
                    os.close(fd)
            for agent, reads in list(self._reads.items()):
                while reads and self._has_ended(*reads[0]):
                    reads.popleft()
                if not reads:
                    del self._reads[agent]

    def _carry_out(self, number: int, order: orders.Order, fds: list[int]) -> None:
        match order:
            case orders.Register():
                self._answer(number, self._register(order, *fds))
            case orders.Drop(segment):
                if mapping := self._mappings.pop(segment, None):
                    self._agent.deregister(*_extent(mapping))
                    # Not every transport checks keys, so no later segment may get this address.
                    mapping.vacate()
                self._answer(number, orders.Done())
            case orders.Learn(key):
                self._agent.learn(key)
                self._answer(number, orders.Done())
            case orders.Read(agent, on_gpu, runs):
                self._answered_at = time.monotonic()
                table = np.frombuffer(runs, np.int64).reshape(-1, 3)
                read = self._agent.start_read(agent, table, on_gpu)
                self._reads[agent].append((number, read))

    def _register(self, order: orders.Register, fd: int) -> orders.Registered:
        with contextlib.ExitStack() as using:
            mapping: Mapping
            if order.gpu is None:
                mapping = HostMapping(fd, order.size_bytes)
                mapping.populate()
            else:
                using.enter_context((device := open_labelled(order.gpu)).current())
                mapping = import_gpu(fd, order.size_bytes, device, None)
            try:
                key = self._agent.register(*_extent(mapping))
            except Exception:
                mapping.close()
                raise
        self._mappings[order.segment] = mapping
        return orders.Registered(mapping.address, key)

    def _has_ended(self, number: int, read: Any) -> bool:
        with self._failure_answered(number):
            if not self._agent.finish(read):
                return False
            self._answer(number, orders.Done())
        return True

    @contextlib.contextmanager
    def _failure_answered(self, number: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - NIXL's exceptions have no base of their own
            self._answer(number, orders.Failed(str(error)))

    def _answer(self, number: int, answer: orders.Answer) -> None:
        orders.send(self._socket, number, answer, [])
        self._answered_at = time.monotonic()


def _extent(mapping: Mapping) -> tuple[int, int, bool]:
    return mapping.address, mapping.size_bytes, isinstance(mapping, GpuMapping)


def main(name: str) -> None:
    # A signal to the server's whole process group must not end reads while the server drains.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core would have every tenant's blocks.
    resource.setrlimit(resource.RLIMIT_MEMLOCK, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1:] * 2)
    libc = ctypes.CDLL(None)  # The server reads what UCX prints.
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, 0)
    child = Child(socket.socket(fileno=sys.stdin.fileno()), Agent(name))
    with contextlib.suppress(EOFError, ConnectionError):
        child.run()
    os._exit(0)  # UCX's own clean-up may wait for other agents.


if __name__ == "__main__":
    main(sys.argv[1])
