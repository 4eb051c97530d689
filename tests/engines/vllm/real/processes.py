"""Starts processes that have vLLM imported already. The test's thread runs it.

Importing vLLM takes most of a tiny engine's start. So one process imports it, by way of
in_process.py, and every engine is a fork of that process, which itself never runs a model.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import cloudpickle

HANG_LIMIT_S = 600
ON_GPU = os.environ.get("VLLM_TARGET_DEVICE") != "cpu" and Path("/dev/nvidiactl").exists()
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",  # OpenMP's threads do not survive a fork.
    "NUMBA_NUM_THREADS": "1",  # Otherwise the search for ngrams raises OpenMP's number again.
    "NUMBA_DISABLE_JIT": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHDYNAMO_DISABLE": "1",  # Even an eager engine would compile some of its functions.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # The tests send functions to their own engines.
    "PYTHONUNBUFFERED": "1",
    "PYTHONWARNINGS": "ignore:resource_tracker",  # It removes what a killed engine leaves.
}


class Failed(Exception):
    """A function raised in another process, or that process ended. The text has the log's end."""


class Process:
    """A fresh process that runs the functions that it is sent, one after another.

    One thread calls it. A function that raises leaves it running. `close` ends it, together with
    the processes that it started, and the log can still be read afterwards.
    """

    def __init__(self, environment=()):
        context = _fork_server()
        self._connection, theirs = context.Pipe()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - lives as long as this object
        arguments = theirs, self._log.name, dict(environment)
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def send(self, function, *arguments, **keywords):
        """Starts a function, whose result `receive` gives."""
        self._connection.send_bytes(cloudpickle.dumps((function, arguments, keywords)))

    def receive(self):
        try:
            if not self._connection.poll(HANG_LIMIT_S):
                raise Failed(f"the process hangs:\n{self.log()[-8000:]}")
            succeeded, result = cloudpickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            succeeded, result = False, "the process ended"
        if not succeeded:
            raise Failed(f"{result}\nThe log ends with:\n{self.log()[-8000:]}")
        return result

    def run(self, function, *arguments, **keywords):
        self.send(function, *arguments, **keywords)
        return self.receive()

    def has_result(self):
        return self._connection.poll()

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def close(self):
        if not self._connection.closed:
            self._connection.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.kill()  # It may not have made its process group yet.
            self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["in_process"])
    # Before Python 3.13, the server does not get this process's `sys.path`.
    with mock.patch.dict(os.environ, ENVIRONMENT, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    return context


def _serve(connection, log_path, environment):
    os.setsid()
    with open(log_path, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(environment)
    try:
        while True:
            message = connection.recv_bytes()
            try:
                function, arguments, keywords = cloudpickle.loads(message)
                reply = cloudpickle.dumps((True, function(*arguments, **keywords)))
            except Exception:  # noqa: BLE001 - the test's process raises it
                reply = cloudpickle.dumps((False, traceback.format_exc()))
            connection.send_bytes(reply)
    finally:  # The tests have ended without closing this process.
        os.killpg(0, signal.SIGKILL)
