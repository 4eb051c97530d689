"""A simulated control connection. Each direction keeps its order until it fails, as in TCP."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from gpucache.errors import Cause, Fault
from gpucache.server.requests.dispatch import Peer
from gpucache.testing.simulation.shard import SimulatedShard
from gpucache.testing.simulation.world import TIMEOUT_S
from gpucache.transport.addresses import Address
from gpucache.transport.control.requests import Requests
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.wire import frames, messages

_REPLAYED = messages.Commit | messages.ReleaseCancel  # These name their generation.
_DUPLICATED = _REPLAYED | messages.Get | messages.ReservePut | messages.Invalidate
_TOLD = messages.Announce | messages.Forget  # These may come again on any later connection.


class Connection(Requests):
    """Both ends of one control connection: the client's `Requests` and the shard's `Peer`.

    The client's tasks send, and the clock's events deliver. A message can be delayed or duplicated.
    After a loss or a reset its direction delivers nothing more, and the client finds out by a
    timeout or by the reset.
    """

    def __init__(
        self,
        shard: SimulatedShard,
        address: Address,
        identity: str,
        host: str,
        recorder: StatsRecorder,
        on_lost: Callable[[], None],
        replays: dict[bytes, deque[messages.Request]],
    ) -> None:
        """`replays` has each client id's last few commits, releases and announcements.

        They may arrive again on a later connection, but only under the same id, since each id
        numbers its own leases.
        """
        self._world = world = shard.world
        super().__init__(address, TIMEOUT_S, recorder, on_lost, world.clock.now)
        self.shard = shard
        self.is_released = False  # The client knows nothing of members, and asks owners alone.
        self._host = host
        self.at_server = Peer(identity)
        self.on_send: Callable[[messages.Message], None] = lambda request: None
        self.on_reply: Callable[[messages.Message], None] = lambda reply: None
        self._replays_by_id = replays
        self._replays: deque[messages.Request] = deque()
        self._open_at_server = True
        self._arrives_at = {"server": 0.0, "client": 0.0}
        self._silent: set[str] = set()
        shard.on_crash.append(self._crashed)

    @property
    def is_cut(self) -> bool:
        return self._world.is_cut(self._host, self.shard.name)

    def join(self) -> None:
        pass

    def abandon(self) -> None:
        pass

    def _send(self, request_id: int, request: Any) -> int:
        world = self._world
        if self.is_released and isinstance(request, messages.Get):
            request = msgspec.structs.replace(request, held=False)
        self.on_send(request)
        world.clock.after(TIMEOUT_S + 1e-6, self._end_if_overdue)
        self._carry("server", functools.partial(self._serve, request_id, request))
        return 0

    def _serve(self, request_id: int, request: messages.Request) -> None:
        def answer(reply: messages.Reply) -> None:
            self._carry("client", functools.partial(self._receive, request_id, reply))

        if not (self.shard.up and self._open_at_server):
            return
        self.shard.handle(self.at_server, request, answer)
        repeats: list[messages.Request] = (
            [request] if isinstance(request, _DUPLICATED | _TOLD) else []
        )
        if isinstance(request, _REPLAYED | _TOLD):
            self._replays.append(request)
        elif isinstance(request, messages.Hello):
            self._replays = self._replays_by_id.setdefault(request.client, deque(maxlen=4))
            repeats += self._replays
        world = self._world
        for each in repeats:
            if world.happens("duplicate"):
                delay_s = world.rng.choice((0.01, 2)) * world.rng.random()
                world.clock.after(delay_s, functools.partial(self._serve_again, each))

    def _serve_again(self, request: messages.Request) -> None:
        """Deliver a duplicate, and discard its reply."""
        if self.shard.up and self.at_server.holder is not None:
            self.shard.handle(self.at_server, request, lambda reply: None)

    def _receive(self, request_id: int, reply: messages.Reply) -> None:
        if self.lost is None:
            if self.is_released and isinstance(reply, messages.Welcome):
                reply = msgspec.structs.replace(reply, features=[])
            self.on_reply(reply)
            self._answer(frames.Frame(request_id, reply, 0))

    def _carry(self, to: str, arrive: Callable[[], None]) -> None:
        world = self._world
        if to in self._silent:
            return
        if self.is_cut or world.happens("loss"):
            self._silent.add(to)
        elif world.happens("reset"):
            self._silent.add(to)
            world.clock.after(world.latency_s(), self._reset)
        else:
            slow_s = world.slow_links.get(frozenset((self._host, self.shard.name)), 0)
            at = max(self._arrives_at[to], world.clock.time_s + world.latency_s() + slow_s)
            self._arrives_at[to] = at
            world.clock.at(at, arrive)

    def _end_if_overdue(self) -> None:
        if (overdue_at := self._overdue_at()) is not None and overdue_at <= self._now():
            self.end(self._explain(TimeoutError()))

    def _reset(self) -> None:
        self.end(Fault(Cause.UNREACHABLE, "the connection was reset"))

    def _crashed(self) -> None:
        if not self._world.happens("loss"):  # A machine that loses power sends no reset.
            self._world.clock.after(self._world.latency_s(), self._reset)

    def _wake_listener(self) -> None:
        clock = self._world.clock
        clock.after(0, self._fail_pending)
        unnoticed_s = self._world.rng.uniform(0, 2) if self._silent else 0.001
        clock.at(max(self._arrives_at["server"], clock.time_s) + unnoticed_s, self._hang_up)

    def _hang_up(self) -> None:
        self._open_at_server = False
        if self.shard.up:
            self.shard.dispatcher.hang_up(self.at_server)
            self.shard.settle()
