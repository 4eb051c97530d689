"""The gpucache servers of one cache, and what they have saved and served. A child's main thread."""

import collections
import http.client
import time
from contextlib import closing
from dataclasses import dataclass

from fleet_processes import Fleet
from loopback import free_port
from prometheus_client.parser import text_string_to_metric_families

from gpucache.testing import EmbeddedServer
from gpucache.transport.wire.messages import FLUSH_BAR_S

from .caches import Cache
from .link import Link
from .sizes import Sizes

_METRICS_AGE_S = 0.25  # the server answers with the same metrics for this long


@dataclass(frozen=True, slots=True)
class Traffic:
    """What a server did in some span of time."""

    saved_bytes: float  # raw, whichever form the blocks have
    hit_blocks: float
    gpu_tier_hit_blocks: float
    copied_blocks: float = 0  # from another member, which count among the saved bytes too
    packing_ratio: float = 1.0  # of all that it holds at the end


class Server:
    """A real server on loopback, which is watched through its metrics.

    It ends with `close`, or with the process that made it.
    """

    def __init__(self, cache: Cache, sizes: Sizes) -> None:
        gpu_bytes = sizes.gpu_tier_bytes if cache.has_gpu_tier else 0
        self._metrics_port = free_port()
        config = f'metrics = "127.0.0.1:{self._metrics_port}"'
        self._server = EmbeddedServer(sizes.host_bytes, gpu_bytes, config=config)
        port = int(self._server.address.rpartition(":")[2])
        self.link = Link(port, cache.link_bytes_per_s) if cache.has_link else None
        self._stale_until = 0.0
        self._totals = collections.Counter()
        address = (self.link or self._server).address
        options = {"address": address, "credentials": str(self._server.credentials)}
        self.options = [options] * cache.engines

    def await_memory(self) -> None:
        """The server takes its memory in the background, and nothing is timed during that."""
        while True:
            figures = self._figures()
            if figures["gpucache_memory_bytes"] >= 0.999 * figures["gpucache_room_bytes"]:
                return

    def take_traffic(self) -> Traffic:
        """The traffic since the last call. It waits for saves, and for moves between tiers."""
        last, totals = self._totals, self._figures()
        moved, filling = "gpucache_moved_blocks_total", ("gpucache_memory_bytes", "filling")
        while totals[moved] != last[moved] or totals[filling]:
            last, totals = totals, self._figures()
        added, self._totals = totals - self._totals, totals
        return Traffic(
            added["gpucache_written_bytes_total"],
            added["gpucache_hit_blocks_total"],
            added["gpucache_hit_blocks_total", "gpu"],
            packing_ratio=totals["gpucache_packing_ratio"],
        )

    def close(self) -> None:
        if self.link:
            self.link.close()
        self._server.close()

    def _figures(self) -> collections.Counter:
        """Each metric's sum under its name, and its parts under (name, a label's value)."""
        time.sleep(max(0, self._stale_until - time.monotonic()))
        with closing(http.client.HTTPConnection("127.0.0.1", self._metrics_port)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        self._stale_until = time.monotonic() + _METRICS_AGE_S
        figures = collections.Counter()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                figures[sample.name] += sample.value
                for value in sample.labels.values():
                    figures[sample.name, value] += sample.value
        return figures


class Members:
    """A fleet with one member for each engine, which is watched through its status.

    It has the methods of `Server`, and ends with `close`.
    """

    link = None

    def __init__(self, cache: Cache, sizes: Sizes) -> None:
        self._fleet = fleet = Fleet(cache.engines, sizes.host_bytes)
        self.await_memory, self.close = fleet.await_memory, fleet.close
        self._totals = collections.Counter()
        found = {"address": fleet.snapshot, "credentials": str(fleet.credentials)}
        self.options = [{**found, "local": each.address} for each in fleet.members]

    def take_traffic(self) -> Traffic:
        totals = self._figures()
        while totals["filling"]:
            totals = self._figures()
        added, self._totals = totals - self._totals, totals
        return Traffic(added["written"], added["hit"], 0, added["copied"], totals["ratio"])

    def empty(self, index: int) -> float:
        """Empties one member, and returns the moment from which it fetches again."""
        self._fleet.flush(self._fleet.members[index].address)
        return time.monotonic() + FLUSH_BAR_S

    def _figures(self) -> collections.Counter:
        figures = collections.Counter()
        for status in self._fleet.statuses():
            figures["ratio"] = max(figures["ratio"], status["packing_ratio"])
            figures["copied"] += status["peers"]["copied_blocks"]
            figures["filling"] += status["tiers"]["host"]["filling_bytes"]
            for tenant in status["tenants"].values():
                figures["written"] += tenant["written_bytes"]
                figures["hit"] += sum(tenant["hit_blocks"].values())
        return figures
