"""Each run has a process of its own, since the fuzzer sets timers and a limit on memory."""

import os
import re
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[2] / "scripts/ci"
# With this seed, every parser that can accept a mutated input does so within 2,000 inputs.
FUZZER = [SCRIPTS / "fuzz_parsers.py", "--seed", "1"]
ROW = re.compile(r"^([\w-]+) +(\d+) +(\d+) +(\d+) +[\d.]+$", re.MULTILINE)
PLANTED = Path(__file__).with_name("planted_parsers.py")


def python(*words):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(SCRIPTS), *sys.path])}
    return subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)


def rows(result):
    return {name: tuple(map(int, counts)) for name, *counts in ROW.findall(result.stdout)}


def test_the_parsers_take_thousands_of_inputs_and_a_seed_repeats_itself():
    result = python(*FUZZER, "--inputs", "2000")
    assert result.returncode == 0, result.stdout + result.stderr
    found = rows(result)
    assert sum(found.pop("all")) >= 2000
    assert all(refused for _, refused, _ in found.values())
    # Hardly any change leaves a seal or a ticket whole.
    never_accepted = {name for name, (accepted, _, _) in found.items() if not accepted}
    assert never_accepted <= {"sealed-manifests", "sealed-renewals", "payloads", "lane-openings"}
    again = python(*FUZZER, "--inputs", str(sum(found["configs"])), "--only", "configs")
    assert rows(again)["configs"] == found["configs"]


def test_a_planted_crash_hang_or_allocation_is_found_and_its_input_kept(tmp_path):
    result = python(PLANTED, tmp_path)
    assert result.returncode == 1
    for name, finding in {
        "crash": "IndexError",
        "spin": "a hang",
        "block": "a hang",
        "allocation": "an outsized allocation",
        "length": "AssertionError",
    }.items():
        assert re.search(rf"^{name} .*\n  {finding}", result.stdout, re.MULTILINE), result.stdout
        assert (tmp_path / f"{name}-0").read_bytes() != b"sound"
