"""The shards of a fleet that a client has open: a bounded number, whatever the fleet's size."""

import threading
from collections import Counter
from collections.abc import Iterable

from gpucache.errors import Cause, Fault
from gpucache.routing.breaker import Breaker
from gpucache.routing.shard_connection import ClientContext, ShardConnection
from gpucache.transport.addresses import Address

MAX_OPEN_SHARDS = 128


class ConnectionPool:
    """Any thread. Room is made by closing the idle shard that was used longest ago."""

    def __init__(self, context: ClientContext, capacity: int = MAX_OPEN_SHARDS) -> None:
        self.capacity = capacity
        self._context = context
        self._closed = False
        self._members: frozenset[Address] = frozenset()
        self._begin()

    def _begin(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Address, ShardConnection] = {}  # the least recently used first
        self._users: Counter[Address] = Counter()
        self._tripped: dict[Address, Breaker] = {}  # of closed shards: one timeout was enough
        self._closing: list[
            ShardConnection
        ] = []  # a dial cannot be interrupted, so they still count

    def hold(self, address: Address) -> ShardConnection:
        """It stays open until `let_go`."""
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
        """The others close once their calls under way are over."""
        with self._lock:
            self._members = frozenset(members)
            for address in list(self._open):
                if address not in self._members and address not in self._users:
                    self._retire(address)
            self._tripped = {key: b for key, b in self._tripped.items() if key in self._members}

    def shards(self) -> list[ShardConnection]:
        with self._lock:
            return list(self._open.values())

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for address in list(self._open):
                self._retire(address)
            closing, self._closing = self._closing, []
        for shard in closing:
            shard.join()

    def after_fork(self) -> None:
        for shard in (*self._open.values(), *self._closing):
            shard.after_fork()
        self._begin()

    def _admit(self, address: Address) -> ShardConnection:
        if self._closed:
            raise Fault(Cause.CANCELLED, "the client was closed")
        breaker = self._tripped.get(address)
        if breaker and (why := breaker.tripped_by) and len(self._open) >= self.capacity:
            # Probing it takes the place of a shard that answers, so that is done seldom.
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
        # Mapping and pinning a local shard's segments again would take seconds.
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
