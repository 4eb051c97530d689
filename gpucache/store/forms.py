"""The forms and checksums of a lease's blocks. Trio thread."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucache.base.index import Rows
from gpucache.errors import Cause, Fault
from gpucache.memory.checksums import Checksums, salts
from gpucache.store.keyspaces import keys_of
from gpucache.store.leases.lease import Holder, Lease
from gpucache.store.slots import Placement, Slots

OnVerdicts = Callable[[NDArray[np.bool_], float], None]  # takes which are damaged, and the time


@dataclass(frozen=True, slots=True)
class Suspects:
    """Blocks that a reader found damaged, and the CRC that each should have."""

    pin: Lease
    rows: Rows
    placement: Placement
    crcs: Checksums


class Forms:
    """Reads and sets what a lease's slots say of their bytes. The trio thread calls it.

    The store never reads those bytes, so it takes a writer's word for their form and checksum.
    """

    def __init__(self, slots: Slots) -> None:
        self._slots = slots

    def is_packed(self, lease: Lease) -> NDArray[np.bool_]:
        return self._slots.is_packed[lease.rows]

    def checksums(self, lease: Lease) -> Checksums:
        return self._slots.checksum[lease.rows]

    def begin_fill(self, rows: Rows, is_packed: bool) -> None:
        slots = self._slots
        slots.is_packed[rows], slots.checksum[rows], slots.is_damaged[rows] = is_packed, 0, False

    def note_filled(
        self, fill: Lease, checksums: Checksums, skipped: NDArray[np.bool_] | None = None
    ) -> None:
        """Comes just before the commit, with an entry for each block that it will count."""
        if fill.is_fill and fill.active:
            self._slots.checksum[fill.rows[: len(checksums)]] = checksums
            if skipped is not None:
                fill.skipped = fill.positions[np.flatnonzero(skipped)]

    def serve_raw(self, pin: Lease) -> None:
        """Its holder cannot unpack, so the server will, on a lane. Comes before the reply."""
        if self.is_packed(pin).any():
            pin.is_unpacked, pin.shared = True, False

    def begin_recheck(self, holder: Holder, number: int, blocks: Rows) -> Suspects:
        """The server is about to read these blocks of a pin, until `MemoryStore.end_copy`.

        It does that once for a pin, so a reader cannot make it read more than was admitted.
        """
        pin = holder.leases.get(number)
        if pin is None or not pin.active:
            raise Fault(Cause.LEASE_LOST, f"lease {number} has expired or was released")
        if pin.is_fill or pin.was_rechecked or (blocks.view(np.uint64) >= pin.held).any():
            raise Fault(Cause.INVALID, f"lease {number} has no such blocks left to recheck")
        slots, rows = self._slots, pin.rows[np.unique(blocks)]
        rows = rows[(slots.checksum[rows] != 0) & ~slots.is_damaged[rows]]
        keys = keys_of(slots.name[rows])
        crcs = slots.checksum[rows] ^ salts(pin.keyspace.contract, keys, slots.is_packed[rows])
        pin.was_rechecked, pin.copies = True, pin.copies + 1
        return Suspects(pin, rows, placement_of(slots, pin, rows), crcs)

    def note_damage(self, suspects: Suspects, is_damaged: NDArray[np.bool_]) -> bytes:
        """Returns the keys to invalidate. Each comes once, since it may then be stored anew."""
        rows = suspects.rows[is_damaged & ~self._slots.is_damaged[suspects.rows]]
        self._slots.is_damaged[rows] = True
        return keys_of(self._slots.name[rows])


def placement_of(slots: Slots, lease: Lease, rows: Rows) -> Placement:
    """Where some of a lease's blocks lie."""
    if not (is_packed := slots.is_packed[rows]).any():
        return slots.placement(rows, lease.block_bytes)
    sizes = np.where(is_packed, lease.keyspace.stored_bytes(True), lease.block_bytes)
    return slots.placement(rows, sizes)
