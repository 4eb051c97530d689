"""Knows which keys are being written, so that a second writer need not take room too. Trio thread.

Without this, eight engines that save one prompt at once would evict room for eight copies.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES
from gpucache.store.keyspaces import Keyspace, keys_of
from gpucache.store.leases.lease import Lease

PATIENCE_S = 1.0  # Nobody waits for a fill that has shown no sign of life for this long.


class Writers:
    """The fills that have keys to write, and when each last made progress.

    MemoryStore calls it, on the trio thread. A dead writer delays the next by `patience_s` at most.
    `on_end` is called when a fill ends that another may be waiting for.
    """

    def __init__(self, patience_s: float, on_end: Callable[[], None]) -> None:
        self._patience_s = patience_s
        self._on_end = on_end
        self._fills: dict[Keyspace, dict[Lease, float]] = defaultdict(dict)
        self._awaited: set[Lease] = set()

    def note_progress(self, fill: Lease, now: float) -> None:
        if fill.is_fill and len(fill.positions):
            self._fills[fill.keyspace][fill] = now

    def note_end(self, fill: Lease) -> None:
        if (own := self._fills.get(fill.keyspace)) is not None:
            own.pop(fill, None)
            if not own:
                del self._fills[fill.keyspace]
        if fill in self._awaited:
            self._awaited.remove(fill)
            self._on_end()

    def write_any(self, fill: Lease, keys: bytes, now: float) -> bool:
        """Whether another transfer is about to store some of these keys."""
        others = [
            each
            for each, alive_at in self._fills.get(fill.keyspace, {}).items()
            if each.transfer != fill.transfer and now < alive_at + self._patience_s
        ]
        if not others:
            return False
        theirs = keys_of(np.concatenate([each.names[each.positions] for each in others]))
        is_shared = np.isin(_ends(theirs), _ends(keys))
        if not is_shared.any():
            return False
        starts = np.cumsum([len(each.positions) for each in others])
        self._awaited.add(others[int(starts.searchsorted(is_shared.argmax(), "right"))])
        return True


def _ends(keys: bytes) -> NDArray[np.uint64]:
    """A number for each key. Two keys that share one cost their own tenant a short wait."""
    ends: NDArray[np.uint64] = (
        np.frombuffer(keys, np.uint64).reshape(-1, KEY_BYTES // 8).sum(axis=1)
    )
    return ends
