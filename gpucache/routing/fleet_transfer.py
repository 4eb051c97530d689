"""One get or put across the owners of its keys, on the caller's thread and the fan-out's."""

import contextlib
import functools

import numpy as np

from gpucache.contract import KEY_BYTES, prefix_length
from gpucache.routing.fan_out import FanOut
from gpucache.routing.leases import Call, Mover, ShardTransfer
from gpucache.routing.owners import Owners, PartGroups, ShardPart

# A shard that has granted nothing after this share of the time is left out, so that the others'
# blocks can still move. The share exceeds the half for which a shard may let a request wait.
_GRANT_SHARE = 0.6


class FleetTransfer:
    """A `LeasePipeline` that runs one `ShardTransfer` for each owner, a group of them at a time.

    One thread at a time may call it. The keys are routed by the first `ask_early` or `run`, so a
    transfer that waited in a queue uses the epoch of that moment. A shard that fails ends the
    prefix at its first key that did not move. A get skips the blocks after a miss that it knows of,
    while a put still stores them.
    """

    def __init__(self, owners: Owners, fan_out: FanOut, call: Call, keys: bytes) -> None:
        self._owners = owners
        self._fan_out = fan_out
        self._call = call
        self._keys = keys
        self._part_groups: PartGroups | None = None
        self._transfers: list[ShardTransfer] = []

    def ask_early(self) -> None:
        if not self._owners.refreshing:
            self._next_group()

    def run(self, mover: Mover) -> int:
        if self._part_groups is None:
            self._owners.await_refresh(self._call.deadline)
            self._next_group()
        count, is_fill = len(self._keys) // KEY_BYTES, self._call.is_fill
        if self._transfers and self._transfers[0].part.positions is None:
            (only,) = self._transfers
            wanted = is_fill or self._call.is_final or self._first_miss(count) > 0
            return only.run(mover) if wanted else 0
        good, end = np.zeros(count, np.bool_), count
        while transfers := self._transfers:
            if not is_fill:
                end = self._first_miss(end)
                transfers = [transfer for transfer in transfers if transfer.stop_at(end)]
            counts = self._fan_out.run(
                [functools.partial(transfer.run, mover) for transfer in transfers]
            )
            for transfer, moved in zip(transfers, counts, strict=True):
                good[transfer.part.first(moved)] = True
                if not is_fill and moved < transfer.part.size:
                    end = min(end, transfer.part.position(moved))
            self._next_group(end)
        return prefix_length(good)

    def close(self) -> None:
        self._close_transfers()
        if self._part_groups is not None:
            self._part_groups.close()

    def _next_group(self, end: int | None = None) -> None:
        self._close_transfers()
        self._part_groups = self._part_groups or self._owners.part_groups(self._keys)
        parts: list[ShardPart] = next(self._part_groups, [])
        self._transfers = [
            ShardTransfer(part, self._call)
            for part in parts
            if end is None or part.position(0) < end
        ]
        for transfer in self._transfers:
            transfer.ask_early()

    def _first_miss(self, end: int) -> int:
        """Wait for each shard's first grant, and return where the prefix ends at the latest.

        This comes before any bytes move, because no block after a miss is worth moving.
        """
        deadline = self._call.deadline.share(_GRANT_SHARE)
        unasked = [transfer for transfer in self._transfers if not transfer.has_asked]
        self._fan_out.run([functools.partial(transfer.ask, deadline) for transfer in unasked])
        for transfer in self._transfers:
            if (
                transfer.part.position(0) < end
                and (miss := transfer.first_miss(deadline)) is not None
            ):
                end = min(end, miss)
        return end

    def _close_transfers(self) -> None:
        transfers, self._transfers = self._transfers, []
        with contextlib.ExitStack() as closing:
            for transfer in reversed(transfers):
                closing.callback(transfer.close)
