"""Times several contenders in turns on the caller's thread, so that noise affects them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpucache.errors import Error

OURS = "gpucache"

Contender = Callable[[], float]
"""A contender does the work once, and returns its figure."""


@dataclass(frozen=True, slots=True)
class Row:
    """The figures of one kind of work, with a list of samples for each contender."""

    work: str
    unit: str
    samples: Mapping[str, list[float]]

    def summary(self) -> dict[str, Any]:
        def spread(samples: list[float]) -> dict[str, float]:
            exact = {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}
            return {which: float(f"{value:.4g}") for which, value in exact.items()}

        figures = {name: spread(samples) for name, samples in self.samples.items()}
        return {"work": self.work, "unit": self.unit, "figures": figures}


def in_turns(
    work: str, rounds: int, contenders: Mapping[str, Contender], unit: str = "GB/s"
) -> Row:
    """Runs one more round first, which is not counted because it connects and maps memory."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, contender in contenders.items():
            samples[name].append(contender())
    return Row(work, unit, {name: each[1:] for name, each in samples.items()})


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def gb_per_s(size_bytes: int, work: Callable[[], object]) -> float:
    return size_bytes / 1e9 / seconds(work)


def expect_count(moved: int, wanted: int) -> None:
    if moved != wanted:
        raise Error(f"only {moved} of {wanted} blocks moved, so there is no rate to report")
