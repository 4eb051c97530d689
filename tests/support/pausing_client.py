"""A client process that pauses with half of a transfer's blocks moved, until it is resumed."""

import contextlib
import ctypes
import dataclasses
import math
import multiprocessing
import os
import signal
import uuid

import pytest

import gpucache
from gpucache.base import linux
from gpucache.store.memory_store import MemoryStore
from gpucache.transport.data_path import Places
from gpucache.transport.host_memory import HostMemory
from gpucache.transport.tcp.lanes import Lanes
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.forked import Forked

CONTRACT = contract_of(256 << 10)
KEYS = chain(CONTRACT, 8, "paused")
EXPIRE = signal.SIGUSR1
_SYS_PIDFD_SEND_SIGNAL = 424
_CLONE_NEWPID = 0x20000000


class PausingClient(contextlib.ExitStack):
    """`call` is "get" or "put". The client has paused when the constructor returns."""

    def __init__(self, server, data_path, call, *, own_pid_namespace=False):
        super().__init__()
        with contextlib.ExitStack() as undo:
            self._pipe, theirs = multiprocessing.Pipe()
            with theirs:
                arguments = (theirs, server.address, server.credentials, data_path, call)
                main = _run_in_pid_namespace if own_pid_namespace else _run
                undo.enter_context(Forked(main, *arguments))
            undo.enter_context(self._pipe)
            if (pid := self._pipe.recv()) is None:
                pytest.skip("making a PID namespace is not permitted here")
            self._pidfd = linux.pidfd(pid)
            self.push(undo.pop_all())
        self.callback(os.close, self._pidfd)
        self.callback(self._kill)

    def send(self, number):
        linux.syscall(_SYS_PIDFD_SEND_SIGNAL, self._pidfd, number, 0, 0)

    def resume(self):
        """Returns the paused call's count, whether its bytes were right, and a later call's."""
        self.send(signal.SIGCONT)
        self._pipe.send(None)
        return self._pipe.recv()

    def _kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.send(signal.SIGKILL)


def expire_leases_on_signal():
    """A ServerProcess's `prepare`. The signal `EXPIRE` then expires all the leases that it has."""
    expire, signals = MemoryStore.expire, []
    signal.signal(EXPIRE, lambda *_: signals.append(math.inf))
    MemoryStore.expire = lambda store, now: expire(store, signals.pop() if signals else now)


def _pause(pipe):
    pipe.send(int(os.readlink("/proc/self")))  # This is the id in the test's namespace.
    pipe.recv()


def _pause_midway_on_lanes(pipe):
    whole = Lanes.move

    def move(self, grant, first, memory, deadline, _is_background):
        Lanes.move = whole
        blocks = memory.size_bytes // grant.block_bytes // 2
        middle = blocks * grant.block_bytes
        assert whole(self, grant, first, memory.window(0, middle), deadline) == blocks
        _pause(pipe)
        rest = memory.window(middle, memory.size_bytes)
        return blocks + whole(self, grant, first + blocks, rest, deadline)

    Lanes.move = move


def _pause_midway_in_a_mapping(pipe):
    whole = HostMemory.copying

    def copying(self, grant, places, deadline):
        def copy(half):
            part = dataclasses.replace(
                grant, positions=grant.positions[half], checks=grant.checks[half]
            )
            with whole(self, part, Places(places.addresses[half], places.on_gpu[half]), deadline):
                pass

        HostMemory.copying, middle = whole, len(grant.positions) // 2
        copy(slice(middle))
        _pause(pipe)
        copy(slice(middle, None))
        return contextlib.nullcontext(len(grant.positions))

    HostMemory.copying = copying


def _run(pipe, address, credentials, data_path, call):
    (_pause_midway_in_a_mapping if data_path == "shared" else _pause_midway_on_lanes)(pipe)
    blocks = blocks_for(CONTRACT, KEYS)
    with gpucache.connect(address, credentials, data_path=data_path, timeout=120) as client:
        cache = client.cache(CONTRACT)
        if call == "put":
            count, right = cache.put(KEYS, blocks), True
        else:
            got = cache.get(KEYS)
            count, right = len(got), got == blocks[: len(got)]
        later = chain(CONTRACT, 2, uuid.uuid4())
        # The first call may be spent on learning that the client was cut off.
        stored = max(cache.put(later, blocks_for(CONTRACT, later)) for _ in range(2))
    pipe.send({"count": count, "right": right, "later": stored})


def _run_in_pid_namespace(pipe, *arguments):
    if ctypes.CDLL(None).unshare(_CLONE_NEWPID) != 0:
        pipe.send(None)
    elif child := os.fork():
        pipe.close()
        os.waitpid(child, 0)
    else:
        assert os.getpid() == 1
        _run(pipe, *arguments)
        os._exit(0)
