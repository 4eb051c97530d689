"""The table of one process's GPU memory."""

import random

import pytest

import gpucache
from gpucache import vmm
from gpucache.cuda.device import open_device
from tests.support.footprint import fd_count
from tests.support.ranks import MIB, read, write
from tests.support.servers import eventually

only_fake = pytest.mark.parametrize("fake", ["fake-gpu"], indirect=True)


def test_private_memory_is_passed_through_and_posix_fd_memory_is_tracked(fake):
    before = vmm.usage()
    private, shared = vmm.allocate(1, handle_types=vmm.HandleType.NONE), vmm.allocate(3 * MIB)
    after = vmm.usage()
    assert (after.private_bytes - before.private_bytes, after.created_bytes) == (2 * MIB, 4 * MIB)
    assert read(shared) == bytes(4 * MIB)
    assert private.id != shared.id
    assert vmm.blockers() == []
    with pytest.raises(gpucache.InvalidArgument, match="private GPU memory has no ticket"):
        private.ticket()


@pytest.mark.parametrize("types", [8, 9])
def test_any_other_handle_type_ends_suspending_for_good_once_it_succeeds(fake, start_rank, types):
    rank = start_rank()
    rank("import io, logging; logging.basicConfig(stream=(log := io.StringIO()))")
    if fake:
        fake.fail("cuMemCreate")
    for attempt in range(3):
        try:
            rank(f"vmm.allocate(1, handle_types={types}).close()")
        except RuntimeError as refused:  # Most machines have no fabric.
            assert "cuMemCreate failed" in str(refused)
            assert not (fake and attempt)
            assert rank("vmm.blockers(), log.getvalue()") == ([], "")
        else:
            with pytest.raises(RuntimeError, match="a handle type other than POSIX_FD"):
                rank("vmm.suspend()")
            assert rank("log.getvalue()").count("can no longer be suspended") == 1


def test_an_operation_on_part_of_a_mapping_or_with_two_meanings_is_refused(fake):
    buffer, device = vmm.allocate(4 * MIB), open_device(0)
    tracker, start = device.tracker, buffer.address
    with device.current():
        for wrong, why in [
            (lambda: tracker.unmap(start + 2 * MIB), "only as a whole"),
            (lambda: tracker.unmap(start, 2 * MIB), "only as a whole"),
            (lambda: tracker.unmap(start + 4 * MIB), "no tracked GPU memory"),
            (lambda: tracker.grant(start, 6 * MIB, [(0, vmm.Access.READ)]), "only as a whole"),
            (lambda: tracker.grant(start, 4 * MIB, [(0, 1), (0, 3)]), "two kinds of access"),
            (lambda: tracker.import_fd(0, 2 * MIB, -1, bytes.fromhex(buffer.id)), "in part"),
        ]:
            with pytest.raises(gpucache.InvalidArgument, match=why):
                wrong()
    write(buffer, b"whole")
    assert read(buffer, 5) == b"whole"


def test_grants_merge_by_gpu_and_outlast_a_suspend(fake):
    buffer, others = vmm.allocate(1), range(1, 3 if fake else 1)
    write(buffer, b"kept")
    for gpu in (0, *others):
        buffer.grant(vmm.gpus()[gpu], vmm.Access.READ)
    for gpu in others[1:]:
        buffer.grant(gpu, vmm.Access.NONE)
    vmm.suspend()
    vmm.resume()
    expected = dict.fromkeys([0, *others[:1]], vmm.Access.READ)
    assert open_device(0).tracker.range_at(buffer.address).access == expected
    assert not fake or fake.mappings[buffer.address].access == expected
    assert read(buffer, 4) == b"kept"


@only_fake
@pytest.mark.parametrize("call", ["cuMemSetAccess", "cuMemUnmap"])
def test_a_call_that_may_have_half_succeeded_makes_inspection_fail_closed(fake, call):
    buffer = vmm.allocate(1)
    fake.fail(call)
    with pytest.raises(gpucache.Unavailable, match=call):
        buffer.close() if call == "cuMemUnmap" else buffer.grant(1)
    for look in (vmm.usage, vmm.suspend):
        with pytest.raises(gpucache.Unavailable, match=f"unknown since {call}"):
            look()


@only_fake
@pytest.mark.parametrize("call", ["Create", "AddressReserve", "Map", "SetAccess", "setD8Async"])
def test_an_allocation_that_fails_at_any_step_leaves_nothing_behind(fake, call):
    fake.fail(f"cuMem{call}")
    with pytest.raises(gpucache.Unavailable, match=f"cuMem{call} failed"):
        vmm.allocate(1)
    assert not (vmm.usage().created_bytes or fake.handles or fake.memory)


def test_the_table_follows_any_churn_and_ends_empty(fake):
    with vmm.allocate(1) as first:
        first.ticket()  # The creator's socket and the driver's own FDs stay open from here on.
    dice, tracker, buffers, fds = random.Random(6), open_device(0).tracker, [], fd_count()
    for _ in range(150):
        if (roll := dice.random()) < 0.3 or not buffers:
            buffers.append(buffer := vmm.allocate(dice.randint(1, 3) * 2 * MIB))
            write(buffer, buffer.id.encode())
        elif roll < 0.5:
            buffers.append(vmm.redeem(dice.choice(buffers).ticket()))
        else:
            (gone := buffers.pop(dice.randrange(len(buffers)))).close()
            assert tracker.range_at(gone.address) is None
        for each in buffers:
            assert tracker.range_at(each.address + each.size_bytes - 1).address == each.address
            assert read(each, 32) == each.id.encode()
        assert vmm.usage().created_bytes == sum({b.id: b.size_bytes for b in buffers}.values())
    for each in buffers:
        each.close()
    assert vmm.usage().created_bytes == 0
    eventually(lambda: fd_count() <= fds)


@only_fake
def test_wrong_arguments_are_named(fake):
    closed = vmm.allocate(1)
    ticket = closed.ticket()
    closed.close()
    closed.close()
    for wrong, why in [
        (lambda: vmm.allocate(0), "size_bytes"),
        (lambda: vmm.allocate("1GiB"), "size_bytes"),
        (lambda: vmm.allocate(1, -1), "gpu must be"),
        (lambda: vmm.allocate(1, 7), "GPU 7 cannot be used"),
        (lambda: vmm.allocate(1, "GPU-0"), "not among this process's GPUs"),
        (lambda: vmm.allocate(1 << 40), "OUT_OF_MEMORY"),
        (lambda: vmm.redeem(ticket.hex()), "bytes or an FD"),
        (lambda: vmm.redeem(ticket[:-1]), "not one whole ticket"),
        (lambda: vmm.redeem(bytes(99)), "not a ticket"),
        (lambda: vmm.redeem(ticket), "has closed"),
        (lambda: vmm.redeem(0), "use import_fd"),
        (lambda: vmm.suspend(timeout=0), "timeout"),
        (closed.ticket, "closed"),
    ]:
        with pytest.raises(gpucache.Error, match=why):
            wrong()
