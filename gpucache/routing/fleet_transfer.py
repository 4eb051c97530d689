"""One get or put across its keys' owners: a ShardTransfer for each, side by side."""

import contextlib
import functools

import numpy as np

from gpucache.contract import KEY_BYTES, prefix_length
from gpucache.routing.fan_out import Crew
from gpucache.routing.leases import Call, Mover, ShardTransfer
from gpucache.routing.owners import Leg, Owners, Waves

# A shard that has granted nothing after this share of the time is left out, so that what the
# others have can still be moved. It is above the half for which a shard may keep a request.
_PATIENCE = 0.6


class FleetTransfer:
    """Whoever makes one closes it. It is routed when it starts, however long it was queued."""

    def __init__(self, owners: Owners, crew: Crew, call: Call, keys: bytes) -> None:
        self._owners = owners
        self._crew = crew
        self._call = call
        self._keys = keys
        self._waves: Waves | None = None
        self._parts: list[ShardTransfer] = []

    def ask_early(self) -> None:
        if not self._owners.refreshing:
            self._next_wave()

    def run(self, mover: Mover) -> int:
        if self._waves is None:
            self._owners.await_refresh(self._call.deadline)
            self._next_wave()
        count, is_fill = len(self._keys) // KEY_BYTES, self._call.is_fill
        if self._parts and self._parts[0].leg.positions is None:
            (only,) = self._parts
            wanted = is_fill or self._call.is_final or self._first_miss(count) > 0
            return only.run(mover) if wanted else 0
        good, end = np.zeros(count, np.bool_), count
        while parts := self._parts:
            if not is_fill:
                end = self._first_miss(end)
                parts = [part for part in parts if part.stop_at(end)]
            counts = self._crew.run([functools.partial(part.run, mover) for part in parts])
            for part, moved in zip(parts, counts, strict=True):
                good[part.leg.first(moved)] = True
                if not is_fill and moved < part.leg.size:
                    end = min(end, part.leg.position(moved))
            self._next_wave(end)
        return prefix_length(good)

    def close(self) -> None:
        self._close_parts()
        if self._waves is not None:
            self._waves.close()

    def _next_wave(self, end: int | None = None) -> None:
        self._close_parts()
        self._waves = self._waves or self._owners.waves(self._keys)
        legs: list[Leg] = next(self._waves, [])
        self._parts = [
            ShardTransfer(leg, self._call) for leg in legs if end is None or leg.position(0) < end
        ]
        for part in self._parts:
            part.ask_early()

    def _first_miss(self, end: int) -> int:
        """No block behind a miss is worth moving, so the grants come first."""
        patience = self._call.deadline.share(_PATIENCE)
        unasked = [part for part in self._parts if not part.has_asked]
        self._crew.run([functools.partial(part.ask, patience) for part in unasked])
        for part in self._parts:
            if part.leg.position(0) < end and (miss := part.first_miss(patience)) is not None:
                end = min(end, miss)
        return end

    def _close_parts(self) -> None:
        parts, self._parts = self._parts, []
        with contextlib.ExitStack() as closing:
            for part in reversed(parts):
                closing.callback(part.close)
