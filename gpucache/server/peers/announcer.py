"""Decides what this member tells the keepers of its blocks, and when. No I/O. Trio thread."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from gpucache.contract import encode, select_keys
from gpucache.errors import Cause
from gpucache.membership.ownership_table import OwnerTable, keeper_table, slots_of
from gpucache.membership.snapshot import Snapshot
from gpucache.server.peers.outbox import MAX_QUEUED_FORGETS, Forwarding, Outbox
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import BlockEvent, Change, Keyspace
from gpucache.transport.addresses import Address
from gpucache.transport.wire import messages as m

LINGER_S = 0.1  # Copies and evictions wait this long for others to share their message.
RETELL_S = 300.0
HEARTBEAT_S = 2.0
_HEARTBEATS_A_SECOND = 2  # from one member, so that a large fleet's come less often
SILENT_S = 1.0  # A member that leaves a message unanswered this long holds up no commit.
_PROBE_S = 5.0  # between two tries at a shard that is no member
_RETRY_RANGE_S = (0.02, 0.5)
_SLOTS_PER_SCAN, _SCANS_PER_STEP, _SCAN_PAUSE_S = 1 << 13, 2, 0.005
# A large fleet that starts would otherwise make all its TLS handshakes at once, and time them out.
# A slow greeting keeps its place, since more of them would only slow a busy machine further.
GREETINGS_AT_ONCE, _GREETING_PAUSE_S = 3, 0.05
_FAILURES_OF_THE_DOWN = 2  # The first may be that of an old connection.


@dataclass(frozen=True, slots=True)
class Mark:
    """A point in one member's queue. With no outbox, that member is this one."""

    outbox: Outbox | None
    queued: int = 0

    @property
    def is_heard(self) -> bool:
        return self.outbox is None or (self.outbox.is_member and self.outbox.heard >= self.queued)

    def is_hopeless(self, now: float) -> bool:
        if (outbox := self.outbox) is None:
            return False
        is_silent = outbox.sent_at is not None and now - outbox.sent_at >= SILENT_S
        return outbox.is_down or is_silent or not outbox.is_member


class Announcer:
    """An `Outbox` for each other member, filled from the store's changes.

    Only the trio thread calls it. The caller sends what `due` yields, and reports each outcome to
    `heard`, `failed` or `refused`. A member that is down keeps its queue, within the bounds. One
    that has lost what it was told is told everything again, at a paced rate.
    """

    def __init__(self, name: str, generation: bytes, store: MemoryStore) -> None:
        self.outboxes: dict[str, Outbox] = {}
        self._name = name
        self._generation = generation
        self._store = store
        self._epoch = 0
        self._table: OwnerTable | None = None
        self._by_place: dict[int, Outbox] = {}
        self._changes: list[tuple[Keyspace, bytes]] = []
        self._sequence = itertools.count(1)
        self._scans_left = 0

    @property
    def unannounced(self) -> int:
        return sum(each.queued - each.heard for each in self.outboxes.values() if each.is_member)

    @property
    def next_due_at(self) -> float:
        return min((each.due_at for each in self.outboxes.values()), default=math.inf)

    def adopt(self, snapshot: Snapshot, now: float) -> None:
        """Follow a new epoch. A member that stays is told of the slots that it has gained."""
        self._sort_changes(now)
        before, table = self.outboxes, self._table
        self._epoch, self._table, self.outboxes = snapshot.epoch, keeper_table(snapshot), {}
        is_listed = any(member.name == self._name for member in snapshot.shards)
        # Each member begins with the one after it, so that they do not all greet the same one.
        others = [each for each in enumerate(snapshot.shards) if each[1].name != self._name]
        others.sort(key=lambda each: each[1].name < self._name)
        for place, member in others if is_listed else ():
            address, outbox = Address.parse(member.address), before.get(member.name)
            if table is None or outbox is None or outbox.address != address:
                outbox = Outbox(member.name, address, place)
            outbox.known_slots = None if table is None or outbox.is_owed else (table, outbox.place)
            outbox.place, outbox.cursor, outbox.is_owed = place, 0, True
            outbox.send_at = outbox.retry_at = now
            self.outboxes[member.name] = outbox
        self._by_place = {each.place: each for each in self.outboxes.values()}

    def note_change(self, event: BlockEvent) -> bool:
        """Returns whether this is the first change to tell of since a step."""
        scans = (each.cursor is not None for each in self.outboxes.values())
        # A block that moves stays here, but a scan may miss it.
        if any(scans) if event.change is Change.MOVED else self.outboxes:
            self._changes.append((event.keyspace, event.keys))
        return len(self._changes) == 1

    def note_pack(self, pack: bytes, keys: bytes, now: float) -> None:
        for outbox, _ in self._keepers_of(keys):
            if len(outbox.packs) < m.MAX_ANNOUNCED_PACKS:
                outbox.packs.append(pack)
                outbox.send_at = min(outbox.send_at, now + LINGER_S)

    def hurry(self, keys: bytes, now: float) -> list[tuple[Mark, Mark]]:
        """Tell these keys' keepers at once. Returns each owner's mark with its standby's."""
        assert self._table is not None
        self._sort_changes(now)

        def mark(place: int) -> Mark:
            if (outbox := self._by_place.get(place)) is None:
                return Mark(None)
            if outbox.heard < outbox.queued:
                outbox.send_at = now
            return Mark(outbox, outbox.queued)

        pairs = sorted(set(zip(*self._table[:, np.unique(slots_of(keys))].tolist(), strict=True)))
        return [(mark(owner), mark(standby)) for owner, standby in pairs]

    def forward(
        self, tenant: str, contract: bytes, keys: bytes, bar_ms: int, tombstone: bytes, now: float
    ) -> Forwarding:
        """Pass an invalidation on to every member. One that is down gets it when it is back."""
        terms = (tenant, contract, keys, bar_ms, tombstone)
        forwarding = Forwarding(
            m.Forget(self._generation, 0, self._epoch, *terms), now + bar_ms / 1000, set()
        )
        for outbox in self.outboxes.values():
            if outbox.is_member:
                if len(outbox.forgets) >= MAX_QUEUED_FORGETS:
                    lost = outbox.forgets.popleft()
                    lost.behind.add(outbox.name)
                outbox.forgets.append(forwarding)
                forwarding.waiting.add(outbox.name)
                outbox.send_at = outbox.retry_at = now
        return forwarding

    def greeted_by(self, name: str, now: float, *, has_restarted: bool) -> None:
        """This start of the member is heard from for the first time, so it is up."""
        if (outbox := self.outboxes.get(name)) is None:
            return
        outbox.send_at = outbox.retry_at = now
        outbox.is_down, outbox.is_member = False, True
        if has_restarted:  # An invalidation that it missed could now remove only newer blocks.
            outbox.forgets = deque(each for each in outbox.forgets if now < each.until)
            if outbox.forwarding and outbox.sent_at is None and outbox.forwarding.until <= now:
                outbox.message = outbox.forwarding = None

    def due(self, now: float) -> Iterator[tuple[Outbox, m.Announce | m.Forget]]:
        """Yield the messages to send now."""
        self._sort_changes(now)
        self._scans_left = _SCANS_PER_STEP
        outboxes = list(self.outboxes.values())
        greetings = sum(each.sent_at is not None and not each.record for each in outboxes)
        for outbox in outboxes:
            if outbox.due_at > now:
                continue
            is_behind = outbox.heard < outbox.queued
            can_wait = not (outbox.record or outbox.forwarding or outbox.forgets or is_behind)
            if can_wait and (greetings := greetings + 1) > GREETINGS_AT_ONCE:
                outbox.send_at = now + _GREETING_PAUSE_S
            elif message := outbox.message or self._next(outbox, now):
                if message.epoch != self._epoch:
                    message = msgspec.structs.replace(message, epoch=self._epoch)
                    if isinstance(message, m.Announce):
                        message = msgspec.structs.replace(message, completes=b"")
                outbox.message, outbox.sent_at = message, now
                yield outbox, message

    def heard(self, outbox: Outbox, reply: m.Heard, now: float) -> None:
        if forwarding := outbox.forwarding:
            forwarding.waiting.discard(outbox.name)
            forwarding.overtaken |= reply.epoch > forwarding.request.epoch
        else:
            outbox.heard = outbox.taken
        outbox.message = outbox.forwarding = outbox.sent_at = None
        outbox.failures, outbox.is_down, outbox.is_member = 0, False, True
        if reply.record != outbox.record:
            outbox.record = reply.record
            outbox.cursor, outbox.known_slots, outbox.is_owed = 0, None, True
        if outbox.forgets or outbox.is_owed or outbox.backlog >= m.MAX_KEYS:
            outbox.send_at = now
        elif outbox.backlog or outbox.packs or outbox.cursor is not None:
            outbox.send_at = min(outbox.send_at, now + LINGER_S)

    def failed(self, outbox: Outbox, cause: Cause, now: float) -> None:
        """The message got no answer, or a refusal that may pass."""
        is_refusal = cause in (Cause.STALE_EPOCH, Cause.SHARD_BEHIND)
        first_s, longest_s = _RETRY_RANGE_S
        outbox.retry_at = now + min(first_s * 2 ** min(outbox.failures, 8), longest_s)
        outbox.send_at, outbox.sent_at, outbox.is_down = now, None, not is_refusal
        outbox.failures += 1
        for forwarding in filter(None, (outbox.forwarding, *outbox.forgets)):
            if outbox.name not in forwarding.waiting:
                continue
            forwarding.overtaken |= cause is Cause.STALE_EPOCH
            if is_refusal:
                forwarding.behind.add(outbox.name)
                continue
            forwarding.failures[outbox.name] += 1
            if forwarding.failures[outbox.name] < _FAILURES_OF_THE_DOWN:
                outbox.retry_at = now
            else:
                forwarding.waiting.discard(outbox.name)

    def refused(self, outbox: Outbox, now: float) -> None:
        """The shard admits no member. It keeps its own keys' blocks, and needs to know nothing."""
        for forwarding in filter(None, (outbox.forwarding, *outbox.forgets)):
            forwarding.waiting.discard(outbox.name)
        outbox.start_again()
        outbox.forgets.clear()
        outbox.message = outbox.forwarding = outbox.sent_at = None
        outbox.is_member = outbox.is_down = False
        outbox.send_at = outbox.retry_at = now + _PROBE_S

    def _keepers_of(self, keys: bytes) -> Iterator[tuple[Outbox, bytes]]:
        if self._table is None:
            return
        keepers = self._table[:, slots_of(keys)]
        for place in np.unique(keepers).tolist():
            if (outbox := self._by_place.get(place)) and outbox.is_member:
                yield outbox, select_keys(keys, (keepers == place).any(axis=0))

    def _sort_changes(self, now: float) -> None:
        changes, self._changes = self._changes, []
        for keyspace, batch in itertools.groupby(changes, key=lambda change: change[0]):
            for outbox, keys in self._keepers_of(b"".join(keys for _, keys in batch)):
                outbox.add(keyspace, keys)
                linger_s = 0 if outbox.backlog >= m.MAX_KEYS else LINGER_S
                outbox.send_at = min(outbox.send_at, now + linger_s)

    def _next(self, outbox: Outbox, now: float) -> m.Announce | m.Forget | None:
        # A commit may wait for the keys, so invalidations must not keep them back for ever.
        if outbox.forgets and not (outbox.backlog and outbox.last_was_forget):
            outbox.forwarding, outbox.last_was_forget = outbox.forgets.popleft(), True
            return msgspec.structs.replace(outbox.forwarding.request, sequence=next(self._sequence))
        if outbox.cursor is None and outbox.retell_at <= now:
            outbox.cursor, outbox.known_slots = 0, None
        if outbox.cursor is not None and outbox.record and outbox.backlog < m.MAX_KEYS:
            self._scan(outbox, now)
            if outbox.cursor is not None and not (outbox.backlog or outbox.packs):
                outbox.send_at = now + _SCAN_PAUSE_S
                return None
        outbox.last_was_forget = False
        outbox.send_at = now + max(HEARTBEAT_S, len(self.outboxes) / _HEARTBEATS_A_SECOND)
        return self._announcement(outbox)

    def _scan(self, outbox: Outbox, now: float) -> None:
        """Queue the member's keys in the store's next slots."""
        if not self._scans_left or self._table is None or (first := outbox.cursor) is None:
            return
        self._scans_left -= bool(len(self._store.contents))
        found, outbox.cursor = self._store.contents.scan(first, _SLOTS_PER_SCAN)
        for keyspace, keys in found:
            slots = slots_of(keys)
            wanted = (self._table[:, slots] == outbox.place).any(axis=0)
            if outbox.known_slots:
                table, place = outbox.known_slots
                wanted &= (table[:, slots] != place).all(axis=0)
            if wanted.any():
                outbox.add(keyspace, select_keys(keys, wanted))
        if outbox.cursor is None:
            outbox.retell_at = now + RETELL_S

    def _announcement(self, outbox: Outbox) -> m.Announce:
        groups = {keyspace: bytes(keys) for keyspace, keys in outbox.take().items()}
        # A resume announces nothing, so a suspended GPU's blocks keep their locations.
        held = [
            self._store.contents.holds(each.tenant, each.contract, keys, even_suspended=True)
            for each, keys in groups.items()
        ]
        packs, outbox.packs = b"".join(outbox.packs), []
        outbox.is_owed &= outbox.cursor is not None or bool(outbox.backlog)
        return m.Announce(
            self._generation,
            next(self._sequence),
            self._epoch,
            [keyspace.tenant for keyspace in groups],
            [encode(keyspace.contract) for keyspace in groups],
            m.pack_numbers([len(each) for each in held]),
            b"".join(groups.values()),
            m.pack_bits(np.concatenate(held)) if held else b"",
            packs,
            b"" if outbox.is_owed else outbox.record,
        )
