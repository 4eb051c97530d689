"""Bounds the memory of the requests that are being read or answered. Trio thread."""

from collections import Counter

from gpucache.memory.budget import MemoryBudget
from gpucache.server.signal import Signal

# A request is in memory as a frame and as a message, and then has names for its keys and a reply.
_COPIES, _OVERHEAD_BYTES = 3, 4 << 10


class RequestMemory:
    """Each tenant's part of the budget's account for requests. Only the trio thread calls it.

    A tenant may hold as much as is left for the others: half if it is alone, a third beside another
    busy one, and so on. A connection that gets none is not read meanwhile, so nothing is refused. A
    wait that is cancelled takes nothing.
    """

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._held: Counter[str] = Counter()
        self._freed = Signal()
        self._is_awaited = False

    async def take(self, tenant: str, frame_bytes: int) -> int:
        """Returns the bytes to `give_back`, with no checkpoint if there is room."""
        budget, size_bytes = self._budget, _COPIES * frame_bytes + _OVERHEAD_BYTES
        while True:
            left_bytes = budget.limits["requests"] - budget.allocated["requests"] - size_bytes
            if self._held[tenant] <= left_bytes:
                break
            self._is_awaited = True
            await self._freed.next.wait()
        self._held[tenant] += size_bytes
        budget.charge("requests", size_bytes)
        return size_bytes

    def give_back(self, tenant: str, size_bytes: int) -> None:
        self._held[tenant] -= size_bytes
        self._budget.refund("requests", size_bytes)
        if self._is_awaited:
            self._is_awaited = False
            self._freed.notify()
