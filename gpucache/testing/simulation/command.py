"""Runs HostSimulation for many seeds. Prints each seed that fails, and then what was covered."""

import argparse
import contextlib
import functools
import hashlib
import logging
import multiprocessing
import os
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from gpucache.errors import InvalidArgument
from gpucache.testing.simulation.host import DEFAULT_CALLS, HostSimulation, SimulationReport

_MAX_SEEDS = 1_000_000
_MAX_JOBS = 256
_SEEDS_PER_CHUNK = 10
_PROGRESS_EVERY = 1000


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    seeds = range(options.first, options.first + options.seeds)
    counts: Counter[str] = Counter()
    digest, done, failed = hashlib.sha256(), 0, 0
    with contextlib.suppress(KeyboardInterrupt):
        for done, outcome in enumerate(_outcomes(seeds, options.calls, options.jobs), 1):
            if isinstance(outcome, str):
                failed += 1
                print(outcome, flush=True)
            else:
                counts.update(outcome.counts)
                digest.update(outcome.digest.encode())
            if not done % _PROGRESS_EVERY:
                print(f"{done} of {len(seeds)} seeds", file=sys.stderr, flush=True)
    for kind in sorted(counts):
        print(f"{counts[kind]:>10}  {kind}")
    verdict = f"{failed} failed" if failed else f"all clean, digest {digest.hexdigest()[:16]}"
    if done:
        print(f"seeds {seeds[0]} to {seeds[done - 1]}: {verdict}")
    if done < len(seeds):
        print(f"interrupted; go on with --first {seeds[done]} --seeds {len(seeds) - done}")
        return 128 + signal.SIGINT
    return 1 if failed else 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    for flag, default, what in (
        ("--seeds", 200, "how many seeds"),
        ("--first", 0, "the first seed"),
        ("--calls", DEFAULT_CALLS, "the engines' calls in each run"),
        ("--jobs", min(len(os.sched_getaffinity(0)), _MAX_JOBS), "processes"),
    ):
        parser.add_argument(
            flag, type=int, default=default, metavar="N", help=f"{what} ({default})"
        )
    options = parser.parse_args(argv)
    for name, most in (("seeds", _MAX_SEEDS), ("jobs", _MAX_JOBS)):
        if not 1 <= getattr(options, name) <= most:
            parser.error(f"--{name} must be from 1 to {most}")
    try:
        HostSimulation(options.first, calls=options.calls)
    except InvalidArgument as mistake:
        parser.error(str(mistake))
    return options


def _outcomes(seeds: range, calls: int, jobs: int) -> Iterator[SimulationReport | str]:
    run = functools.partial(_run, calls=calls)
    if jobs == 1 or len(seeds) <= _SEEDS_PER_CHUNK:
        yield from map(run, seeds)
        return
    spawn, ignore_sigint = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_IGN)
    with ProcessPoolExecutor(jobs, spawn, signal.signal, ignore_sigint) as processes:
        try:
            yield from processes.map(run, seeds, chunksize=_SEEDS_PER_CHUNK)
        finally:
            processes.shutdown(cancel_futures=True)


def _run(seed: int, calls: int) -> SimulationReport | str:
    logging.disable(logging.WARNING)  # Each simulated outage would be logged, and bury a finding.
    try:
        return HostSimulation(seed, calls=calls).run()
    except AssertionError as finding:
        return str(finding)
    finally:
        logging.disable(logging.NOTSET)
