"""Tells apart the weights that have gone by one adapter's name and path. The scheduler's thread.

vLLM's hashes outlive its process here, and they do not notice an adapter that was trained again.
"""

import contextlib
import hashlib
import os
import time
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class _Files:
    digest: bytes  # of their names, sizes and modification times
    changed_ns: int


class Adapters:
    def __init__(self) -> None:
        self._started_ns = time.time_ns()  # vLLM loads every adapter after this
        self._stamps: dict[tuple[int, str], bytes] = {}
        self._first_seen: dict[tuple[int, str], bytes] = {}
        self._replaced: set[str] = set()

    def stamp(self, adapter: Any) -> bytes:
        """What a request's keys have besides vLLM's hashes. `adapter` is its `lora_request`."""
        if adapter is None:
            return b""
        if adapter.load_inplace:
            self._replaced.add(adapter.lora_name)
        which, files = (adapter.lora_int_id, adapter.lora_path), _files_at(adapter.lora_path)
        # vLLM reads the files again whenever it has dropped the adapter, and does not say when.
        if files and self._first_seen.setdefault(which, files.digest) != files.digest:
            self._replaced.add(adapter.lora_name)
        if which not in self._stamps:
            if files and files.changed_ns < self._started_ns:
                self._stamps[which] = files.digest
            else:  # they may not be the files that vLLM has read
                self._stamps[which] = os.urandom(32)
        return self._stamps[which]

    def was_replaced(self, adapter: Any) -> bool:
        return adapter is not None and adapter.lora_name in self._replaced


def _files_at(path: str) -> _Files | None:
    path = os.path.expanduser(path)
    with contextlib.suppress(OSError, ValueError):
        if names := sorted(name for name in os.listdir(path) if name.startswith("adapter_")):
            paths = [os.path.join(path, name) for name in names]
            files = [(each.st_size, each.st_mtime_ns) for each in map(os.stat, paths)]
            # A link that was pointed elsewhere is a change too.
            changes = [look(each) for each in (path, *paths) for look in (os.stat, os.lstat)]
            digest = hashlib.sha256(repr((names, files)).encode()).digest()
            return _Files(digest, max(each.st_ctime_ns for each in changes))
    return None
