"""What a slow client keeps, and what it cannot take from others."""

import functools
import json
import socket
import time

import pytest

from gpucache.errors import Cause
from gpucache.server.connections.lane_workers import STAGING_BYTES, WORKERS
from gpucache.server.timings import Timings
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import Answer, Op
from tests.support import server_faults
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.servers import eventually, status
from tests.support.wire import refusal

MIB = 1 << 20
LARGE, SMALL = contract_of(4 * MIB), contract_of(128 << 10)
PATIENT = Timings(stall_s=3600)


@pytest.mark.parametrize("config", ["", "seal_lanes = false"], ids=["sealed", "unsealed"])
def test_more_stalled_lanes_than_workers_hold_up_nobody_and_can_go_on(launch, config):
    server = launch("256MiB", config=f"{config}\nleases.seconds = 3600", timings=PATIENT)
    keys, stalled = chain(LARGE, 4), []
    blocks = blocks_for(LARGE, keys)
    server.wire().put(LARGE, keys, blocks)
    for number in range(WORKERS + 1):
        wire, own = server.wire(), chain(SMALL, 1, number)
        wire.pin(LARGE, keys)
        wire.reserve(SMALL, own)
        reader, writer = wire.lane(), wire.lane()
        assert reader.exchange(reader.request(Op.READ, 1, 4, 4 * MIB)) is Answer.OK
        sent = writer.request(Op.WRITE, 2, 1, 128 << 10) + writer.seal(blocks_for(SMALL, own)[0])
        writer.socket.sendall(sent[:50_001])
        stalled.append((wire, own, reader, writer, sent[50_001:]))
    quick, others = server.wire(), chain(LARGE, 2, "others")
    quick.put(LARGE, others)
    assert quick.get(LARGE, others) == blocks_for(LARGE, others)
    assert 0 < status(server)["budget"]["staging_bytes"] <= STAGING_BYTES
    for wire, own, reader, writer, rest in (stalled[0], stalled[-1]):
        assert [reader.receive(4 * MIB) for _ in keys] == blocks
        assert writer.exchange(rest) is Answer.OK
        assert wire.commit(1) == m.Counted(1)
        assert wire.get(SMALL, own) == blocks_for(SMALL, own)


def test_the_checked_blocks_of_a_write_that_stalls_can_be_committed(launch):
    server, keys = launch("64MiB", timings=Timings(stall_s=1)), chain(LARGE, 3)
    wire, blocks = server.wire(), blocks_for(LARGE, keys)
    wire.reserve(LARGE, keys)
    lane = wire.lane()
    sent = lane.request(Op.WRITE, 1, 3, 4 * MIB) + b"".join(map(lane.seal, blocks))
    assert lane.exchange(sent[:-1]) is None
    assert wire.commit(3) == m.Counted(2)
    assert wire.get(LARGE, keys) == blocks[:2]


@pytest.fixture
def server(launch):
    """Its leases last a minute, and a signal makes a second pass."""
    prepare = functools.partial(server_faults.clock_skips_on_signal, 1)
    return launch("128MiB", config="leases.seconds = 60", timings=PATIENT, prepare=prepare)


def seconds_pass(server):
    """Yields about once in each of the server's seconds, until a lease left idle has expired."""
    idle = server.wire()
    idle.reserve(SMALL, chain(SMALL, 1, "idle"))

    def is_held():
        holders = json.loads(idle.ask(m.Status()).json)["holders"]
        return any(each["leases"] for each in holders if each["name"] == idle.name)

    while is_held():
        yield
        server.process.send_signal(server_faults.SKIP_TIME)
        time.sleep(0.02)  # The server's workers go by the real clock.


def test_a_slow_write_keeps_its_lease_and_those_before_and_after_it(server):
    wire, keys = server.wire(), chain(SMALL, 202)
    blocks = blocks_for(SMALL, keys)
    for follows, some in enumerate((keys[:1], keys[1:-1], keys[-1:])):
        assert wire.reserve(SMALL, some, follows=follows).count == len(some)
    lane, unsent = wire.lane(), iter(blocks[1:-1])
    assert lane.write(1, blocks[:1]) is Answer.OK
    lane.socket.sendall(lane.request(Op.WRITE, 2, 200, SMALL.block_bytes))
    for _ in seconds_pass(server):
        lane.socket.sendall(lane.seal(next(unsent)))
    assert lane.exchange(*map(lane.seal, unsent)) is Answer.OK
    assert lane.write(3, blocks[-1:]) is Answer.OK
    for number, count in enumerate((1, 200, 1), 1):
        assert wire.commit(count, number) == m.Counted(count)
    assert wire.get(SMALL, keys) == blocks


@pytest.mark.parametrize("blocks_a_request", [200, 1], ids=["a long request", "short requests"])
def test_a_slow_read_keeps_its_lease_and_the_next(server, blocks_a_request):
    wire, keys = server.wire(), chain(SMALL, 201)
    wire.put(SMALL, keys, blocks := blocks_for(SMALL, keys))
    wire.pin(SMALL, keys[:-1])
    wire.pin(SMALL, keys[-1:], follows=2)
    lane, got = wire.lane(), []
    lane.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 << 10)

    def read_a_block():
        if not len(got) % blocks_a_request:
            request = lane.request(Op.READ, 2, blocks_a_request, SMALL.block_bytes, len(got))
            assert lane.exchange(request) is Answer.OK
        got.append(lane.receive(SMALL.block_bytes))

    for _ in seconds_pass(server):
        read_a_block()
    while len(got) < 200:
        read_a_block()
    assert got + lane.read(3, 1, SMALL.block_bytes) == blocks


def test_a_read_keeps_its_lease_while_its_bytes_wait_in_the_server_s_socket(launch):
    prepare = functools.partial(server_faults.clock_skips_on_signal, 1)
    server = launch("64MiB", config="leases.seconds = 16", timings=PATIENT, prepare=prepare)
    wire, keys = server.wire(), chain(SMALL, 23)
    wire.put(SMALL, keys, blocks := blocks_for(SMALL, keys))
    wire.pin(SMALL, keys)
    lane = wire.lane()
    lane.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
    assert lane.exchange(lane.request(Op.READ, 2, 22, SMALL.block_bytes)) is Answer.OK
    got = [
        lane.receive(SMALL.block_bytes) for _ in zip(range(22), seconds_pass(server), strict=False)
    ]
    got += [lane.receive(SMALL.block_bytes) for _ in range(22 - len(got))]
    assert got + lane.read(2, 1, SMALL.block_bytes, first=22) == blocks


def test_a_client_that_trickles_loses_its_lease_and_its_lane(server):
    wire = server.wire()
    wire.reserve(LARGE, chain(LARGE, 1))
    lane = wire.lane()
    lane.socket.sendall(lane.request(Op.WRITE, 1, 1, 4 * MIB))

    def trickle_until_hung_up_on():
        server.process.send_signal(server_faults.SKIP_TIME)
        try:
            lane.socket.sendall(bytes(100))
        except ConnectionError:
            return True

    eventually(trickle_until_hung_up_on)
    assert refusal(wire.commit(1)) is Cause.LEASE_LOST
    assert status(server)["leases"] == status(server)["tiers"]["host"]["quarantined_bytes"] == 0
