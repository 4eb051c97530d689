import contextlib
import random
import resource
import select
import socket
import ssl
import threading

import msgpack
import pytest

from gpucache.contract import encode
from gpucache.errors import Cause
from gpucache.server.connections.acceptor import MAX_UNAUTHENTICATED
from gpucache.server.connections.control import MAX_HELLO_BYTES
from gpucache.server.timings import Timings
from gpucache.transport.addresses import Address
from gpucache.transport.control.tls import ClientTls, Credentials
from gpucache.transport.wire import frames, records
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import Op
from tests.support import server_faults
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.certificates import round_trip
from tests.support.server_process import acl
from tests.support.servers import eventually, status
from tests.support.wire import dial, dial_unix, refusal, until_closed

CONTRACT = contract_of()
KEYS = chain(CONTRACT, 2)
NO_TIME_LIMIT = Timings(authenticate_s=3600)


def framed(body, version=frames.WIRE_VERSION, length=None):
    return frames.HEADER.pack(b"GPCC", version, 1, length or len(body)) + body


BAD_FRAMES = {
    "junk": b"GET / HTTP/1.1\r\nHost: x\r\n\r\n",
    "oversized": framed(b"", length=frames.MAX_BODY_BYTES + 1),
    "empty": framed(b""),
    "not msgpack": framed(b"\xc1"),
    "trailing bytes": framed(m.encode(m.Status()) + b"\0"),
    "deeply nested": framed(b"\x91" * (1 << 20)),
    "widely nested": framed(b"\xdc\xff\xff" * 20_000),
    "nested in a field": framed(msgpack.packb({"type": "Status", "x": [[1]]})),
    "field named twice": framed(b"\x82" + (msgpack.packb("type") + msgpack.packb("Status")) * 2),
    "unknown kind": framed(msgpack.packb({"type": "Format"})),
    "a reply": framed(m.encode(m.Counted(1))),
    "wrong type": framed(msgpack.packb({"type": "Drain", "draining": "yes"})),
    "negative number": framed(m.encode(m.Get(-1, b"", b""))),
    "too many keys": framed(m.encode(m.Get(1, b"", bytes(32 * (m.MAX_KEYS + 1))))),
}


@pytest.fixture(scope="module")
def server(launch_for_module):
    return launch_for_module()


@pytest.fixture(scope="module")
def is_unharmed(server):
    bystander = server.wire()
    bystander.put(CONTRACT, KEYS)
    return lambda: bystander.get(CONTRACT, KEYS) == blocks_for(CONTRACT, KEYS)


@pytest.mark.parametrize("hello", [False, True])
@pytest.mark.parametrize("kind", BAD_FRAMES)
def test_a_bad_frame_is_explained_and_costs_its_own_connection(server, is_unharmed, kind, hello):
    with server.wire(hello=hello) as wire:
        wire.socket.sendall(BAD_FRAMES[kind])
        frame = wire.next_frame()
        assert (frame.request_id, refusal(frame.message)) == (0, Cause.CORRUPT)
        assert until_closed(wire.socket) == b""
    assert is_unharmed()


def test_another_wire_version_is_told_both_versions(server):
    wire = server.wire(hello=False)
    wire.socket.sendall(framed(b"\x80", version=99))
    assert f"99 and {frames.WIRE_VERSION}" in wire.next_frame().message.detail
    assert until_closed(wire.socket) == b""


def test_an_unauthenticated_peer_gets_no_buffer_for_a_large_frame(server):
    wire = server.wire("nobody", hello=False)
    wire.socket.sendall(framed(b"", length=MAX_HELLO_BYTES + 1))
    assert refusal(wire.next_frame().message) is Cause.CORRUPT


def test_a_field_from_a_later_release_is_ignored(server):
    wire = server.wire()
    wire.socket.sendall(framed(msgpack.packb({"type": "Status", "later": [1, 2]})))
    assert isinstance(wire.next_frame().message, m.Report)


@pytest.mark.parametrize(
    "request_",
    [
        m.Get(1, b"{not json", bytes(32)),
        m.Get(1, b"[" * 10_000, bytes(32)),
        m.Get(1, encode(CONTRACT), bytes(33)),
        m.Lookup([encode(CONTRACT)] * 64, bytes(32 * m.MAX_KEYS)),
        m.Hello(bytes(16)),
    ],
    ids=["contract", "nested contract", "keys", "too many pairs", "second hello"],
)
def test_a_well_framed_mistake_costs_only_its_request(server, request_):
    wire = server.wire()
    assert refusal(wire.ask(request_)) is Cause.INVALID
    assert isinstance(wire.ask(m.Status()), m.Report)


@pytest.mark.parametrize(
    "junk",
    [
        b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n",
        b"\x16" + random.Random(1).randbytes(5000),
        frames.pack(1, m.Hello(bytes(16))),
        records.OPENING.pack(records.LANE_MAGIC, 99, bytes(16)),
        records.OPENING.pack(records.LANE_MAGIC, frames.WIRE_VERSION, bytes(16)),
    ],
    ids=["http", "like tls", "without tls", "lane of another version", "made-up ticket"],
)
def test_junk_on_the_port_costs_its_own_connection(server, is_unharmed, junk):
    with dial(server) as sock:
        sock.sendall(junk)
        assert len(until_closed(sock)) <= 7  # at most a TLS alert
    assert is_unharmed()


def test_closing_tls_ends_the_connection_although_the_socket_stays_open(server):
    wire = server.wire()
    with socket.socket(fileno=socket.dup(wire.socket.fileno())) as beneath:
        wire.socket.setblocking(False)
        with contextlib.suppress(ssl.SSLError):
            wire.socket.unwrap()
        beneath.settimeout(30)
        assert until_closed(beneath) == b""


def test_whatever_is_left_half_sent_is_hung_up_on_but_an_idle_client_is_not(launch):
    server = launch(config="leases.seconds = 3600", timings=Timings(stall_s=0.2))
    idle, stalled = server.wire(), server.wire()
    idle.reserve(CONTRACT, KEYS)
    lanes = [idle.lane(), idle.lane()]
    lanes[0].socket.sendall(b"half")
    lanes[1].socket.sendall(lanes[1].request(Op.WRITE, 1, 2, 4096) + b"half")
    stalled.socket.sendall(frames.pack(1, m.Status())[:-1])
    for sock in [stalled.socket, *(lane.socket for lane in lanes)]:
        assert until_closed(sock) == b""
    assert idle.commit(2) == m.Counted(0)


def test_the_time_to_authenticate_ends_only_connections_that_have_not(launch):
    timings = Timings(authenticate_s=3000, stall_s=7200)
    server = launch(timings=timings, prepare=server_faults.clock_skips_on_signal)
    unauthenticated = [server.enter_context(each(server)) for each in (dial, dial, dial_unix)]
    unauthenticated[0].sendall(b"\x16\x03\x01")
    unauthenticated.append(server.wire(hello=False).socket)
    # The server accepts in order, so once these have been answered it has accepted all the above.
    idle = server.wire()
    idle.attach()
    idle.put(CONTRACT, KEYS)
    server.process.send_signal(server_faults.SKIP_TIME)
    for sock in unauthenticated:
        assert until_closed(sock) == b""
    assert idle.get(CONTRACT, KEYS) == blocks_for(CONTRACT, KEYS)


def test_a_client_that_reads_no_replies_is_hung_up_on(launch):
    server = launch(timings=Timings(stall_s=0.3))
    deaf = server.wire()
    deaf.put(contract_of(extra={"padding": "x" * 15_000}), KEYS)
    deaf.socket.sendall(frames.pack(1, m.Status()) * 2000)
    eventually(lambda: server.errors("connection_timeout"))
    assert status(server)["holder_count"] <= 2


@pytest.mark.usefixtures("many_files")
@pytest.mark.parametrize(
    ("prepare", "count"),
    [(None, MAX_UNAUTHENTICATED + 100), (server_faults.few_files, 300)],
    ids=["many", "few FDs"],
)
def test_idle_unauthenticated_connections_keep_out_neither_a_client_nor_its_segments(
    launch, prepare, count
):
    server = launch("1MiB", timings=NO_TIME_LIMIT, prepare=prepare)
    early = server.wire()
    for each in [dial, dial_unix] * (count // 2):
        server.enter_context(each(server))
    late, large = server.wire(), contract_of(200_000)  # no spare segment suits this size
    late.attach()
    late.put(large, KEYS)
    assert early.get(large, KEYS) == blocks_for(large, KEYS)


@pytest.fixture
def many_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.usefixtures("many_files")
def test_a_thousand_idle_or_slow_unauthenticated_connections_do_not_keep_a_client_out(launch):
    server = launch(timings=NO_TIME_LIMIT)
    session = ClientTls(Credentials.at(server.credentials)).session("")
    session.receive(b"")
    hello, done = session.for_socket(), threading.Event()
    unauthenticated = [server.enter_context(dial(server)) for _ in range(1000)]
    for sock in unauthenticated[:250]:  # these stop halfway through the handshake
        sock.sendall(hello)
    for sock in unauthenticated[250:500]:
        sock.sendall(records.LANE_MAGIC[:1])

    def drip():
        for byte in hello[:-1]:
            for sock in unauthenticated[500:750]:
                sock.sendall(bytes([byte]))
            if done.wait(0.1):
                return

    (dripping := threading.Thread(target=drip)).start()
    try:
        for _ in range(3):
            round_trip(server.address, server.credentials)
    finally:
        done.set()
        dripping.join()
    hung_up = select.poll()
    for sock in unauthenticated[:250] + unauthenticated[500:]:
        hung_up.register(sock, select.POLLRDHUP)
    assert hung_up.poll(0) == []


def test_a_flood_from_one_host_does_not_displace_a_slow_client_of_another(launch):
    server = launch(timings=NO_TIME_LIMIT, prepare=server_faults.few_files)
    slow, port = server.wire(hello=False), Address.parse(server.address).port
    flood = [
        server.enter_context(socket.create_connection(("127.0.0.1", port), 30, ("127.0.0.2", 0)))
        for _ in range(80)  # it takes 32, a quarter of its FDs
    ]
    assert until_closed(flood[40]) == b""
    assert isinstance(slow.ask(m.Hello(slow.client)), m.Welcome)


def test_a_tenant_s_limit_counts_its_clients_and_not_their_lanes(launch):
    config = "[tenants.ann]\nconnections = 2\n" + acl("default", "ann") + acl("bob", "bob")
    server = launch(config=config)
    anns = [server.wire() for _ in range(2)]
    refused = server.wire(hello=False).ask(m.Hello(bytes(16)))
    assert (refusal(refused), "its 2 connections" in refused.detail) == (Cause.BUSY, True)
    anns[0].attach()
    anns[0].put(CONTRACT, KEYS)
    for _ in range(3):
        server.wire("bob")
    anns[1].close()
    eventually(lambda: isinstance(server.wire(hello=False).ask(m.Hello(bytes(16))), m.Welcome))


def test_one_tenant_cannot_take_every_connection(launch):
    config = acl("default", "ann") + acl("bob", "bob")
    server = launch(config=config, prepare=server_faults.few_files)
    anns = [server.wire() for _ in range(server_faults.FEW_FILES // 4)]
    assert refusal(server.wire(hello=False).ask(m.Hello(bytes(16)))) is Cause.BUSY
    server.wire("bob").put(CONTRACT, KEYS)
    anns[0].close()
    eventually(lambda: isinstance(server.wire(hello=False).ask(m.Hello(bytes(16))), m.Welcome))
