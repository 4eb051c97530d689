"""Shares the trio thread between tenants, and lane workers between clients. Trio thread.

Trio runs every ready connection once before it looks at its sockets again, so a tenant with many
busy connections would put a whole round of them ahead of each request of another's. Here a tenant
that takes more than the average of the thread has its requests let in one at a time, with a look
at the sockets between them. The thread never idles while a request waits.
"""

import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Hashable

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


class FairSemaphore:
    """Places that go to the waiting client that holds the fewest. Only the trio thread calls it.

    In order of arrival, a client would get as many places as it has lanes at work. One that has
    been slow uses fewer lanes, and so would stay slow. A cancelled wait leaves nothing taken.
    """

    def __init__(self, places: int) -> None:
        self._free = places
        self._held: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[trio.Event]] = {}  # The one served last is last.

    @contextlib.asynccontextmanager
    async def held_by(self, client: Hashable) -> AsyncIterator[None]:
        self._waiting.setdefault(client, deque()).append(granted := trio.Event())
        try:
            self._hand_out()
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._free += 1
                self._held[client] -= 1
                if not self._held[client]:
                    del self._held[client]
                self._hand_out()
            else:
                self._waiting[client].remove(granted)
                if not self._waiting[client]:
                    del self._waiting[client]

    def _hand_out(self) -> None:
        while self._free and self._waiting:
            client = min(self._waiting, key=self._held.__getitem__)
            events = self._waiting.pop(client)
            events.popleft().set()
            if events:
                self._waiting[client] = events
            self._free -= 1
            self._held[client] += 1
