"""The coordinator's hold on one child and on all that the child starts. The main thread."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from . import child
from .model import ModelChoice

_STOP_S = 30.0


class ChildFailed(Exception):
    """A child reported an error, died, or stayed silent for too long."""


class ChildProcess:
    """A process group that runs `child.main`, with its output appended to a log.

    After `receive` has raised, the child is of no more use, and `close` still ends all of it.
    """

    def __init__(self, name: str, choice: ModelChoice, scratch: Path, log_path: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(
            target=_detached, args=(log_path, child.main, far_end, name, choice, scratch)
        )
        self._process.start()
        far_end.close()
        self._is_closed = False

    def send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # the next `receive` says what became of it
            self._pipe.send(message)

    def receive(self, timeout_s: float) -> Any:
        give_up_at = time.monotonic() + timeout_s
        # A process that the child forked may keep the pipe open after the child has died.
        while not self._pipe.poll(1) and self._process.is_alive():
            if time.monotonic() > give_up_at:
                raise ChildFailed(f"it reported nothing for {timeout_s:g} s")
        with contextlib.suppress(EOFError, ConnectionError):
            if self._pipe.poll():
                if isinstance(message := self._pipe.recv(), child.Failed):
                    raise ChildFailed(message.why)
                return message
        self._process.join(_STOP_S)
        raise ChildFailed(f"its process ended with status {self._process.exitcode}")

    def ask_to_stop(self) -> None:
        self._pipe.close()

    def close(self, *, wait: bool = False) -> None:
        """Kills the process group; with `wait`, after the child has had time to end by itself."""
        if self._is_closed:
            return
        self.ask_to_stop()
        if wait:
            self._process.join(_STOP_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # It may not have made its group yet.
        self._process.join()
        self._is_closed = True


def _detached(log_path: Path, main: Callable[..., None], pipe: Connection, *arguments: Any) -> None:
    os.setpgid(0, 0)
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for output in (1, 2):
        os.dup2(log, output)
    main(pipe, *arguments)
