"""MemoryBudget: how much memory the server may take, and how much it has taken."""

from dataclasses import dataclass
from typing import Literal

from gpucache.base.sizes import format_size
from gpucache.errors import ConfigError
from gpucache.memory.headroom import Headroom

INDEX_BYTES_PER_BLOCK = 320
MIN_ROOM_BYTES = 4 << 10
# The requests that are being read or answered get what the rest leaves, within these.
LEAST_REQUEST_BYTES, MOST_REQUEST_BYTES = 8 << 20, 128 << 20
_ROOM_BYTES_PER_BLOCK = 4 << 10
_BLOCKS_RANGE = (1 << 17, 1 << 22)
_DEFAULT_DIVISOR = 4  # By default the server takes a quarter, because engines need the rest.
_MAX_DEFAULT_BYTES = 64 << 30

Account = Literal["host", "gpu", "staging", "carrier", "requests"]
_HOST_ROOM: tuple[Account, ...] = ("host", "carrier")  # These two accounts share one limit.


def max_blocks(room_bytes: int) -> int:
    """Return the most blocks that a tier of this size indexes."""
    least, most = _BLOCKS_RANGE
    return min(max(room_bytes // _ROOM_BYTES_PER_BLOCK, least), most) if room_bytes else 0


@dataclass(slots=True)
class MemoryBudget:
    """The limit and the allocated bytes of each account. Only the server's trio thread calls.

    The budget makes no decisions: its callers keep within the limits by themselves. So a `charge`
    that would overdraw an account is a bug, which raises AssertionError and changes nothing.
    """

    limits: dict[Account, int]
    allocated: dict[Account, int]
    index_limit_bytes: int
    headroom: Headroom

    @classmethod
    def plan(
        cls,
        host_bytes: int | None,
        gpu_bytes: int,
        staging_bytes: int,
        headroom: Headroom,
        other_index_bytes: int = 0,
        other_bytes_per_host_block: int = 0,
    ) -> "MemoryBudget":
        """Set the limits, or raise `ConfigError` if they do not fit in the headroom.

        A size that was asked for is never reduced. Without `host_bytes`, a share of the headroom is
        taken.
        """
        buffer_bytes = staging_bytes + LEAST_REQUEST_BYTES
        if host_bytes is None:
            share = (headroom.size_bytes - buffer_bytes - other_index_bytes) // _DEFAULT_DIVISOR
            host_bytes = max(1, min(share, _MAX_DEFAULT_BYTES) >> 20) << 20
        index_bytes = (max_blocks(host_bytes) + max_blocks(gpu_bytes)) * INDEX_BYTES_PER_BLOCK
        index_bytes += other_index_bytes + max_blocks(host_bytes) * other_bytes_per_host_block
        if (left_bytes := headroom.size_bytes - host_bytes - index_bytes - buffer_bytes) < 0:
            raise ConfigError(
                f"host memory of {format_size(host_bytes)} does not fit: with up to "
                f"{format_size(index_bytes)} of index and {format_size(buffer_bytes)} of buffers "
                f"it is more than the {format_size(headroom.size_bytes)} left by "
                f"{headroom.source}; lower --host-memory"
            )
        limits: dict[Account, int] = {
            "host": host_bytes,
            "gpu": gpu_bytes,
            "staging": staging_bytes,
            "carrier": host_bytes,
            "requests": min(LEAST_REQUEST_BYTES + left_bytes, MOST_REQUEST_BYTES),
        }
        return cls(limits, dict.fromkeys(limits, 0), index_bytes, headroom)

    def charge(self, account: Account, size_bytes: int) -> None:
        sharers = _HOST_ROOM if account in _HOST_ROOM else (account,)
        if sum(self.allocated[each] for each in sharers) + size_bytes > self.limits[account]:
            raise AssertionError(f"{size_bytes} more bytes would overdraw the {account} budget")
        self.allocated[account] += size_bytes

    def refund(self, account: Account, size_bytes: int) -> None:
        self.allocated[account] -= size_bytes
