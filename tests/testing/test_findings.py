"""Bugs that seeds have found, each as a scenario of its own on the simulated clock."""

import pytest

from gpucache.base.threads import ThreadPool
from gpucache.client.client import Client
from gpucache.routing.local import LocalServer
from gpucache.routing.owners import OneServer
from gpucache.routing.shard_connection import ClientContext
from gpucache.routing.sharded_client import ShardedClient
from gpucache.testing.simulation.network import SimulatedNetwork
from gpucache.testing.simulation.shard import TENANTS, SimulatedShard
from gpucache.testing.simulation.workload import CONTRACTS
from gpucache.testing.simulation.world import TIMEOUT_S, World
from gpucache.transport.addresses import Address


def simulate(scenario):
    """Run `scenario` with no troubles, on a client that has a local and a far server."""
    world = World(0)
    world.stop_troubles()

    def run():
        shards = {name: SimulatedShard(world, name, in_fleet=False) for name in ("far", "local")}
        network = SimulatedNetwork(world, shards, TENANTS[0], [])
        context = ClientContext(
            network, TIMEOUT_S, "tcp", network.recorder, ThreadPool(world.clock), None, world.clock
        )
        far = OneServer(lambda: Address("far", 1), context)
        local = LocalServer(lambda: Address("local", 1), context)
        with Client(ShardedClient(far, context, local)) as client:
            scenario(world, client)

    world.clock.start(run, "scenario")
    assert world.clock.run() == []
    for _, error in world.failures:
        raise error


def test_a_slow_local_server_does_not_give_lookup_async_a_second_timeout():
    def scenario(world, client):
        world.latency_s = lambda: 0.4 * TIMEOUT_S  # each way, to each server
        began = world.clock.time_s
        assert world.clock.result(client.lookup_async(CONTRACTS, [bytes(32)]), None) == 0
        assert world.clock.time_s - began == pytest.approx(TIMEOUT_S)

    simulate(scenario)
