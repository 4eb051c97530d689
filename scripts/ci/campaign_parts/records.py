"""The records that the campaign's processes exchange, and the evidence that is judged."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

TIMEOUT_S = 2.0
TENANTS = ("chat", "code", "search")
# Only its blocks are damaged. For the others, a checksum that fails is a wrong byte.
DAMAGED_TENANT = TENANTS[0]


@dataclass(frozen=True, slots=True)
class ClientConfig:
    """The arguments of one client process."""

    seed: str
    snapshot: str
    credentials: str
    tenant: str
    data_path: Literal["auto", "tcp", "shared"]
    retry_mutations: bool
    local: str | None = None


@dataclass(frozen=True, slots=True)
class Span:
    """An interval on the monotonic clock, which all processes share."""

    what: str
    began: float
    ended: float


@dataclass(frozen=True, slots=True)
class Report:
    """One line of a client's output."""

    counts: dict[str, int] = field(default_factory=dict)  # These are increments.
    wrong: str | None = None
    error: str | None = None
    slow: Span | None = None  # This call has reached its timeout, and may still be under way.
    at_rest: bool = False


@dataclass(frozen=True, slots=True)
class Footprint:
    """The resources that one process holds."""

    fds: int
    threads: int
    memory_bytes: int


@dataclass(slots=True)
class Evidence:
    """Everything that the campaign has seen. Each dict is keyed by the name of a process.

    The main thread, the fault threads and each client's listener add to it.
    """

    counts: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    transports: set[str] = field(default_factory=set)  # those that UCX chose
    wrong: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)
    slow: dict[str, list[Span]] = field(default_factory=dict)
    stops: dict[str, list[Span]] = field(default_factory=dict)
    footprints: dict[str, list[Footprint]] = field(default_factory=dict)  # Each rest adds one.
    statuses: dict[str, dict[str, Any]] = field(default_factory=dict)  # Only the latest is kept.
