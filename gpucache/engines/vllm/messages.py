"""The records between the connector's scheduler and workers. vLLM pickles and delivers them."""

from dataclasses import dataclass
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from gpucache import EngineBlockContract, Source

FIRST_ERA = b""
"""An era is the time from one reset of the engine's cache to the next, and part of every key.

All engines share the first era. Each later era is random, so only one engine can hit its blocks.
"""


@dataclass(frozen=True, slots=True)
class Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """A worker's contracts, sent at start-up, since only a worker knows its layers' byte order."""

    contracts: dict[int, EngineBlockContract]  # by cache group


@dataclass(frozen=True, slots=True)
class BlockRun:
    """Consecutive blocks of one request in one cache group."""

    group: int
    keys: list[bytes]
    page_ids: list[int]
    step: int = 0  # for a save, the number of the last plan that computed into these pages


@dataclass(frozen=True, slots=True)
class Load:
    """The blocks that one request waits for, in each cache group."""

    request_id: str
    runs: list[BlockRun]
    keeps_prefix: bool  # whether the blocks before a missing one are of use
    source: Source  # the slowest that it reads from, which is charged for all of it
    size_bytes: int


@dataclass(frozen=True, slots=True)
class StepPlan(KVConnectorMetadata):  # type: ignore[misc]
    """What the scheduler tells every worker in each step."""

    number: int  # It counts from 1.
    era: bytes | None  # None while nothing may be read or written
    computes: bool  # whether the step runs a forward pass
    reused_page_ids: set[int]  # The step overwrites these pages, so their saves must end first.
    loads: list[Load]
    earlier_saves: list[BlockRun]  # These start before the step, since it reuses their pages.
    saves: list[BlockRun]
    timed_tokens: int  # the step's tokens if the workers are to time it, or else 0


@dataclass(frozen=True, slots=True)
class WorkerReport(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """What a worker tells the scheduler when it has measured or ended something."""

    saves_ended: int
    outdated_eras: frozenset[bytes | None]  # the eras during which the weights changed
    load_times: list[tuple[Source, int, float]]  # each with its bytes and its seconds
    step_times: list[tuple[int, float]]  # each with its tokens and its seconds

    def aggregate(self, other: Self) -> "WorkerReport":
        return WorkerReport(
            self.saves_ended + other.saves_ended,
            self.outdated_eras | other.outdated_eras,
            self.load_times + other.load_times,
            self.step_times + other.step_times,
        )
