"""Gets and puts with a local server in front of the fleet. They run on the caller's thread."""

import dataclasses
import functools

from gpucache.contract import KEY_BYTES
from gpucache.routing.backfill import Backfills
from gpucache.routing.fan_out import FanOut
from gpucache.routing.fleet_transfer import FleetTransfer
from gpucache.routing.leases import Call, Mover
from gpucache.routing.owners import Owners


class LocalFirstGet:
    """A `LeasePipeline` that reads the local server's prefix, and then the rest from the fleet.

    One thread at a time may call it. If the local server fails, the fleet is asked for all that it
    did not deliver. `close` queues a backfill if the fleet added any blocks.
    """

    def __init__(
        self,
        sources: tuple[Owners, Owners],
        fan_out: FanOut,
        backfills: Backfills,
        call: Call,
        keys: bytes,
    ) -> None:
        local, self._fleet = sources
        self._fan_out = fan_out
        self._backfills = backfills
        self._call = call
        self._keys = keys
        self._current = FleetTransfer(
            local, fan_out, dataclasses.replace(call, is_final=False), keys
        )
        self._to_backfill = b""

    def ask_early(self) -> None:
        self._current.ask_early()

    def run(self, mover: Mover) -> int:
        done = self._current.run(mover)
        if rest := self._keys[done * KEY_BYTES :]:
            self._current.close()
            call = dataclasses.replace(self._call, start=done)
            self._current = FleetTransfer(self._fleet, self._fan_out, call, rest)
            if more := self._current.run(mover):
                done += more
                # The head is included, so that the local server evicts the chain's tail first.
                self._to_backfill = self._keys[: done * KEY_BYTES]
        return done

    def close(self) -> None:
        self._current.close()
        keys, self._to_backfill = self._to_backfill, b""
        if keys:
            self._backfills.request(self._call.contract, keys)


class PutBeside:
    """A `LeasePipeline` that puts to the local server and to the fleet at the same time.

    One thread at a time may call it. The two puts fail independently, and the result is the longer
    of their prefixes.
    """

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
