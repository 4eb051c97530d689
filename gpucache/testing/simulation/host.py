"""HostSimulation, which builds one run from its seed and reports what the checkers found."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpucache.errors import InvalidArgument
from gpucache.membership.snapshot import Snapshot
from gpucache.security.acl import MEMBER_PREFIX
from gpucache.testing.simulation.check_accounts import AccountChecker
from gpucache.testing.simulation.check_bytes import BlockChecker, HitChecker
from gpucache.testing.simulation.check_fleet import FleetChecker
from gpucache.testing.simulation.check_lifetimes import LifetimeChecker
from gpucache.testing.simulation.check_routing import EpochChecker
from gpucache.testing.simulation.engine import LOCAL, Engine
from gpucache.testing.simulation.network import SimulatedNetwork
from gpucache.testing.simulation.operator import Operator, members
from gpucache.testing.simulation.shard import ACL, SimulatedShard
from gpucache.testing.simulation.workload import LABELS, Workload
from gpucache.testing.simulation.world import TIMEOUT_S, Violation, World
from gpucache.transport.wire import messages

_NAMES = ["a", "b", "c"]
_ENGINES, _THREADS = 3, 2
DEFAULT_CALLS = 24
_MAX_CALLS = 400
_SETTLE_S = 5 * TIMEOUT_S  # No message, pause or read of the directory takes this long.


@dataclass(frozen=True, slots=True)
class SimulationReport:
    """The outcome of a run in which no checker found anything."""

    digest: str
    """A hash of every event and its time. It is equal for equal arguments, within one release."""
    counts: Mapping[str, int]
    """How often each kind of call, request, refusal and trouble came up."""


class HostSimulation:
    """Engines, shards and operators on a faulty network, all decided by `seed`.

    `calls` is how many calls the engines make between them. Any thread may call `run`. Each call
    builds a new world, so a failed run leaves nothing behind and can be repeated exactly.
    """

    def __init__(self, seed: int, *, calls: int = DEFAULT_CALLS) -> None:
        if type(seed) is not int or seed < 0:
            raise InvalidArgument(f"seed must be a whole number from 0 up, not {seed!r:.40}")
        if type(calls) is not int or not 1 <= calls <= _MAX_CALLS:
            raise InvalidArgument(f"calls must be from 1 to {_MAX_CALLS}, not {calls!r:.40}")
        self._seed, self._calls = seed, calls

    def run(self) -> SimulationReport:
        """Raises AssertionError, with the seed and the first finding, if a checker objects."""
        world = World(self._seed)
        world.clock.start(_Run(world, self._calls).run, "simulation")
        stuck = world.clock.run()
        world.require(not stuck, f"these never ended: {', '.join(stuck)}")
        if world.failures:
            time_s, error = world.failures[0]
            is_finding = isinstance(error, Violation)
            what = f"seed {self._seed}, at {time_s:.3f} s: {error if is_finding else repr(error)}"
            raise AssertionError(what) from (None if is_finding else error)
        return SimulationReport(world.digest.hexdigest(), dict(world.counts))


class _Run:
    """The script of one run, which the clock's first task executes.

    It starts the shards and engines, disrupts them while the calls last, then stops the faults and
    checks that everything recovers and is given back.
    """

    def __init__(self, world: World, calls: int) -> None:
        self._world = world
        self._calls_left = calls
        self._disruption_rate = world.rng.choice((0, 0.1, 0.25))
        self._workload = Workload(world.rng)
        self._blocks = BlockChecker(world)
        self._shards: dict[str, SimulatedShard] = {}
        self._fleet = FleetChecker(world, self._shards)
        self._lifetimes = LifetimeChecker(world, self._shards)
        self._accounts: dict[str, AccountChecker] = {}
        self._engines: list[Engine] = []
        self._tasks = world.clock.workers(_MAX_CALLS, "actor")
        self._started: list[Callable[[], None]] = []  # Each of these waits for one task.

    def run(self) -> None:
        world = self._world
        rng = world.rng
        if rng.random() < 0.5:  # Each engine is beside a member of its own, as on real nodes.
            world.members.update(first := _NAMES)
            locals_: list[str | None] = list(_NAMES)
        else:  # Shards that are no members may be upgraded when they restart.
            world.members.update(rng.sample(_NAMES, rng.choice((0, 1, 2, 3, 3, 3))))
            first = self._some_names()
            locals_ = rng.choices((None, None, None, LOCAL, *sorted(world.members)[:1]), k=_ENGINES)
        world.swap(Snapshot(1, members(first)))
        for name in (*_NAMES, LOCAL):
            self._start_shard(name)
        world.clock.sleep(0.05)
        for local in locals_:
            self._start(functools.partial(self._run_engine, local))
        self._await_tasks()
        world.stop_troubles()
        world.clock.sleep(_SETTLE_S)
        for shard in self._shards.values():
            shard.store.set_draining(False)
        for engine in self._engines:
            engine.check_recovery()
        for shard in self._shards.values():
            shard.security.configure(ACL, {})
        for engine in self._engines:
            engine.put_new()
            for each in self._engines:
                each.check_finding()
        if locals_ == _NAMES and rng.random() < 0.5:
            self._race_a_removal(erases=rng.random() < 0.5)
        world.clock.sleep(_SETTLE_S)
        # This comes before the clients close, since closing would release any lease they leaked.
        for checker in self._accounts.values():
            checker.at_rest()
        for engine in self._engines:
            engine.check_at_rest()
            engine.close()
        for shard in self._shards.values():
            shard.crash()
        self._blocks.finish()

    def _start(self, work: Callable[[], object]) -> None:
        task = self._tasks.submit(work)

        def wait() -> None:
            try:
                self._world.clock.result(task, None)
            except Exception as error:  # noqa: BLE001 - it fails the run, which must still end
                self._world.fail(error)

        self._started.append(wait)

    def _await_tasks(self) -> None:
        while self._started:
            self._started.pop()()

    def _race_a_removal(self, *, erases: bool) -> None:
        """Remove a block while the other nodes copy it, with one link between members slow."""
        world, rng = self._world, self._world.rng
        writer, *readers = rng.sample(self._engines, len(self._engines))
        keys, slow_s = writer.put_new(1, LABELS[0] if erases else None), rng.uniform(0.02, 0.06)
        world.slow_links = {frozenset(rng.sample(_NAMES, 2)): slow_s}
        began_s = rng.uniform(0, 4 * slow_s)

        def read(engine: Engine, from_s: float) -> None:
            world.clock.sleep(from_s)
            for _ in range(3):
                engine.get_again(keys)
                world.clock.sleep(rng.uniform(0, slow_s / 2))

        for engine, from_s in zip(readers, (0, began_s), strict=False):
            self._start(functools.partial(read, engine, from_s))
        world.clock.sleep(began_s)
        if erases:
            writer.erase_again(LABELS[0])
        else:
            writer.invalidate_again(keys)
        self._await_tasks()
        for engine in self._engines:
            engine.get_again(keys)

    def _run_engine(self, local: str | None) -> None:
        self._engines.append(
            engine := Engine(
                self._world, self._shards, self._blocks, self._fleet, self._lifetimes, local
            )
        )
        for _ in range(_THREADS):
            self._start(functools.partial(self._make_calls, engine))

    def _make_calls(self, engine: Engine) -> None:
        rng = self._world.rng
        while self._calls_left:
            self._calls_left -= 1
            if rng.random() < self._disruption_rate:
                disruptions = (self._change_membership, self._restart, self._drain, self._cut_off)
                self._start(rng.choices(disruptions, (5, 2, 0.5, 0.5))[0])
            if self._world.happens("partition"):
                hosts = frozenset(rng.sample([*_NAMES, "engines"], 2))
                self._world.cuts[hosts] = self._world.clock.time_s + rng.uniform(0.1, 2 * TIMEOUT_S)
            if self._world.verifies and self._world.happens("bit_flip"):
                self._some_shard().flip_a_bit()
            engine.call(self._workload)
            self._world.clock.sleep(rng.choice((0.001, 0.02, 0.3)) * rng.random())

    def _start_shard(self, name: str) -> None:
        world, links = self._world, None
        if name in world.members:
            network = SimulatedNetwork(world, self._shards, MEMBER_PREFIX + name, [], name)
            links = network, network.recorder
        self._shards[name] = shard = SimulatedShard(
            world, name, in_fleet=name != LOCAL, network=links
        )
        self._fleet.watch(shard)
        self._accounts[name] = accounts = AccountChecker(shard)
        shard.checkers += [HitChecker(shard), accounts, EpochChecker(shard), self._lifetimes]

    def _some_names(self) -> list[str]:
        return self._world.rng.sample(_NAMES, self._world.rng.choice((1, 2, 2, 3, 3)))

    def _some_shard(self) -> SimulatedShard:
        return self._world.rng.choice(list(self._shards.values()))

    def _change_membership(self) -> None:
        Operator(self._world, self._shards).apply(self._some_names())

    def _restart(self) -> None:
        if (shard := self._some_shard()).up:
            self._world.note("restart", shard.name)
            shard.crash()
            self._world.clock.sleep(self._world.rng.choice((0.001, 0.1, 1.5)))
            if self._world.members and shard.name != LOCAL and self._world.rng.random() < 0.5:
                self._world.members.add(shard.name)
            self._start_shard(shard.name)

    def _drain(self) -> None:
        (member,) = members([self._some_shard().name])
        operator = Operator(self._world, self._shards)
        for draining in (True, False):
            operator.ask(member, messages.Drain(draining))
            self._world.clock.sleep(0.2)

    def _cut_off(self) -> None:
        shard = self._some_shard()
        if holders := [holder.name for holder in shard.store.holders if holder.attached]:
            request = messages.CutOff(self._world.rng.choice(holders))
            Operator(self._world, self._shards).ask(members([shard.name])[0], request)
