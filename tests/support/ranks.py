"""Processes that share GPU memory, without torch: each runs the Python that a test sends it."""

import ast
import contextlib
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

from gpucache import vmm
from gpucache.cuda.device import open_labelled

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
    """As the driver counts, for all processes."""
    with (device := open_labelled(vmm.gpus()[gpu])).current():
        return device.free_bytes()


def take_every_fd():
    """Until the result is closed.

    The limit stays above the FDs in use: under it, the poll in the driver's own thread would fail,
    and with that every later call.
    """
    taken, limits = contextlib.ExitStack(), resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 64, limits[1]))
    taken.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    with contextlib.suppress(OSError):
        while True:
            taken.callback(os.close, os.dup(0))
    return taken


class Rank(contextlib.ExitStack):
    """Calling it runs one line there. It gives an expression's value, or raises its error."""

    def __init__(self, **environment):
        super().__init__()
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
            cwd=Path(__file__).parents[2],
        )
        self.enter_context(self.process)
        self.callback(self.process.kill)

    def begin(self, line):
        print(line, file=self.process.stdin, flush=True)

    def result(self):
        worked, value = ast.literal_eval(self.process.stdout.readline())
        if not worked:
            raise RuntimeError(value)
        return value

    def __call__(self, line):
        self.begin(line)
        return self.result()


if __name__ == "__main__":
    names = {"vmm": vmm, "read": read, "write": write, "os": os, "take_every_fd": take_every_fd}
    for line in sys.stdin:
        is_expression = [type(each) for each in ast.parse(line).body] == [ast.Expr]
        try:
            print((True, (eval if is_expression else exec)(line, names)), flush=True)
        except Exception as error:  # noqa: BLE001 - the test raises it
            print((False, repr(error)), flush=True)
