"""The blocks that this member must not fetch, since they are being removed. No I/O. Trio thread.

An invalidation or a flush reaches the members one by one. Without a bar, one that has applied it
could copy a block back from one that has not yet.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES, EngineBlockContract
from gpucache.store.types import Selection

MAX_BARRED_KEYS = 1 << 17  # Past this, an invalidation bars its whole model in that tenant.

_Keyspace = tuple[str, EngineBlockContract]


@dataclass(frozen=True, slots=True, eq=False)
class Bar:
    """The keys of one invalidation."""

    keyspace: _Keyspace
    keys: list[bytes]
    until: float


class Bars:
    """The bars in force, each until its time or until it is lifted. No call fails."""

    def __init__(self) -> None:
        self._bars: dict[Bar, None] = {}  # oldest first
        self._counts: dict[_Keyspace, Counter[bytes]] = {}
        self._size = 0
        self._selections: dict[Selection, float] = {}

    def add(
        self, tenant: str, contract: EngineBlockContract, keys: bytes, until: float
    ) -> Bar | None:
        """Returns the bar, if it is one that can be lifted."""
        if self._size + len(keys) // KEY_BYTES > MAX_BARRED_KEYS:
            self.add_selection(Selection(tenant, contract.namespace, contract.model), until)
            return None
        bar = Bar((tenant, contract), _listed(keys), until)
        self._bars[bar] = None
        self._counts.setdefault(bar.keyspace, Counter()).update(bar.keys)
        self._size += len(bar.keys)
        return bar

    def add_selection(self, selection: Selection, until: float) -> None:
        self._selections[selection] = max(until, self._selections.get(selection, until))

    def lift(self, bar: Bar | None) -> None:
        if bar is None or bar not in self._bars:
            return
        del self._bars[bar]
        self._size -= len(bar.keys)
        counts = self._counts[bar.keyspace]
        for key in bar.keys:
            counts[key] -= 1
            if not counts[key]:
                del counts[key]
        if not counts:
            del self._counts[bar.keyspace]

    def expire(self, now: float) -> None:
        """A bar behind a longer one lasts as long as that, which is a few seconds at most."""
        while (oldest := next(iter(self._bars), None)) and oldest.until <= now:
            self.lift(oldest)
        if self._selections:
            self._selections = {each: end for each, end in self._selections.items() if end > now}

    def cover(
        self, tenant: str, contract: EngineBlockContract, keys: bytes, now: float
    ) -> NDArray[np.bool_]:
        """For each key, whether it is barred."""
        self.expire(now)
        if counts := self._counts.get((tenant, contract)):
            barred = np.array([key in counts for key in _listed(keys)], np.bool_)
        else:
            barred = np.zeros(len(keys) // KEY_BYTES, np.bool_)
        return barred | any(each.covers(tenant, contract) for each in self._selections)


def _listed(keys: bytes) -> list[bytes]:
    return [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]
