"""A server that gives its GPUs back and returns warm, and a client that does."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpucache
from gpucache import vmm
from gpucache.cli.main import main
from gpucache.testing import EmbeddedServer
from tests.support.blocks import blocks_for, chain
from tests.support.footprint import lasting_files
from tests.support.gpu_engine import CONTRACT
from tests.support.ranks import MIB, free_bytes
from tests.support.servers import eventually, freeze, status

only_fake = pytest.mark.parametrize("fake", ["fake-gpu"], indirect=True)


@pytest.fixture
def server(fake, start_server):
    return start_server("16MiB", "8MiB")


@pytest.fixture
def engine(server, start_engine):
    """24 hot blocks fill three of the GPU's four segments."""
    engine = start_engine(server)
    engine.promote(server, "hot", 24)
    return engine


def command(server, *words):
    return main([*words, "--address", server.address, "--credentials", str(server.credentials)])


def settled(server):
    return eventually(lambda: (r := status(server))["budget"]["host_bytes"] == 16 * MIB and r)


def test_a_suspended_server_serves_its_host_tier_and_resumes_warm(server, engine, capsys):
    assert engine.put("old", 32) == engine.put("new", 28) + 4 == 32
    assert command(server, "suspend") == command(server, "suspend") == 0
    assert "8 MiB of GPU memory is free, and carriers hold 6 MiB" in capsys.readouterr().out
    report = status(server)
    budget, gpu = report["budget"], report["tiers"]["gpu"]
    assert (budget["gpu_bytes"], gpu["allocated_bytes"], gpu["blocks"]) == (0, 0, 24)
    assert budget["host_bytes"] + budget["carrier_bytes"] <= 16 * MIB
    assert report["host_kernel_bytes"] <= 10 * MIB
    assert report["suspension"]["checkpointed"]
    assert vmm.usage().imported_bytes == 0
    assert engine.cache.lookup(chain(CONTRACT, 24, "hot")) == engine.load("hot", 24) == 0
    assert engine.load("old", 32) < 32  # The oldest blocks made room for the carriers.
    assert engine.load("new", 28) == 28
    assert engine.put("meanwhile", 4) == engine.load("meanwhile", 4) == 4
    assert command(server, "status") == 0
    assert "GPU tier suspended" in capsys.readouterr().out

    engine.cache.invalidate(chain(CONTRACT, 24, "hot")[-1:])
    assert command(server, "resume", "--json") == 0
    assert json.loads(capsys.readouterr().out)["budget"]["carrier_bytes"] == 0
    assert engine.load("hot", 24) == 23
    assert engine.client.stats.payload_bytes_received == 0  # It mapped them again by itself.
    keys = chain(CONTRACT, 4, "meanwhile")
    assert engine.cache.get(keys) == blocks_for(CONTRACT, keys)
    assert not settled(server)["errors"]


def test_the_driver_shows_the_tier_free_and_cycles_leak_nothing(server, engine):
    """It reads the GPU's free memory, so nothing else may use the GPU meanwhile."""

    def figures():
        return settled(server)["host_kernel_bytes"], lasting_files(server.pid), free_bytes()

    seen = []
    for _ in range(3):
        before = free_bytes()
        engine.client.suspend_server(checkpoint=False)
        assert 8 * MIB <= free_bytes() - before <= 12 * MIB  # The driver frees page tables too.
        engine.client.resume_server()
        assert engine.load("hot", 24) == 24
        seen.append(figures())
    assert seen[1:] == seen[:-1]
    eventually(lambda: status(server)["gpus"][0]["free_bytes"] == free_bytes())
    assert status(server)["gpus"][0]["tracked_bytes"] == 8 * MIB


def test_loads_during_suspends_and_resumes_give_the_right_bytes_or_miss(server, engine):
    def cycle():
        with server.connect(timeout=60) as operator:
            for turn in range(6):
                operator.suspend_server(checkpoint=not turn)
                operator.resume_server()
                time.sleep(0.02)

    with ThreadPoolExecutor() as threads:
        cycling = threads.submit(cycle)
        while not cycling.done():
            engine.load("hot", 24)
        cycling.result()
    assert engine.load("hot", 24) == 24
    assert not engine.client.stats.faults


def test_an_importer_that_does_not_unmap_is_named_and_the_cache_serves_on(
    server, engine, start_engine_rank, capsys
):
    rank = start_engine_rank(server)
    assert rank("engine.load('hot', 24)") == 24
    eventually(lambda: not status(server)["leases"])
    freeze(rank)
    assert command(server, "suspend", "--timeout", "1") == 1
    complaint = capsys.readouterr().err
    assert "the GPU tier is serving" in complaint
    assert "has not unmapped" in complaint
    assert any(holder["name"] in complaint for holder in status(server)["holders"])
    assert engine.load("hot", 24) == 24
    rank.process.send_signal(signal.SIGCONT)
    engine.client.suspend_server()  # The rank is idle, and unmaps all the same.
    assert rank("vmm.usage().imported_bytes") == 0


def test_a_checkpointed_server_stops_cleanly_without_a_resume(start_engine):
    """The driver's exit handler would crash, and a forked server runs no exit handlers."""
    with EmbeddedServer("16MiB", "8MiB") as server:
        engine = start_engine(server)
        engine.promote(server, "hot", 24)
        engine.client.suspend_server()
        assert status(server)["suspension"]["checkpointed"]
    assert server._process.returncode == 0


def test_the_preflight_refuses_carriers_that_the_host_room_cannot_hold(start_server, start_engine):
    server = start_server("4MiB", "8MiB")
    engine = start_engine(server)
    for count in (12, 24):
        engine.promote(server, "hot", count)
    with pytest.raises(gpucache.Unavailable, match="carriers of 6 MiB do not fit in host memory"):
        engine.client.suspend_server()
    assert engine.load("hot", 24) == 24


@only_fake
def test_a_server_without_a_gpu_tier_has_nothing_to_suspend(fake, start_server, capsys):
    server = start_server("1MiB")
    assert (command(server, "suspend"), command(server, "resume")) == (1, 0)
    assert "no GPU tier" in capsys.readouterr().err


@only_fake
def test_a_failure_at_any_step_leaves_a_serving_cache_and_loses_no_gpu_block(fake, server, engine):
    def fails(switch, call, phase):
        fake.fail(call, after=int("Checkpoint" not in call))
        with pytest.raises(gpucache.Unavailable, match=f"tier is {phase}: {call}"):
            switch()
        assert engine.put(call, 2) == 2
        assert engine.cache.lookup(chain(CONTRACT, 24, "hot")) == 24 * (phase == "serving")

    for call in ("cuMemcpyAsync", "cuCheckpointProcessLock", "cuCheckpointProcessCheckpoint"):
        fails(engine.client.suspend_server, call, "serving")
        assert engine.load("hot", 24) == 24
        assert settled(server)["budget"]["carrier_bytes"] == 0
    engine.client.suspend_server()
    for call in ("cuCheckpointProcessRestore", "cuMemCreate", "cuMemSetAccess", "cuMemcpyAsync"):
        fails(engine.client.resume_server, call, "suspended")
    with (
        vmm.allocate(free_bytes() - 2 * MIB),
        pytest.raises(gpucache.Unavailable, match=r"8 MiB is needed on GPU-.*has 2 MiB free"),
    ):
        engine.client.resume_server()
    engine.client.resume_server()
    assert engine.load("hot", 24) == 24


def test_an_engine_goes_through_a_checkpoint_with_its_pages_registered(
    server, engine, start_engine_rank
):
    rank = start_engine_rank(server)
    assert rank("engine.load('hot', 24)") == 24
    assert "call its suspend()" in rank("vmm.blockers()")[0]
    before = rank("vmm.usage().private_bytes")
    rank("engine.client.suspend(); engine.client.suspend()")
    assert rank("vmm.usage().private_bytes") <= before - 64 * MIB
    assert rank("engine.load('hot', 24), vmm.usage().imported_bytes") == (0, 0)
    rank("vmm.suspend(checkpoint=True)")
    engine.client.suspend_server()
    engine.client.resume_server()
    rank("vmm.resume(); engine.client.resume()")
    assert rank("engine.load('hot', 24)") == 24
    assert rank("engine.put('host', 8), engine.load('host', 8)") == (8, 8)
    assert rank("engine.client.stats.payload_bytes_received") == 0


@only_fake
def test_the_benchmark_runs(fake):
    program = Path(__file__).parents[3] / "benchmarks" / "suspend.py"
    row = json.loads(subprocess.check_output([sys.executable, program, "8MiB:2"]))
    assert (row["freed_bytes"], row["bytes_by_lane"]) == (8 * MIB, 0)
    assert row["growth_since_first_cycle"]["gpu_used_bytes"] == [0]
