"""Finds the records that have a fingerprint, in a few sorted arrays. Trio thread."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucache.cold.format import Fingerprints

Numbers = NDArray[np.int64]

_INLINE_ENTRIES = 1 << 15  # Merging this many takes about a millisecond.
_MAX_LARGE_RUNS = 4


@dataclass(frozen=True, slots=True, eq=False)
class Run:
    """Entries in order of fingerprint, each with its record's number. A run never changes."""

    fingerprints: Fingerprints  # sorted
    numbers: Numbers

    def __len__(self) -> int:
        return len(self.fingerprints)


def merged(runs: Sequence[Run], kept: Numbers | None = None) -> Run:
    """Merge runs into one, with only the `kept` numbers if given. Any thread may call this."""
    fingerprints = np.concatenate([run.fingerprints for run in runs])
    numbers = np.concatenate([run.numbers for run in runs])
    if kept is not None:
        keep = np.isin(numbers, kept)
        fingerprints, numbers = fingerprints[keep], numbers[keep]
    order = fingerprints.argsort(kind="stable")
    return Run(fingerprints[order], numbers[order])


class FingerprintIndex:
    """A multimap from a block's fingerprint to the numbers of the catalog's records that have it.

    It is used on the trio thread, where `add` merges small runs. Large runs take too long for that,
    so the server calls `take_runs`, merges them on a worker thread, and calls `replace`, one merge
    at a time. If a merge never ends, the index is still complete.
    """

    def __init__(self) -> None:
        self._large: list[Run] = []
        self._small: list[Run] = []

    def __len__(self) -> int:
        return sum(map(len, self._large + self._small))

    @property
    def scattered(self) -> bool:
        return len(self._large) > _MAX_LARGE_RUNS

    def add(self, fingerprints: Fingerprints, number: int) -> None:
        run = Run(np.sort(fingerprints), np.full(len(fingerprints), number))
        while self._small and len(self._small[-1]) <= 4 * len(run):
            run = merged([self._small.pop(), run])
        (self._small if len(run) < _INLINE_ENTRIES else self._large).append(run)

    def find(self, fingerprints: Fingerprints) -> list[tuple[int, int]]:
        """Each match, as a position in `fingerprints` and a number."""
        found: list[tuple[int, int]] = []
        for run in self._large + self._small:
            first = run.fingerprints.searchsorted(fingerprints)
            counts = run.fingerprints.searchsorted(fingerprints, "right") - first
            if counts.any():
                positions = np.arange(len(fingerprints)).repeat(counts)
                entries = (first + counts - counts.cumsum())[positions] + np.arange(len(positions))
                found += zip(positions.tolist(), run.numbers[entries].tolist(), strict=True)
        return found

    def take_runs(self) -> list[Run]:
        """All the runs so far. `find` goes on using them until they are replaced."""
        self._large, self._small = self._large + self._small, []
        return list(self._large)

    def replace(self, old: Sequence[Run], new: Run) -> None:
        self._large[: len(old)] = [new]
