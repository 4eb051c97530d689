import contextlib
import time

import pytest

from gpucache.errors import Cause
from gpucache.server.connections.lanes import MAX_LANES_PER_CONNECTION
from gpucache.server.requests.tickets import MAX_TICKETS_PER_OWNER
from gpucache.server.timings import Timings
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import MAX_RECORD_BYTES, Answer, Op
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.servers import eventually, status
from tests.support.wire import RawAttachment, RawLane, refusal, until_closed

CONTRACT = contract_of()


@pytest.fixture(scope="module")
def sealed(launch_for_module):
    return launch_for_module("64MiB")


@pytest.fixture(scope="module")
def unsealed(launch_for_module):
    return launch_for_module(config="seal_lanes = false")


@pytest.fixture(params=["sealed", "unsealed"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def keys(request):
    return chain(CONTRACT, 2, request.node.name)


def flipped(record, at):
    altered = bytearray(record)
    altered[at] ^= 1
    return bytes(altered)


TAMPERINGS = {
    "altered request": lambda request, a, b: [flipped(request, 13), a, b],
    "altered payload": lambda request, a, b: [request, a, flipped(b, 100)],
    "altered tag": lambda request, a, b: [request, a, flipped(b, -1)],
    "replayed": lambda request, a, b: [request, a, a],
    "reordered": lambda request, a, b: [request, b, a],
}


@pytest.mark.parametrize("tampering", TAMPERINGS)
def test_a_tampered_record_ends_its_lane_and_is_never_committed(server, keys, tampering):
    wire, before = server.wire(), server.errors("connection_corrupt")
    wire.reserve(CONTRACT, keys)
    lane = wire.lane()
    sent = [lane.request(Op.WRITE, 1, 2, 4096), *map(lane.seal, blocks_for(CONTRACT, keys))]
    assert lane.exchange(*TAMPERINGS[tampering](*sent)) is None
    assert wire.commit(2) == m.Counted(0)
    assert server.errors("connection_corrupt") == before + 1
    wire.put(CONTRACT, keys)
    assert wire.get(CONTRACT, keys) == blocks_for(CONTRACT, keys)


def test_a_replayed_request_ends_its_lane(server, keys):
    wire = server.wire()
    wire.put(CONTRACT, keys)
    wire.pin(CONTRACT, keys)
    lane = wire.lane()
    request = lane.request(Op.READ, wire.last_lease, 1, 4096)
    assert lane.exchange(request) is Answer.OK
    assert lane.receive(4096) == blocks_for(CONTRACT, keys)[0]
    assert lane.exchange(request) is None


def test_a_sealed_record_is_worthless_on_another_lane(sealed, keys):
    wire = sealed.wire()
    wire.put(CONTRACT, keys)
    wire.pin(CONTRACT, keys)
    assert wire.lane().exchange(wire.lane().request(Op.READ, wire.last_lease, 1, 4096)) is None


def test_blocks_cross_in_the_clear_only_where_sealing_is_off(server, unsealed, keys):
    wire = server.wire()
    wire.put(CONTRACT, keys)
    wire.pin(CONTRACT, keys)
    lane = wire.lane()
    lane.socket.sendall(lane.request(Op.READ, wire.last_lease, 1, 4096))
    with lane.socket.makefile("rb") as stream:
        seen = stream.read(17 + 4096 + 16)
    assert (blocks_for(CONTRACT, keys)[0] in seen) == (server is unsealed)


@pytest.mark.parametrize(
    ("op", "first", "count", "record_bytes"),
    [
        (3, 0, 1, 4096),
        (Op.READ, 0, 0, 4096),
        (Op.READ, 0, 3, 4096),
        (Op.READ, 2, 1, 4096),
        (Op.READ, 2**32 - 1, 2**32 - 1, 4096),
        (Op.READ, 0, 1, 0),
        (Op.READ, 0, 1, MAX_RECORD_BYTES + 1),
    ],
)
def test_a_request_beyond_its_lease_is_refused(sealed, keys, op, first, count, record_bytes):
    wire = sealed.wire()
    wire.put(CONTRACT, keys)
    wire.pin(CONTRACT, keys)
    lane = wire.lane()
    request = lane.request(op, wire.last_lease, count, record_bytes, first)
    assert lane.exchange(request) is Answer.REFUSED
    assert until_closed(lane.socket) == b""


def test_one_pin_pays_for_one_read(sealed, keys):
    wire = sealed.wire()
    wire.put(CONTRACT, keys)
    wire.pin(CONTRACT, keys)
    assert wire.lane().read(wire.last_lease, 2, 4096) == blocks_for(CONTRACT, keys)
    assert wire.lane().read(wire.last_lease, 2, 4096) is Answer.REFUSED


def test_a_writer_of_many_megabytes_still_hears_that_its_lease_is_lost(sealed):
    assert sealed.wire().lane().write(1, [bytes(1 << 20)] * 16) is Answer.LEASE_LOST


def test_a_lane_ticket_works_once(sealed):
    wire = sealed.wire()
    ticket = wire.ask(m.OpenLane())
    assert wire.lane(ticket).read(1, 1, 4096) is Answer.LEASE_LOST
    assert wire.lane(ticket).read(1, 1, 4096) is None


def test_tickets_expire(launch):
    server = launch(timings=Timings(ticket_ttl_s=0.05))
    wire = server.wire()
    for_lane, for_attaching = wire.ask(m.OpenLane()), wire.ask(m.Attach())
    time.sleep(0.1)
    assert wire.lane(for_lane).read(1, 1, 4096) is None
    with RawAttachment(server) as attachment:
        assert refusal(attachment.redeem(for_attaching)) is Cause.DENIED


def test_lanes_and_tickets_end_with_their_control_connection(sealed, keys):
    wire = sealed.wire()
    wire.reserve(CONTRACT, keys)
    lane, unused = wire.lane(), wire.ask(m.OpenLane())
    assert lane.write(1, [bytes(4096)]) is Answer.OK
    lane.socket.sendall(lane.request(Op.WRITE, 1, 1, 4096, first=1) + b"half")
    wire.socket.close()
    assert until_closed(lane.socket) == b""
    with RawLane(sealed, unused) as late:
        assert late.read(1, 1, 4096) is None
    eventually(lambda: all(each["name"] != wire.name for each in status(sealed)["holders"]))


def test_a_request_that_outlives_its_control_connection_is_not_called_malformed(launch, keys):
    server = launch()  # of its own: an error is counted late, when its connection has lingered
    wire = server.wire()
    wire.put(CONTRACT, keys)
    wire.pin(CONTRACT, keys)
    lane = wire.lane()
    assert lane.read(wire.last_lease, 1, 4096) == blocks_for(CONTRACT, keys[:1])
    wire.socket.sendall(bytes(64))  # the server hangs up, and lingers for its last words
    with contextlib.suppress(OSError):
        until_closed(wire.socket)
    assert lane.exchange(lane.request(Op.READ, wire.last_lease, 1, 4096, 1)) is not Answer.OK
    lane.socket.close()
    eventually(lambda: server.errors("connection_corrupt"))
    assert not server.errors("connection_invalid")


def test_a_client_s_open_lanes_are_bounded_and_its_unused_tickets_block_no_new_one(sealed):
    wire, before = sealed.wire(), sealed.errors("connection_busy")
    tickets = [wire.ask(m.OpenLane()) for _ in range(MAX_TICKETS_PER_OWNER + 8)]
    for ticket in tickets[-MAX_LANES_PER_CONNECTION - 1 :]:
        wire.lane(ticket)
    eventually(lambda: sealed.errors("connection_busy") == before + 1)


def test_a_block_that_is_being_read_keeps_its_bytes_past_release_and_eviction(launch):
    server, contract = launch("32MiB"), contract_of(1 << 20)
    wire, keys = server.wire(), chain(contract, 24)
    wire.put(contract, keys)
    wire.pin(contract, keys)
    lane = wire.lane()
    assert lane.exchange(lane.request(Op.READ, wire.last_lease, 24, 1 << 20)) is Answer.OK
    wire.release()  # more than a socket's buffers hold is still to be sent
    assert status(server)["tiers"]["host"]["quarantined_bytes"] == 24 << 20
    for salt in ("one", "two"):
        wire.put(contract, chain(contract, 8, salt))
    assert [lane.receive(1 << 20) for _ in keys] == blocks_for(contract, keys)
    eventually(lambda: status(server)["tiers"]["host"]["quarantined_bytes"] == 0)
