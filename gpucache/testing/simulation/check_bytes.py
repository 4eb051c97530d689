"""Checks the bytes that a caller is given, and the blocks that a shard reports as hits."""

import hashlib
from collections.abc import Sequence, Set
from dataclasses import dataclass

from gpucache.contract import KEY_BYTES, EngineBlockContract, encode, select_keys
from gpucache.store.types import Holder, Lease
from gpucache.testing.simulation.shard import FETCHES, SimulatedShard
from gpucache.testing.simulation.world import BLOCK_BYTES, World
from gpucache.transport.wire import messages

Name = tuple[str, bytes, bytes]  # a tenant, a contract and a key
_STAMP_BYTES = 16


def stamp_of(block: bytearray | memoryview) -> bytes:
    """What tells the bytes of one put from those of any other."""
    return bytes(block[:_STAMP_BYTES])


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
            if stamp[0] % 4:  # As bfloat16, its values have close exponents, so it can be packed.
                stamp = bytes(e & 0x83 | 0x3C if at % 2 else e for at, e in enumerate(stamp))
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
    """A `Checker` that every hit was committed or fetched here, and not invalidated or lost since.

    It knows nothing of eviction, so it never objects to a miss.
    """

    def __init__(self, shard: SimulatedShard) -> None:
        self._shard = shard
        self._world = shard.world
        self._epoch = 0
        self._committed: set[Name] = set()
        self._gone: dict[Name, str] = {}
        self._fills: dict[tuple[str, int], _Fill] = {}
        self._at_start: dict[tuple[Holder, messages.Request], set[Name]] = {}
        self._is_listed = False
        shard.store.on_commit = self._commit
        shard.store.on_invalidate.append(self._invalidate)

    def asked(self, holder: Holder, request: messages.Request) -> None:
        if isinstance(request, messages.Get) and self._shard.member and not request.held:
            self._at_start[holder, request] = set(self._committed)
        if isinstance(request, messages.ReservePut):
            fill = _Fill(names_of(holder.tenant, request.contract, request.keys), set(), [])
            earlier = self._fills.get((holder.name, request.lease))
            if earlier is None or request.lease not in holder.leases:
                self._fills[holder.name, request.lease] = fill

    def begun(self, holder: Holder, request: messages.Request) -> None:
        pass

    def answered(self, holder: Holder, request: messages.Request, reply: messages.Reply) -> None:
        match request, reply:
            case messages.ReservePut(lease=number), messages.Granted(positions=positions):
                self._fills[holder.name, number].positions = _numbers(positions)
            case messages.Get(contract=contract, keys=keys), messages.Granted(count):
                names = names_of(getattr(request, "tenant", holder.tenant), contract, keys)
                # A pin that waited for a fetch may hold blocks that were invalidated meanwhile.
                self._hit(names[:count], unless=self._at_start.pop((holder, request), set()))
            case messages.Lookup(contracts, keys), messages.Found(present, remote=remote):
                count = len(keys) // KEY_BYTES
                bits = messages.unpack_bits(present, count) > messages.unpack_bits(remote, count)
                for contract in contracts:
                    pairs = zip(names_of(holder.tenant, contract, keys), bits.tolist(), strict=True)
                    self._hit([name for name, bit in pairs if bit])
            case messages.Locate([contract], keys, tenant=tenant), messages.Located(here):
                pairs = zip(names_of(tenant or holder.tenant, contract, keys), here, strict=False)
                self._hit([name for name, where in pairs if where])

    def settled(self) -> None:
        before, epoch = self._epoch, self._shard.ownership.epoch
        if before == epoch or epoch > len(self._world.published):
            return
        self._epoch = epoch
        names = [*self._committed, *(name for fill in self._fills.values() for name in fill.names)]
        owners = self._world.owners(epoch, b"".join(key for _, _, key in names))
        pairs = zip(names, owners, strict=True)
        own, was_listed = self._shard.name, self._is_listed
        self._is_listed = any(each.name == own for each in self._world.published[epoch - 1].shards)
        missed = epoch > before + 1 or not (was_listed and self._is_listed)
        lost = {name for name, owner in pairs if missed or not (self._shard.member or owner == own)}
        self._forget(lost, "in a slot that was lost")

    def _commit(self, lease: Lease, count: int) -> None:
        """The store has accepted a commit of a client, or of a fetch."""
        if lease.holder.name.startswith(FETCHES):
            keyspace, keys = lease.keyspace, select_keys(lease.keys, lease.positions[:count])
            new = set(names_of(keyspace.tenant, encode(keyspace.contract), keys))
            self._world.counts["fetched_blocks"] += count
        else:
            fill = self._fills[lease.holder.name, lease.number]
            new = {fill.names[i] for i in fill.positions[:count]} - fill.voided
        new -= set(
            names_of(
                lease.keyspace.tenant,
                encode(lease.keyspace.contract),
                select_keys(lease.keys, lease.skipped),
            )
        )
        for names in (self._committed, *self._at_start.values()):
            names |= new

    def _invalidate(self, tenant: str, contract: EngineBlockContract, keys: bytes) -> None:
        self._forget(set(names_of(tenant, encode(contract), keys)), "invalidated")

    def _forget(self, names: set[Name], why: str) -> None:
        self._committed -= names
        self._gone |= dict.fromkeys(names, why)
        for fill in self._fills.values():
            fill.voided |= names

    def _hit(self, names: list[Name], unless: Set[Name] = frozenset()) -> None:
        for name in names:
            if name not in self._committed and name not in unless:
                why = self._gone.get(name, "never committed under that contract")
                self._world.require(False, f"a block that was {why} is a hit")


def names_of(tenant: str, contract: bytes, keys: bytes) -> list[Name]:
    starts = range(0, len(keys), KEY_BYTES)
    return [(tenant, contract, keys[start : start + KEY_BYTES]) for start in starts]


def _numbers(packed: bytes) -> list[int]:
    return list(messages.unpack_numbers(packed).tolist())
