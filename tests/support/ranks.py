"""Processes that share GPU memory, without torch: each runs the Python that a test sends it."""

import ast
import contextlib
import multiprocessing
import os
import resource

import numpy as np
import pytest

from gpucache import vmm
from gpucache.cuda.device import open_labelled
from tests.support.forked import Forked

MIB = 1 << 20


def write(buffer, data):
    source = np.frombuffer(data, np.uint8)
    _copy(buffer, buffer.address, source.ctypes.data, len(data))


def read(buffer, size_bytes=None):
    target = np.empty(size_bytes or buffer.size_bytes, np.uint8)
    _copy(buffer, target.ctypes.data, buffer.address, len(target))
    return target.tobytes()


def _copy(buffer, *piece):
    with (device := open_labelled(buffer.gpu)).current():
        device.copy(*piece, 0)
        device.synchronize(0)


def free_bytes(gpu=0):
    """The GPU's free memory, which every process that uses the GPU changes."""
    with (device := open_labelled(vmm.gpus()[gpu])).current():
        return device.free_bytes()


def take_every_fd():
    """Leaves this process no free FD until the result is closed.

    The limit stays above the FDs in use. With a lower one, the poll in the driver's own thread
    would fail, and so would every later call of the driver.
    """
    taken, limits = contextlib.ExitStack(), resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 64, limits[1]))
    taken.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    with contextlib.suppress(OSError):
        while True:
            taken.callback(os.close, os.dup(1))
    return taken


def failure_of(call, *args, **options):
    """The message of the `Unavailable` that the call must raise."""
    with pytest.raises(vmm.Unavailable) as raised:
        call(*args, **options)
    return str(raised.value)


class Rank(contextlib.ExitStack):
    """Calling it runs one line there. It gives an expression's value, or raises its error."""

    def __init__(self, **environment):
        super().__init__()
        self._pipe, theirs = multiprocessing.Pipe()
        self.enter_context(self._pipe)
        with theirs:
            self.process = self.enter_context(Forked(_run_lines, theirs, environment))
        self.callback(self.process.kill)
        self.pid = self.process.pid

    def begin(self, line):
        self._pipe.send(line)

    def result(self):
        worked, value = self._pipe.recv()
        if not worked:
            raise RuntimeError(value)
        return value

    def __call__(self, line):
        self.begin(line)
        return self.result()


def _run_lines(pipe, environment):
    os.environ.update(environment)
    names = {"vmm": vmm, "read": read, "write": write, "os": os, "take_every_fd": take_every_fd}
    while True:
        line = pipe.recv()
        is_expression = [type(each) for each in ast.parse(line).body] == [ast.Expr]
        try:
            pipe.send((True, (eval if is_expression else exec)(line, names)))
        except Exception as error:  # noqa: BLE001 - the test raises it
            pipe.send((False, repr(error)))
