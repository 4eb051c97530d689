import os

import pytest

from gpucache.contract import encode
from gpucache.errors import Cause
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import Answer
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.server_process import acl
from tests.support.servers import eventually
from tests.support.wire import places, refusal

CONTRACT = contract_of()
USER = ["read", "write", "invalidate", "map"]
CONFIG = acl("default", "ann") + acl("ann", "ann", USER) + acl("bob", "bob", USER)


@pytest.fixture(scope="module")
def server(launch_for_module):
    return launch_for_module(config=CONFIG)


@pytest.fixture
def keys(request):
    return chain(CONTRACT, 4, request.node.name)


def test_a_tenant_is_answered_as_if_another_s_blocks_were_not_there(server, keys):
    def answers():
        bob = server.wire("bob")
        seen = [bob.contains(CONTRACT, keys), bob.pin(CONTRACT, keys), bob.reserve(CONTRACT, keys)]
        seen += [bob.commit(4), bob.ask(m.Invalidate(encode(CONTRACT), b"".join(keys)))]
        return [*seen, bob.ask(m.Status())]

    ann, before = server.wire("ann"), answers()
    ann.put(CONTRACT, keys)
    assert answers() == before
    assert before[:2] == [[False] * 4, m.Granted(0)]
    assert refusal(before[-1]) is Cause.DENIED
    assert ann.get(CONTRACT, keys) == blocks_for(CONTRACT, keys)


def test_two_tenants_keep_their_own_bytes_under_equal_keys(server, keys):
    ann, bob = server.wire("ann"), server.wire("bob")
    ann.put(CONTRACT, keys, [b"a" * 4096] * 4)
    bob.put(CONTRACT, keys, [b"b" * 4096] * 4)
    assert ann.get(CONTRACT, keys) == server.wire().get(CONTRACT, keys) == [b"a" * 4096] * 4
    assert bob.get(CONTRACT, keys) == [b"b" * 4096] * 4


def test_another_s_lease_is_out_of_reach_even_under_its_client_id(server, keys):
    ann = server.wire("ann")
    bob = server.wire("bob", client=ann.client)
    ann.put(CONTRACT, keys[:2])
    assert ann.pin(CONTRACT, keys).count == 2
    assert ann.reserve(CONTRACT, keys[2:]).count == 2
    pin, fill = ann.last_lease - 1, ann.last_lease
    assert bob.lane().read(pin, 2, 4096) is Answer.LEASE_LOST
    assert bob.lane().write(fill, [b"b" * 4096] * 2) is Answer.LEASE_LOST
    assert refusal(bob.commit(2, fill)) is Cause.LEASE_LOST
    bob.release(pin, fill)
    bob.ask(m.Invalidate(encode(CONTRACT), b"".join(keys)))
    assert ann.lane().read(pin, 2, 4096) == blocks_for(CONTRACT, keys[:2])
    assert ann.lane().write(fill, blocks_for(CONTRACT, keys[2:])) is Answer.OK
    assert ann.commit(2, fill) == m.Counted(2)


def test_another_tenant_s_segment_is_withheld_like_one_that_does_not_exist(server, keys):
    ann = server.wire("ann")
    ann.put(CONTRACT, keys)
    anns, bobs = ann.attach(), server.wire("bob").attach()
    segment, offset = places(ann.pin(CONTRACT, keys, shared=True))[0]
    assert os.pread(anns.want(segment)[1], 4096, offset) == blocks_for(CONTRACT, keys)[0]
    unknown, _ = bobs.want(1 << 40)
    assert bobs.want(segment) == (m.Withheld(segment, unknown.detail), None)
    assert m.Offer(segment) not in bobs.notices


def test_room_reaches_another_tenant_only_in_new_zeroed_segments(launch):
    server, contract = launch("1MiB", config=CONFIG), contract_of(64 << 10)
    ann, bob, keys = server.wire("ann"), server.wire("bob"), chain(contract, 16)
    ann.put(contract, keys, [b"a" * contract.block_bytes] * 16)
    anns, bobs = ann.attach(), bob.attach()
    old = {each: anns.want(each)[1] for each, _ in places(ann.pin(contract, keys, shared=True))}
    ann.release()

    granted = bob.reserve(contract, keys[:1], shared=True, wait_ms=50)
    assert (granted.count, granted.cause) == (0, Cause.FULL)  # "ann" still has it all mapped
    assert anns.next(m.Unmap)[0].segment in old
    for segment in old:
        anns.tell(m.Unmapped(segment))

    def all_the_room():
        bob.release()
        return len(new := places(bob.reserve(contract, keys, shared=True))) == 16 and new

    for segment, _ in eventually(all_the_room):
        assert segment not in old
        handle, fd = bobs.want(segment)
        assert os.pread(fd, handle.size_bytes, 0) == bytes(handle.size_bytes)
        os.pwrite(fd, b"b" * handle.size_bytes, 0)
    # Nor does an FD that the first tenant kept show anything of the second's.
    assert {byte for fd in old.values() for byte in os.pread(fd, 1 << 20, 0)} == {ord("a")}
