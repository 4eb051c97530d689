"""Child processes that start in milliseconds, because they are forks of one that has imported
the server. A new interpreter would spend most of a second on those imports at each start."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

from gpucache.testing import EmbeddedServer, _child
from tests.support import fake_gpu

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "gpucache.cold.stores.s3",
        "gpucache.server.monitoring.http",
        "gpucache.server.monitoring.metrics",
        "pytest",  # Each child imports its parent's main module, which may import pytest.
        "tests.support.server_faults",
        "tests.support.server_process",
    ]
)


class Forked(contextlib.AbstractContextManager):
    """Runs a module's function, whose result is the exit code. It is used like a `Popen`.

    The child gets this process's environment, and dies when this process does.
    """

    def __init__(self, function, *args, stderr=None):
        readable, writable = os.pipe()
        self.stdout = open(readable)  # noqa: SIM115
        # A Connection is how multiprocessing passes an FD.
        with (
            Connection(writable) as out,
            Connection(os.dup(stderr.fileno() if stderr else 2)) as err,
        ):
            arguments = (function, args, dict(os.environ), out, err)
            self._process = _CONTEXT.Process(target=_run, args=arguments, daemon=True)
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __exit__(self, *_):
        self.stdout.close()
        self.wait()


class ForkedServer(EmbeddedServer):
    """An EmbeddedServer whose process is a fork. It runs no exit handlers and imports nothing
    afresh, so a test of how a process starts or ends needs the real one."""

    def connect(self, timeout=60, **options):
        """A loaded machine could miss the client's own default."""
        return super().connect(timeout=timeout, **options)

    def _spawn(self, flags):
        return Forked(_child.serve, flags)


def _run(function, args, environment, out, err):
    for connection, fd in ((out, 1), (err, 2)):
        with connection:
            os.dup2(connection.fileno(), fd)
    os.environ.clear()
    os.environ.update(environment)
    if fake_gpu.DIRECTORY_VARIABLE in environment:
        fake_gpu.install_in_child()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    sys.exit(function(*args))


def _die_with_parent():
    multiprocessing.parent_process().join()
    os.kill(os.getpid(), signal.SIGKILL)
