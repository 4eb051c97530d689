"""The groups of rows that measure.py runs, each on the main thread of a process of its own.

A group is a module whose `jobs(scale)` sets up what its rows share and yields jobs, each of which
returns rows. `measure.GROUPS` lists them. The other modules serve the groups: `crowd` runs many
client processes, `lane_profile` and `timeline` break a transfer's time down, and `valkey_peer` runs
Valkey for comparison.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpucache.base.sizes import format_size
from gpucache.measuring.rows import Row
from gpucache.measuring.workload import Bytes, Workload

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SWEEP_BLOCK_BYTES = [16 * KIB, 64 * KIB, 256 * KIB, 2 * MIB, 8 * MIB, 32 * MIB]

Jobs = Iterator[Callable[[], Iterable[Row]]]


@dataclass(frozen=True, slots=True)
class Scale:
    """The full sizes, or tiny ones that only show that every row runs."""

    tiny: bool
    kv_path: Path | None = None

    def kv(self) -> Bytes | None:
        """Real KV to fill pages with, if a file of it was given."""
        return self.kv_path and np.fromfile(self.kv_path, np.uint8)

    def of(self, full: int) -> int:
        return max(1, full // 256) if self.tiny else full

    def rounds(self, full: int) -> int:
        return 1 if self.tiny else full

    def workload(self, size_bytes: int, block_bytes: int, rounds: int) -> Workload:
        size_bytes = self.of(size_bytes)
        return Workload.of(size_bytes, min(block_bytes, size_bytes // 4), self.rounds(rounds))


def sized(rows: Iterable[Row], size_bytes: int, block_bytes: int) -> list[Row]:
    return renamed(rows, f"{format_size(size_bytes)} in blocks of {format_size(block_bytes)}")


def renamed(rows: Iterable[Row], terms: str) -> list[Row]:
    return [dataclasses.replace(row, work=f"{row.work}, {terms}") for row in rows]
