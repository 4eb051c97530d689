"""The segments that a server's NIXL processes may be given."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gpucache.memory.mappings import create_host
from gpucache.memory.spans import Addresses

PROBE = 0  # No segment has this id. Its page holds nothing, so a read of it can do no harm.
PROBE_BYTES = 4096


@dataclass(frozen=True, slots=True)
class Region:
    """One segment, as the server has it mapped."""

    id: int
    address: int
    size_bytes: int
    descriptor: Callable[[], contextlib.AbstractContextManager[int]]  # Any thread may call it.
    gpu: str | None = None  # the label of the GPU that it is on


@contextlib.contextmanager
def scratch_region(segment: int, size_bytes: int) -> Iterator[Region]:
    """Host memory that is made as a segment is, and belongs to no tier."""
    fd, mapping = create_host(size_bytes, None, "nixl-scratch")
    try:
        yield Region(segment, mapping.address, size_bytes, lambda: contextlib.nullcontext(fd))
    finally:
        mapping.close()
        os.close(fd)


class Regions:
    """The regions by id and by address. One thread changes it, and any may read. No call fails."""

    def __init__(self) -> None:
        self.by_id: dict[int, Region] = {}
        self._lock = threading.Lock()
        self._table: Addresses | None = None  # rows of an address, an end and an id

    def add(self, region: Region) -> None:
        with self._lock:
            self.by_id[region.id], self._table = region, None

    def remove(self, segment: int) -> None:
        with self._lock:
            del self.by_id[segment]
            self._table = None

    def locate(self, addresses: Addresses) -> tuple[Addresses, Addresses] | None:
        """The id of each address's region and its offset there, or None if one is in no region."""
        with self._lock:
            if (table := self._table) is None:
                rows = [(e.address, e.address + e.size_bytes, e.id) for e in self.by_id.values()]
                table = self._table = np.array(sorted([(0, 0, 0), *rows]), np.int64)
        starts, ends, ids = table[table[:, 0].searchsorted(addresses, "right") - 1].T
        return (ids, addresses - starts) if (addresses < ends).all() else None
