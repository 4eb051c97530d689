"""What this shard owns in the newest epoch that it knows. No I/O. Trio thread."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpucache.contract import KEY_BYTES, prefix_length
from gpucache.errors import Cause, Fault
from gpucache.membership.ownership_table import SLOTS, SlotChange, SlotMask, slots_of, slots_owned
from gpucache.membership.snapshot import Snapshot
from gpucache.membership.snapshot_text import to_text
from gpucache.store.memory_store import MemoryStore


class Ownership:
    """The slots that this shard owns, and the checks of a request's epoch. Trio thread.

    A server with no name is in no fleet: it owns every key, and ignores epochs. A refused fence
    changes nothing, and the epoch never goes back. `on_change` is called after each new snapshot,
    and `on_behind` when a client knows a newer epoch than this shard does.
    """

    def __init__(
        self,
        name: str,
        store: MemoryStore,
        on_change: Callable[[SlotChange], None] = lambda _: None,
        on_behind: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = name
        self.snapshot: Snapshot | None = None
        self.snapshot_text = b""
        self.fenced = False
        self._on_change = on_change
        self._on_behind = on_behind
        self._store = store
        self._owned: SlotMask = np.full(SLOTS, not name)
        self._owns_all = not name
        self._unswept: SlotMask = np.zeros(SLOTS, np.bool_)  # valid while a sweep is pending

    @property
    def epoch(self) -> int:
        return self.snapshot.epoch if self.snapshot else 0

    @property
    def share(self) -> float:
        """The part of all keys that it owns."""
        return float(self._owned.mean())

    def owns(self, keys: bytes) -> NDArray[np.bool_]:
        return self._owned[slots_of(keys)]

    def serves(self, keys: bytes) -> NDArray[np.bool_]:
        """Which keys may be found and stored. A slot is served once its stale blocks are swept."""
        slots = slots_of(keys)
        served = self._owned[slots]
        return served & ~self._unswept[slots] if self._store.sweep.pending else served

    @property
    def serves_all(self) -> bool:
        return self._owns_all and not self._store.sweep.pending

    def served_prefix(self, keys: bytes) -> tuple[bytes, Cause | None]:
        """Returns the keys before the first that it does not serve, and why it stops there."""
        if self.serves_all:
            return keys, None
        end = prefix_length(self.serves(keys)) * KEY_BYTES
        if end == len(keys):
            return keys, None
        is_owned = self.owns(keys[end : end + KEY_BYTES])[0]
        return keys[:end], Cause.BUSY if is_owned else Cause.NOT_OWNER

    def check_epoch(self, epoch: int) -> None:
        """Refuse a request that was routed by an epoch that this shard cannot answer for."""
        own = self.epoch
        if not self.name or (own and epoch in (0, own)):
            return
        if 0 < epoch < own:
            raise Fault(Cause.STALE_EPOCH, f"epoch {epoch} is over; {self.name} knows epoch {own}")
        self._on_behind()
        # A client that is one epoch ahead is served: a key that is this shard's in both epochs has
        # had no other owner in between.
        if not own or epoch > own + 1:
            raise Fault(Cause.SHARD_BEHIND, f"{self.name} has yet to read its fleet's snapshot")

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
        kept = before & owned & self._continues_into(snapshot)
        change = SlotChange(snapshot, lost=before & ~kept, gained=owned & ~kept)
        self.snapshot, self.snapshot_text, self.fenced = snapshot, to_text(snapshot), False
        self._owned, self._owns_all = owned, bool(owned.all())
        if change.lost.any():
            unswept = self._unswept = change.lost | (self._unswept & self._store.sweep.pending)
            self._store.disown(lambda keys: unswept[slots_of(keys)])
        self._on_change(change)

    def _continues_into(self, snapshot: Snapshot) -> bool:
        """Whether its blocks stay valid: no epoch was skipped, and its address is the same.

        With a new address, its name may have passed to or from another server.
        """
        if self.snapshot is None or snapshot.epoch != self.epoch + 1:
            return False
        members = (*self.snapshot.shards, *snapshot.shards)
        return len({each.address for each in members if each.name == self.name}) == 1

    def _check_in_fleet(self) -> None:
        if not self.name:
            raise Fault(
                Cause.INVALID, "that server is in no fleet; start it with --membership and --name"
            )
