import os

import pytest

from gpucache.contract import encode
from gpucache.errors import Cause
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import Answer
from tests.support import server_faults
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.server_process import acl
from tests.support.servers import eventually, operate, status
from tests.support.wire import places, refusal

CONTRACT = contract_of()
BOUNDS = f"[leases]\nclient_bytes = {8 * 4096}\ntenant_bytes = {12 * 4096}\n"


@pytest.fixture(scope="module")
def server(launch_for_module):
    return launch_for_module()


@pytest.fixture
def keys(request):
    return chain(CONTRACT, 4, request.node.name)


def holder_of(wire):
    return next(
        (each for each in status(wire.server)["holders"] if each["name"] == wire.name), None
    )


def host(server):
    return status(server)["tiers"]["host"]


def test_leased_bytes_are_bounded_by_client_and_by_tenant(launch):
    server = launch(config=BOUNDS + acl("default", "ann") + acl("bob", "bob"))
    first, second, keys = server.wire(), server.wire(), chain(CONTRACT, 16)
    for part in (keys[:8], keys[8:]):
        first.put(CONTRACT, part)
    assert first.pin(CONTRACT, keys) == m.Granted(8, cause=Cause.BUSY)
    held = first.last_lease
    assert first.reserve(CONTRACT, chain(CONTRACT, 1, "new")) == m.Granted(0, cause=Cause.BUSY)
    assert second.pin(CONTRACT, keys) == m.Granted(4, cause=Cause.BUSY)
    assert server.wire("bob").reserve(CONTRACT, keys).count == 8
    first.release(held)
    assert second.pin(CONTRACT, keys) == m.Granted(4, cause=Cause.BUSY)
    assert first.pin(CONTRACT, keys) == m.Granted(4, cause=Cause.BUSY)


def test_the_number_of_a_client_s_leases_is_bounded(server, keys):
    with server.wire() as wire:
        wire.put(CONTRACT, keys)
        for number in range(2, 1026):
            wire.send(m.Get(number, encode(CONTRACT), keys[0]))
        assert {wire.next_frame().message for _ in range(1024)} == {m.Granted(1)}
        wire.last_lease = 1025
        assert refusal(wire.pin(CONTRACT, keys)) is Cause.BUSY
        wire.release(2)
        assert wire.pin(CONTRACT, keys).count == 4
    eventually(lambda: holder_of(wire) is None)


@pytest.mark.parametrize("shared", [False, True])
def test_a_commit_publishes_only_the_prefix_that_was_written(server, keys, shared):
    wire, blocks = server.wire(), blocks_for(CONTRACT, keys)
    wire.reserve(CONTRACT, keys, shared=shared)  # asking for places without attaching gains nothing
    assert wire.commit(4) == m.Counted(0)
    wire.reserve(CONTRACT, keys, shared=shared)
    assert wire.lane().write(wire.last_lease, blocks[:1]) is Answer.OK
    assert wire.lane().write(wire.last_lease, blocks[2:], first=2) is Answer.OK
    assert wire.commit(4) == m.Counted(1)
    assert wire.contains(CONTRACT, keys) == [True, False, False, False]


def test_a_committed_block_cannot_be_written_again(server, keys):
    wire, other = server.wire(), [b"x" * 4096] * 4
    late = server.wire()
    late.reserve(CONTRACT, keys)
    wire.put(CONTRACT, keys)
    assert wire.lane().write(wire.last_lease, other) is Answer.LEASE_LOST
    wire.pin(CONTRACT, keys)
    assert wire.lane().write(wire.last_lease, other) is Answer.REFUSED
    assert late.lane().write(late.last_lease, other) is Answer.OK
    assert late.commit(4) == m.Counted(4)
    assert wire.get(CONTRACT, keys) == blocks_for(CONTRACT, keys)


def test_a_lease_that_arrives_after_its_release_is_refused(server, keys):
    old = server.wire()
    old.put(CONTRACT, keys)
    new = server.wire(client=old.client)
    assert new.release(2, 3, 3) == m.Counted(3)
    assert refusal(old.pin(CONTRACT, keys)) is Cause.LEASE_LOST
    assert refusal(old.reserve(CONTRACT, chain(CONTRACT, 1, "late"))) is Cause.LEASE_LOST
    assert holder_of(old)["leases"] == 0
    assert old.pin(CONTRACT, keys).count == 4


def test_after_a_restart_the_old_generation_cannot_end_new_leases(launch, tmp_path, keys):
    with launch(directory=tmp_path) as first:
        old = first.wire()
    wire = launch(directory=tmp_path).wire(client=old.client)
    wire.reserve(CONTRACT, keys)
    assert wire.lane().write(1, blocks_for(CONTRACT, keys)) is Answer.OK
    stale = old.welcome.generation
    assert refusal(wire.ask(m.Commit(stale, 1, 4))) is Cause.LEASE_LOST
    assert refusal(wire.ask(m.ReleaseCancel(stale, m.pack_numbers([1])))) is Cause.LEASE_LOST
    assert wire.commit(4) == m.Counted(4)


def test_an_expired_shared_fill_stays_in_quarantine_until_it_is_released(launch, keys):
    server = launch(config="[leases]\nseconds = 0.5")
    wire = server.wire()
    attachment = wire.attach()
    eventually(lambda: host(server)["free_bytes"])  # or the lease may end while it waits for room
    stuck = places(wire.reserve(CONTRACT, keys, shared=True))
    attachment.want(stuck[0][0])
    attachment.socket.close()
    wire.socket.close()  # neither proves that the writer has stopped
    eventually(lambda: host(server)["quarantined_bytes"] == 4 * 4096)
    other = server.wire()
    other.attach()
    fresh = places(other.reserve(CONTRACT, keys, shared=True))
    other.release()
    assert fresh
    assert not set(stuck) & set(fresh)
    assert refusal(server.wire(client=wire.client).commit(4, wire.last_lease)) is Cause.LEASE_LOST
    assert host(server)["quarantined_bytes"] == 0
    assert other.contains(CONTRACT, keys) == [False] * 4


@pytest.mark.parametrize("ending", ["expiry", "hang-up", "bad frame"])
def test_a_fill_that_ends_while_it_waits_for_room_leaves_nothing_behind(launch, ending):
    server = launch(config="[leases]\nseconds = 0.3", prepare=server_faults.segments_never_come)
    wire = server.wire()
    wire.attach()
    wire.send(m.ReservePut(1, encode(CONTRACT), bytes(32), shared=True, wait_ms=m.MAX_WAIT_MS))
    if ending == "hang-up":
        wire.socket.close()
    elif ending == "expiry":
        assert refusal(wire.next_frame().message) is Cause.LEASE_LOST
    else:
        wire.socket.sendall(b"junk" * 8)
        eventually(lambda: server.errors("connection_corrupt"))
    eventually(lambda: holder_of(wire)["leases"] == 0)


def test_draining_refuses_new_leases_and_lets_old_ones_finish(server, keys):
    wire = server.wire()
    wire.reserve(CONTRACT, keys)
    assert operate(server, m.Drain(True))["draining"]
    try:
        assert refusal(wire.pin(CONTRACT, keys)) is Cause.DRAINING
        assert refusal(wire.reserve(CONTRACT, keys)) is Cause.DRAINING
        assert wire.lane().write(1, blocks_for(CONTRACT, keys)) is Answer.OK
        assert wire.commit(4, lease=1) == m.Counted(4)
    finally:
        operate(server, m.Drain(False))
    assert wire.get(CONTRACT, keys) == blocks_for(CONTRACT, keys)


def test_cutting_a_holder_off_retires_what_it_can_still_write_to(launch, keys):
    server = launch()
    stuck, other = server.wire(), server.wire()
    attachment = stuck.attach()
    other.put(CONTRACT, keys[:2])
    everywhere = places(stuck.pin(CONTRACT, keys, shared=True))
    everywhere += places(stuck.reserve(CONTRACT, keys, shared=True))
    handles = dict(attachment.want(segment) for segment in dict(everywhere))
    retired_bytes = sum(handle.size_bytes for handle in handles)

    assert operate(server, m.CutOff(stuck.name))["tiers"]["host"]["quarantined_bytes"] == (
        retired_bytes
    )
    assert refusal(stuck.commit(2)) is Cause.CUT_OFF
    assert refusal(server.wire(client=stuck.client).pin(CONTRACT, keys)) is Cause.CUT_OFF
    assert other.contains(CONTRACT, keys) == [False] * 4
    other.put(CONTRACT, keys)
    for handle, fd in handles.items():
        os.pwrite(fd, b"x" * handle.size_bytes, 0)
    assert other.get(CONTRACT, keys) == blocks_for(CONTRACT, keys)
    other.attach()
    segment, _ = places(other.pin(CONTRACT, keys, shared=True))[0]
    assert isinstance(attachment.want(segment)[0], m.Withheld)

    # The other's read counts too, if its release has overtaken the end of the server's copy.
    eventually(lambda: host(server)["quarantined_bytes"] == retired_bytes)
    attachment.tell(m.Detach())
    eventually(lambda: host(server)["quarantined_bytes"] == 0)


def test_cutting_off_a_holder_that_is_not_there_is_a_mistake(server):
    assert refusal(server.wire().ask(m.CutOff("nobody"))) is Cause.INVALID
