"""Tells apart different LoRA weights that share a name and a path. The scheduler's thread runs it.

vLLM hashes only an adapter's name and path, and stored blocks outlive the engine. Without this
module, an adapter that was trained again would hit the blocks of its earlier weights.
"""

import contextlib
import hashlib
import os
import time
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class _Files:
    """An adapter's files as they were when they were looked at."""

    digest: bytes  # of their names, sizes and modification times
    changed_ns: int


class Adapters:
    """Remembers the files of each adapter that this engine has used.

    `ConnectorScheduler` calls it on the scheduler's thread. An adapter whose files cannot be read,
    or are newer than the engine, gets a random stamp, so its blocks hit only in this engine. An
    adapter whose weights change while the engine runs stays marked as replaced.
    """

    def __init__(self) -> None:
        self._started_ns = time.time_ns()  # vLLM loads every adapter after this moment.
        self._stamps: dict[tuple[int, str], bytes] = {}
        self._first_seen: dict[tuple[int, str], bytes] = {}
        self._replaced: set[str] = set()

    def stamp(self, adapter: Any) -> bytes:
        """The bytes that a request's keys add to vLLM's hashes, for its `lora_request`."""
        if adapter is None:
            return b""
        if adapter.load_inplace:
            self._replaced.add(adapter.lora_name)
        identity, files = (adapter.lora_int_id, adapter.lora_path), _files_at(adapter.lora_path)
        # vLLM reads the files again whenever it has dropped the adapter, and does not say when.
        if files and self._first_seen.setdefault(identity, files.digest) != files.digest:
            self._replaced.add(adapter.lora_name)
        if identity not in self._stamps:
            if files and files.changed_ns < self._started_ns:
                self._stamps[identity] = files.digest
            else:  # The present files may differ from those that vLLM has read.
                self._stamps[identity] = os.urandom(32)
        return self._stamps[identity]

    def was_replaced(self, adapter: Any) -> bool:
        return adapter is not None and adapter.lora_name in self._replaced


def _files_at(path: str) -> _Files | None:
    path = os.path.expanduser(path)
    with contextlib.suppress(OSError, ValueError):
        if names := sorted(name for name in os.listdir(path) if name.startswith("adapter_")):
            paths = [os.path.join(path, name) for name in names]
            files = [(each.st_size, each.st_mtime_ns) for each in map(os.stat, paths)]
            # A symbolic link that points at other files is a change too, which only lstat sees.
            changes = [stat(each) for each in (path, *paths) for stat in (os.stat, os.lstat)]
            digest = hashlib.sha256(repr((names, files)).encode()).digest()
            return _Files(digest, max(each.st_ctime_ns for each in changes))
    return None
