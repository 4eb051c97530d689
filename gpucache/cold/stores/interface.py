"""What the cold tier asks of an object store. Worker threads."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gpucache.cold.faults import ColdFault, Trouble

Read = Callable[[bytearray | memoryview], None]
"""Fills a buffer with the next bytes, or raises."""


class Listed(NamedTuple):
    """One object in a listing."""

    size_bytes: int
    written_at: float


@dataclass(frozen=True, slots=True)
class Listing:
    """A folder's objects. The times are by the store's clock, the only one that shards share."""

    objects: dict[str, Listed]  # by name within the folder
    began_at: float


class Adapter(Protocol):
    """An object store. A path is `folder/name`, and several threads may call at once.

    Each call ends by `until`, on the clock of `time.monotonic`. Every failure is a ColdFault.
    """

    limit_bytes: int | None
    warning: str | None  # what an operator should change about the store, once that is known

    def put(self, path: str, data: bytes | memoryview, until: float) -> None:
        """Store an object durably. After a fault, either all of it or none of it is stored."""

    def size(self, path: str, until: float) -> int: ...

    def get(self, path: str, most_bytes: int, until: float) -> bytes:
        """The whole object. One that is larger than `most_bytes` is corrupt."""

    def read(self, path: str, start: int, stop: int, until: float) -> AbstractContextManager[Read]:
        """Open a range of at least one byte, to be read piece by piece inside the block."""

    def delete(self, path: str, until: float) -> None:
        """Deleting an object that does not exist succeeds."""

    def list(self, folder: str, until: float) -> Listing: ...


def delete_verified(adapter: Adapter, path: str, until: float) -> None:
    """Delete an object and check that it has gone, since a store can report success falsely."""
    adapter.delete(path, until)
    try:
        adapter.size(path, until)
    except ColdFault as fault:
        if fault.trouble is Trouble.MISSING:
            return
        raise
    raise ColdFault(Trouble.NOT_DELETED, f"{path} is still there after its deletion")
