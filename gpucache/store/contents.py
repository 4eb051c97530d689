"""Says what is in memory, and records uses that take no lease. Trio thread."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucache.base.attributes import ATTRIBUTES, Attributes
from gpucache.contract import KEY_BYTES, EngineBlockContract, select_keys
from gpucache.store.blocks import Blocks
from gpucache.store.cleanup import KeySweep
from gpucache.store.keyspaces import Keyspace, keys_of
from gpucache.store.reuse import Use
from gpucache.store.slots import Placement

Flags = NDArray[np.bool_]  # one for each key


class Described(NamedTuple):
    """For each key, whether its block is in memory and is to stay valid, and what it has if so."""

    here: Flags
    attributes: Attributes
    is_packed: Flags
    checksums: NDArray[np.uint32]


class Contents:
    """The store's queries. The server calls it on the trio thread, and no call fails.

    No call changes which blocks can be found, though a block that has expired is dropped when it is
    asked for. Only `use` and `touch` change the order of eviction.
    """

    def __init__(self, blocks: Blocks, sweep: KeySweep) -> None:
        self._blocks = blocks
        self._sweep = sweep

    def __len__(self) -> int:
        return len(self._blocks.index)

    def now_ms(self) -> int:
        """The Unix time by which blocks expire."""
        return self._blocks.now_ms()

    # Keyspaces

    def keyspaces(self) -> Iterator[Keyspace]:
        return iter(self._blocks.keyspaces)

    def find_keyspace(self, tenant: str, contract: EngineBlockContract) -> Keyspace | None:
        return self._blocks.keyspaces.find(tenant, contract)

    def keyspace(self, tenant: str, contract: EngineBlockContract) -> Keyspace:
        """The contract's keyspace, made if need be. Past the tenant's limit it is not `current`."""
        # No block has the id 0, so all of that one's will miss.
        return self._blocks.keyspaces.use(tenant, contract) or Keyspace(0, tenant, contract)

    def is_current(self, keyspace: Keyspace) -> bool:
        """Whether blocks can be stored in it. A flush, or the limit on keyspaces, ends that."""
        return keyspace in self._blocks.keyspaces

    # Blocks

    def contains(
        self,
        tenant: str,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
        elsewhere: Callable[[Keyspace, bytes, Flags], None] | None = None,
    ) -> Flags:
        """Whether every contract has each key. It counts as a lookup.

        `elsewhere` sets the flags of the blocks that are stored outside memory.
        """
        present = np.ones(len(keys) // KEY_BYTES, np.bool_)
        for contract in contracts:
            keyspace = self._blocks.keyspaces.use(tenant, contract)
            if keyspace is None:
                return np.zeros_like(present)
            found = self._blocks.find(keyspace.names(keys)) >= 0
            if elsewhere is not None:
                elsewhere(keyspace, keys, found)
            self._count_lookup(keyspace, keys, found)
            present &= found
        return present

    def holds(
        self,
        tenant: str,
        contract: EngineBlockContract,
        keys: bytes,
        *,
        even_suspended: bool = False,
    ) -> Flags:
        """Whether each key's block can be found in memory. Nothing is counted."""
        if (keyspace := self.find_keyspace(tenant, contract)) is None:
            return np.zeros(len(keys) // KEY_BYTES, np.bool_)
        find = self._blocks.find_anywhere if even_suspended else self._blocks.find
        return find(keyspace.names(keys)) >= 0

    def missing(self, tenant: str, contract: EngineBlockContract, keys: bytes) -> NDArray[np.int64]:
        """The positions of the keys that a fill would have to store."""
        return np.flatnonzero(~self.holds(tenant, contract, keys, even_suspended=True))

    def describe(self, keyspace: Keyspace, keys: bytes) -> Described:
        names, attributes = keyspace.names(keys), np.zeros(len(keys) // KEY_BYTES, ATTRIBUTES)
        rows = self._blocks.find_anywhere(names)
        here = (rows >= 0) & ~self._sweep.covers(names) & self.is_current(keyspace)
        slots = self._blocks.slots
        attributes[here] = slots.attributes[rows[here]]
        return Described(
            here, attributes, slots.is_packed[rows] & here, slots.checksum[rows] * here
        )

    @contextlib.contextmanager
    def holding(self, keyspace: Keyspace, keys: bytes) -> Iterator[Placement]:
        """Hold blocks while the server copies them. Only one such copy may be under way at a time.

        `describe` must just have found them all.
        """
        rows = self._blocks.index.find(keyspace.names(keys))
        assert (rows >= 0).all()
        with self._blocks.holding(rows):
            yield self._blocks.slots.placement(rows, self._blocks.stored_bytes(rows))

    def first_key(self, keyspace: Keyspace) -> bytes:
        """One of its blocks' keys. It is always the same, so repeated calls cannot list them."""
        slots = self._blocks.slots
        return keys_of(slots.name[[(slots.keyspace == keyspace.id).argmax()]])

    def scan(self, cursor: int, count: int) -> tuple[list[tuple[Keyspace, bytes]], int | None]:
        """The keys in the next `count` slots, and the cursor after them. It is 0 at first.

        A block that is stored or moved during a scan may be left out.
        """
        slots, end = self._blocks.slots, cursor + count
        found = self._blocks.by_keyspace(cursor + np.flatnonzero(slots.keyspace[cursor:end]))
        return list(found), end if end < slots.rows_used and len(self) else None

    # Uses

    def use(self, keyspace: Keyspace, keys: bytes, stamp: int | None = None) -> int:
        """Record a use of a chain, and return its first key's stamp.

        A `stamp` from an earlier call, or from a lease, makes this a part of that use.
        """
        stamp = self._blocks.next_stamp() if stamp is None else stamp
        self._blocks.touch_chain(stamp, self._blocks.index.find(keyspace.names(keys)))
        return stamp

    def touch(self, tenant: str, contract: EngineBlockContract, keys: bytes) -> None:
        """Like `use`, for a contract that may have no blocks."""
        if (keyspace := self.find_keyspace(tenant, contract)) is not None:
            self.use(keyspace, keys)
            self._blocks.reuse.note(Use.STORED, keyspace, keys)

    def count_lookup(
        self, tenant: str, contract: EngineBlockContract, keys: bytes, found: Flags, *, is_get: bool
    ) -> None:
        """Count a search of the fleet."""
        keyspace = self._blocks.keyspaces.use(tenant, contract)
        if keyspace is not None and not (is_get and found.all()):
            self._count_lookup(keyspace, keys, found)

    def _count_lookup(self, keyspace: Keyspace, keys: bytes, found: Flags) -> None:
        """What a lookup finds is a hit only once a get takes it."""
        blocks = self._blocks
        keyspace.located_blocks += (located := int(np.count_nonzero(found)))
        if located < len(found):
            missed = select_keys(keys, ~found) if located else keys
            if (new := blocks.recent_misses.add(keyspace, missed, blocks.now_ms())).any():
                blocks.tenants[keyspace.tenant].count_misses(keyspace, int(new.sum()))
                blocks.reuse.note(Use.MISSED, keyspace, missed, None if new.all() else ~new)
