"""The line with which an engine's log says that it uses the cache. Any thread."""

import logging
from collections.abc import Sequence

from gpucache import Client, EngineBlockContract
from gpucache.base.sizes import format_size
from gpucache.version import VERSION


def log_start(client: Client, contracts: Sequence[EngineBlockContract]) -> None:
    """`contracts` are those of the engine's ranks and cache groups."""
    stats, first = client.stats, contracts[0]
    where = f"{stats.shards} shards at epoch {stats.epoch}" if stats.epoch else "its server"
    logging.getLogger("gpucache").info(
        "gpucache %s caches %r in the namespace %r on %s, in blocks of %d tokens and %s",
        VERSION,
        first.model,
        first.namespace,
        where,
        first.block_tokens,
        format_size(sum(each.block_bytes for each in contracts)),
    )
