"""The feed of what was stored, moved and dropped. Trio thread."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from gpucache.store.keyspaces import Keyspace


class Change(Enum):
    STORED = auto()
    MOVED = auto()  # to another slot, in the same tier or another
    EVICTED = auto()  # for lack of room
    EXPIRED = auto()
    REMOVED = auto()  # by an invalidation, an erasure, a flush, a new epoch or a retired segment


@dataclass(frozen=True, slots=True)
class BlockEvent:
    change: Change
    keyspace: Keyspace
    keys: bytes


class Events:
    """The listeners to the store's changes. Only the trio thread calls it.

    A listener is called in the middle of the change, so it must only take note, and neither raise
    nor call the store. Flushed blocks are told of when their slots are freed, a moment later.
    """

    def __init__(self) -> None:
        self._listeners: list[Callable[[BlockEvent], None]] = []

    @property
    def has_listeners(self) -> bool:
        return bool(self._listeners)

    def listen(self, listener: Callable[[BlockEvent], None]) -> None:
        self._listeners.append(listener)

    def tell(self, event: BlockEvent) -> None:
        for listener in self._listeners:
            listener(event)
