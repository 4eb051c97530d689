import contextlib
import threading
import time
import weakref
from types import SimpleNamespace

import pytest

from gpucache.base.threads import SYSTEM
from gpucache.transport.control import connection
from gpucache.transport.control.connection import Control
from tests.support.members import stopped
from tests.support.servers import eventually


class Clock:
    """The clients' clock, which skips the time that they would spend waiting for a hung server.

    Clients connect with `timeout_s`, which no healthy server can miss and no test can sit out. A
    wait that the clock was not told to skip therefore hangs the test.
    """

    timeout_s = 1000

    def __init__(self, monkeypatch):
        self._skipped_s = 0.0
        self._lock = threading.Lock()
        self._controls = weakref.WeakSet()
        self._silent_address = None
        send = Control._send

        def note_and_send(control, *arguments):
            with self._lock:
                self._controls.add(control)
            return send(control, *arguments)

        monkeypatch.setattr(Control, "_send", note_and_send)
        monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=self.now))
        monkeypatch.setattr(SYSTEM, "now", self.now)
        monkeypatch.setattr(SYSTEM, "result", self._result)

    @property
    def timeouts_skipped(self):
        return round(self._skipped_s / self.timeout_s, 1)

    def now(self):
        return time.monotonic() + self._skipped_s

    def skip_to(self, moment):
        with self._lock:
            self._skipped_s = max(self._skipped_s, moment - time.monotonic())
        for control in self._live_controls():
            with control._lock:
                if control.lost is None:
                    control._wake_listener()

    @contextlib.contextmanager
    def skipping_waits_for(self, address):
        self._silent_address = address
        try:
            yield
        finally:
            self._silent_address = None

    @contextlib.contextmanager
    def hung(self, server):
        with stopped(server), self.skipping_waits_for(server.address):
            yield

    def _live_controls(self):
        with self._lock:
            return [each for each in self._controls if each.lost is None]

    def _pending(self, *, silent):
        return [
            request
            for control in self._live_controls()
            if (str(control.address) == self._silent_address) == silent
            for request in list(control._pending.values())
        ]

    def _result(self, future, timeout_s):
        unanswered = self._pending(silent=True)
        if not any(request.future is future for request in unanswered):
            return future.result(timeout_s)
        give_up_at = self.now() + timeout_s
        eventually(lambda: not self._pending(silent=False))
        self.skip_to(min(give_up_at, *(request.overdue_at for request in unanswered)))
        return future.result(max(0, give_up_at - self.now()))


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)
