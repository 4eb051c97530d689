"""What this shard owns in the newest epoch that it knows. No I/O. Trio thread."""

from collections.abc import Callable, Set

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES, prefix_length
from gpucache.errors import Cause, Fault
from gpucache.membership.ownership_table import (
    SLOTS,
    SlotChange,
    SlotMask,
    owner_table,
    slots_kept,
    slots_of,
    slots_owned,
)
from gpucache.membership.snapshot import Snapshot
from gpucache.membership.snapshot_text import to_text
from gpucache.store.memory_store import MemoryStore


class Ownership:
    """The slots that this shard owns, and the checks of a request's epoch. Trio thread.

    A server with no name is in no fleet: it owns every key, and ignores epochs. A refused fence
    changes nothing, and the epoch never goes back. `on_behind` is called when a client knows a
    newer epoch than this shard does.

    A shard that is no member holds the blocks of its own slots alone. A member may hold any block
    whose owner is a member too.
    """

    def __init__(
        self,
        name: str,
        store: MemoryStore,
        on_behind: Callable[[], None] = lambda: None,
        *,
        is_member: bool = False,
    ) -> None:
        self.name = name
        self.snapshot: Snapshot | None = None
        self.snapshot_text = b""
        self.fenced = False
        self.is_member = is_member
        self.on_behind = on_behind
        self._watchers: list[Callable[[SlotChange], None]] = []
        self._store = store
        self._owned: SlotMask = np.full(SLOTS, not name)
        self._held = self._kept = self._owned
        self._holds_all = not name
        self.excluded: Set[str] = frozenset()
        self._unswept: SlotMask = np.zeros(SLOTS, np.bool_)  # valid while a sweep is pending

    @property
    def epoch(self) -> int:
        return self.snapshot.epoch if self.snapshot else 0

    @property
    def share(self) -> float:
        """The part of all keys that it owns."""
        return float(self._owned.mean())

    @property
    def is_left_out(self) -> bool:
        """Whether it knows a snapshot, and that does not name it."""
        snapshot = self.snapshot
        return snapshot is not None and all(each.name != self.name for each in snapshot.shards)

    def watch(self, watcher: Callable[[SlotChange], None]) -> None:
        """Have `watcher` called after each new snapshot."""
        self._watchers.append(watcher)

    def keeps(self, keys: bytes) -> NDArray[np.bool_]:
        """Which keys it owns or stands by for."""
        return self._kept[slots_of(keys)]

    def holds(self, keys: bytes) -> NDArray[np.bool_]:
        """Which keys' blocks it may have."""
        return self._held[slots_of(keys)]

    def owns(self, keys: bytes) -> NDArray[np.bool_]:
        return self._owned[slots_of(keys)]

    def serves(self, keys: bytes) -> NDArray[np.bool_]:
        """Which keys may be found and stored. A slot is served once its stale blocks are swept."""
        slots = slots_of(keys)
        served = self._held[slots]
        return served & ~self._unswept[slots] if self._store.is_sweeping else served

    @property
    def serves_all(self) -> bool:
        return self._holds_all and not self._store.is_sweeping

    def served_prefix(self, keys: bytes) -> tuple[bytes, Cause | None]:
        """Returns the keys before the first that it does not serve, and why it stops there."""
        if self.serves_all:
            return keys, None
        end = prefix_length(self.serves(keys)) * KEY_BYTES
        if end == len(keys):
            return keys, None
        is_held = self.holds(keys[end : end + KEY_BYTES])[0]
        return keys[:end], Cause.BUSY if is_held else Cause.NOT_OWNER

    def check_epoch(self, epoch: int) -> None:
        """Refuse a request that was routed by an epoch that this shard cannot answer for."""
        own = self.epoch
        if not self.name or (own and epoch in (0, own)):
            return
        if 0 < epoch < own:
            raise Fault(Cause.STALE_EPOCH, f"epoch {epoch} is over; {self.name} knows epoch {own}")
        self.on_behind()
        # A client that is one epoch ahead is served: a key that is this shard's in both epochs has
        # had no other owner in between.
        if not own or epoch > own + 1:
            raise Fault(Cause.SHARD_BEHIND, f"{self.name} has yet to read its fleet's snapshot")

    def check_same_epoch(self, epoch: int) -> None:
        """Refuse what another member sends under any epoch but this shard's own."""
        self.check_epoch(epoch)
        if epoch != self.epoch:
            raise Fault(Cause.SHARD_BEHIND, f"{self.name} has yet to read its fleet's snapshot")

    def check_erasure(self, epoch: int) -> None:
        """Refuse an erasure that may leave out a shard which has copies of this one's blocks."""
        if not self.name or (not epoch and self.snapshot and len(self.snapshot.shards) == 1):
            return
        if not epoch:
            raise Fault(
                Cause.INVALID,
                "an erasure needs every shard; give the fleet's snapshot as address",
            )
        self.check_same_epoch(epoch)

    def exclude(self, names: Set[str]) -> bool:
        """Name the shards that are no members. Returns whether this one loses slots by that."""
        if names == self.excluded or self.snapshot is None:
            return False
        self.excluded = names
        return self._hold(self._holdable(self.snapshot), continues=True)

    def fence(self, name: str, current: Snapshot | None) -> None:
        """Agree to leave `current`. It is served as before until its successor is published."""
        self._check_in_fleet()
        if name != self.name:
            raise Fault(
                Cause.INVALID, f"that server is {self.name}, not {name!r:.70}; check the address"
            )
        if self.epoch > (current.epoch if current else 0):
            raise Fault(
                Cause.STALE_EPOCH,
                f"it has seen epoch {self.epoch} published; if that was another fleet's, restart "
                "it with this fleet's --membership",
            )
        if current is not None:
            self.publish(current)
        self.fenced = True

    def publish(self, snapshot: Snapshot) -> None:
        """Adopts a snapshot that an operator has published, unless it contradicts a known one."""
        self._check_in_fleet()
        self.adopt(snapshot)
        if snapshot.epoch == self.epoch and snapshot != self.snapshot:
            raise Fault(
                Cause.INVALID,
                f"it knows other shards for epoch {self.epoch}; undo the edit of the snapshot, "
                "or restart it with this fleet's --membership",
            )

    def adopt(self, snapshot: Snapshot) -> None:
        """Takes a published snapshot into use, if it is newer than the current one."""
        if snapshot.epoch <= self.epoch:
            return
        before, owned = self._owned, slots_owned(snapshot, self.name)
        continues = self._continues_into(snapshot)
        same = before & owned & continues
        self._owned = owned
        self._kept = slots_kept(snapshot, self.name) if self.is_member else owned
        self.snapshot, self.snapshot_text, self.fenced = snapshot, to_text(snapshot), False
        self._hold(self._holdable(snapshot) if self.is_member else owned, continues=continues)
        for watcher in self._watchers:
            watcher(SlotChange(snapshot, before & ~same, owned & ~same, self._kept, continues))

    def _holdable(self, snapshot: Snapshot) -> SlotMask:
        names = [member.name for member in snapshot.shards]
        is_allowed = np.array([name not in self.excluded for name in names]) & (self.name in names)
        held: SlotMask = is_allowed[owner_table(snapshot)]
        return held

    def _hold(self, held: SlotMask, *, continues: bool) -> bool:
        lost = self._held & ~(held & continues)
        self._held, self._holds_all = held, bool(held.all())
        if lost.any():
            unswept = self._unswept = lost | (self._unswept & self._store.is_sweeping)
            self._store.disown(lambda keys: unswept[slots_of(keys)])
        return bool(lost.any())

    def _continues_into(self, snapshot: Snapshot) -> bool:
        """Whether its blocks stay valid: it is in both epochs, at one address, and skipped none.

        With a new address, its name may have passed to or from another server.
        """
        if self.snapshot is None or snapshot.epoch != self.epoch + 1:
            return False
        members = (*self.snapshot.shards, *snapshot.shards)
        addresses = [each.address for each in members if each.name == self.name]
        return len(addresses) == 2 and addresses[0] == addresses[1]

    def _check_in_fleet(self) -> None:
        if not self.name:
            raise Fault(
                Cause.INVALID, "that server is in no fleet; start it with --membership and --name"
            )
