"""Measures a fetch between two members by RDMA, beside NIXL alone on the same buffers.

The caller's thread runs it.
"""

import contextlib
import itertools
import os
import secrets
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from gpucache.base.deadline import Deadline
from gpucache.client.client import Client
from gpucache.client.connecting import connect, open_shards
from gpucache.client.control_plane import ControlPlane
from gpucache.contract import encode
from gpucache.errors import Error
from gpucache.measuring.buffers import HostBuffers
from gpucache.measuring.rows import OURS, Row, expect_count, gb_per_s, in_turns
from gpucache.measuring.workload import (
    TIMEOUT_S,
    Workload,
    await_memory,
    fill_at_random,
    read_status,
)
from gpucache.membership.snapshot import Member
from gpucache.memory.spans import Addresses, Spans
from gpucache.routing.transfers.plan import Call
from gpucache.security.state_directory import State
from gpucache.testing import EmbeddedServer
from gpucache.testing._members import start_member
from gpucache.transport.addresses import Address
from gpucache.transport.control.connection import Control
from gpucache.transport.control.tls import ClientTls, Credentials
from gpucache.transport.data_path import Grant, Places, Stream
from gpucache.transport.rdma.agent import Agent
from gpucache.transport.rdma.environment import environment_for
from gpucache.transport.rdma.path import merged
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.status import PeerStatus

ALONE = "NIXL alone"
BY_CPU, BY_FETCHER_CPU = "by the servers' CPU time", "by the fetching server's CPU time"
_AFTERWARDS_S = 0.05  # The servers' CPU time includes what a fetch leaves them to do.
_POLL_S = 100e-6
_WARM_UPS = 10
_SNAPSHOT = "fleet.toml"


@dataclass(frozen=True, slots=True)
class _Unread:
    """A `Memory` that copies nothing, and only notes where each block is mapped."""

    addresses: Addresses
    device: None = None
    is_background: bool = False

    def copying(
        self, grant: Grant, places: Places, deadline: Deadline
    ) -> contextlib.AbstractContextManager[int]:
        self.addresses[grant.positions] = places.addresses
        return contextlib.nullcontext(len(grant.positions))

    def stream(self, grant: Grant, move: Stream, deadline: Deadline) -> int:
        raise Error("the fetching member's memory cannot be mapped")

    def end_at(self, position: int) -> None:
        """A shortfall is noticed at the end."""


class _Alone:
    """A bare NIXL agent in this process, which reads a member's blocks with that member's keys.

    One thread calls it, while nothing else changes what the member holds. After a failure, the
    process must end before the memory that was being read into is used again.
    """

    def __init__(self, control: Control, epoch: int, workload: Workload) -> None:
        os.environ.update(environment_for(()), UCX_PROTO_INFO="n", UCX_LOG_FILE="stderr")
        self._agent, self._control = Agent(secrets.token_hex(16)), control
        self._epoch, self._workload, self._numbers = epoch, workload, itertools.count(1)
        self._welcome = control.ask(m.Hello(secrets.token_bytes(16), epoch), m.Welcome).result()

    def rate(self, keys: list[bytes], targets: Addresses) -> float:
        """Times one request for all the blocks. Another comes first, which faults the pages in."""
        agent, size = self._agent, self._workload.block_bytes
        holder, sources = self._locate(keys)
        runs = merged(targets, sources, size)
        extents = list(Spans.of(np.sort(targets), size).pieces())

        def read() -> None:
            request = agent.start_read(holder, runs, on_gpu=False)
            while not agent.finish(request):
                time.sleep(_POLL_S)

        for address, size_bytes in extents:
            agent.register(address, size_bytes, on_gpu=False)
        read()
        rate = gb_per_s(self._workload.size_bytes, read)
        for address, size_bytes in extents:
            agent.deregister(address, size_bytes, on_gpu=False)
        return rate

    def _locate(self, keys: list[bytes]) -> tuple[str, Addresses]:
        ask, contract = self._control.ask, encode(self._workload.contract)
        addresses: list[int] = []
        while wanted := b"".join(keys[len(addresses) :][: m.MAX_KEYS]):
            number = next(self._numbers)
            fetch = m.Fetch(number, contract, wanted, epoch=self._epoch, tenant="default")
            granted = ask(fetch, m.Granted).result()
            ask(m.ReleaseCancel(self._welcome.generation, m.pack_numbers([number])), m.Counted)
            if not len(segments := m.unpack_numbers(granted.segments)):
                raise Error("the holder offers no blocks by RDMA")
            ids, index = np.unique(segments, return_inverse=True)
            found = [ask(m.AskKey(n, m.MAX_WAIT_MS), m.MemoryKey).result() for n in ids.tolist()]
            for key in found:
                self._agent.learn(key.metadata)
            bases = np.array([key.address for key in found])
            addresses += (bases[index] + m.unpack_numbers(granted.offsets)).tolist()
        return granted.agent, np.array(addresses)


def measure(workload: Workload) -> tuple[Row, str | None]:
    """Returns the row, and the transport that UCX chose.

    In each round new blocks are put beside one member, and the other fetches them. NIXL alone then
    reads the same blocks again, from the same slots into the same slots.
    """
    environment_for(())  # This names what is missing, before any server starts.
    with contextlib.ExitStack() as stack:
        state = State(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        holder, fetcher, epoch = _start_fleet(stack, state, workload.room_bytes)
        fleet = (state.path / _SNAPSHOT, holder.credentials)
        writer = stack.enter_context(connect(*fleet, timeout=TIMEOUT_S, local=holder.address))
        shards = open_shards(*fleet, TIMEOUT_S, "shared", fetcher.address)
        reader = stack.enter_context(Client(shards))
        tls = ClientTls(Credentials.at(state.shard_credentials_file("fetcher")), None)
        control = Control(
            Address.parse(holder.address), tls, TIMEOUT_S, StatsRecorder(), lambda: None
        )
        stack.callback(control.close)
        alone, slots = (
            _Alone(control, epoch, workload),
            _Unread(np.zeros(workload.blocks, np.int64)),
        )
        content = fill_at_random(np.empty(workload.size_bytes, np.uint8))
        saved = HostBuffers(writer, workload, content, content)
        cpu_rates: dict[str, list[float]] = {BY_CPU: [], BY_FETCHER_CPU: []}

        def fetch() -> float:
            saved.put()
            call = Call(workload.contract, False, slots, shards.deadline())
            began_s = _cpu_s(holder, fetcher)
            with contextlib.closing(shards.transfer(call, b"".join(saved.chain.keys))) as get:
                rate = gb_per_s(content.size, lambda: expect_count(get.run(), workload.blocks))
            time.sleep(_AFTERWARDS_S)
            holder_s, fetcher_s = (_cpu_s(holder, fetcher) - began_s).tolist()
            cpu_rates[BY_CPU].append(content.size / 1e9 / (holder_s + fetcher_s))
            cpu_rates[BY_FETCHER_CPU].append(content.size / 1e9 / fetcher_s)
            return rate

        for _ in range(_WARM_UPS):  # Blocks come by lanes until the pair's first read has worked.
            fetch()
            if (before := _peers(fetcher)).rdma_bytes_received:
                break
        contenders = {ALONE: lambda: alone.rate(saved.chain.keys, slots.addresses), OURS: fetch}
        row = in_turns("fetch by RDMA", workload.rounds, contenders)
        loaded = HostBuffers(reader, workload, content, np.ones_like(content))
        loaded.chain = saved.chain
        loaded.get()
        loaded.check(row.work)
        peers = _peers(fetcher)
    assert peers.rdma is not None
    if peers.tcp_bytes_received > before.tcp_bytes_received:
        raise Error(f"some blocks came by lanes: {'; '.join(peers.rdma.on_lanes) or 'see the log'}")
    samples = {**row.samples, **{n: each[-workload.rounds :] for n, each in cpu_rates.items()}}
    return Row(row.work, row.unit, samples), peers.rdma_transport


def _start_fleet(
    stack: contextlib.ExitStack, state: State, room_bytes: int
) -> tuple[EmbeddedServer, EmbeddedServer, int]:
    with state.locked():
        state.make_authority()
    snapshot, names = state.path / _SNAPSHOT, ("holder", "fetcher")
    holder, fetcher = servers = [
        stack.enter_context(start_member(state, name, snapshot, room_bytes, rdma=True))
        for name in names
    ]
    plane = ControlPlane(snapshot, state.credentials_file())
    plane.apply_membership(
        [Member(n, each.address) for n, each in zip(names, servers, strict=True)]
    )
    for each in servers:
        await_memory(each)
    return holder, fetcher, plane.snapshot().epoch


def _peers(member: EmbeddedServer) -> PeerStatus:
    peers = read_status(member).peers
    assert peers is not None
    return peers


def _cpu_s(*servers: EmbeddedServer) -> npt.NDArray[np.float64]:
    """This is how Linux numbers the clock of a process's CPU time."""
    return np.array([time.clock_gettime(~each.pid << 3 | 2) for each in servers])
