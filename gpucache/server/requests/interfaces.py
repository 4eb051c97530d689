"""What answering a request needs from the rest of the server. All of it runs on the trio thread.

The dispatcher is given these, so that it imports nothing that does I/O.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpucache.cold.catalog import TombstoneRecord
from gpucache.contract import EngineBlockContract
from gpucache.errors import Cause
from gpucache.membership.snapshot import Snapshot
from gpucache.security.acl import AclEntry
from gpucache.store.leases import Holder, Lease
from gpucache.transport.wire import messages as m


class SessionRegistry(Protocol):
    """Remembers who is connected, so that a change of access can close their connections."""

    def enter(self, holder: Holder, entry: AclEntry, key: str, hang_up: Callable[[], None]) -> None:
        """`key` identifies the certificate's key, and `hang_up` closes the connection."""

    def leave(self, holder: Holder, hang_up: Callable[[], None]) -> None:
        """The connection that `hang_up` would close has ended."""


class ServerControls(Protocol):
    """The operators' calls that concern the whole server, and not only its store."""

    def report(self, flushed_blocks: int | None = None) -> m.Report:
        """The server's status. After a flush, it also says how many blocks were flushed."""

    def begin_suspension(self, request: m.Suspend | m.Resume) -> None:
        """Starts the work and returns. The operator follows it in the status."""

    def revoke(self, revocations: bytes) -> None:
        """Adds these revocations. They are durable and in force when this returns."""

    def read_snapshot(self, text: bytes) -> Future[Snapshot]:
        """Starts to parse a snapshot and to build its owner table. Its end counts as progress."""


class RefillingGet(Protocol):
    """A Get that waits for blocks from the cold tier."""

    short: Cause | None  # why the pin ends before the last key, once it is final

    def advance(self, now: float, *, may_wait: bool) -> bool:
        """Extends the pin by what has arrived, and returns whether the pin is final."""


class ColdBlocks(Protocol):
    """The cold tier. No call waits: each reads the catalog, or leaves work for a task."""

    def contains(
        self, tenant: str, contracts: Sequence[EngineBlockContract], keys: bytes, wait_ms: int
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which keys a Get that waits this long could have, and which of them need a refill."""

    def refill_early(
        self, tenant: str, contracts: Sequence[EngineBlockContract], keys: bytes
    ) -> None:
        """Starts to refill keys that a lookup found, before a Get asks for them."""

    def continue_get(
        self, lease: Lease, keys: bytes, short: Cause | None, wait_ms: int, now: float
    ) -> RefillingGet | None:
        """Called once the blocks in memory are pinned. None means that they are the answer."""

    def note_commit(self, fill: Lease, stored: int) -> None:
        """Queues the first `stored` blocks of this fill to be written."""

    def invalidate(
        self, tenant: str, contract: EngineBlockContract, keys: bytes
    ) -> TombstoneRecord | None:
        """Queues a tombstone for these keys. None means that there is no room for one."""

    def flush(
        self, tenant: str | None, namespace: str | None, model: str | None
    ) -> TombstoneRecord | None:
        """Like `invalidate`, for all blocks that match. A name that is None matches any."""
