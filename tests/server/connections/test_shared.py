import grp
import os
import socket
import stat
import subprocess
import sys

import pytest

from gpucache.base import linux
from gpucache.errors import Cause
from gpucache.transport.wire import frames
from gpucache.transport.wire import messages as m
from tests.support import server_faults
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.servers import eventually, status
from tests.support.wire import RawAttachment, places, refusal

CONTRACT = contract_of()
KEYS = chain(CONTRACT, 2)


@pytest.fixture(scope="module")
def server(launch_for_module):
    server = launch_for_module()
    server.wire().put(CONTRACT, KEYS)
    return server


@pytest.fixture
def unattached(server):
    with RawAttachment(server) as attachment:
        yield attachment


def socket_mode(server):
    return stat.S_IMODE((server.state_dir / "socket" / "shared.sock").stat().st_mode)


def test_the_socket_is_its_owner_s_alone_unless_a_group_is_named(launch):
    lax, group = server_faults.lax_umask, grp.getgrgid(os.getgid()).gr_name
    assert socket_mode(launch(prepare=lax)) == 0o600
    assert socket_mode(launch(prepare=lax, config=f'socket_group = "{group}"')) == 0o660


def test_a_segment_cannot_be_resized_or_sealed_further(server):
    wire = server.wire()
    attachment = wire.attach()
    handle, fd = attachment.want(places(wire.pin(CONTRACT, KEYS, shared=True))[0][0])
    for size_bytes in (0, 2 * handle.size_bytes):
        with pytest.raises(PermissionError):
            os.ftruncate(fd, size_bytes)
    with pytest.raises(PermissionError):
        linux.seal(fd, linux.SEAL_WRITE)


def test_an_attach_ticket_works_once(server, unattached):
    ticket = server.wire().ask(m.Attach())
    with RawAttachment(server) as first:
        assert first.redeem(ticket) == m.Attached(ticket.proof)
        first.tell(m.Detach())
        assert first.is_hung_up_on()
    assert refusal(unattached.redeem(ticket)) is Cause.DENIED


def test_a_lane_ticket_does_not_attach(server, unattached):
    assert refusal(unattached.redeem(server.wire().ask(m.OpenLane()))) is Cause.DENIED


def test_a_client_attaches_once_at_a_time(server, unattached):
    wire = server.wire()
    wire.attach()
    assert refusal(unattached.redeem(wire.ask(m.Attach()))) is Cause.DENIED


@pytest.mark.parametrize("with_a_file", [False, True])
def test_a_ticket_without_a_pidfd_is_refused(server, unattached, with_a_file):
    with server.log.open() as file:
        fd = file.fileno() if with_a_file else None
        assert refusal(unattached.redeem_with(server.wire().ask(m.Attach()), fd)) is Cause.INVALID


def test_only_the_death_of_an_importer_ends_its_shared_leases(server, unattached):
    wire = server.wire()

    def leases():
        return [each["leases"] for each in status(server)["holders"] if each["name"] == wire.name]

    with subprocess.Popen([sys.executable, "-c", "open(0).read()"], stdin=subprocess.PIPE) as child:
        pidfd = linux.pidfd(child.pid)
        unattached.redeem_with(wire.ask(m.Attach()), pidfd)
        os.close(pidfd)
        unattached.want(places(wire.pin(CONTRACT, KEYS, shared=True))[0][0])
        wire.socket.close()
        unattached.socket.send(b"junk")
        assert unattached.is_hung_up_on()
        assert leases() == [1]
    eventually(lambda: leases() == [])


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize(
    "packet",
    [
        b"",
        b"junk" * 10,
        bytes(100_000),
        frames.pack(0, m.Want(1))[:-1],
        frames.pack(0, m.Want(1)) * 2,
        frames.pack(0, m.Status()),
        frames.HEADER.pack(b"GPCC", 99, 0, 0),
    ],
    ids=["empty", "junk", "oversized", "half", "two frames", "wrong kind", "wrong version"],
)
def test_a_bad_packet_costs_its_own_socket_only(server, unattached, packet, attached):
    wire = server.wire()
    attachment = wire.attach() if attached else unattached
    attachment.socket.send(packet)
    assert attachment.is_hung_up_on()
    assert wire.get(CONTRACT, KEYS) == blocks_for(CONTRACT, KEYS)


def test_fds_that_nobody_asked_for_are_closed(server):
    attachment, (reading, writing) = server.wire().attach(), os.pipe()
    socket.send_fds(attachment.socket, [frames.pack(0, m.Unmapped(1))], [writing] * 5)
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert pipe.read() == b""  # once the last copy of the other end has been closed
