"""Opens a client's connections and data paths to shards. Any thread.

`routing` sees only the protocols here, so the simulation can run it without sockets.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from gpucache.base.deadline import Deadline
from gpucache.cuda.device import Device
from gpucache.transport.addresses import Address
from gpucache.transport.control.connection import Control
from gpucache.transport.control.requests import Requests
from gpucache.transport.control.tls import ClientTls
from gpucache.transport.data_path import DataPath, Grant
from gpucache.transport.shared.attachment import Attachment, Attachments, Places
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.tcp.lanes import LanePool, Lanes
from gpucache.transport.wire.messages import AttachTicket


class LanePath(DataPath, Protocol):
    """The lanes of one control connection. `Lanes` documents the methods."""

    def close(self) -> None: ...

    def abandon(self) -> None: ...


class SharedPath(Protocol):
    """The mapped segments of one server. `Attachment` documents the methods."""

    closing: bool

    def places(
        self, grant: Grant, device: Device | None, deadline: Deadline
    ) -> AbstractContextManager[Places]: ...

    def close(self) -> None: ...

    def join(self, timeout_s: float) -> None: ...

    def abandon(self) -> None: ...


class Network(Protocol):
    """What a client needs to reach a shard. Each `on_lost` is called on a background thread."""

    def control(self, address: Address, on_lost: Callable[[], None]) -> Requests: ...

    def lanes(self, control: Requests) -> LanePath: ...

    def attach(
        self, ticket: AttachTicket, deadline: Deadline, on_lost: Callable[[], None]
    ) -> SharedPath: ...

    def close(self) -> None: ...

    def after_fork(self) -> None: ...


class Sockets:
    """The real `Network`, one for each client.

    A shard's dialing thread calls it. It owns what all shards share, which is the lane pool and the
    set of attachments. The caller owns each connection and path that it returns, and must close
    them. A connection that fails to open leaves nothing open.
    """

    def __init__(self, tls: ClientTls, timeout_s: float, recorder: StatsRecorder) -> None:
        self._tls = tls
        self._timeout_s = timeout_s
        self._recorder = recorder
        self.attachments = Attachments()
        self._lane_pool = LanePool()

    def control(self, address: Address, on_lost: Callable[[], None]) -> Requests:
        return Control(address, self._tls, self._timeout_s, self._recorder, on_lost)

    def lanes(self, control: Requests) -> LanePath:
        return Lanes(control, self._lane_pool, self._timeout_s, self._recorder)

    def attach(
        self, ticket: AttachTicket, deadline: Deadline, on_lost: Callable[[], None]
    ) -> SharedPath:
        workers = self._lane_pool.workers
        return self.attachments.add(Attachment(ticket, deadline, self._recorder, on_lost, workers))

    def close(self) -> None:
        self._lane_pool.workers.shutdown(wait=False)

    def after_fork(self) -> None:
        """Start afresh in a forked child, which has none of the parent's threads or mappings."""
        self.attachments = Attachments()
        self._lane_pool = LanePool()
