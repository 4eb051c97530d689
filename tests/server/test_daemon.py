import signal

import pytest

from gpucache.contract import encode
from gpucache.errors import Cause
from gpucache.membership.snapshot_text import to_text
from gpucache.server.timings import Timings
from gpucache.transport.wire import messages as m
from gpucache.transport.wire.records import Answer, Op
from tests.support import server_faults
from tests.support.blocks import blocks_for, chain, contract_of
from tests.support.members import snapshot_of
from tests.support.servers import eventually, status
from tests.support.wire import dial, refusal, until_closed

CONTRACT = contract_of()
KEYS = chain(CONTRACT, 2)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_stopping_server_refuses_new_leases_and_finishes_old_ones(launch, stop):
    server = launch(timings=Timings(stop_grace_s=3600))
    wire = server.wire()
    wire.put(CONTRACT, KEYS)
    wire.pin(CONTRACT, KEYS)
    server.process.send_signal(stop)
    eventually(lambda: "stopping" in server.log.read_text())
    assert refusal(wire.pin(CONTRACT, KEYS)) is Cause.DRAINING
    assert wire.lane().read(2, 2, 4096) == blocks_for(CONTRACT, KEYS)
    wire.release(2)
    assert server.exit_code() == 0


def test_stuck_transfers_do_not_keep_the_server_from_stopping_cleanly(launch):
    timings = Timings(stall_s=3600, stop_grace_s=0.1)
    server = launch("64MiB", config="leases.seconds = 3600", timings=timings)
    wire, large = server.wire(), contract_of(1 << 20)
    wire.put(large, keys := chain(large, 24))
    wire.pin(large, keys)
    reading, writing = wire.lane(), wire.lane()
    assert reading.exchange(reading.request(Op.READ, 2, 24, 1 << 20)) is Answer.OK
    wire.reserve(CONTRACT, KEYS)
    writing.socket.sendall(writing.request(Op.WRITE, 3, 2, 4096) + b"half")
    wire.attach()
    wire.pin(large, keys, shared=True)
    server.enter_context(dial(server))

    server.process.terminate()
    assert server.exit_code() == 0
    assert server.process.stdout.read() == ""
    assert "Traceback" not in server.log.read_text()
    assert not (server.state_dir / "socket" / "shared.sock").exists()


@pytest.mark.parametrize("operation", [m.Publish, lambda text: m.Fence("a", text)])
def test_a_shard_answers_while_it_builds_the_owner_table_of_an_operators_snapshot(
    launch, tmp_path, operation
):
    config = f'name = "a"\nmembership = "{tmp_path}/fleet.toml"'
    server = launch(config=config, prepare=server_faults.owner_tables_wait_for_a_signal)
    wire, text = server.wire(), to_text(snapshot_of(1, "ab"))
    waiting = wire.send(operation(text))
    assert wire.ask(m.ReadSnapshot()) == m.Published(b"")
    server.process.send_signal(server_faults.FINISH_TABLES)
    assert wire.next_frame().request_id == waiting
    assert status(server)["membership"]["epoch"] == 1
    assert refusal(wire.ask(operation(b"\xff"))) is Cause.INVALID


def test_a_segment_that_cannot_be_made_is_counted_and_the_server_carries_on(launch):
    server = launch(prepare=server_faults.first_segment_fails)
    eventually(lambda: server.errors("host_segment") == 1)
    wire = server.wire()
    eventually(lambda: wire.reserve(CONTRACT, KEYS).count)
    wire.put(CONTRACT, KEYS)
    assert "planted" in server.log.read_text()


@pytest.mark.parametrize("bug", [server_faults.bug_in_expiry, server_faults.bug_in_making_segments])
def test_a_bug_in_a_background_task_ends_the_server(launch, bug):
    server = launch(prepare=bug)
    assert server.exit_code() == 1
    assert "planted" in server.log.read_text()
    assert not (server.state_dir / "socket" / "shared.sock").exists()


def test_a_bug_met_by_one_connection_is_counted_and_ends_that_one(launch):
    server = launch(prepare=server_faults.bug_in_lookups)
    unlucky, other = server.wire(), server.wire()
    unlucky.send(m.Lookup([encode(CONTRACT)], KEYS[0]))
    assert until_closed(unlucky.socket) == b""
    other.put(CONTRACT, KEYS)
    assert server.errors("connection_bug") == 1
