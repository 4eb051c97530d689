"""A simulated operator, who changes the membership and sends the shards other commands."""

import contextlib
from collections.abc import Mapping
from typing import Any

from gpucache.base.deadline import Deadline
from gpucache.errors import Error, Fault
from gpucache.membership import change
from gpucache.membership.snapshot import Member
from gpucache.testing.simulation.network import SimulatedNetwork
from gpucache.testing.simulation.shard import TENANTS, SimulatedShard
from gpucache.testing.simulation.world import TIMEOUT_S, World
from gpucache.transport.addresses import Address
from gpucache.transport.wire import messages


def members(names: list[str]) -> list[Member]:
    return [Member(name, f"{name}:1") for name in names]


class Operator:
    """Performs the real steps of one change of membership, on one task.

    It may die between any two steps, leaving the shards as those steps left them. It checks that no
    snapshot is published unless all its shards were fenced.
    """

    def __init__(self, world: World, shards: Mapping[str, SimulatedShard]) -> None:
        self._world = world
        self._network = SimulatedNetwork(world, shards, TENANTS[0], [])
        self._fenced: set[str] = set()

    def apply(self, names: list[str]) -> None:
        steps = change.change_membership(members(names))
        try:
            step = next(steps)
            while not self._world.happens("operator_dies"):
                step = steps.send(self._perform(step))
        except StopIteration:
            self._world.note("batch_applied")
        except Error:
            self._world.note("batch_refused")

    def ask(self, member: Member, request: messages.Message) -> str | None:
        """Send one request over a new connection. Returns why it failed, or None."""
        clock = self._world.clock
        try:
            connection = self._network.control(Address.parse(member.address), lambda: None)
            with contextlib.closing(connection):
                deadline = Deadline.after(TIMEOUT_S, clock)
                deadline.wait(connection.ask(messages.Hello(clock.token()), messages.Welcome))
                deadline.wait(connection.ask(request, messages.Report))
        except (Fault, Error) as why:
            return str(why)
        if isinstance(request, messages.Fence):
            self._fenced.add(member.name)
        return None

    def _perform(self, step: change.ReadDirectory | change.AskShards | change.SwapSnapshot) -> Any:
        world = self._world
        world.clock.sleep(world.latency_s())
        if isinstance(step, change.ReadDirectory):
            return world.published[-1]
        if isinstance(step, change.SwapSnapshot):
            is_fenced = all(member.name in self._fenced for member in step.snapshot.shards)
            world.require(is_fenced, "a snapshot was published although its fence had failed")
            return world.swap(step.snapshot)
        outcomes = {member.name: self.ask(member, request) for member, request in step.calls}
        return {name: why for name, why in outcomes.items() if why is not None}
