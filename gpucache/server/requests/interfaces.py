"""What answering a request needs from the rest of the server. All of it runs on the trio thread.

The dispatcher is given these, so that it imports nothing that does I/O.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpucache.cold.catalog import TombstoneRecord
from gpucache.contract import EngineBlockContract
from gpucache.errors import Cause
from gpucache.membership.snapshot import Snapshot
from gpucache.security.acl import AclEntry
from gpucache.server.requests.pending import PendingReply
from gpucache.store.types import Holder, Lease, OnVerdicts, Selection, Suspects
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

    def find_damage(self, suspects: Suspects, then: OnVerdicts) -> None:
        """Starts to read the blocks. It always calls `then` later, which counts as progress."""


class MemoryKeys(Protocol):
    """Lets other members read this one's segments by RDMA."""

    @property
    def agent(self) -> str:
        """The name of the NIXL agent that they read from, or empty while there is none."""

    def give_key(self, identity: str, key: str, request: m.AskKey, now: float) -> PendingReply:
        """`key` identifies the certificate's key of the member that asks."""


class WaitingGet(Protocol):
    """A Get that waits for blocks from the cold tier or from other members."""

    short: Cause | None  # why the pin ends before the last key, once it is final
    more: bool  # whether the blocks after it are still on their way

    def advance(self, now: float, *, may_wait: bool) -> bool:
        """Extends the pin by what has arrived, and returns whether the pin is final."""


class ColdBlocks(Protocol):
    """The cold tier. No call waits: each reads the catalog, or leaves work for a task."""

    def contains(
        self, tenant: str, contracts: Sequence[EngineBlockContract], keys: bytes, wait_ms: int
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which keys a Get that waits this long could have, and which of them need a refill."""

    @property
    def is_loading(self) -> bool:
        """Whether the catalog may lack blocks, since it is being read."""

    def holds(
        self, tenant: str, contract: EngineBlockContract, keys: bytes, wait_ms: int
    ) -> NDArray[np.bool_]:
        """Which keys a Get that waits this long could have refilled. Nothing is counted."""

    def read_tombstones_again(self) -> None:
        """No cold block is served until that is done."""

    def learn_of(self, packs: bytes) -> None:
        """Starts to catalog the packs with these ids, which another member has published."""

    def follow_invalidation(
        self, tenant: str, contract: EngineBlockContract, keys: bytes, tombstone: str
    ) -> None:
        """Puts in force the tombstone that another member is writing under this name, if any."""

    def refill_early(
        self, tenant: str, contracts: Sequence[EngineBlockContract], keys: bytes
    ) -> None:
        """Starts to refill keys that a lookup found, before a Get asks for them."""

    def continue_get(
        self, lease: Lease, keys: bytes, short: Cause | None, wait_ms: int, now: float
    ) -> WaitingGet | None:
        """Called once the blocks in memory are pinned. None means that they are the answer."""

    def note_stored(self, fill: Lease, stored: int) -> None:
        """Queues the blocks of this fill's first `stored` keys to be written."""

    def erase(self, tenant: str, request: m.Erase) -> TombstoneRecord | None:
        """Like `invalidate`, for the tenant's blocks of one label."""

    def invalidate(
        self, tenant: str, contract: EngineBlockContract, keys: bytes
    ) -> TombstoneRecord | None:
        """Queues a tombstone for these keys. None means that there is no room for one."""

    def flush(
        self, tenant: str | None, namespace: str | None, model: str | None
    ) -> TombstoneRecord | None:
        """Like `invalidate`, for all blocks that match. A name that is None matches any."""


@dataclass(frozen=True, slots=True)
class Elsewhere:
    """What a search of the fleet has found for a lookup."""

    found: NDArray[np.bool_]  # for each contract and key
    is_cold: NDArray[np.bool_]  # for each key
    cause: Cause | None


class Peers(Protocol):
    """A member's part in its fleet. No call waits, and each is for a request that was admitted."""

    def hear(self, name: str, request: m.Announce | m.Forget, now: float) -> m.Heard:
        """Applies what the member `name` tells this one, unless that is late or doubled."""

    def locate(
        self,
        tenant: str,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
        request: m.Locate,
        limited: Cause | None,
        now: float,
    ) -> m.Located:
        """`keys` are those that were admitted, and `limited` is why not all were."""

    def register(self, tenant: str, contract: EngineBlockContract) -> None:
        """An engine on this node uses the contract, so a lookup may start to fetch its blocks."""

    def look_elsewhere(
        self,
        tenant: str,
        contracts: Sequence[EngineBlockContract],
        keys: bytes,
        request: m.Lookup,
        answer: Callable[[Elsewhere], m.Found],
        now: float,
    ) -> PendingReply | None:
        """Searches the fleet for what is not in memory. None means that no other member has it."""

    def continue_get(
        self, lease: Lease, keys: bytes, request: m.Get, now: float
    ) -> WaitingGet | None:
        """Called once the blocks in memory are pinned. None means that no other member has more."""

    def announce(
        self, keys: bytes, wait_ms: int, now: float
    ) -> Callable[[float], m.Counted | None]:
        """Tells these stored keys' keepers. The result gives the commit's reply once it is due."""

    def invalidate(
        self,
        tenant: str,
        contract: EngineBlockContract,
        keys: bytes,
        tombstone: str,
        wait_ms: int,
        now: float,
    ) -> Callable[[float], m.Counted | None]:
        """Passes on an invalidation that this member has applied.

        The result gives None until that is over. Then it counts all the keys, or has a cause.
        """

    def erase(self, tenant: str, label: int, until: float) -> None:
        """Stores no block of this label from a fetch that is ordered before `until`."""

    def flush(self, selection: Selection, now: float) -> None:
        """These blocks were flushed here, and the other members may still have them."""
