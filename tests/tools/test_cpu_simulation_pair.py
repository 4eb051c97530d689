import contextlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/ci/cpu_simulation_pair.py"


def test_two_processes_agree_on_every_checksum_and_tell_no_time():
    side = r"process (\d+), 331 blocks, 33554507 bytes over TCP, sha256 (\w{64})"
    output = subprocess.check_output([sys.executable, SCRIPT], text=True)
    lines = re.fullmatch(f"writer: {side}\nreader: {side}\nevery checksum is equal\n", output)
    writer, written, reader, read = lines.groups()
    assert writer != reader
    assert written == read


@pytest.mark.parametrize(
    ("read", "tcp_bytes", "complaint"),
    [
        ({b"a": "1", b"b": "3"}, 33554507, "checksums differ: 1"),
        ({b"a": "2", b"b": "1"}, 33554507, "checksums differ: 2"),
        ({b"a": "1"}, 33554507, "did not get: 1"),
        ({b"a": "1", b"b": "2"}, 0, "the reader moved 0 of"),
    ],
)
def test_a_wrong_or_missing_block_or_another_path_fails_it(read, tcp_bytes, complaint, monkeypatch):
    script = runpy.run_path(SCRIPT)["main"].__globals__
    sides = [
        script["Side"](2, read, tcp_bytes),
        script["Side"](1, {b"a": "1", b"b": "2"}, 33554507),
    ]
    script["EmbeddedServer"] = contextlib.nullcontext
    script["in_new_process"] = lambda role, server: sides.pop()
    monkeypatch.setattr(sys, "argv", [str(SCRIPT)])
    with pytest.raises(SystemExit, match=complaint):
        script["main"]()
