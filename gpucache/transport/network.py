"""Opens a client's connections and data paths to shards. Any thread.

`routing` sees only the protocol here, so the simulation can run it without sockets.
"""

from collections.abc import Callable
from typing import Protocol

from gpucache.base.deadline import Deadline
from gpucache.base.threads import ThreadPool
from gpucache.transport.addresses import Address
from gpucache.transport.control.connection import Control
from gpucache.transport.control.requests import Requests
from gpucache.transport.control.tls import ClientTls
from gpucache.transport.data_path import DataPath
from gpucache.transport.rdma.pairs import Pairs
from gpucache.transport.rdma.path import RdmaPath
from gpucache.transport.shared.attachment import Attachment, Attachments
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.tcp.lanes import LanePool, Lanes
from gpucache.transport.wire.messages import AttachTicket


class Network(Protocol):
    """What a client needs to reach a shard. Each `on_lost` is called on a background thread."""

    def control(self, address: Address, on_lost: Callable[[], None]) -> Requests: ...

    def lanes(self, control: Requests) -> DataPath: ...

    def attach(
        self, ticket: AttachTicket, deadline: Deadline, on_lost: Callable[[], None]
    ) -> DataPath: ...

    def after_fork(self) -> None: ...


class Sockets:
    """The real `Network`, one for each client.

    A shard's dialing thread calls it. It owns what all shards share, which is the lane pool and the
    set of attachments. The caller owns each connection and path that it returns, and must close
    them. A connection that fails to open leaves nothing open.
    """

    def __init__(
        self,
        tls: ClientTls,
        timeout_s: float,
        recorder: StatsRecorder,
        threads: ThreadPool,
        step_bytes: int | None = None,
        rdma: Pairs | None = None,
    ) -> None:
        self._rdma = rdma
        self._threads = threads
        self._tls = tls
        self._step_bytes = step_bytes
        self._timeout_s = timeout_s
        self._recorder = recorder
        self.attachments = Attachments()
        self._lane_pool = LanePool(self._threads, self._step_bytes)

    @property
    def scratch_bytes(self) -> int:
        """The size of the lanes' buffers that are not in use. None is ever freed."""
        return 2 * self._lane_pool.sizer.most_bytes * len(self._lane_pool.scratch)

    def control(self, address: Address, on_lost: Callable[[], None]) -> Requests:
        return Control(address, self._tls, self._timeout_s, self._recorder, on_lost)

    def lanes(self, control: Requests) -> DataPath:
        lanes = Lanes(control, self._lane_pool, self._timeout_s, self._recorder)
        return RdmaPath(control, lanes, self._rdma, self._recorder) if self._rdma else lanes

    def attach(
        self, ticket: AttachTicket, deadline: Deadline, on_lost: Callable[[], None]
    ) -> DataPath:
        return self.attachments.add(Attachment(ticket, deadline, self._recorder, on_lost))

    def after_fork(self) -> None:
        """Start afresh in a forked child, which has none of the parent's threads or mappings."""
        self.attachments = Attachments()
        self._lane_pool = LanePool(self._threads, self._step_bytes)
