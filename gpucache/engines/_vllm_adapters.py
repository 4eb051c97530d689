"""Tells apart the weights that have gone by one adapter's name and path. The scheduler's thread.

vLLM's hashes outlive its process here, and they do not notice an adapter that was trained again.
"""

import contextlib
import hashlib
import os
import time
from typing import Any


class Adapters:
    def __init__(self) -> None:
        self._started_ns = time.time_ns()  # vLLM loads every adapter after this
        self._stamps: dict[tuple[int, str], bytes] = {}
        self._replaced: set[str] = set()

    def stamp(self, adapter: Any) -> bytes:
        """What a request's keys have besides vLLM's hashes. `adapter` is its `lora_request`."""
        if adapter is None:
            return b""
        if adapter.load_inplace:
            self._replaced.add(adapter.lora_name)
        which = (adapter.lora_int_id, adapter.lora_path)
        if which not in self._stamps:
            self._stamps[which] = self._of_files(adapter.lora_path) or os.urandom(32)
        return self._stamps[which]

    def was_replaced(self, adapter: Any) -> bool:
        return adapter is not None and adapter.lora_name in self._replaced

    def _of_files(self, path: str) -> bytes | None:
        """None unless the files that are there now are surely those that vLLM reads."""
        path = os.path.expanduser(path)
        with contextlib.suppress(OSError, ValueError):
            names = sorted(name for name in os.listdir(path) if name.startswith("adapter_"))
            paths = [os.path.join(path, name) for name in names]
            # A link that was pointed elsewhere is a change too.
            changes = [look(each) for each in (path, *paths) for look in (os.stat, os.lstat)]
            if names and all(each.st_ctime_ns < self._started_ns for each in changes):
                files = [(each.st_size, each.st_mtime_ns) for each in map(os.stat, paths)]
                return hashlib.sha256(repr((names, files)).encode()).digest()
        return None
