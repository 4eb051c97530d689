"""The records between the connector's scheduler and workers. vLLM pickles and delivers them."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from gpucache import EngineBlockContract, Source
from gpucache.engines.vllm.startup.one_cache import CacheMarker


@dataclass(frozen=True, slots=True)
class Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """A worker's contracts, sent at start-up, since only a worker knows its layers' byte order."""

    contracts: dict[int, EngineBlockContract]  # by cache group
    released_contracts: dict[int, EngineBlockContract]  # those of them that may be read too
    marker: CacheMarker | None  # only in the first handshake


@dataclass(frozen=True, slots=True)
class SaveTerms:
    """The arguments of `PagedKV.save` that a request decides."""

    label: str | None = None
    ttl_s: float | None = None
    keep: bool = False


@dataclass(frozen=True, slots=True)
class BlockRun:
    """Consecutive blocks of one request in one cache group."""

    group: int
    keys: list[bytes]
    page_ids: list[int]
    is_released: bool = False  # whether the keys are of the first release's contract


@dataclass(frozen=True, slots=True)
class Load:
    """The blocks that one request waits for, in each cache group."""

    request_id: str
    runs: list[BlockRun]
    keeps_prefix: bool  # whether the blocks before a missing one are of use
    source: Source  # the slowest that it reads from, which is charged for all of it
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Save:
    """Blocks that a step has computed, and whose output vLLM has accepted."""

    number: int  # It counts from 1. Every worker reports it when the save has ended.
    run: BlockRun
    step: int  # the number of the latest plan at the time when the pages were known to be right
    is_hand_over: bool  # A decode engine waits for it, so it is never shed.
    terms: SaveTerms


@dataclass(frozen=True, slots=True)
class StepPlan(KVConnectorMetadata):  # type: ignore[misc]
    """What the scheduler tells every worker in each step. All of it starts before the step."""

    number: int  # It counts from 1.
    weights: bytes | None  # their name, or None while nothing may be read or written
    computes: bool  # whether the step runs a forward pass
    needed_page_ids: set[int]  # The engine needs these pages, so their saves must end now.
    loads: list[Load]
    saves: list[Save]
    # A fault can make vLLM drop a plan. With these, a worker can report what it never got.
    last_save: int  # the number of the latest save that this plan or an earlier one had
    plans_by_load: dict[str, int]  # for the loads under way, if vLLM recovers from such faults
    timed_tokens: int  # the step's tokens if the workers are to time it, or else 0


@dataclass(frozen=True, slots=True)
class WorkerReport(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """What a worker tells the scheduler when it has measured or ended something."""

    ended_saves: list[int]
    outdated_weights: frozenset[bytes | None]  # the names that an update has made wrong
    load_times: list[tuple[Source, int, float]]  # each with its bytes and its seconds
    step_times: list[tuple[int, float]]  # each with its tokens and its seconds
    counts: Counter[str]  # as stats.py names them

    def aggregate(self, other: Self) -> "WorkerReport":
        return WorkerReport(
            self.ended_saves + other.ended_saves,
            self.outdated_weights | other.outdated_weights,
            self.load_times + other.load_times,
            self.step_times + other.step_times,
            self.counts + other.counts,
        )
