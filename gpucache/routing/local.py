"""A server on the engine's own machine, in front of the fleet: read first, written beside it."""

import dataclasses
import functools

from gpucache.contract import KEY_BYTES
from gpucache.routing.backfill import Backfills
from gpucache.routing.fan_out import FanOut
from gpucache.routing.fleet_transfer import FleetTransfer
from gpucache.routing.leases import Call, Mover
from gpucache.routing.owners import Owners


class LocalFirstGet:
    """The local server's prefix, then the fleet's from its first miss on."""

    def __init__(
        self,
        sources: tuple[Owners, Owners],
        fan_out: FanOut,
        fills: Backfills,
        call: Call,
        keys: bytes,
    ) -> None:
        local, self._fleet = sources
        self._fan_out = fan_out
        self._backfills = fills
        self._call = call
        self._keys = keys
        self._step = FleetTransfer(local, fan_out, dataclasses.replace(call, is_final=False), keys)
        self._to_fill = b""

    def ask_early(self) -> None:
        self._step.ask_early()

    def run(self, mover: Mover) -> int:
        done = self._step.run(mover)
        if rest := self._keys[done * KEY_BYTES :]:
            self._step.close()
            call = dataclasses.replace(self._call, start=done)
            self._step = FleetTransfer(self._fleet, self._fan_out, call, rest)
            if more := self._step.run(mover):
                done += more
                # With its head, so that the local server evicts this chain's tail first too.
                self._to_fill = self._keys[: done * KEY_BYTES]
        return done

    def close(self) -> None:
        self._step.close()
        keys, self._to_fill = self._to_fill, b""
        if keys:
            self._backfills.request(self._call.contract, keys)


class PutBeside:
    def __init__(
        self, targets: tuple[Owners, Owners], fan_out: FanOut, call: Call, keys: bytes
    ) -> None:
        self._fan_out = fan_out
        self._puts = [FleetTransfer(target, fan_out, call, keys) for target in targets]

    def ask_early(self) -> None:
        for put in self._puts:
            put.ask_early()

    def run(self, mover: Mover) -> int:
        return max(self._fan_out.run([functools.partial(put.run, mover) for put in self._puts]))

    def close(self) -> None:
        for put in self._puts:
            put.close()
