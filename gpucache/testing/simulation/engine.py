"""A simulated engine: the real Client, called from a few threads with random work."""

import contextlib
import functools
from collections.abc import Callable, Mapping

from gpucache.base.threads import ThreadPool
from gpucache.client.buffers import Buffers
from gpucache.client.client import Client
from gpucache.contract import EngineBlockContract, encode, pack_keys
from gpucache.errors import Error
from gpucache.membership.snapshot import Snapshot
from gpucache.routing.connections import ConnectionPool
from gpucache.routing.fleet import Fleet
from gpucache.routing.ledger import Ledger
from gpucache.routing.local import LocalServer
from gpucache.routing.shard_connection import ClientContext
from gpucache.routing.sharded_client import ShardedClient
from gpucache.routing.transfers.overflows import Overflows
from gpucache.routing.transfers.plan import Call, Coding
from gpucache.routing.transfers.terms import Terms
from gpucache.testing.simulation.check_bytes import BlockChecker, names_of, stamp_of
from gpucache.testing.simulation.check_fleet import FleetChecker
from gpucache.testing.simulation.check_lifetimes import LifetimeChecker
from gpucache.testing.simulation.check_routing import SendChecker
from gpucache.testing.simulation.network import SimulatedNetwork
from gpucache.testing.simulation.shard import TENANTS, SimulatedShard
from gpucache.testing.simulation.workload import CONTRACTS, LABELS, Workload
from gpucache.testing.simulation.world import BLOCK_BYTES, TIMEOUT_S, World
from gpucache.transport.addresses import Address
from gpucache.transport.host_memory import HostMemory

LOCAL = "local"


class _DirectoryFollower:
    """Gives a Fleet the snapshots of the world's directory, each after a random delay."""

    def __init__(self, world: World, on_read: Callable[[Snapshot | Error], None]) -> None:
        self._world = world
        self._on_read = on_read
        world.followers.append(on_read)
        self.read_soon()

    def read_soon(self) -> None:
        self._world.read_directory(self._on_read)

    def close(self) -> None:
        self._world.followers.remove(self._on_read)


class Engine:
    """A real Client with random settings, and the checks on each of its calls.

    Several tasks use `call` at once. The run fails if a call raises, or if it overruns its timeout
    while the client was not paused.
    """

    def __init__(
        self,
        world: World,
        shards: Mapping[str, SimulatedShard],
        blocks: BlockChecker,
        fleet: FleetChecker,
        lifetimes: LifetimeChecker,
        beside: str | None,
    ) -> None:
        """This connects and so waits, which only a task may do. `beside` is its local server."""
        rng = world.rng
        self._world, self._blocks, self._fleet = world, blocks, fleet
        self._lifetimes = lifetimes
        self._tenant = rng.choices(TENANTS, (5, 1))[0]
        same_host = [name for name in shards if rng.random() < 0.5]
        self._network = network = SimulatedNetwork(
            world, shards, self._tenant, same_host, beside or "engines"
        )
        self.has_outsider = beside == LOCAL
        network.is_released = beside is None and rng.random() < 0.4
        world.has_released_client |= network.is_released
        self._packs = world.packs and rng.random() < 0.8
        self._ledger_size = rng.choice((0, 1, 16))
        ledger = Ledger(TIMEOUT_S, self._ledger_size) if self._ledger_size else None
        sends = SendChecker(world, retries=ledger is not None, reads_through=self.has_outsider)
        network.on_send, network.on_reply = sends.sent, sends.received
        context = ClientContext(
            network,
            TIMEOUT_S,
            "auto",
            network.recorder,
            ThreadPool(world.clock),
            ledger,
            world.clock,
        )
        self._pool = pool = ConnectionPool(context, rng.choice((2, 8, 8)))
        self._most_connections = pool.capacity + bool(beside)
        local = LocalServer(lambda: Address(beside, 1), context) if beside else None
        owners = Fleet(functools.partial(_DirectoryFollower, world), context, pool)
        self._shards = ShardedClient(owners, context, local)
        self._client = Client(self._shards, world.verifies)

    def call(self, workload: Workload) -> None:
        world, rng = self._world, self._world.rng
        calls: dict[str, Callable[[], int]] = {
            "put": lambda: self._put(*workload.to_put(), workload.terms()),
            "get": lambda: self._get(*workload.to_find()),
            "lookup": lambda: self._lookup(*workload.to_find()),
            "invalidate": lambda: self._invalidate(*workload.to_find()),
            "erase": lambda: self._erase(rng.choice(LABELS)),
        }
        (name,) = rng.choices(list(calls), (4, 4, 1, 1.5, 0.5))
        began, pauses = world.clock.time_s, self._network.pauses
        with world.clock.client_call():
            count = calls[name]()
        world.note(name, count)
        in_time = world.clock.time_s - began <= 1.02 * TIMEOUT_S
        was_paused = self._network.pauses > pauses
        world.require(in_time or was_paused, f"a call took {world.clock.time_s - began:.2f} s")
        entries = self._client.stats.ledger_entries if self._ledger_size else 0
        world.require(entries <= self._ledger_size, "the retry ledger is over its bound")

    def check_recovery(self) -> None:
        """Once the faults have stopped, the client must store and find a block without help."""
        world, contract, keys = self._world, CONTRACTS[0], [self._world.rng.randbytes(32)]
        connections = sum(each.lost is None for each in self._network.connections)
        world.require(connections <= self._most_connections, "a client has too many connections")
        # A pool that one call can fill would close a shard again before it has reconnected.
        self._pool.capacity = max(self._pool.capacity, 8)
        # The first attempts may still fail, on a connection that was lost earlier.
        for _ in range(4):
            with world.clock.client_call():
                if self._put(contract, keys) == self._get(contract, keys) == 1:
                    break
            world.clock.sleep(2 * TIMEOUT_S)
        else:
            world.require(False, f"a client never recovered: {self._client.stats}")

    def check_finding(self) -> None:
        """At rest, a client finds every block that a shard holds, even one put just now."""
        world = self._world
        for contract, keys in self._fleet.held(self._tenant).items():
            # A fault excuses a miss, since a connection may have been lost earlier.
            for _ in range(4):
                faults = self._client.stats.faults
                with world.clock.client_call():
                    is_found = all(self._client.cache(contract).contains(keys))
                if is_found or self._client.stats.faults == faults:
                    break
                world.clock.sleep(TIMEOUT_S * world.rng.uniform(1, 2))
            world.require(is_found, "a block that a shard holds is not found")

    def put_new(self, count: int = 2, label: str | None = None) -> list[bytes]:
        keys = [self._world.rng.randbytes(32) for _ in range(count)]
        with self._world.clock.client_call():
            self._put(CONTRACTS[0], keys, Terms.of(label, None, False))
        return keys

    def get_again(self, keys: list[bytes]) -> None:
        with self._world.clock.client_call():
            self._get(CONTRACTS[0], keys)

    def invalidate_again(self, keys: list[bytes]) -> None:
        with self._world.clock.client_call():
            self._invalidate(CONTRACTS[0], keys)

    def erase_again(self, label: str) -> None:
        with self._world.clock.client_call():
            self._erase(label)

    def check_at_rest(self) -> None:
        world, stats = self._world, self._client.stats
        world.require(stats.epoch == len(world.published), "a client never learnt the last epoch")

    def close(self) -> None:
        stats = self._client.stats
        names = ("packed_blocks", "overflowed_blocks", "damaged_blocks")
        self._world.counts.update({name: n for name in names if (n := getattr(stats, name))})
        is_explained = self._world.has_damage or not stats.damaged_blocks
        self._world.require(is_explained, "a block that nobody damaged failed its checksum")
        self._client.close()

    def _put(
        self, contract: EngineBlockContract, keys: list[bytes], terms: Terms | None = None
    ) -> int:
        blocks = self._blocks.new_blocks(self._tenant, contract, keys)
        stamps = [stamp_of(block) for block in blocks]
        self._lifetimes.will_put(stamps, terms)
        cache = self._client.cache(contract, packed=self._packs)
        if self._world.happens("cancel"):
            count = self._cancelled(contract, keys, blocks, is_fill=True, terms=terms)
        elif terms:
            label, ttl_s = terms.label or None, terms.ttl_ms / 1000 or None
            count = cache.put(keys, blocks, label=label, ttl_s=ttl_s, keep=terms.keep)
        else:
            count = cache.put(keys, blocks)
        self._lifetimes.put_returned(stamps, count)
        self._fleet.put_returned(stamps, count)
        self._blocks.returned(blocks)
        return count

    def _get(self, contract: EngineBlockContract, keys: list[bytes]) -> int:
        cache = self._client.cache(contract, packed=self._packs)
        buffers = [bytearray(BLOCK_BYTES) for _ in keys]
        began = self._world.clock.time_s
        got: list[bytearray] | list[memoryview]
        if self._world.happens("cancel"):
            got = buffers[: self._cancelled(contract, keys, buffers, is_fill=False)]
        elif self._world.rng.random() < 0.5:
            got = buffers[: cache.get_into(keys, buffers)]
        else:
            got = cache.get(keys)
        self._blocks.got(self._tenant, contract, keys, got)
        names, stamps = (
            names_of(self._tenant, encode(contract), pack_keys(keys)),
            list(map(stamp_of, got)),
        )
        self._lifetimes.got(names, stamps, began, has_outsider=self.has_outsider)
        if not self.has_outsider:  # Other clients' invalidations do not reach its local server.
            self._fleet.got(self._tenant, contract, keys, stamps, began)
        self._blocks.returned(buffers)
        self._world.counts["hit_blocks"] += len(got)
        return len(got)

    def _lookup(self, contract: EngineBlockContract, keys: list[bytes]) -> int:
        if self._world.rng.random() < 0.5:
            return self._client.cache(contract).lookup(keys)
        began = self._world.clock.time_s
        answer = self._client.lookup_async([contract], keys)
        self._world.require(self._world.clock.time_s == began, "lookup_async waited")
        return self._world.clock.result(answer, None)

    def _invalidate(self, contract: EngineBlockContract, keys: list[bytes]) -> int:
        began = self._world.clock.time_s
        if (count := self._client.cache(contract).invalidate(keys)) == len(keys):
            self._fleet.invalidated(self._tenant, contract, keys, began)
        return count

    def _erase(self, label: str) -> int:
        began = self._world.clock.time_s
        if is_confirmed := self._client.erase(label):
            self._lifetimes.erased(self._tenant, label, began, has_outsider=self.has_outsider)
        return int(is_confirmed)

    def _cancelled(
        self,
        contract: EngineBlockContract,
        keys: list[bytes],
        buffers: list[bytearray],
        *,
        is_fill: bool,
        terms: Terms | None = None,
    ) -> int:
        """Run a transfer as PagedKV does, and cancel it at a random moment."""
        held = Buffers(buffers, len(keys), BLOCK_BYTES, writable=not is_fill)
        deadline, clock = self._shards.deadline().cancellable(), self._world.clock

        def cancel() -> None:
            deadline.cancel()
            if is_fill:  # The engine may reuse a cancelled save's pages at once.
                self._blocks.returned(buffers)

        clock.after(self._world.rng.uniform(0, 0.015), cancel)
        memory = HostMemory(held.spans, self._shards.pool, self._shards.recorder.fault)
        coding = Coding(self._world.verifies, overflows=Overflows() if self._packs else None)
        call = Call(contract, is_fill, memory, deadline, terms=terms, coding=coding)
        call.is_provisional = self._world.rng.random() < 0.5
        with contextlib.closing(self._shards.transfer(call, pack_keys(keys))) as transfer:
            transfer.ask_early()
            return transfer.run()
