"""Fuzzes parsers that each have one bug, and keeps the findings in the directory that is given.

test_fuzz_parsers.py runs this as a program, with scripts/ci on its path.
"""

import gc
import sys
import threading
from pathlib import Path

import fuzz_parsers
import numpy
from fuzzing.parser import Parser


def spin():
    while True:
        pass


def refuse_at_length():
    raise ValueError("x" * 5000)


def fuzz(name, bug):
    def parse(data):
        if data != b"sound":
            bug()

    return fuzz_parsers.run([Parser(name, parse, ValueError, [b"sound"])], 1, 1, Path(sys.argv[1]))


if __name__ == "__main__":
    gc.disable()  # A full collection could use up the short limit on CPU time.
    fuzz_parsers.CPU_S = 0.1
    statuses = [
        fuzz("crash", lambda: [][0]),
        fuzz("spin", spin),
        fuzz("allocation", lambda: numpy.empty(100 << 20, "u1")),
        fuzz("length", refuse_at_length),
    ]
    # Only the bug that waits for ever gets a short limit on wall time.
    fuzz_parsers.WAIT_S = 0.1
    statuses.append(fuzz("block", threading.Event().wait))
    sys.exit(min(statuses))
