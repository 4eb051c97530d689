"""What the connector's halves tell each other. vLLM pickles these between its processes."""

from dataclasses import dataclass
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from gpucache.contract import EngineBlockContract

FIRST_ERA = b""
"""An era is the time from one reset of the engine's cache to the next, and part of every key.

Every engine has the first in common. Each later one is random, so it is one engine's alone.
"""


@dataclass(frozen=True, slots=True)
class Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """From each worker, once: only a worker knows its layers and their byte order."""

    contracts: dict[int, EngineBlockContract]  # by cache group


@dataclass(frozen=True, slots=True)
class BlockRun:
    """Consecutive blocks of one request in one cache group."""

    group: int
    keys: list[bytes]
    page_ids: list[int]


@dataclass(frozen=True, slots=True)
class Load:
    request_id: str
    runs: list[BlockRun]
    keeps_prefix: bool  # whether the blocks before a missing one are of use


@dataclass(frozen=True, slots=True)
class StepPlan(KVConnectorMetadata):  # type: ignore[misc]
    """From the scheduler to every worker, each step."""

    era: bytes | None  # None while nothing may be read or written
    computes: bool
    reused_page_ids: set[int]  # the step overwrites these, so saves must let go of them first
    loads: list[Load]
    saves: list[BlockRun]


@dataclass(frozen=True, slots=True)
class WorkerReport(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """From each worker, in a step that has news."""

    saves_ended: int
    outdated_eras: frozenset[bytes | None]  # the weights changed in these

    def aggregate(self, other: Self) -> "WorkerReport":
        return WorkerReport(
            self.saves_ended + other.saves_ended, self.outdated_eras | other.outdated_eras
        )
