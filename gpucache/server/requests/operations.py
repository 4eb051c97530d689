"""Performs an operator's calls, once they are admitted. No I/O. Trio thread."""

import functools
import math
from collections.abc import Callable

from gpucache.errors import Cause, Fault
from gpucache.membership.snapshot import Snapshot
from gpucache.server.requests.interfaces import ColdBlocks, Peers, ServerControls
from gpucache.server.requests.ownership import Ownership
from gpucache.server.requests.pending import PendingReply, when_durable
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Selection
from gpucache.transport.wire import messages as m


class Operations:
    """Passes each call to the part that it concerns, and answers with the status afterwards.

    Only the dispatcher calls it, on the trio thread. It keeps nothing between calls. A flush that
    the cold tier does not confirm is refused, but the blocks have left memory all the same.
    """

    def __init__(
        self,
        store: MemoryStore,
        ownership: Ownership,
        cold: ColdBlocks | None,
        peers: Peers | None,
        controls: ServerControls,
    ) -> None:
        self._store = store
        self._ownership = ownership
        self._cold = cold
        self._peers = peers
        self._controls = controls

    def perform(self, request: m.Operation, now: float) -> m.Reply | PendingReply:
        if isinstance(request, m.Flush):
            return self._flush(request, now)
        if isinstance(request, m.Publish):
            return self._with_snapshot(request.snapshot, self._ownership.publish, now)
        if isinstance(request, m.Fence) and request.current:
            fence = functools.partial(self._ownership.fence, request.name)
            return self._with_snapshot(request.current, fence, now)
        if isinstance(request, m.Drain):
            self._store.set_draining(request.draining)
        elif isinstance(request, m.Suspend | m.Resume):
            self._controls.begin_suspension(request)
        elif isinstance(request, m.Fence):
            self._ownership.fence(request.name, None)
        elif isinstance(request, m.Revoke):
            self._controls.revoke(request.revocations)
        elif isinstance(request, m.CutOff):
            if (holder := self._store.holders.find(request.holder)) is None:
                raise Fault(
                    Cause.INVALID,
                    f"there is no holder {request.holder!r:.200}; see gpucache status",
                )
            self._store.cut_off(holder, now)
        return self._controls.report()

    def _with_snapshot(
        self, text: bytes, apply: Callable[[Snapshot], None], now: float
    ) -> m.Reply | PendingReply:
        """The shard serves its present epoch until the snapshot has been read."""
        snapshot = self._controls.read_snapshot(text)

        def attempt(now: float, may_wait: bool) -> m.Reply | None:
            if not snapshot.done():
                return None
            apply(snapshot.result())
            return self._controls.report()

        return PendingReply(math.inf, attempt).advance(now, may_wait=True)

    def _flush(self, request: m.Flush, now: float) -> m.Reply | PendingReply:
        names = (request.tenant, request.namespace, request.model)
        confirmed = functools.partial(self._controls.report, self._store.flush(Selection(*names)))
        if self._peers is not None:
            self._peers.flush(Selection(*names), now)
        if self._cold is None:
            return confirmed()
        why = "memory is flushed, but the cold tier did not confirm; see gpucache status"
        tombstone = self._cold.flush(*names)
        return when_durable(tombstone, request.wait_ms, now, confirmed, m.Refused(Cause.COLD, why))
