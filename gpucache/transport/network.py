"""How a client reaches shards: control, lanes and the shared path. A simulation brings its own."""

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
    def close(self) -> None: ...

    def abandon(self) -> None: ...


class SharedPath(Protocol):
    closing: bool

    def places(
        self, grant: Grant, device: Device | None, deadline: Deadline
    ) -> AbstractContextManager[Places]: ...

    def close(self) -> None: ...

    def join(self, timeout_s: float) -> None: ...

    def abandon(self) -> None: ...


class Network(Protocol):
    def control(self, address: Address, on_lost: Callable[[], None]) -> Requests: ...

    def lanes(self, control: Requests) -> LanePath: ...

    def attach(
        self, ticket: AttachTicket, deadline: Deadline, on_lost: Callable[[], None]
    ) -> SharedPath: ...

    def close(self) -> None: ...

    def after_fork(self) -> None: ...


class Sockets:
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
        self.attachments = Attachments()
        self._lane_pool = LanePool()
