"""Chooses the holder of new blocks, for a client with no local member. No I/O. Any thread."""

import threading

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import ROUTE_BYTES
from gpucache.routing.routes import NOBODY, Routes

# A shard may be this far over its share, and this many puts more, and still continue a chain.
_SLACK, _SLACK_PUTS = 1.1, 8
_PUTS_REMEMBERED = 256  # for each shard
_PARENTS_REMEMBERED = 4096
_AVOID_S = 1.0


class Placement:
    """What one client has lately sent to each shard of one epoch. Any thread may call.

    Blocks go to the holder of the block before them, so that a conversation lies on few shards.
    They go to the shard furthest below its share if they begin a chain, if they branch from a block
    that was continued before, as from a system prompt, or if that holder is over its share.
    """

    def __init__(self, routes: Routes) -> None:
        self.routes = routes
        self._lock = threading.Lock()
        self._sent = np.zeros(len(routes.addresses))
        self._avoided_until = np.full(len(routes.addresses), -np.inf)
        self._parents: dict[int, None] = {}  # hashes of the blocks that were continued

    def avoid(self, place: int, now: float) -> None:
        """Choose other shards for a moment, since this one has failed a put."""
        self._avoided_until[place] = now + _AVOID_S

    def usable(self, now: float) -> NDArray[np.bool_]:
        return self._avoided_until <= now

    def choose(
        self,
        usable: NDArray[np.bool_],
        first_key: bytes,
        size_bytes: int,
        parent: tuple[int, int] | None,
    ) -> int:
        """Return the holder of a run of new blocks, or `NOBODY` if no shard is usable.

        `parent` is the holder of the block before them, and a hash of that block's name.
        """
        if not usable.any():
            return NOBODY
        weights = self.routes.weights
        with self._lock:
            loads = np.where(usable, self._sent / weights, np.inf)
            mean = self._sent[usable].sum() / weights[usable].sum()
            place = NOBODY
            # A client that has sent nothing cannot tell a conversation from a system prompt.
            if parent and self._is_first_child(parent[1]) and mean:
                allowed = _SLACK * mean + _SLACK_PUTS * size_bytes / weights[parent[0]]
                place = parent[0] if loads[parent[0]] <= allowed else NOBODY
            if place == NOBODY:
                place = self._least_loaded(loads, first_key)
            self._sent *= 1 - 1 / (_PUTS_REMEMBERED * len(weights))
            self._sent[place] += size_bytes
            return place

    def _least_loaded(self, loads: NDArray[np.float64], key: bytes) -> int:
        """The key breaks a tie, so that new clients differ and an engine's ranks agree."""
        tied = np.flatnonzero(loads == loads.min())
        ends = self.routes.weights[tied].cumsum()
        draw = int.from_bytes(key[-ROUTE_BYTES:], "little") % int(ends[-1])
        return int(tied[ends.searchsorted(draw, "right")])

    def _is_first_child(self, parent: int) -> bool:
        is_first = parent not in self._parents
        self._parents.pop(parent, None)
        self._parents[parent] = None
        if len(self._parents) > _PARENTS_REMEMBERED:
            del self._parents[next(iter(self._parents))]
        return is_first
