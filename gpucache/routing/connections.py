"""A client's connections to a fleet's shards, bounded whatever its size. Any thread."""

import threading
from collections import Counter
from collections.abc import Iterable

from gpucache.errors import Cause, Fault
from gpucache.routing.breaker import Breaker
from gpucache.routing.shard_connection import ClientContext, ShardConnection
from gpucache.transport.addresses import Address

MAX_OPEN_SHARDS = 128


class ConnectionPool:
    """The open `ShardConnection`s of one `Fleet`. Any thread may call.

    A full pool closes the idle shard that was used longest ago, and prefers one that is not
    attached. If none is idle, `hold` raises a Fault. A member's tripped breaker outlives its
    connection, so that reopening a hung shard does not cost another timeout.
    """

    def __init__(self, context: ClientContext, capacity: int = MAX_OPEN_SHARDS) -> None:
        self.capacity = capacity
        self._context = context
        self._closed = False
        self._members: frozenset[Address] = frozenset()
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Address, ShardConnection] = {}  # the least recently used first
        self._users: Counter[Address] = Counter()
        self._tripped: dict[Address, Breaker] = {}  # the breakers of closed shards
        # A dial cannot be interrupted, so closed shards that are still dialing are bounded too.
        self._closing: list[ShardConnection] = []

    def hold(self, address: Address) -> ShardConnection:
        """Return the shard's connection, which stays in the pool until `let_go`."""
        with self._lock:
            shard = self._open.pop(address, None) or self._admit(address)
            self._open[address] = shard
            self._users[address] += 1
            return shard

    def let_go(self, addresses: Iterable[Address]) -> None:
        with self._lock:
            for address in addresses:
                self._users[address] -= 1
                if self._users[address] <= 0:
                    del self._users[address]
                    if address not in self._members and address in self._open:
                        self._retire(address)

    def keep_only(self, members: Iterable[Address]) -> None:
        """Close the connections to all other shards, each once its calls under way are over."""
        with self._lock:
            self._members = frozenset(members)
            for address in list(self._open):
                if address not in self._members and address not in self._users:
                    self._retire(address)
            self._tripped = {key: b for key, b in self._tripped.items() if key in self._members}

    def drop(self, address: Address) -> None:
        """Close a shard's connection unless it is in use, so that it is dialled only if needed."""
        with self._lock:
            if address in self._open and address not in self._users:
                self._retire(address)

    def by_address(self) -> dict[Address, ShardConnection]:
        with self._lock:
            return dict(self._open)

    def shards(self) -> list[ShardConnection]:
        with self._lock:
            return list(self._open.values())

    def begin_to_close(self) -> None:
        """Make the calls under way fail, and open no more shards. It does not wait."""
        with self._lock:
            self._closed = True
            for address in list(self._open):
                self._retire(address)

    def close(self) -> None:
        self.begin_to_close()
        with self._lock:
            closing, self._closing = self._closing, []
        for shard in closing:
            shard.join()

    def after_fork(self) -> None:
        for shard in (*self._open.values(), *self._closing):
            shard.after_fork()
        self._reset()

    def _admit(self, address: Address) -> ShardConnection:
        if self._closed:
            raise Fault(Cause.CANCELLED, "the client was closed")
        breaker = self._tripped.get(address)
        if breaker and (why := breaker.tripped_by) and len(self._open) >= self.capacity:
            # Probing a tripped shard evicts one that answers, so probes are a timeout apart.
            next_probe_at = breaker.retry_at + self._context.timeout_s
            if self._context.scheduler.now() < next_probe_at:
                raise why.without_traceback()
        if len(self._open) >= self.capacity:
            self._make_room()
        return ShardConnection(lambda: address, self._context, self._tripped.pop(address, None))

    def _make_room(self) -> None:
        self._forget_closed()
        idle = [address for address in self._open if address not in self._users]
        if not idle or len(self._closing) >= self.capacity:
            raise Fault(Cause.BUSY, f"this client is busy with {self.capacity} other shards")
        # Mapping and pinning an attached shard's segments again would take seconds.
        self._retire(next((each for each in idle if not self._open[each].attached), idle[0]))

    def _retire(self, address: Address) -> None:
        shard = self._open.pop(address)
        shard.close()
        self._forget_closed()
        self._closing.append(shard)
        if shard.breaker.tripped_by and address in self._members:
            self._tripped[address] = shard.breaker

    def _forget_closed(self) -> None:
        self._closing = [shard for shard in self._closing if shard.is_dialing]
