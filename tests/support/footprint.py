"""Counts a process's FDs, threads and mappings, so that a test can see a leak."""

import contextlib
import os
import threading
import time
from pathlib import Path


def fd_count():
    return len(os.listdir("/proc/self/fd"))


def lasting_files(pid):
    """How many FDs it keeps, apart from sockets. One that it opens for a moment does not count."""

    def targets():
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                yield link.name, os.readlink(link)

    first = set(targets())
    time.sleep(0.1)
    return sum(not target.startswith("socket:") for _, target in first & set(targets()))


def client_threads():
    return {each for each in threading.enumerate() if each.name.startswith("gpucache-")}


def mapped_segments():
    return Path("/proc/self/maps").read_text().count("memfd:gpucache")
