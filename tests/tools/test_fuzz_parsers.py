"""Each run has a process of its own, since the fuzzer sets timers and a limit on memory."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[2] / "scripts/ci"
ROW = re.compile(r"^([\w-]+) +(\d+) +(\d+) +(\d+) +[\d.]+$", re.MULTILINE)
PLANTED = """
import pathlib, sys, threading
import numpy
import fuzz_parsers
from fuzzing.parser import Parser

def spin():
    while True:
        pass

def refuse_at_length():
    raise ValueError("x" * 5000)

def with_bug(name, bug):
    def parse(data):
        if data != b"sound":
            bug()
    return Parser(name, parse, ValueError, [b"sound"])

fuzz_parsers.CPU_S = fuzz_parsers.WAIT_S = 0.5
bugs = {
    "crash": lambda: [][0],
    "spin": spin,
    "block": threading.Event().wait,
    "allocation": lambda: numpy.empty(100 << 20, "u1"),
    "length": refuse_at_length,
}
parsers = [with_bug(*each) for each in bugs.items()]
sys.exit(fuzz_parsers.run(parsers, len(parsers), 1, pathlib.Path(sys.argv[1])))
"""


def python(*words):
    return subprocess.run([sys.executable, *words], cwd=SCRIPTS, capture_output=True, text=True)


def rows(result):
    return {name: tuple(map(int, counts)) for name, *counts in ROW.findall(result.stdout)}


def test_the_parsers_take_thousands_of_inputs_and_a_seed_repeats_itself():
    result = python("fuzz_parsers.py", "--inputs", "8000")
    assert result.returncode == 0, result.stdout + result.stderr
    found = rows(result)
    assert sum(found.pop("all")) >= 8000
    assert all(refused for _, refused, _ in found.values())
    # Hardly any change leaves a seal or a ticket whole.
    never_accepted = {name for name, (accepted, _, _) in found.items() if not accepted}
    assert never_accepted <= {"sealed-manifests", "sealed-renewals", "payloads", "lane-openings"}
    again = python("fuzz_parsers.py", "--inputs", str(sum(found["configs"])), "--only", "configs")
    assert rows(again)["configs"] == found["configs"]


def test_a_planted_crash_hang_or_allocation_is_found_and_its_input_kept(tmp_path):
    result = python("-c", PLANTED, tmp_path)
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
