"""What a run measured, and its JSON file, which holds a list of runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from .check import Finding, Verdict
from .figures import Figures
from .gil import Profile
from .link import Rates
from .machine import Machine
from .model import Model
from .sizes import Refusal, Sizes


@dataclass(slots=True)
class Column:
    """One cache's part of a run. The coordinator fills it in as the child reports."""

    title: str
    settings: dict[str, Any]
    block_tokens: int | None = None
    link: Rates | None = None
    findings: list[Finding] = field(default_factory=list)
    repeats: dict[str, list[Figures]] = field(default_factory=dict)  # by row
    profiles: dict[str, Profile] = field(default_factory=dict)  # by row
    reset_s: float | None = None  # For our connector, most of this is naming the weights.
    error: str | None = None
    is_complete: bool = False

    def failed_checks(self) -> list[str]:
        return [f"{each.name}: {each.verdict}" for each in self.findings if not each.passed]

    def unloaded_checks(self) -> list[Finding]:
        return [each for each in self.findings if each.verdict is Verdict.NOT_LOADED]

    def failures(self) -> list[str]:
        is_whole = self.is_complete and self.error is None
        unfinished = [] if is_whole else [self.error or "the run ended before its last row"]
        return self.failed_checks() + unfinished


@dataclass(frozen=True, slots=True)
class Run:
    """One call of the benchmark."""

    started: str
    gpucache: str | None
    machine: Machine
    model: Model
    engine_args: dict[str, Any]
    sizes: Sizes
    repeats: int
    rows: dict[str, str]  # their titles
    rows_too_long: list[str]
    columns: dict[str, Column]  # by cache

    def failures(self) -> list[str]:
        columns = self.columns.items()
        return [f"{name}: {text}" for name, column in columns for text in column.failures()]


@dataclass(frozen=True, slots=True)
class _File:
    format: Literal[1]
    runs: list[Run]


def write(path: Path, runs: list[Run]) -> None:
    """A reader, or a run that is killed, never sees half a file."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(_File(1, runs))) + b"\n")
    draft.replace(path)


def read(path: Path) -> list[Run]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_File).runs
    except (OSError, msgspec.DecodeError) as error:
        raise Refusal(f"cannot read results from {path}: {error}") from None


def check_comparable(runs: list[Run]) -> None:
    """Runs share one table only if a row means the same work in all of them."""
    for name in ("model", "engine_args", "sizes"):
        first, *others = [getattr(run, name) for run in runs]
        if other := [each for each in others if each != first]:
            raise Refusal(f"the runs differ in their {name}: {first} and {other[0]}")
