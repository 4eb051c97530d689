"""Looking into a running server, as an operator would."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

from gpucache.client.connecting import open_shards
from gpucache.transport.wire import messages


def operate(server, request):
    with contextlib.closing(open_shards(server.address, server.credentials)) as shards:
        return json.loads(shards.operate(request, messages.Report).json)


def status(server):
    return operate(server, messages.Status())


def freeze(server):
    """Sends SIGSTOP, and returns once every thread of the server has stopped."""

    def is_stopped(thread):
        try:
            return "(stopped)" in (thread / "status").read_text()
        except (FileNotFoundError, ProcessLookupError):  # the thread has ended
            return True

    os.kill(server.pid, signal.SIGSTOP)
    eventually(lambda: all(map(is_stopped, Path(f"/proc/{server.pid}/task").iterdir())))


def eventually(condition, within_s=30, pause_s=0.01):
    """Returns the condition's first true value. The limit only keeps a failure from hanging."""
    give_up_at = time.monotonic() + within_s
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"{condition.__code__} never came true"
        time.sleep(pause_s)
    return value
