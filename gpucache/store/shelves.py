"""A shelf is one tenant's blocks of one contract: what keeps equal keys apart. Trio thread."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpucache.contract import KEY_BYTES, EngineBlockContract
from gpucache.store.slots import NAME, Names

MAX_SHELVES_PER_TENANT = 1024
_MAX_ID = (1 << 32) - 1  # an id takes four bytes of a name, and 0 means none


@dataclass(slots=True, eq=False)
class Shelf:
    id: int
    tenant: str
    contract: EngineBlockContract
    blocks: int = 0
    asked_blocks: int = 0
    found_blocks: int = 0

    def names(self, keys: bytes) -> Names:
        names = np.empty((len(keys) // KEY_BYTES, NAME.itemsize // 4), np.uint32)
        names[:, 0] = self.id
        names[:, 1:] = np.frombuffer(keys, np.uint32).reshape(-1, KEY_BYTES // 4)
        return names.view(NAME).ravel()


def keys_of(names: Names) -> bytes:
    return np.frombuffer(names.tobytes(), np.uint8).reshape(-1, NAME.itemsize)[:, 4:].tobytes()


class Shelves:
    def __init__(self) -> None:
        self.by_id: dict[int, Shelf] = {}
        # Each tenant's are in order of use, the least recent first.
        self._by_tenant: dict[str, dict[EngineBlockContract, Shelf]] = defaultdict(dict)
        self._last_id = 0

    def __iter__(self) -> Iterator[Shelf]:
        return iter(self.by_id.values())

    def __contains__(self, shelf: Shelf) -> bool:
        return self.by_id.get(shelf.id) is shelf

    def use(self, tenant: str, contract: EngineBlockContract) -> Shelf | None:
        """The contract's shelf, made if need be; None if the tenant's are all taken and stocked."""
        own = self._by_tenant[tenant]
        shelf = own.pop(contract, None)
        if shelf is None:
            if len(own) >= MAX_SHELVES_PER_TENANT:
                empty = next((each for each in own.values() if not each.blocks), None)
                if empty is None:
                    return None
                del own[empty.contract], self.by_id[empty.id]
            shelf = Shelf(self._unused_id(), tenant, contract)
            self.by_id[shelf.id] = shelf
        own[contract] = shelf
        return shelf

    def least_recent(self, tenant: str) -> Shelf:
        return next(iter(self._by_tenant[tenant].values()))

    def _unused_id(self) -> int:
        while True:
            self._last_id = self._last_id % _MAX_ID + 1
            if self._last_id not in self.by_id:
                return self._last_id
