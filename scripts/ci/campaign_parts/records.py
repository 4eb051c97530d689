"""What the campaign's processes tell each other, and what its judges are given."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

TIMEOUT_S = 2.0
TENANTS = ("chat", "code", "search")


@dataclass(frozen=True, slots=True)
class Role:
    """What one client process is to be."""

    seed: str
    snapshot: str
    credentials: str
    tenant: str
    data_path: Literal["auto", "tcp", "shared"]
    retry_mutations: bool


@dataclass(frozen=True, slots=True)
class Span:
    """On the monotonic clock, which all processes share."""

    what: str
    began: float
    ended: float


@dataclass(frozen=True, slots=True)
class News:
    """One line from a client."""

    counts: dict[str, int] = field(default_factory=dict)  # since its last line
    wrong: str | None = None
    error: str | None = None
    slow: Span | None = None  # a call that has reached its timeout, over or not
    at_rest: bool = False


@dataclass(frozen=True, slots=True)
class Footprint:
    fds: int
    threads: int
    memory_bytes: int


@dataclass(slots=True)
class Evidence:
    """By process, where there is a key. A process that is started again keeps its name."""

    counts: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    wrong: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)
    slow: dict[str, list[Span]] = field(default_factory=dict)
    stops: dict[str, list[Span]] = field(default_factory=dict)
    footprints: dict[str, list[Footprint]] = field(default_factory=dict)  # one for each rest
    statuses: dict[str, dict[str, Any]] = field(default_factory=dict)  # the latest
