"""The replies to numbered mutations, so that one sent again applies once. No I/O. Trio thread."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from gpucache.errors import Cause, Fault
from gpucache.server.settings import DEFAULT_RETENTION_S
from gpucache.store.types import Holder
from gpucache.transport.wire.messages import Counted

MAX_PER_TENANT = 1 << 15


@dataclass(frozen=True, slots=True)
class _Applied:
    request_hash: int
    reply: Counted
    forget_at: float


class ReplyCache:
    """Remembers each numbered mutation's reply for `retention_s`. Only the trio thread calls it.

    When a tenant's part is full, a new mutation is refused before it applies, so no reply is
    forgotten early. Mutation 0 is one that its client will not send again, and is never remembered.
    """

    def __init__(self, retention_s: float = DEFAULT_RETENTION_S) -> None:
        self.retention_s = retention_s
        # The key has the holder's name, which survives a reconnect. The oldest entry is first.
        self._by_tenant: dict[str, OrderedDict[tuple[str, int], _Applied]] = defaultdict(
            OrderedDict
        )

    def recall(self, holder: Holder, number: int, request: Hashable, now: float) -> Counted | None:
        """The first reply, or None if the mutation is new and there is room to `remember` it."""
        if not number:
            return None
        own = self._by_tenant[holder.tenant]
        while own and next(iter(own.values())).forget_at < now:
            own.popitem(last=False)
        if (applied := own.get((holder.name, number))) is None:
            if len(own) >= MAX_PER_TENANT:
                raise Fault(Cause.BUSY, f"a tenant may have {MAX_PER_TENANT} mutations remembered")
            return None
        if applied.request_hash != hash(request):
            raise Fault(Cause.INVALID, f"mutation {number} was another request")
        return applied.reply

    def remember(
        self, holder: Holder, number: int, request: Hashable, reply: Counted, now: float
    ) -> Counted:
        """Returns the reply."""
        if number:
            applied = _Applied(hash(request), reply, now + self.retention_s)
            self._by_tenant[holder.tenant][holder.name, number] = applied
        return reply
