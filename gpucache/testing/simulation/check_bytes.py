"""Checks the bytes that a caller is given, and the blocks that a shard reports as hits."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpucache.contract import KEY_BYTES, EngineBlockContract, encode
from gpucache.store.leases import Holder
from gpucache.testing.simulation.shard import SimulatedShard
from gpucache.testing.simulation.world import BLOCK_BYTES, World
from gpucache.transport.wire import messages

Name = tuple[str, bytes, bytes]  # a tenant, a contract and a key
_STAMP_BYTES = 16


class BlockChecker:
    """Makes the blocks for all the engines' puts in a run, and checks what their gets return.

    Every put writes different bytes, so that a block mixed from two puts is detected.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._written: dict[bytes, Name] = {}  # by the stamp that fills the block
        self._returned: list[tuple[bytearray, bytes]] = []

    def new_blocks(
        self, tenant: str, contract: EngineBlockContract, keys: list[bytes]
    ) -> list[bytearray]:
        blocks = []
        for key in keys:
            stamp = hashlib.shake_128(b"%d" % len(self._written)).digest(_STAMP_BYTES)
            self._written[stamp] = (tenant, encode(contract), key)
            blocks.append(bytearray(stamp * (BLOCK_BYTES // _STAMP_BYTES)))
        return blocks

    def got(
        self,
        tenant: str,
        contract: EngineBlockContract,
        keys: list[bytes],
        blocks: Sequence[bytearray | memoryview],
    ) -> None:
        for key, block in zip(keys, map(bytes, blocks), strict=False):
            stamp = block[:_STAMP_BYTES]
            is_whole = block == stamp * (BLOCK_BYTES // _STAMP_BYTES)
            is_its_own = self._written.get(stamp) == (tenant, encode(contract), key)
            self._world.require(is_whole and is_its_own, "a get gave bytes that are not its key's")

    def returned(self, buffers: list[bytearray]) -> None:
        """Overwrite a finished call's buffers, so that any later read or write is detected."""
        for buffer in buffers:
            buffer[:_STAMP_BYTES] = pattern = b"reused".ljust(_STAMP_BYTES)
            self._returned.append((buffer, pattern))

    def finish(self) -> None:
        intact = all(buffer.startswith(pattern) for buffer, pattern in self._returned)
        self._world.require(intact, "a buffer was written after its call had returned")


@dataclass(slots=True)
class _Fill:
    """A fill's blocks, those invalidated since it began, and those that it was granted."""

    names: list[Name]
    voided: set[Name]
    positions: list[int]


class HitChecker:
    """A `Checker` that every hit was committed on this shard, and not invalidated or lost since.

    It knows nothing of eviction, so it never objects to a miss.
    """

    def __init__(self, shard: SimulatedShard) -> None:
        self._shard = shard
        self._world = shard.world
        self._epoch = 0
        self._committed: set[Name] = set()
        self._gone: dict[Name, str] = {}
        self._fills: dict[tuple[str, int], _Fill] = {}
        self._mutations = 0

    def asked(self, holder: Holder, request: messages.Request) -> None:
        self._mutations = self._shard.store.mutations
        if isinstance(request, messages.ReservePut):
            fill = _Fill(list(_names(holder, request.contract, request.keys)), set(), [])
            earlier = self._fills.get((holder.name, request.lease))
            if earlier is None or request.lease not in holder.leases:
                self._fills[holder.name, request.lease] = fill

    def answered(self, holder: Holder, request: messages.Request, reply: messages.Reply) -> None:
        applied = self._shard.store.mutations > self._mutations
        match request, reply:
            case messages.ReservePut(lease=number), messages.Granted(positions=positions):
                self._fills[holder.name, number].positions = _numbers(positions)
            case messages.Commit(lease=number, count=count), messages.Counted() if applied:
                fill = self._fills[holder.name, number]
                self._committed |= {fill.names[i] for i in fill.positions[:count]} - fill.voided
            case messages.Invalidate(contract, keys), messages.Counted(count) if applied:
                self._forget(
                    set(_names(holder, contract, keys[: count * KEY_BYTES])), "invalidated"
                )
            case messages.Get(contract=contract, keys=keys), messages.Granted(count):
                self._hit(list(_names(holder, contract, keys))[:count])
            case messages.Lookup(contracts, keys), messages.Found(present):
                bits = np.unpackbits(np.frombuffer(present, np.uint8), bitorder="little")
                for contract in contracts:
                    pairs = zip(_names(holder, contract, keys), bits.tolist(), strict=False)
                    self._hit([name for name, bit in pairs if bit])

    def settled(self) -> None:
        before, epoch = self._epoch, self._shard.ownership.epoch
        if before == epoch or epoch > len(self._world.published):
            return
        self._epoch = epoch
        names = [*self._committed, *(name for fill in self._fills.values() for name in fill.names)]
        owners = self._world.owners(epoch, b"".join(key for _, _, key in names))
        pairs = zip(names, owners, strict=True)
        missed = epoch > before + 1
        lost = {name for name, owner in pairs if missed or owner != self._shard.name}
        self._forget(lost, "in a slot that was lost")

    def _forget(self, names: set[Name], why: str) -> None:
        self._committed -= names
        self._gone |= dict.fromkeys(names, why)
        for fill in self._fills.values():
            fill.voided |= names

    def _hit(self, names: list[Name]) -> None:
        for name in names:
            if name not in self._committed:
                why = self._gone.get(name, "never committed under that contract")
                self._world.require(False, f"a block that was {why} is a hit")


def _names(holder: Holder, contract: bytes, keys: bytes) -> Iterator[Name]:
    starts = range(0, len(keys), KEY_BYTES)
    return ((holder.tenant, contract, keys[start : start + KEY_BYTES]) for start in starts)


def _numbers(packed: bytes) -> list[int]:
    return list(messages.unpack_numbers(packed).tolist())
