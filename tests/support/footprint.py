"""What this process holds of the system's."""

import os
import threading
from pathlib import Path


def fd_count():
    return len(os.listdir("/proc/self/fd"))


def client_threads():
    return {each for each in threading.enumerate() if each.name.startswith("gpucache-")}


def mapped_segments():
    return Path("/proc/self/maps").read_text().count("memfd:gpucache")
