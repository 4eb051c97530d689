"""Feeds seeded mutations of valid inputs to every parser, in this one process.

An input must be accepted, or refused with the parser's documented error. Anything else is a
finding: another exception, a hang, an outsized allocation, or a refusal too long to send.
"""

import argparse
import contextlib
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fuzzing import cold, files, lanes, wire
from fuzzing.parser import Parser

from gpucache.base import argtypes

CPU_S = 1.0  # One input may take this much CPU time.
WAIT_S = 30.0  # This limit ends an input that blocks, and so takes no CPU time.
GROWTH_BYTES = 64 << 20  # This limit covers all of a parser's inputs, so that a leak shows too.
REFUSAL_BYTES = 4096


class Hang(BaseException):
    """An input took too long. This is no `Exception`, so that no parser catches it."""


@dataclass(slots=True)
class Outcomes:
    """How one parser's inputs ended. `findings` has the shortest input for each kind of failure."""

    accepted: int = 0
    refused: int = 0
    failed: int = 0
    findings: dict[str, bytes] = field(default_factory=dict)


def all_parsers(scratch: Path) -> list[Parser]:
    return [*wire.parsers(), *lanes.parsers(), *cold.parsers(scratch), *files.parsers(scratch)]


def fuzz(parser: Parser, count: int, seed: int) -> Outcomes:
    rng, outcomes = random.Random(f"{seed} {parser.name}"), Outcomes()
    # This checks that the samples are valid, and loads what is loaded once before memory is capped.
    for sample in parser.samples:
        parser.parse(sample)
    with _limits():
        for _ in range(count):
            _try(parser, parser.generate(rng), outcomes)
    return outcomes


def _try(parser: Parser, data: bytes, outcomes: Outcomes) -> None:
    try:
        try:
            with _timed():
                parser.parse(data)
        except parser.refusal as refusal:
            assert len(str(refusal).encode()) <= REFUSAL_BYTES, "the refusal is too long"
            outcomes.refused += 1
        else:
            outcomes.accepted += 1
    except (Exception, Hang, BaseExceptionGroup) as error:  # noqa: BLE001
        outcomes.failed += 1
        kind = _kind(error)
        outcomes.findings[kind] = min(data, outcomes.findings.get(kind, data), key=len)


def _kind(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Hang | MemoryError):
        return "a hang" if isinstance(error, Hang) else "an outsized allocation"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"


@contextlib.contextmanager
def _limits() -> Iterator[None]:
    """Caps memory with an rlimit, which also counts what C code allocates and never touches."""

    def interrupt(*_: object) -> None:
        raise Hang

    signal.signal(signal.SIGPROF, interrupt)
    signal.signal(signal.SIGALRM, interrupt)
    [used_kib] = re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, ((int(used_kib) << 10) + GROWTH_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextlib.contextmanager
def _timed() -> Iterator[None]:
    signal.setitimer(signal.ITIMER_PROF, CPU_S)
    signal.setitimer(signal.ITIMER_REAL, WAIT_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)


def run(parsers: Sequence[Parser], inputs: int, seed: int, keep: Path | None = None) -> int:
    """Prints a line for each parser and each finding. Returns the exit status."""
    weights, per_parser = sum(parser.weight for parser in parsers), []
    print(f"{'parser':18}{'accepted':>10}{'refused':>10}{'failed':>8}{'CPU s':>8}")
    for parser in parsers:
        began_s = time.process_time()
        per_parser.append(outcomes := fuzz(parser, -(-inputs * parser.weight // weights), seed))
        _print_row(parser.name, [outcomes], time.process_time() - began_s)
        for number, (kind, data) in enumerate(outcomes.findings.items()):
            print(f"  {kind}, from {len(data)} bytes: {data!r:.300}")
            if keep is not None:
                keep.mkdir(parents=True, exist_ok=True)
                (keep / f"{parser.name}-{number}").write_bytes(data)
    _print_row("all", per_parser, time.process_time())
    return int(any(outcomes.failed for outcomes in per_parser))


def _print_row(name: str, per_parser: list[Outcomes], cpu_s: float) -> None:
    columns = zip(*((each.accepted, each.refused, each.failed) for each in per_parser), strict=True)
    accepted, refused, failed = map(sum, columns)
    print(f"{name:18}{accepted:10}{refused:10}{failed:8}{cpu_s:8.1f}", flush=True)


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="gpucache-fuzz-") as scratch:
        parsers = {parser.name: parser for parser in all_parsers(Path(scratch))}
        flags = argparse.ArgumentParser(description=__doc__)
        add = flags.add_argument
        add("--inputs", type=argtypes.count(1, 10**12), default=1_000_000, metavar="N")
        add("--seed", type=int, default=0)
        add("--only", choices=parsers, nargs="+", default=parsers, help="these parsers alone")
        add("--keep", type=argtypes.path, metavar="DIR", help="save each finding's input there")
        options = flags.parse_args()
        chosen = [parsers[name] for name in options.only]
        return run(chosen, options.inputs, options.seed, options.keep)


if __name__ == "__main__":
    sys.exit(main())
