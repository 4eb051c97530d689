"""Keyspaces, which keep equal keys of different tenants and contracts apart. Trio thread."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpucache.base import packing
from gpucache.base.index import Names
from gpucache.contract import KEY_BYTES, EngineBlockContract
from gpucache.store.slots import NAME

MAX_KEYSPACES_PER_TENANT = 1024
MAX_SIBLINGS = 64
HASH_FACTOR = 0x9E3779B97F4A7C15  # This odd number spreads small ids over 64 bits.
_MAX_ID = (1 << 32) - 1  # An id takes four bytes of a name, and 0 means no keyspace.


@dataclass(slots=True, eq=False)
class Keyspace:
    """One tenant's blocks of one contract, and their counters."""

    id: int
    tenant: str
    contract: EngineBlockContract
    blocks: int = 0
    kept_blocks: int = 0
    packed_blocks: int = 0
    hit_blocks: int = 0  # These two are counted as its tenant's are.
    missed_blocks: int = 0
    located_blocks: int = 0  # found by lookups, whether or not a get followed
    flushed: bool = False  # Its blocks cannot be found, but keep their slots until Cleanup runs.

    @property
    def asked_blocks(self) -> int:
        return self.hit_blocks + self.missed_blocks

    def stored_bytes(self, is_packed: bool) -> int:
        return packing.stored_bytes(self.contract.block_bytes, is_packed)

    def names(self, keys: bytes) -> Names:
        names = np.empty((len(keys) // KEY_BYTES, NAME.itemsize // 4), np.uint32)
        names[:, 0] = self.id
        names[:, 1:] = np.frombuffer(keys, np.uint32).reshape(-1, KEY_BYTES // 4)
        return names.view(NAME).ravel()


@dataclass(frozen=True, slots=True)
class Selection:
    """The blocks that a flush covers. A field that is None matches any value."""

    tenant: str | None = None
    namespace: str | None = None
    model: str | None = None

    def covers(self, tenant: str, contract: EngineBlockContract) -> bool:
        return (
            self.tenant in (None, tenant)
            and self.namespace in (None, contract.namespace)
            and self.model in (None, contract.model)
        )


def keys_of(names: Names) -> bytes:
    return np.frombuffer(names.tobytes(), np.uint8).reshape(-1, NAME.itemsize)[:, 4:].tobytes()


class Keyspaces:
    """Every keyspace, by id and by tenant and contract. It is used on the trio thread.

    An id is not given out again while a block has it, so a new keyspace never finds old blocks. A
    tenant's keyspaces are bounded, and at the bound an empty one is forgotten to make a new one. A
    caller that keeps a keyspace must therefore check that it is still `in` this collection.
    """

    def __init__(self) -> None:
        self.by_id: dict[int, Keyspace] = {}  # Flushed keyspaces stay here until they are empty.
        self._flushed: list[Keyspace] = []
        # Each tenant's keyspaces are in order of use, the least recent first.
        self._by_tenant: dict[str, dict[EngineBlockContract, Keyspace]] = defaultdict(dict)
        self._last_id = 0

    def __iter__(self) -> Iterator[Keyspace]:
        return (each for each in self.by_id.values() if not each.flushed)

    def __contains__(self, keyspace: Keyspace) -> bool:
        return self.by_id.get(keyspace.id) is keyspace and not keyspace.flushed

    def find(self, tenant: str, contract: EngineBlockContract) -> Keyspace | None:
        """The contract's keyspace, if it has one. Unlike `use`, this changes nothing."""
        return self._by_tenant.get(tenant, {}).get(contract)

    def use(self, tenant: str, contract: EngineBlockContract) -> Keyspace | None:
        """The contract's keyspace, made if need be. None if the tenant may have no more."""
        own = self._by_tenant[tenant]
        keyspace = own.pop(contract, None)
        if keyspace is None:
            if len(own) >= MAX_KEYSPACES_PER_TENANT:
                empty = next((each for each in own.values() if not each.blocks), None)
                if empty is None:
                    return None
                del own[empty.contract], self.by_id[empty.id]
            keyspace = Keyspace(self._unused_id(), tenant, contract)
            self.by_id[keyspace.id] = keyspace
        own[contract] = keyspace
        return keyspace

    def flush(self, keyspace: Keyspace) -> None:
        """Hide its blocks. The contract gets a new keyspace, and so new names, at its next use."""
        del self._by_tenant[keyspace.tenant][keyspace.contract]
        keyspace.flushed = True
        self._flushed.append(keyspace)

    def flushed_ids(self) -> list[int]:
        """The ids of the flushed keyspaces that still have blocks. The empty ones are forgotten."""
        for keyspace in self._flushed:
            if not keyspace.blocks:
                del self.by_id[keyspace.id]
        self._flushed = [each for each in self._flushed if each.blocks]
        return [each.id for each in self._flushed]

    def least_recent(self, tenant: str) -> Keyspace | None:
        """The one that the tenant used longest ago, of those that have no kept block."""
        return next((e for e in self._by_tenant[tenant].values() if not e.kept_blocks), None)

    def count(self, tenant: str) -> int:
        return len(self._by_tenant[tenant])

    def siblings(self, keyspace: Keyspace) -> list[Keyspace]:
        """The tenant's other ranks and cache groups of the same weights that were used last."""
        own = keyspace.contract
        family = (own.namespace, own.model, own.revision)
        found = (
            each
            for kind, each in reversed(self._by_tenant[keyspace.tenant].items())
            if each.blocks
            and each is not keyspace
            and (kind.namespace, kind.model, kind.revision) == family
        )
        return list(itertools.islice(found, MAX_SIBLINGS))

    def _unused_id(self) -> int:
        while True:
            self._last_id = self._last_id % _MAX_ID + 1
            if self._last_id not in self.by_id:
                return self._last_id
