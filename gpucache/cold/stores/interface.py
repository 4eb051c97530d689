"""What the cold tier asks of an object store. Worker threads."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gpucache.cold.faults import ColdFault, Trouble

Read = Callable[[bytearray | memoryview], None]
"""Fills a buffer with the next bytes, or raises."""


class Listed(NamedTuple):
    size_bytes: int
    written_at: float


@dataclass(frozen=True, slots=True)
class Listing:
    """Its times are by the store's clock, the only one that all shards share."""

    objects: dict[str, Listed]  # by name within the folder
    began_at: float


class Adapter(Protocol):
    """A path is `folder/name`. Each call ends by `until`, on `time.monotonic`'s clock.

    All trouble is a ColdFault.
    """

    limit_bytes: int | None

    def put(self, path: str, data: bytes | memoryview, until: float) -> None:
        """Whole or not at all, and durable on return. After a fault it may be either."""

    def size(self, path: str, until: float) -> int: ...

    def get(self, path: str, most_bytes: int, until: float) -> bytes:
        """The whole object. One that is larger than `most_bytes` is corrupt."""

    def read(self, path: str, start: int, stop: int, until: float) -> AbstractContextManager[Read]:
        """Those bytes of the object, which are at least one."""

    def delete(self, path: str, until: float) -> None:
        """What is not there counts as deleted."""

    def list(self, folder: str, until: float) -> Listing: ...


def delete_verified(adapter: Adapter, path: str, until: float) -> None:
    """A store's word that it has deleted is not enough."""
    adapter.delete(path, until)
    try:
        adapter.size(path, until)
    except ColdFault as fault:
        if fault.trouble is Trouble.MISSING:
            return
        raise
    raise ColdFault(Trouble.NOT_DELETED, f"{path} is still there after its deletion")
