"""What is found out about a lease's blocks while they move."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucache.memory.checksums import Checksums, crcs_of
from gpucache.memory.spans import Spans


@dataclass(frozen=True, slots=True)
class Checks:
    """An entry for each block, which only the thread that moves that block writes.

    A pin comes with its `checksums`, and a fill gets them. Without `salts`, no CRC is computed.
    `rejected` marks a pin's blocks that are damaged, and a fill's that do not fit its form. Such a
    block does not stop the others from moving. A slice shares its entries with the whole.
    """

    is_fill: bool
    salts: Checksums | None
    checksums: Checksums
    rejected: NDArray[np.bool_]

    @classmethod
    def of(cls, is_fill: bool, checksums: Checksums, salts: Checksums | None = None) -> "Checks":
        return cls(is_fill, salts, checksums, np.zeros(len(checksums), np.bool_))

    @property
    def wants_crcs(self) -> bool:
        return self.salts is not None

    def __getitem__(self, chosen: slice) -> "Checks":
        salts = None if self.salts is None else self.salts[chosen]
        return Checks(self.is_fill, salts, self.checksums[chosen], self.rejected[chosen])

    def without_crcs(self) -> "Checks":
        """The same entries, for whoever moves blocks whose CRCs are computed elsewhere."""
        return dataclasses.replace(self, salts=None)

    def note_crcs(self, first: int, crcs: Checksums) -> None:
        """These are of the stored bytes of the blocks from `first` on."""
        assert self.salts is not None
        chosen = slice(first, first + len(crcs))
        found, checksums = crcs ^ self.salts[chosen], self.checksums[chosen]
        if self.is_fill:
            checksums[:] = found
        else:
            self.rejected[chosen] = (checksums != found) & (checksums != 0)

    def note_bytes(
        self, first: int, blocks: Spans, block_bytes: int, *, keeps_gil: bool = False
    ) -> None:
        """Like `note_crcs`, given those bytes in host memory."""
        if self.wants_crcs:
            self.note_crcs(first, crcs_of(blocks, block_bytes, keeps_gil=keeps_gil))
