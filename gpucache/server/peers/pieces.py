"""Decides how a fetch is cut into pieces. No I/O. The fetches' threads call it.

A piece costs the trio thread three calls, and a reply to its reader. But that reader waits for all
of it, and it must land within its leases.
"""

from dataclasses import dataclass
from typing import Self

from gpucache.transport.parts import lanes_per_shard

_LEAST_BYTES = 1 << 20
_SHARE_OF_LEASE = 0.25


@dataclass(slots=True)
class PieceSizer:
    """Sizes one data path's pieces by how long the last ones took.

    Several threads may call at once, since a lost update only changes a piece's size.
    """

    at_once: int
    shares: int  # A grant is cut into this many pieces or more, unless they would be too small.
    least_share_bytes: int
    most_bytes: int
    longest_s: float
    _size_bytes: int = _LEAST_BYTES

    @classmethod
    def for_lanes(cls) -> Self:
        """With a thread more than lanes, no lane waits while a piece is reserved or committed."""
        lanes = lanes_per_shard()
        return cls(
            at_once=lanes + 1,
            shares=lanes,
            least_share_bytes=8 << 20,
            most_bytes=128 << 20,
            longest_s=0.25,
        )

    @classmethod
    def for_rdma(cls) -> Self:
        """A card needs no threads to fill it, and at its rate the calls for each piece bind."""
        return cls(
            at_once=2, shares=4, least_share_bytes=256 << 20, most_bytes=1 << 30, longest_s=1.0
        )

    def blocks(self, granted_blocks: int, block_bytes: int) -> int:
        """The size of a grant's next piece."""
        share = max(-(-granted_blocks // self.shares), self.least_share_bytes // block_bytes)
        return max(1, min(self._size_bytes // block_bytes, share))

    def note(self, moved_bytes: int, took_s: float, lease_s: float) -> None:
        if took_s > (longest_s := min(self.longest_s, _SHARE_OF_LEASE * lease_s)):
            wanted = int(moved_bytes * longest_s / took_s)
        else:
            wanted = max(self._size_bytes, 2 * moved_bytes)
        self._size_bytes = min(max(wanted, _LEAST_BYTES), self.most_bytes)
