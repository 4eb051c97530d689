"""Tells apart different LoRA weights that share a name and a path. The scheduler's thread runs it.

vLLM hashes only an adapter's name and path, and stored blocks outlive the engine. Without this
module, an adapter that was trained again would hit the blocks of its earlier weights.
"""

import os
import time
from collections.abc import Iterable
from typing import Any

from gpucache.engines.vllm.identity.files import files_at


class Adapters:
    """Remembers the files of each adapter that this engine has used.

    `Requests` calls it on the scheduler's thread. An adapter whose files cannot be read, or are
    newer than the engine, gets a random stamp, so its blocks hit only in this engine. An adapter
    whose weights change while the engine runs stays marked as replaced.
    """

    def __init__(self) -> None:
        self._started_ns = time.time_ns()  # vLLM loads every adapter after this moment.
        self._digests: dict[tuple[int, str], bytes | None] = {}
        self._first_seen: dict[tuple[int, str], bytes] = {}
        self._replaced: set[str | int] = set()  # names and ids
        self._random = os.urandom(32)

    def stamp(self, adapter: Any) -> bytes:
        """The bytes that a request's keys add to vLLM's hashes, for its `lora_request`."""
        if adapter is None:
            return b""
        if adapter.load_inplace:
            self._replaced.add(adapter.lora_name)
        identity = adapter.lora_int_id, adapter.lora_path
        files = files_at(adapter.lora_path, "adapter_")
        # vLLM reads the files again whenever it has dropped the adapter, and does not say when.
        if files and self._first_seen.setdefault(identity, files.digest) != files.digest:
            self._replaced.add(adapter.lora_name)
        # Newer files may differ from those that vLLM has read.
        digest = files.digest if files and files.changed_ns < self._started_ns else None
        return self._digests.setdefault(identity, digest) or b"%s%d" % (self._random, identity[0])

    def was_replaced(self, adapter: Any) -> bool:
        return adapter is not None and not self._replaced.isdisjoint(
            [adapter.lora_name, adapter.lora_int_id]
        )

    def after_update(self, replaced_ids: Iterable[int]) -> None:
        """Any adapter that its files do not identify may have new weights now."""
        self._replaced.update(replaced_ids)
        self._random = os.urandom(32)
