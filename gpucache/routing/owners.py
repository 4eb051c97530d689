"""The interface to a client's shards, a call's part for one, and the form for one server."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES
from gpucache.errors import Cause, Fault
from gpucache.memory.spans import Addresses
from gpucache.routing.shard_connection import ClientContext, ShardConnection
from gpucache.transport.addresses import Address


@dataclass(slots=True)
class ShardPart:
    """The keys of a call that go to one shard, and the epoch by which they were routed."""

    shard: ShardConnection
    epoch: int
    keys: bytes
    positions: Addresses | None  # the keys' rising indices in the call; None if it has them all
    on_fault: Callable[[Fault], None]
    place: int = 0  # the shard's position in that epoch's snapshot
    in_parts: bool = False  # The shard is a local member, which fetches what it lacks.

    @property
    def all_positions(self) -> Addresses:
        return np.arange(self.size) if self.positions is None else self.positions

    @property
    def size(self) -> int:
        return len(self.keys) // KEY_BYTES

    def position(self, index: int) -> int:
        """Where this part's key `index` is among the call's keys."""
        return index if self.positions is None else int(self.positions[index])

    def count_before(self, position: int) -> int:
        """How many of this part's keys come before that position of the call."""
        if self.positions is None:
            return min(position, self.size)
        return int(self.positions.searchsorted(position))

    def first(self, count: int) -> slice | Addresses:
        """An index that selects this part's first `count` keys in an array over the call's keys."""
        return slice(count) if self.positions is None else self.positions[:count]


PartGroups = Generator[list[ShardPart], None, None]


class Owners(Protocol):
    """The shards that a client can ask: a `Fleet`, or `OneServer`."""

    @property
    def epoch(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_shards(self) -> PartGroups:
        """Yield a part with no keys for each shard, in groups of bounded size.

        A group's shards stay open until the next group is taken or the generator is closed. A shard
        that cannot be opened is counted as a fault and left out.
        """

    def connect(self, deadline: Deadline) -> None:
        """Make the first connections. An `Error` is raised, and a Fault is only counted."""

    def open_shards(self) -> list[ShardConnection]: ...

    def close(self) -> None: ...

    def after_fork(self) -> None: ...


class OneServer:
    """The `Owners` and the `PartSource` of a single server. Any thread may call.

    It has no epochs. Its one `ShardConnection` reconnects by itself after a failure.
    """

    epoch, size, searches = 0, 1, False

    def __init__(self, locate: Callable[[], Address], context: ClientContext) -> None:
        self._shard = ShardConnection(locate, context)

    def part(self, keys: bytes) -> ShardPart:
        return ShardPart(self._shard, 0, keys, None, self._shard.count)

    def takes_over(self, after: Cause | None, done: int) -> bool:
        return True

    def parts(self, call: object, keys: bytes) -> PartGroups:
        if keys:
            yield [self.part(keys)]

    def all_shards(self) -> PartGroups:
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


def batches(keys: bytes, count: int) -> Iterator[bytes]:
    """Cut packed keys into pieces of at most `count` keys."""
    step = count * KEY_BYTES
    return (keys[start : start + step] for start in range(0, len(keys), step))


@contextlib.contextmanager
def counted(on_fault: Callable[[Fault], None]) -> Generator[None, None, None]:
    """Pass a Fault to `on_fault` instead of raising it, so that the call returns what it has."""
    try:
        yield
    except Fault as fault:
        on_fault(fault)
