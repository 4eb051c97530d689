"""Runs a command with the words that its user types, and reads its status and output."""

import contextlib
import io
import json
import logging
import signal
import subprocess
import sys
import threading
from unittest import mock

import gpucache
from gpucache.cli.main import main

CONTRACT_FIELDS = {
    "model": "org/model",
    "revision": "one",
    "dtype": "float16",
    "layers": 2,
    "kv_heads": 2,
    "head_dim": 16,
    "block_tokens": 16,
}
_PROGRAM = [sys.executable, "-m", "gpucache.cli.main"]


def contract(**changes):
    return gpucache.EngineBlockContract(**CONTRACT_FIELDS | changes)


def arguments(*words, server=None):
    where = ["--address", server.address, "--credentials", server.credentials] if server else []
    return [*map(str, [*words, *where])]


def words_for(*words, server=None):
    """The command line of a new process, for a test in which the process is the point."""
    return [*_PROGRAM, *arguments(*words, server=server)]


def heed_ctrl_c():
    """A `preexec_fn`. A suite that was started with `&` ignores SIGINT, and its children would."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def command(*words, server=None):
    """Runs the command in this process, and returns what `subprocess.run` would."""
    words, out, err = arguments(*words, server=server), _Pipe(), _Pipe()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), _logging_to(err):
        try:
            status = main(words)
        except SystemExit as end:
            status = end.code
    return subprocess.CompletedProcess(words, status, out.text(), err.text())


def output(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def report(result):
    return json.loads(output(result))


def complaint(result):
    """Returns the one line with which a command failed."""
    assert result.returncode in (1, 2)
    [line] = result.stderr.splitlines()
    assert line.startswith("gpucache")
    return line


class _Pipe(io.TextIOWrapper):
    """Unlike a StringIO, it refuses text that cannot be encoded, as a process's stdout does."""

    def __init__(self):
        super().__init__(io.BytesIO(), "utf-8", write_through=True)

    def text(self):
        return self.buffer.getvalue().decode()


@contextlib.contextmanager
def _logging_to(stream):
    """A new process has no log handler, so a warning that the command leaves unhandled is printed.

    Records from the threads of the test's own clients are left out.
    """
    others = {each.ident for each in threading.enumerate()} - {threading.get_ident()}
    last_resort = logging.StreamHandler(stream)
    last_resort.setLevel(logging.WARNING)
    last_resort.addFilter(lambda record: record.thread not in others)
    with (
        mock.patch.object(logging.root, "handlers", []),
        mock.patch.object(logging, "lastResort", last_resort),
    ):
        yield
