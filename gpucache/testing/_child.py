"""The process behind an EmbeddedServer. It stops when its parent does, however that ends."""

import json
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from gpucache.errors import Error
from gpucache.server import daemon
from gpucache.server.config_file import ConfigFile


def _stop_with_parent(pid: int) -> None:
    while os.getppid() == pid:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)


def serve(flags: dict[str, Any]) -> None:
    config, state_dir = Path(flags.pop("config")), Path(flags.pop("state_dir"))
    logging.basicConfig(level=logging.WARNING, format="gpucache-server: %(message)s")
    try:
        file = ConfigFile(config, state_dir=state_dir, **flags)
        daemon.run(file.load(), lambda address: print(f"ready {address}", flush=True), file)
    except Error as mistake:
        print(f"failed {mistake}", flush=True)
        sys.exit(1)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, args=[int(sys.argv[2])], daemon=True).start()
    serve(json.loads(sys.argv[1]))
