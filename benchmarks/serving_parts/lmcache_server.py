"""LMCache's own server, which its connector for vLLM needs. A child's main thread."""

import math
import subprocess
import sys

from loopback import await_port, free_port

from .sizes import GIB

# Where its kernels do not load, LMCache only warns and copies with torch, which is no fair figure.
_KERNEL_CHECK = "import torch\nif torch.version.cuda: import lmcache.cuda_ops"


class LmcacheServer:
    """It listens on loopback when this returns, and ends with `close` or with the child's group."""

    def __init__(self, host_bytes: int) -> None:
        check = subprocess.run(
            [sys.executable, "-c", _KERNEL_CHECK], capture_output=True, text=True
        )
        if check.returncode:
            why = check.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(f"LMCache's kernels do not load ({why}); build them for this torch")
        port, size_gib = free_port(), host_bytes / GIB
        flags = [
            "--host=127.0.0.1",
            f"--port={port}",
            f"--l1-size-gb={size_gib}",
            f"--l1-init-size-gb={math.ceil(size_gib)}",  # or it would grow while rows are timed
            "--supported-transfer-mode=auto",  # adds the way that an engine on a CPU takes
            "--eviction-policy=LRU",
            # By default it fills 80% of its memory at most, and then evicts a fifth.
            "--eviction-trigger-watermark=0.95",
            "--eviction-ratio=0.1",
            "--disable-observability",
            "--disable-metrics",
        ]
        command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", *flags]
        self._process = subprocess.Popen(command)
        await_port(self._process, port)
        self.options = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
