"""A gpucache server for one engine, and its counters. A child's main thread."""

import collections
import http.client
import time
from contextlib import closing
from dataclasses import dataclass

from loopback import free_port
from prometheus_client.parser import text_string_to_metric_families

from gpucache.testing import EmbeddedServer


@dataclass(frozen=True, slots=True)
class Counters:
    """Totals since the server's start. `moved_blocks` went from one tier to another."""

    saved_bytes: float = 0
    hit_blocks: float = 0
    gpu_tier_hit_blocks: float = 0
    moved_blocks: float = 0


class Server:
    """A real server on loopback, which is watched through its metrics.

    It ends with `close`, or with the process that made it.
    """

    def __init__(self, host_bytes: int, gpu_bytes: int) -> None:
        self._metrics_port = free_port()
        config = f'metrics = "127.0.0.1:{self._metrics_port}"'
        self._server = EmbeddedServer(host_bytes, gpu_bytes, config=config)
        self.options = {
            "address": self._server.address,
            "credentials": str(self._server.credentials),
        }

    def await_memory(self) -> None:
        """The server takes its memory in the background, and nothing is timed during that."""
        while True:
            figures = self._figures()
            if figures["gpucache_memory_bytes"] >= 0.999 * figures["gpucache_room_bytes"]:
                return
            time.sleep(0.1)

    def counters(self) -> Counters:
        figures = self._figures()
        return Counters(
            figures["gpucache_written_bytes_total"],
            figures["gpucache_hit_blocks_total"],
            figures["gpucache_hit_blocks_total", "gpu"],
            figures["gpucache_moved_blocks_total"],
        )

    def close(self) -> None:
        self._server.close()

    def _figures(self) -> collections.Counter:
        """Each metric's sum under its name, and each tier's part under (name, tier)."""
        with closing(http.client.HTTPConnection("127.0.0.1", self._metrics_port)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        figures = collections.Counter()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                figures[sample.name] += sample.value
                figures[sample.name, sample.labels.get("tier")] += sample.value
        return figures
