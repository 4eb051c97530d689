"""Runs the fleet's trace benchmark at a tiny size, and checks its counts but none of its times."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest


def figures_of(name, *words):
    script = Path(__file__).parents[2] / "benchmarks" / f"fleet_{name}.py"
    output = subprocess.check_output([sys.executable, script, *map(str, words)])
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.release
def test_a_trace_hits_on_a_fleet_as_on_one_shard_and_survives_each_shard_s_death(tmp_path):
    draw, trace = random.Random(0), tmp_path / "trace.jsonl"
    asked = []
    with trace.open("w") as file:
        for _ in range(80):
            chat, length = draw.randrange(1, 25), draw.randrange(1, 20)
            ids = [0, *range(100 * chat, 100 * chat + length)]
            asked += ids
            print(json.dumps({"input_length": 512 * len(ids), "hash_ids": ids}), file=file)
    whole, grown, killed, nodes = figures_of("trace", trace, "--shards", 2)
    assert whole["hits_on_the_fleet"] == whole["hits_on_one_shard"] == len(asked) - len(set(asked))
    assert whole["requests_that_differ"] == killed["corrupt_blocks"] == 0
    assert grown["share_of_keys_lost"] == 0 < grown["share_of_slots_moved"]
    assert all(0.5 < share < 1 for share in killed["share_of_their_hits_kept"])
    assert nodes["hit_rate_of_the_nodes"] == nodes["hit_rate_of_one_cache"]
    assert 0 < nodes["share_of_blocks_that_crossed"] < nodes["hit_rate_of_the_nodes"]
