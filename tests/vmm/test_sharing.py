"""Tickets between processes, and suspending what they share."""

import os
import random
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest

import gpucache
from gpucache import vmm
from gpucache.cuda.device import open_device
from gpucache.vmm import importer
from tests.support.footprint import fd_count
from tests.support.ranks import MIB, failure_of, free_bytes, read, write
from tests.support.servers import eventually, freeze

only_fake = pytest.mark.parametrize("fake", ["fake-gpu"], indirect=True)
DATA = random.Random(0).randbytes(2 * MIB)
# On a slow machine a call may use this up before it comes to the step that a test makes it wait in.
# So the tests repeat such a call until it names that step.
SHORT_S = 0.05


@pytest.fixture
def mine(fake):
    write(buffer := vmm.allocate(len(DATA)), DATA)
    return buffer


def created_by(rank, name="own", text=b"theirs"):
    rank(f"{name} = vmm.allocate(1); write({name}, {text!r})")
    return rank(f"{name}.ticket()")


def test_repeated_imports_share_one_handle_and_a_re_export_names_the_creator(fake, start_rank):
    creator, third = start_rank(), start_rank()
    ticket = created_by(creator)
    first, second = vmm.redeem(ticket), vmm.redeem(ticket)
    assert first.address != second.address
    assert first.id == second.id == creator("own.id")
    assert vmm.usage().imported_bytes == 2 * MIB
    assert not fake or len(fake.handles) == 1
    passed_on = second.ticket()
    first.close()
    write(second, b"seen by all")
    second.close()
    assert third(f"read(vmm.redeem({passed_on!r}), 11)") == b"seen by all"
    creator("own.close()")
    with pytest.raises(gpucache.Unavailable, match="its creator has closed"):
        vmm.redeem(ticket)
    assert "could not come back" in third("vmm.blockers()")[0]
    creator.close()
    with pytest.raises(gpucache.Unavailable, match="its creator has exited"):
        vmm.redeem(ticket)


def test_a_ticket_as_an_fd_is_a_memfd_that_nobody_can_change(mine):
    with open(mine.ticket_fd(), "r+b", buffering=0) as file:
        for change in (lambda: os.pwrite(file.fileno(), b"x", 0), lambda: file.truncate(1)):
            with pytest.raises(PermissionError):
                change()
        assert read(vmm.redeem(file.fileno())) == DATA


def test_a_raw_import_works_is_counted_and_blocks_a_suspend_until_it_is_closed(mine):
    fd = mine._mapping.export()
    raw = vmm.import_fd(fd, mine.size_bytes)
    os.close(fd)
    assert (read(raw), vmm.usage().raw_bytes) == (DATA, 2 * MIB)
    with pytest.raises(gpucache.Unavailable, match=r"1 import.* of a raw FD"):
        vmm.suspend()
    raw.close()
    vmm.suspend()
    assert vmm.usage().carrier_bytes == 2 * MIB


def test_concurrent_redeemers_are_all_served_from_one_export(mine, start_rank, monkeypatch):
    tracker, exports = open_device(0).tracker, []
    export = tracker.export
    monkeypatch.setattr(tracker, "export", lambda each: exports.append(each) or export(each))
    ranks = [start_rank() for _ in range(3)]
    for rank in ranks:
        rank("from concurrent.futures import ThreadPoolExecutor")
        rank(f"once = lambda _: (read(b := vmm.redeem({mine.ticket()!r}), 8), b.close())[0]")
    for rank in ranks:
        rank.begin("set(ThreadPoolExecutor(4).map(once, range(40)))")
    assert [rank.result() for rank in ranks] == [{DATA[:8]}] * 3
    assert len(exports) == 1
    vmm.suspend()  # This would time out if any of them still counted as a holder.


@pytest.mark.parametrize("starved", ["importer", "creator"])
def test_running_out_of_fds_is_a_clear_error_that_passes(start_rank, starved):
    ranks = {"importer": start_rank(), "creator": start_rank()}
    importer, creator = ranks.values()
    first, second = (created_by(creator, name, name.encode()) for name in "ab")
    importer(f"a = vmm.redeem({first!r})")
    ranks[starved]("taken = take_every_fd()")
    with pytest.raises(RuntimeError, match=r"Unavailable.*(ulimit -n|cuMemExport)"):
        importer(f"vmm.redeem({second!r})")
    ranks[starved]("taken.close()")
    assert importer(f"read(b := vmm.redeem({second!r}), 1), a.close(), b.close()")[0] == b"b"
    creator("vmm.suspend()")


def test_a_forked_child_keeps_nothing_and_has_a_new_identity(fake, start_rank, mine):
    parent = start_rank()
    ticket = created_by(parent)
    parent(f"theirs = vmm.redeem({mine.ticket()!r})")
    imported = vmm.redeem(ticket)
    parent("from tests.support.footprint import fd_count; from gpucache.cuda import driver")
    parent("fds, pipe = fd_count() + 2, os.pipe()")
    seen = "fds - fd_count(), vmm.usage().created_bytes, vmm.usage().imported_bytes, own.close()"
    # The real driver cannot be used again after a fork.
    name = "vmm.allocate(1).ticket()" if fake else "b''"
    parent(f"os.fork() or (os.write(pipe[1], repr(({seen}, {name})).encode()), os._exit(0))")
    *figures, new_ticket = parent("eval(os.read(pipe[0], 4096))")
    assert figures == [
        5,
        0,
        0,
        None,
    ]  # It closed an export, three sockets and a pidfd.
    assert not fake or vmm.vmm_ticket.read(new_ticket).creator not in ticket
    imported.close()
    assert read(vmm.redeem(ticket), 6) == b"theirs"


@only_fake
def test_a_ticket_finds_its_gpu_whatever_each_process_calls_it(start_rank):
    buffer = vmm.allocate(1, 2)
    write(buffer, b"on the third")
    found = f"read(b := vmm.redeem({buffer.ticket()!r}), 12), b.gpu == vmm.gpus()[0]"
    assert start_rank(CUDA_VISIBLE_DEVICES="2,0")(found) == (b"on the third", True)
    with pytest.raises(RuntimeError, match="CUDA_VISIBLE_DEVICES"):
        start_rank(CUDA_VISIBLE_DEVICES="1")(found)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_ranks_that_import_from_each_other_come_back_at_the_same_addresses(start_rank, checkpoint):
    ranks = [start_rank(), start_rank()]
    tickets = [created_by(rank, text=b"rank %d" % n) for n, rank in enumerate(ranks)]
    for rank, ticket in zip(ranks, reversed(tickets), strict=True):
        rank(f"theirs = vmm.redeem({ticket!r})")
    for cycle in range(2):
        for call in (f"suspend(checkpoint={checkpoint})", "resume()"):
            for rank in ranks:
                rank.begin(f"vmm.{call}, vmm.usage().created_bytes, vmm.usage().imported_bytes")
            size = 2 * MIB * (call == "resume()")
            assert [rank.result() for rank in ranks] == [(None, size, size)] * 2
        assert ranks[0]("read(own, 6), read(theirs, 6)") == (b"rank 0", b"rank %d" % (1 + cycle))
        ranks[0]("write(theirs, b'rank 2')")
        assert ranks[1]("read(own, 6)") == b"rank 2"


def test_the_driver_shows_suspended_memory_free_and_cycles_leak_nothing(fake):
    """It reads the GPU's free memory, so nothing else may use the GPU meanwhile."""
    write(buffer := vmm.allocate(64 * MIB), DATA)
    figures, fds = [], []
    for _ in range(3):
        vmm.suspend()
        freed = free_bytes()
        with pytest.raises(gpucache.InvalidArgument, match="suspended"):
            buffer.close()
        vmm.resume()
        assert 64 * MIB <= freed - free_bytes() <= 68 * MIB  # The driver frees page tables too.
        figures.append((free_bytes(), vmm.usage().carrier_bytes))
        fds.append(fd_count())
    assert figures == [(free_bytes(), 0)] * 3
    eventually(lambda: fd_count() <= fds[0])
    assert read(buffer, len(DATA)) == DATA


def test_an_importer_that_stays_is_named_and_only_its_death_ends_the_wait(mine, start_rank):
    rank = start_rank()
    rank(f"theirs = vmm.redeem({mine.ticket()!r})")
    rank("[each.abandon() for each in vmm._sharing._connections.values()]")  # It closes its socket.
    eventually(lambda: f"process {rank.pid} still maps" in failure_of(vmm.suspend, timeout=SHORT_S))
    write(mine, b"still shared")
    assert rank("read(theirs, 12)") == b"still shared"
    rank.process.kill()
    vmm.suspend()


def test_an_answer_that_came_too_late_is_not_taken_for_a_later_one(start_rank):
    creator = start_rank()
    first, second, third = (created_by(creator, name, name.encode()) for name in "abc")
    vmm.redeem(first)
    freeze(creator)
    eventually(lambda: "did not answer in time" in failure_of(vmm.redeem, second, timeout=SHORT_S))
    creator.process.send_signal(signal.SIGCONT)
    assert read(vmm.redeem(third), 1) == b"c"


def test_a_resume_before_its_creators_can_be_tried_again(start_rank, monkeypatch):
    oversleeping = types.SimpleNamespace(sleep=lambda _: time.sleep(SHORT_S))
    monkeypatch.setattr(importer, "time", oversleeping)
    creator = start_rank()
    theirs = vmm.redeem(created_by(creator))
    vmm.suspend()
    creator("vmm.suspend()")
    eventually(lambda: "its creator is suspended" in failure_of(vmm.resume, timeout=SHORT_S))
    creator("vmm.resume()")
    vmm.resume()
    assert read(theirs, 6) == b"theirs"


@only_fake
@pytest.mark.parametrize(
    "call",
    [
        "cuMemHostRegister",
        "cuMemcpyAsync",
        "cuMemRelease",
        "cuCheckpointProcessLock",
        "cuCheckpointProcessCheckpoint",
    ],
)
def test_a_suspend_that_fails_at_any_step_puts_everything_back(fake, mine, call):
    write(other := vmm.allocate(1), b"other")
    fake.fail(call, after=int("Checkpoint" not in call))
    with pytest.raises(gpucache.Unavailable, match=call):
        vmm.suspend(checkpoint=True)
    assert (read(mine), read(other, 5), fake.registered) == (DATA, b"other", set())


@only_fake
@pytest.mark.parametrize(
    "call",
    ["CheckpointProcessRestore", "CheckpointProcessUnlock", "MemCreate", "MemMap", "MemcpyAsync"],
)
def test_a_resume_that_fails_at_any_step_loses_nothing(fake, mine, call):
    write(other := vmm.allocate(1), b"other")
    vmm.suspend(checkpoint=True)
    fake.fail(f"cu{call}", after=int("Checkpoint" not in call))
    with pytest.raises(gpucache.Unavailable, match=call):
        vmm.resume()
    assert (vmm.usage().suspended, vmm.usage().created_bytes) == (True, 0)
    vmm.resume()
    assert (read(mine), read(other, 5)) == (DATA, b"other")


@pytest.mark.gpu
def test_the_example_runs():
    example = Path(__file__).parents[2] / "examples" / "shared_buffer.py"
    ran = subprocess.run([sys.executable, example], stdout=subprocess.PIPE, text=True, check=True)
    assert sorted(ran.stdout.splitlines()) == [
        "rank 0 reads 2 from rank 1, as before the checkpoint",
        "rank 1 reads 1 from rank 0, as before the checkpoint",
    ]


def test_the_documents_snippet_runs(fake, reader):
    reader.follow("docs/client.md#checkpointing-an-engine")
    assert reader.names["theirs"].id == reader.names["own"].id
    assert vmm.usage().created_bytes == 0
