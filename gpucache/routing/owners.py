"""Who is asked about which of a call's keys. Any thread."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES
from gpucache.errors import ConfigError, Fault
from gpucache.memory.spans import Addresses
from gpucache.routing.shard_connection import ClientContext, ShardConnection
from gpucache.transport.addresses import Address

Flags = NDArray[np.bool_]


@dataclass(slots=True)
class ShardPart:
    """One shard's part of a call."""

    shard: ShardConnection
    epoch: int
    keys: bytes
    positions: Addresses | None  # of its keys among the call's, rising; None if it has them all
    on_fault: Callable[[Fault], None]

    @property
    def size(self) -> int:
        return len(self.keys) // KEY_BYTES

    def position(self, index: int) -> int:
        return index if self.positions is None else int(self.positions[index])

    def count_before(self, position: int) -> int:
        if self.positions is None:
            return min(position, self.size)
        return int(self.positions.searchsorted(position))

    def first(self, count: int) -> slice | Addresses:
        """Picks its first keys out of an array with an item for each of the call's."""
        return slice(count) if self.positions is None else self.positions[:count]


PartGroups = Generator[list[ShardPart], None, None]


class Owners(Protocol):
    @property
    def epoch(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def refreshing(self) -> bool:
        """Whether a shard has refused the epoch, and the next is on its way."""

    def await_refresh(self, deadline: Deadline) -> None: ...

    def part_groups(self, keys: bytes) -> PartGroups:
        """The legs by their first key, some at a time. Their shards stay open until the next."""

    def everyone(self) -> PartGroups:
        """A leg with no keys for each shard."""

    def connect(self, deadline: Deadline) -> None:
        """Raises the caller's mistakes, and counts faults."""

    def open_shards(self) -> list[ShardConnection]: ...

    def close(self) -> None: ...

    def after_fork(self) -> None: ...


class OneServer:
    epoch, size, refreshing = 0, 1, False

    def __init__(self, locate: Callable[[], Address], context: ClientContext) -> None:
        self._shard = ShardConnection(locate, context)

    def part(self, keys: bytes) -> ShardPart:
        return ShardPart(self._shard, 0, keys, None, self._shard.count)

    def check_in_no_fleet(self) -> None:
        """A shard takes only its own keys, so it cannot stand in front of the others."""
        with contextlib.suppress(Fault):
            if name := self._shard.session(None).welcome.shard:
                raise ConfigError(
                    f"local is the shard {name!r:.70} of a fleet; leave it out, since a shard on "
                    "this machine is mapped anyway, or give a server that has no membership"
                )

    def await_refresh(self, deadline: Deadline) -> None:
        pass

    def part_groups(self, keys: bytes) -> PartGroups:
        if keys:
            yield [self.part(keys)]

    def everyone(self) -> PartGroups:
        yield [self.part(b"")]

    def connect(self, deadline: Deadline) -> None:
        with counted(self._shard.count):
            self._shard.session(deadline)

    def open_shards(self) -> list[ShardConnection]:
        return [self._shard]

    def close(self) -> None:
        self._shard.close()
        self._shard.join()

    def after_fork(self) -> None:
        self._shard.after_fork()


@contextlib.contextmanager
def counted(on_fault: Callable[[Fault], None]) -> Generator[None, None, None]:
    """Where a Fault stops: it is counted, and the caller gets less."""
    try:
        yield
    except Fault as fault:
        on_fault(fault)
