"""Runs `gpucache-server` until its stdin ends, so that a killed campaign leaves no server."""

import os
import signal
import threading

from gpucache.cli import server


def _die_with_stdin() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_die_with_stdin, daemon=True).start()
    raise SystemExit(server.main())
