"""What this member has yet to tell one other member. No I/O. Trio thread."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from gpucache.contract import KEY_BYTES
from gpucache.errors import Cause
from gpucache.membership.ownership_table import OwnerTable
from gpucache.store.types import Keyspace
from gpucache.transport.addresses import Address
from gpucache.transport.wire import messages as m

MAX_QUEUED_KEYS = 1 << 16
MAX_QUEUED_FORGETS = 256
MAX_GROUPS = 64


@dataclass(slots=True, eq=False)
class Forwarding:
    """One invalidation on its way to the other members. `Announcer` updates it."""

    request: m.Forget
    until: float  # when the members that applied it at once may fetch the blocks again
    waiting: set[str]  # the members that have not answered, and are not known to be down
    failures: Counter[str] = field(default_factory=Counter)
    behind: set[str] = field(default_factory=set)  # those that do not know this member yet
    overtaken: bool = False  # A member knows a later epoch, which may have more members.

    @property
    def cause(self) -> Cause | None:
        """Why the invalidation cannot be confirmed now, even if the silent members are down."""
        if self.overtaken:
            return Cause.STALE_EPOCH
        return Cause.SHARD_BEHIND if self.behind & self.waiting else None


@dataclass(slots=True, eq=False)
class Outbox:
    """The queues for one other member, and how it has been answering. `Announcer` changes it.

    One message at a time is on its way, and it is sent again until it is answered. The queue holds
    only keys: whether each block is here is looked up when its message is made, so that the order
    of stores and evictions does not matter. If the queue overflows, all blocks are told again.
    """

    name: str
    address: Address
    place: int
    changes: deque[tuple[Keyspace, bytes]] = field(default_factory=deque)
    # These count keys since the start: all that were queued, put in a message, and answered.
    queued: int = 0
    taken: int = 0
    heard: int = 0
    forgets: deque[Forwarding] = field(default_factory=deque)
    packs: list[bytes] = field(default_factory=list)
    # A pass over the store tells the member of the blocks that it may not know.
    cursor: int | None = None
    known_slots: tuple[OwnerTable, int] | None = None  # a table and its place there, to pass over
    is_owed: bool = True  # It lacks blocks until the pass ends. A routine pass leaves this false.
    retell_at: float = math.inf
    record: bytes = b""
    message: m.Announce | m.Forget | None = None  # unanswered
    forwarding: Forwarding | None = None  # of that message
    last_was_forget: bool = False
    sent_at: float | None = None  # set while that message is on its way
    send_at: float = 0.0
    retry_at: float = 0.0
    failures: int = 0  # in a row
    is_down: bool = False
    is_member: bool = True  # false once it has refused this member, until it admits it

    @property
    def backlog(self) -> int:
        return self.queued - self.taken

    @property
    def due_at(self) -> float:
        return math.inf if self.sent_at is not None else max(self.send_at, self.retry_at)

    def add(self, keyspace: Keyspace, keys: bytes) -> None:
        self.changes.append((keyspace, keys))
        self.queued += len(keys) // KEY_BYTES
        if self.backlog > MAX_QUEUED_KEYS:
            self.start_again()

    def start_again(self) -> None:
        """Drop the queue, and tell all the blocks instead."""
        self.changes.clear()
        self.taken = self.queued
        self.cursor, self.known_slots, self.is_owed = 0, None, True

    def take(self) -> dict[Keyspace, bytearray]:
        """Take as many keys from the front of the queue as one message holds."""
        groups: dict[Keyspace, bytearray] = {}
        room = m.MAX_KEYS * KEY_BYTES
        while self.changes and room and (len(groups) < MAX_GROUPS or self.changes[0][0] in groups):
            keyspace, keys = self.changes.popleft()
            if len(keys) > room:
                self.changes.appendleft((keyspace, keys[room:]))
            groups.setdefault(keyspace, bytearray()).extend(keys := keys[:room])
            room -= len(keys)
            self.taken += len(keys) // KEY_BYTES
        return groups
