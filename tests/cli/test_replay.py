import json
import os
import random
import re
from pathlib import Path

import pytest

from gpucache.measuring import replay
from tests.cli.commands import command, complaint, output, report
from tests.support.manual import snippets, text_of
from tests.support.servers import eventually, status

CONVERSATION = os.environ.get("MOONCAKE_TRACE")
needs_conversation = pytest.mark.skipif(
    not CONVERSATION, reason="set MOONCAKE_TRACE to the path of Mooncake's conversation trace"
)
COUNTS = ("requests", "blocks", "hit_blocks", "corrupt_blocks")


def write_trace(path, chains):
    """Each request ends in a partial block, whose id must never be stored."""
    lines = ({"input_length": 512 * len(ids) + 7, "hash_ids": [*ids, 99]} for ids in chains)
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "trace.jsonl", [[0, 1, 2], [0, 1, 3, 4], [], [5], [0, 1, 2]])


def run_replay(server, trace, *flags, block_bytes=4096):
    return command("replay", trace, "--block-bytes", block_bytes, *flags, server=server)


def test_a_replay_hits_the_prefixes_that_came_before(server, trace, data_path):
    found = report(run_replay(server, trace, "--json", "--data-path", data_path, block_bytes=1001))
    assert [found[name] for name in COUNTS] == [5, 11, 5, 0]
    assert (found["get"]["bytes"], found["put"]["bytes"]) == (5 * 1001, 6 * 1001)
    assert found[f"{data_path}_bytes"] == 11 * 1001
    assert status(server)["blocks"] == 6


def test_a_request_too_long_to_hold_goes_in_parts(server, trace, monkeypatch):
    monkeypatch.setattr(replay, "_WINDOW_BYTES", 2 * 4096)
    assert "5 of 11 blocks (45.5%)" in output(run_replay(server, trace))


DAMAGE = {
    "none": lambda own, other: own,
    "last bit": lambda own, other: own[:-1] + bytes([own[-1] ^ 1]),
    "halves swapped": lambda own, other: own[2048:] + own[:2048],
    "another block": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_block_with_wrong_bytes_is_counted_and_fails_the_replay(server, trace, damage):
    output(run_replay(server, trace))
    with server.connect(timeout=60) as client:
        cache = client.cache(replay.replay_contract(4096))
        keys = cache.contract.keys_from_hashes([0, 1, 3, 4])[2:]
        own, other = map(bytes, cache.get(keys))
        cache.invalidate(keys[:1])
        assert cache.put(keys[:1], [DAMAGE[damage](own, other)]) == 1
    result = run_replay(server, trace, "--json")
    corrupt = int(damage != "none")
    assert [json.loads(result.stdout)[name] for name in COUNTS] == [5, 11, 11, corrupt]
    assert result.returncode == corrupt
    assert ("wrong bytes" in result.stderr) == corrupt


def test_a_bad_line_stops_the_replay_before_anything_is_sent(server, trace):
    trace.write_text(trace.read_text() + "oops\n")
    assert "line 6" in complaint(run_replay(server, trace))
    assert status(server)["contracts"] == []


def test_an_unreachable_server_is_an_error_and_not_a_hit_rate(start_server, trace, tmp_path):
    server = start_server(state_dir=tmp_path / "state")
    server.close()
    result = run_replay(server, trace, "--json")
    assert f"cannot reach {server.address}" in complaint(result)
    assert result.stdout == ""


def test_a_server_that_stops_midway_fails_the_replay(start_server, trace, tmp_path, monkeypatch):
    server, send = start_server(state_dir=tmp_path / "state"), replay.Replay.send

    def send_and_stop_the_server(self, ids):
        send(self, ids)
        server.close()

    monkeypatch.setattr(replay.Replay, "send", send_and_stop_the_server)
    result = run_replay(server, trace, "--json")
    assert result.returncode == 1
    assert "did not serve the whole trace" in complaint(result)
    assert json.loads(result.stdout)["faults"]["unreachable"]


@pytest.mark.parametrize("size", ["0", "2GiB", "big"])
def test_an_impossible_block_size_is_refused(trace, size):
    assert "--block-bytes" in complaint(run_replay(None, trace, block_bytes=size))


def test_a_sweep_needs_no_server_and_gives_the_hits_at_each_capacity(trace):
    sizes = ["--capacity", "3KiB", "--capacity", "1GiB", "--capacity", "2KiB"]
    found = report(run_replay(None, trace, "--sweep", "--json", *sizes, block_bytes=1024))
    points = [(each["capacity_blocks"], each["hit_blocks"]) for each in found["curve"]]
    assert points == [(2, 3), (3, 4), (1 << 20, 5)]
    assert found["enough"][-1]["capacity_bytes"] == 6 * 1024


@pytest.mark.parametrize(("engines", "own"), [(1, 3), (2, 2), (5, 0)])
def test_a_sweep_counts_only_what_the_engines_own_caches_miss(trace, engines, own):
    flags = ["--sweep", "--engine-cache", "8KiB", "--engines", engines]
    found = report(run_replay(None, trace, *flags, "--json"))
    assert (found["engine_hit_blocks"], found["best_hit_blocks"]) == (own, 5 - own)


def test_a_sweep_and_a_server_agree_on_ids_that_are_not_chained(server, tmp_path):
    trace = write_trace(tmp_path / "trace", [[0, 1, 2], [0, 2, 1], [0, 2, 3]])
    assert report(run_replay(None, trace, "--sweep", "--json"))["best_hit_blocks"] == 3
    assert report(run_replay(server, trace, "--json"))["hit_blocks"] == 3


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--engine-cache", "1GiB"], "for --sweep"),
        (["--sweep", "--engines", 2], "--engine-cache"),
        (["--sweep", "--engine-cache", 48], "give a unit"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(trace, flags, why):
    assert why in complaint(run_replay(None, trace, *flags))


def test_the_manuals_trace_is_swept_and_replayed_and_is_drawn_in_blocks_without_a_size(reader):
    (trace := Path("trace.jsonl")).write_text(snippets("docs/deploying.md#sizing", "json")[0].text)
    reader.serve()
    reader.follow("docs/deploying.md#sizing")
    assert re.search(r"\n +2 +40.0% +\S{40}", output(command("replay", trace, "--sweep")))


@pytest.mark.parametrize("chains", [[[]], [[1], [2]]])
def test_a_sweep_of_a_trace_that_never_repeats_says_so(tmp_path, chains):
    drawn = output(command("replay", write_trace(tmp_path / "trace", chains), "--sweep"))
    assert "With room for all, 0.0% hit" in drawn


@pytest.mark.parametrize(
    "flags", [[], ["--sweep", "--capacity", "1GiB"], ["--sweep", "--engine-cache", "1GiB"]]
)
def test_a_block_size_is_asked_for_where_it_is_needed(trace, flags):
    result = command("replay", trace, *flags)
    assert result.returncode == 1
    assert "give --block-bytes" in complaint(result)


def test_chats_in_little_room_hit_within_a_point_of_exact_lru(start_server, tmp_path):
    rng, room_bytes = random.Random(0), 512 * 4096
    firsts = (100 * rng.randrange(1, 60) for _ in range(200))
    chats = [[0, *range(first, first + rng.randrange(1, 40))] for first in firsts]
    trace = write_trace(tmp_path / "trace", chats)
    exact = report(run_replay(None, trace, "--sweep", "--capacity", room_bytes, "--json"))
    found = report(run_replay(server := start_server(room_bytes), trace, "--json"))
    assert found["corrupt_blocks"] == 0
    assert found["hit_rate"] == pytest.approx(exact["curve"][0]["hit_rate"], abs=0.01)
    assert found["hit_rate"] < exact["best_hit_rate"] - 0.1, "the room must be too small for all"
    sizes = [word for factor in (0.5, 2, 4) for word in ("--capacity", int(factor * room_bytes))]
    curve = report(run_replay(None, trace, "--sweep", *sizes, "--json"))["curve"]
    eventually(lambda: status(server)["sizing"]["sampled_blocks"] == found["blocks"])
    estimates = [each["hit_rate"] for each in status(server)["sizing"]["estimates"]]
    assert estimates == pytest.approx([each["hit_rate"] for each in curve], abs=0.02)
    assert f"{estimates[1]:.1%} with 4 MiB" in output(command("status", server=server))


@needs_conversation
def test_the_manual_shows_the_sweep_of_real_traffic():
    manual = text_of("docs/deploying.md#sizing")
    drawn = output(run_replay(None, CONVERSATION, "--sweep", block_bytes="64MiB"))
    assert "\n".join(line.rstrip() for line in drawn.splitlines()) in manual


@needs_conversation
@pytest.mark.release
@pytest.mark.timeout(900)
def test_real_traffic_hits_every_repeated_prefix_when_all_fits(start_server, data_path):
    found = report(
        run_replay(start_server("768MiB"), CONVERSATION, "--json", "--data-path", data_path)
    )
    assert [found[name] for name in COUNTS] == [12_031, 276_491, 105_592, 0]
    assert found[f"{data_path}_bytes"] == 276_491 * 4096


@needs_conversation
@pytest.mark.release
@pytest.mark.timeout(900)
def test_real_traffic_in_little_room_hits_within_a_point_of_exact_lru(start_server):
    found = report(run_replay(start_server(8192 * 4096), CONVERSATION, "--json"))
    assert found["corrupt_blocks"] == 0
    assert found["hit_rate"] == pytest.approx(0.197, abs=0.01)
