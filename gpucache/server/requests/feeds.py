"""Answers an admitted Watch: which blocks came to memory or left it. No I/O. Trio thread.

A feed has only the ends of keys. Whole keys would let a reader get blocks whose prompts it does not
know.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gpucache.contract import KEY_BYTES, EngineBlockContract
from gpucache.errors import Cause, Fault
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import BlockEvent, Change
from gpucache.transport.wire import messages as m

MAX_FEEDS_PER_TENANT = 16


@dataclass(slots=True)
class _Feed:
    """The latest changes in one tenant's namespace. A cursor counts blocks from its beginning."""

    name: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    key_ends: bytearray = field(default_factory=bytearray)
    cursor: int = 0
    last_read: int = 0


class Feeds:
    """A feed for each namespace that a tenant watches. Only the trio thread calls it.

    It knows nothing of the watchers. One that has fallen behind, or whose feed is gone, is told of
    a gap, and asks about its keys again. A feed ends once it has left every watcher behind.
    """

    def __init__(self, store: MemoryStore) -> None:
        self._store = store
        self._feeds: dict[str, dict[str, _Feed]] = {}  # by tenant, then in order of use

    def answer(
        self, tenant: str, contracts: Sequence[EngineBlockContract], keys: bytes, request: m.Watch
    ) -> m.Watched:
        """`keys` are those that were admitted."""
        if len({each.namespace for each in contracts}) > 1:
            raise Fault(Cause.INVALID, "the contracts of a watch must have one namespace")
        feed = self._feed(tenant, contracts[0].namespace)
        behind_bytes = (feed.cursor - request.cursor) * m.KEY_END_BYTES
        has_gap = request.feed != feed.name or not 0 <= behind_bytes <= len(feed.key_ends)
        changed = b"" if has_gap else bytes(feed.key_ends[len(feed.key_ends) - behind_bytes :])
        feed.last_read, holds = feed.cursor, self._store.contents.holds
        held = np.all([holds(tenant, each, keys, even_suspended=True) for each in contracts], 0)
        return m.Watched(feed.name, feed.cursor, changed, has_gap, len(held), m.pack_bits(held))

    def _feed(self, tenant: str, namespace: str) -> _Feed:
        if not self._feeds:  # A server that nobody has watched pays nothing.
            self._store.events.listen(self._note)
        own = self._feeds.setdefault(tenant, {})
        own[namespace] = feed = own.pop(namespace, None) or _Feed()
        if len(own) > MAX_FEEDS_PER_TENANT:
            del own[next(iter(own))]
        return feed

    def _note(self, event: BlockEvent) -> None:
        own = self._feeds.get(event.keyspace.tenant, {})
        feed = own.get(namespace := event.keyspace.contract.namespace)
        if feed is None or event.change is Change.MOVED:
            return
        feed.cursor += len(event.keys) // KEY_BYTES
        if feed.cursor - feed.last_read > m.MAX_FEED_BLOCKS:
            del own[namespace]
            return
        keys = np.frombuffer(event.keys, np.uint8).reshape(-1, KEY_BYTES)
        feed.key_ends += keys[:, -m.KEY_END_BYTES :].tobytes()
        del feed.key_ends[: -m.MAX_FEED_BLOCKS * m.KEY_END_BYTES]
