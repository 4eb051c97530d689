"""The interface that splits a call's keys among shards, and its form for one server. Any thread."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Protocol

from gpucache.base.deadline import Deadline
from gpucache.contract import KEY_BYTES
from gpucache.errors import ConfigError, Fault
from gpucache.memory.spans import Addresses
from gpucache.routing.shard_connection import ClientContext, ShardConnection
from gpucache.transport.addresses import Address


@dataclass(slots=True)
class ShardPart:
    """The keys of a call that one shard owns, and the epoch by which they were routed."""

    shard: ShardConnection
    epoch: int
    keys: bytes
    positions: Addresses | None  # the keys' rising indices in the call; None if it has them all
    on_fault: Callable[[Fault], None]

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

    @property
    def refreshing(self) -> bool:
        """Whether a shard has refused the epoch, and is being asked for the newer snapshot."""

    def await_refresh(self, deadline: Deadline) -> None:
        """Wait for that snapshot, if one is expected, for a share of the time that is left."""

    def part_groups(self, keys: bytes) -> PartGroups:
        """Yield the keys' parts in order of their first key, in groups of bounded size.

        A group's shards stay open until the next group is taken or the generator is closed. A shard
        that cannot be opened is counted as a fault and left out.
        """

    def all_shards(self) -> PartGroups:
        """Yield a part with no keys for each shard, grouped as in `part_groups`."""

    def connect(self, deadline: Deadline) -> None:
        """Make the first connections. An `Error` is raised, and a Fault is only counted."""

    def open_shards(self) -> list[ShardConnection]: ...

    def close(self) -> None: ...

    def after_fork(self) -> None: ...


class OneServer:
    """The `Owners` of a single server, which owns every key. Any thread may call.

    It has no epochs. Its one `ShardConnection` reconnects by itself after a failure.
    """

    epoch, size, refreshing = 0, 1, False

    def __init__(self, locate: Callable[[], Address], context: ClientContext) -> None:
        self._shard = ShardConnection(locate, context)

    def part(self, keys: bytes) -> ShardPart:
        return ShardPart(self._shard, 0, keys, None, self._shard.count)

    def check_in_no_fleet(self) -> None:
        """Refuse a fleet's shard as the local server, since it accepts only its own keys."""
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


@contextlib.contextmanager
def counted(on_fault: Callable[[Fault], None]) -> Generator[None, None, None]:
    """Pass a Fault to `on_fault` instead of raising it, so that the call returns what it has."""
    try:
        yield
    except Fault as fault:
        on_fault(fault)
