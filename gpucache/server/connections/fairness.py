"""Shares the trio thread between tenants. Trio thread.

Trio runs every ready connection once before it looks at its sockets again, so a tenant with many
busy connections would put a whole round of them ahead of each request of another's. Here a tenant
that takes more than the average of the thread has its requests let in one at a time, with a look
at the sockets between them. The thread never idles while a request waits.
"""

from collections import defaultdict

import trio

_HALF_LIFE_S = 0.1
_FORGOTTEN_S = 1e-9  # one request's time falls to this in about two seconds


class TenantFairness:
    """Each tenant's recent use of the trio thread, which alone calls it.

    A request that is cancelled while it waits here leaves nothing behind.
    """

    def __init__(self) -> None:
        self._used_s: dict[str, float] = {}
        self._total_s = 0.0
        self._halve_at = 0.0
        self._queues: dict[str, trio.StrictFIFOLock] = defaultdict(trio.StrictFIFOLock)

    async def wait(self, tenant: str) -> None:
        """Returns without a checkpoint, unless the tenant has used more than the average."""
        tenants = len(self._used_s)
        if tenants > 1 and self._used_s.get(tenant, 0) * tenants > self._total_s:
            async with self._queues[tenant]:
                await trio.lowlevel.checkpoint()

    def charge(self, tenant: str, began_at: float, now: float) -> None:
        if now >= self._halve_at:
            self._used_s = {name: s / 2 for name, s in self._used_s.items() if s > _FORGOTTEN_S}
            self._total_s, self._halve_at = sum(self._used_s.values()), now + _HALF_LIFE_S
        self._used_s[tenant] = self._used_s.get(tenant, 0) + now - began_at
        self._total_s += now - began_at
