"""The network through which one simulated client reaches the shards."""

from collections import deque
from collections.abc import Callable, Mapping

from gpucache.base.deadline import Deadline, timed_out
from gpucache.errors import Cause, Fault
from gpucache.testing.simulation.connection import Connection
from gpucache.testing.simulation.paths import SimulatedAttachment, SimulatedLanes
from gpucache.testing.simulation.shard import SimulatedShard
from gpucache.testing.simulation.world import TIMEOUT_S, World
from gpucache.transport.addresses import Address
from gpucache.transport.control.requests import Requests
from gpucache.transport.data_path import Unmappable
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.wire import messages


class _QuietRecorder(StatsRecorder):
    """Counts a client's faults without logging them, since a run causes them on purpose."""

    def log_once(self, topic: str, text: str, level: int = 0) -> None:
        pass


class SimulatedNetwork:
    """Opens one client's connections, lanes and attachments, on that client's tasks.

    A shard's host name is its own name, and only the shards in `same_host` offer the shared path. A
    connection that cannot be opened raises the Fault that a real one would.
    """

    def __init__(
        self,
        world: World,
        shards: Mapping[str, SimulatedShard],
        identity: str,
        same_host: list[str],
        host: str = "",
    ) -> None:
        """`host` names the client's machine, for partitions."""
        self.recorder = _QuietRecorder()
        self.connections: list[Connection] = []
        self.on_send: Callable[[str, messages.Message], None] = lambda shard, request: None
        self.on_reply: Callable[[messages.Message], None] = lambda reply: None
        self.pauses = 0
        self.is_released = False
        self._host = host
        self._world = world
        self._shards = shards
        self._identity = identity
        self._same_host = same_host
        self._replays: dict[str, dict[bytes, deque[messages.Request]]] = {}

    def control(self, address: Address, on_lost: Callable[[], None]) -> Connection:
        world, name = self._world, address.host
        wait_s = (
            TIMEOUT_S
            if world.is_cut(self._host, name) or world.happens("loss")
            else world.latency_s()
        )
        world.clock.sleep(min(wait_s, TIMEOUT_S))
        if wait_s >= TIMEOUT_S:
            raise timed_out()
        if not self._shards[name].up:
            raise Fault(Cause.UNREACHABLE, f"{name} refused the connection")
        shard, replays = self._shards[name], self._replays.setdefault(name, {})
        connection = Connection(
            shard, address, self._identity, self._host, self.recorder, on_lost, replays
        )
        connection.on_send = lambda request: self.on_send(name, request)
        connection.on_reply, connection.is_released = self.on_reply, self.is_released
        self.connections.append(connection)
        return connection

    def lanes(self, control: Requests) -> SimulatedLanes:
        assert isinstance(control, Connection)
        return SimulatedLanes(control, self.recorder)

    def attach(
        self, ticket: messages.AttachTicket, deadline: Deadline, on_lost: Callable[[], None]
    ) -> SimulatedAttachment:
        for shard in (self._shards[name] for name in self._same_host if self._shards[name].up):
            try:
                grant = shard.dispatcher.attach_tickets.redeem(
                    ticket.ticket, self._world.clock.time_s
                )
            except Fault:
                continue
            if (holder := grant.peer.holder) and not (holder.attached or holder.cut_off):
                return SimulatedAttachment(shard, holder, self._pause, on_lost)
        raise Unmappable("that shard is on another machine")

    def after_fork(self) -> None:
        pass

    def _pause(self) -> None:
        if self._world.happens("pause"):
            self.pauses += 1
            self._world.clock.sleep(self._world.rng.uniform(0, 2 * TIMEOUT_S))
