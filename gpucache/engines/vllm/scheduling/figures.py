"""Gathers the connector's figures until vLLM takes them. It runs on the scheduler's thread."""

import time
from collections import Counter, defaultdict
from typing import Any

from gpucache import Client, Source
from gpucache.engines.vllm.stats import LOAD_SECONDS, SHARDS_DOWN, ClientCounts

_READ_CLIENT_S = 0.5  # A busy engine's steps are too short to read the client's totals in each.


class Figures:
    """What has been counted and timed since the last `take`. The scheduler's thread calls it.

    vLLM takes them after every step, so an idle engine reports nothing.
    """

    def __init__(self, client: Client) -> None:
        self.counts: Counter[str] = Counter()
        self._client_counts = ClientCounts(client)
        self._read_at = 0.0
        self._loads: dict[str, tuple[str, float]] = {}  # each with its source and its start
        self._load_seconds: dict[str, list[float]] = defaultdict(list)

    def on_load(self, request_id: str, source: Source, tokens: int) -> None:
        name = source.name.lower()
        self.counts.update({f"hits.{name}": 1, f"hit_tokens.{name}": tokens})
        self._loads[request_id] = name, time.monotonic()

    def on_loaded(self, request_id: str) -> None:
        """vLLM also tells of other connectors' loads."""
        if load := self._loads.pop(request_id, None):
            self._load_seconds[f"{LOAD_SECONDS}.{load[0]}"].append(time.monotonic() - load[1])

    def take(self, *, is_idle: bool) -> dict[str, Any]:
        taken: dict[str, Any] = {}
        if (now := time.monotonic()) >= self._read_at + _READ_CLIENT_S or is_idle:
            self._read_at, were_down = now, self._client_counts.shards_down
            self.counts.update(self._client_counts.take())
            if were_down or self._client_counts.shards_down:
                taken[SHARDS_DOWN] = self._client_counts.shards_down
        if self.counts or self._load_seconds:
            taken |= {**self.counts, **self._load_seconds}
            self.counts.clear()
            self._load_seconds.clear()
        return taken
