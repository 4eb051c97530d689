import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import Future

import pytest

import gpucache
from gpucache.server.requests.dispatch import Dispatcher
from gpucache.testing import HostSimulation
from gpucache.testing.simulation import clock as clock_module
from gpucache.testing.simulation import command
from gpucache.testing.simulation.clock import Clock
from gpucache.testing.simulation.world import TROUBLES
from tests.support.manual import text_of

DOCUMENT = text_of("docs/testing.md")


def python(*words, **variables):
    environment = {**os.environ, **variables}
    return subprocess.check_output([sys.executable, *words], text=True, env=environment)


def test_the_quick_seeds_are_clean_and_meet_every_trouble():
    disruptions = {"restart", "epoch", "batch_applied", "batch_refused", "quarantine"}
    disruptions |= {"compaction", "final_erasures", "packed_blocks", "overflowed_blocks", "Recheck"}
    refusals = {"busy", "lease_lost", "stale_epoch", "shard_behind", "mutation_recalled"}
    expected, counts = TROUBLES.keys() | disruptions | refusals, Counter()
    for seed in range(200):
        counts.update(HostSimulation(seed).run().counts)
        if seed >= 20 and expected <= counts.keys():
            break
    assert expected - counts.keys() == set()
    assert counts["hit_blocks"] > counts["get"] / 2  # Runs of only misses would prove nothing.


def test_a_seed_gives_the_same_run_again_and_another_seed_another():
    first, other, again = (HostSimulation(seed).run() for seed in (1, 2, 1))
    assert first == again
    assert first.digest != other.digest


def test_seeds_give_the_same_runs_in_other_processes(capsys):
    words = ["--first", "100", "--seeds", "12", "--calls", "6"]
    assert command.main([*words, "--jobs", "1"]) == 0
    here = capsys.readouterr().out
    assert re.search(r"seeds 100 to 111: all clean, digest \w{16}\n$", here)
    words += ["--jobs", "2"]
    assert python("-m", "gpucache.testing.simulation", *words, PYTHONHASHSEED="7") == here


def test_the_command_does_not_log_the_outages_that_it_simulates(caplog):
    assert command.main(["--seeds", "4", "--jobs", "1"]) == 0
    assert caplog.messages == []
    for seed in range(4):
        HostSimulation(seed).run()
    assert " is down" in caplog.text


def test_a_long_run_is_clean():
    counts = HostSimulation(3, calls=200).run().counts
    assert sum(counts[call] for call in ("put", "get", "lookup", "invalidate", "erase")) == 200


def test_the_command_names_each_seed_that_fails_and_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(Dispatcher, "handle", lambda *_: 1 / 0)
    assert command.main(["--first", "5", "--seeds", "2", "--calls", "1"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(",")[0] for line in lines] == ["seed 5", "seed 6", "seeds 5 to 6: 2 failed"]
    assert "ZeroDivisionError" in lines[0]


def test_an_interrupted_command_says_how_far_it_came(monkeypatch, capsys):
    def outcomes(*_):
        yield HostSimulation(5, calls=1).run()
        raise KeyboardInterrupt

    monkeypatch.setattr(command, "_outcomes", outcomes)
    assert command.main(["--first", "5", "--seeds", "3"]) == 130
    *_, verdict, advice = capsys.readouterr().out.splitlines()
    assert verdict.startswith("seeds 5 to 5: all clean")
    assert advice.endswith("--first 6 --seeds 2")


def test_a_call_that_never_returns_fails_the_run(monkeypatch):
    monkeypatch.setattr(clock_module, "_MAX_EVENTS", 5000)
    monkeypatch.setattr(Clock, "sleep", lambda clock, _: clock.result(Future(), None))
    with pytest.raises(AssertionError, match="never ended"):
        HostSimulation(0).run()


@pytest.mark.parametrize("words", ["--seeds 0", "--jobs 0", "--first -1", "--calls 401"])
def test_the_command_refuses_a_number_out_of_range(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(words.split())
    assert "must be" in capsys.readouterr().err


@pytest.mark.parametrize("seed", [-1, "1", 1.0, True, None])
def test_a_seed_is_a_whole_number(seed):
    with pytest.raises(gpucache.InvalidArgument, match="whole number"):
        HostSimulation(seed)


def test_importing_the_test_kit_loads_no_server_code():
    loaded = python("-c", "import sys, gpucache.testing; print(*sys.modules)").split()
    heavy = ("trio", "boto3", "torch", "gpucache.server", "gpucache.testing.simulation")
    assert [name for name in loaded if name in heavy] == []


def test_the_document_has_a_working_example_and_every_trouble(reader):
    reader.follow("docs/testing.md")
    assert [name for name in TROUBLES if f"`{name}`" not in DOCUMENT] == []
